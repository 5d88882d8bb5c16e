//! Mixes a row's residual streams, and makes the weights for that.

use super::handle::Cpu;
use super::math::{sigmoid, sum_lanes};
use super::rows::Rows;
use super::simd::{LANES, kernel};
use crate::streams::{LEAST_MATCH, check_match, check_mixing};
use crate::{Balance, Connections, Mixing, Result};

kernel! {
    fn add_scaled(_simd, input: &[f32], weight: f32, out: &mut [f32]) {
        out.iter_mut().zip(input).for_each(|(out, value)| *out += weight * value);
    }
}

pub(super) fn add_mixed(
    cpu: &Cpu,
    input: &Rows,
    mixing: Mixing<Rows>,
    width: usize,
    out: &mut Rows,
) -> Result<()> {
    let (weights, even) = mixing.into_parts();
    let [_, outputs] = check_mixing(input.shape(), weights.map(Rows::shape), width, out.shape())?;
    out.update(cpu, |row, out| {
        for (to, out) in out.chunks_mut(width).enumerate() {
            for (from, input) in input.row(row).chunks(width).enumerate() {
                let weight = weights.map_or(even, |it| it.row(row)[from * outputs + to]);
                add_scaled(cpu.isa, input, weight, out);
            }
        }
    });
    Ok(())
}

/// Divides each of a square's lines by its sum. Lines start `between` apart, and their elements are
/// `within` apart.
fn normalize_lines(square: &mut [f32], settings: Balance, between: usize, within: usize) {
    for line in 0..settings.streams {
        let places = (0..settings.streams).map(|at| line * between + at * within);
        let total = places.clone().map(|at| square[at]).sum::<f32>() + settings.epsilon;
        places.for_each(|at| square[at] /= total);
    }
}

fn sinkhorn(square: &mut [f32], settings: Balance) {
    for line in square.chunks_mut(settings.streams) {
        let largest = line.iter().copied().fold(f32::MIN, f32::max);
        line.iter_mut().for_each(|value| *value = libm::expf(*value - largest));
        let total: f32 = line.iter().sum();
        line.iter_mut().for_each(|value| *value = *value / total + settings.epsilon);
    }
    normalize_lines(square, settings, 1, settings.streams);
    for _ in 1..settings.iterations {
        normalize_lines(square, settings, settings.streams, 1);
        normalize_lines(square, settings, 1, settings.streams);
    }
}

pub(super) fn balance(
    cpu: &Cpu,
    logits: &Rows,
    biases: &[f32],
    scales: &[f32],
    settings: Balance,
    out: &mut Connections<Rows>,
) -> Result<()> {
    let (writes, streams) =
        (settings.check(logits.shape(), biases.len(), scales.len())?, settings.streams);
    let fill = |part: usize, width: usize, out: &mut Rows, finish: &(dyn Fn(&mut [f32]) + Sync)| {
        out.reshape(logits.count, width);
        out.update(cpu, |row, out| {
            for (at, out) in (part * streams..).zip(&mut *out) {
                *out = logits.row(row)[at] * scales[part] + biases[at];
            }
            finish(out);
        });
    };
    fill(0, streams, &mut out.read, &|row| {
        row.iter_mut().for_each(|value| *value = sigmoid(*value) + settings.epsilon);
    });
    if writes {
        fill(1, streams, &mut out.write, &|row| {
            row.iter_mut().for_each(|value| *value = 2.0 * sigmoid(*value));
        });
        fill(2, streams * streams, &mut out.mix, &|row| sinkhorn(row, settings));
    }
    Ok(())
}

kernel! {
    fn dot(simd, first: &[f32], second: &[f32]) -> f32 {
        let ((first, first_rest), (second, second_rest)) =
            (first.as_chunks::<LANES>(), second.as_chunks());
        let mut sum = simd.splat(0.0);
        for (first, second) in first.iter().zip(second) {
            sum = simd.fma(simd.load(first), simd.load(second), sum);
        }
        let rest = first_rest.iter().zip(second_rest);
        rest.fold(sum_lanes(simd, sum), |sum, (first, second)| sum + first * second)
    }
}

pub(super) fn match_streams(
    cpu: &Cpu,
    sides: [&Rows; 2],
    width: usize,
    out: &mut Rows,
) -> Result<()> {
    out.reshape(sides[0].count, check_match(sides.map(Rows::shape), width)?);
    out.update(cpu, |row, out| {
        let [keys, queries] = sides.map(|side| side.row(row).chunks(width));
        for (out, (key, query)) in out.iter_mut().zip(keys.zip(queries)) {
            let score = dot(cpu.isa, key, query) / (width as f32).sqrt();
            let root = if score == 0.0 { 0.0 } else { score.abs().max(LEAST_MATCH).sqrt() };
            *out = sigmoid(root * score.signum());
        }
    });
    Ok(())
}
