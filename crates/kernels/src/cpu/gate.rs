//! The two ends of an expert layer on a track: choosing experts, and taking in their sums.

use bytemuck::Zeroable;

use super::handle::Cpu;
use super::math::{mean_square, sigmoid, softplus};
use super::pool::Disjoint;
use super::rows::Rows;
use super::sample::keep_largest;
use super::simd::kernel;
use crate::combine::MAX_STEP_EXPONENT;
use crate::error::check_shape;
use crate::{GateTerms, Gating, Pair, Result, Routes, Scores, Sums};

/// This keeps the sum of the weights above zero, since sigmoids may all be zero.
const LEAST_TOTAL: f32 = 1e-20;

kernel! {
    fn step_exponent(simd, residual: &Rows, row: usize, share: f32) -> i8 {
        let step = mean_square(simd, residual.row(row)).sqrt() * share;
        libm::ilogbf(step).clamp(-MAX_STEP_EXPONENT, MAX_STEP_EXPONENT) as i8
    }
}

/// Keeps only the experts of the best groups in `ranked`.
fn keep_groups(ranked: &mut Vec<(u32, f32)>, gating: &Gating) {
    let size = ranked.len() / gating.groups;
    let best_two = |group: &[(u32, f32)]| {
        let mut group = group.to_vec();
        keep_largest(&mut group, 2);
        group.iter().map(|(_, score)| score).sum()
    };
    let mut groups = (0..).zip(ranked.chunks(size).map(best_two)).collect();
    keep_largest(&mut groups, gating.kept_groups);
    ranked.retain(|(expert, _)| groups.iter().any(|(group, _)| *group == expert / size as u32));
}

/// Returns an expert's score. A softmax's is relative to that of the logit `best`.
fn score(gating: &Gating, logit: f32, best: f32) -> f32 {
    let capped = |logit: f32| gating.logit_cap.map_or(logit, |cap| cap * libm::tanhf(logit / cap));
    match gating.scores {
        Scores::Softmax => libm::expf(capped(logit) - capped(best)),
        Scores::Sigmoid => sigmoid(capped(logit)),
        Scores::RootOfSoftplus => softplus(capped(logit)).sqrt(),
    }
}

/// Leaves one row's experts in `ranked`.
fn choose(logits: &[f32], gating: &Gating, bias: Option<&Vec<f32>>, ranked: &mut Vec<(u32, f32)>) {
    let choice_score = |(expert, &logit): (u32, &f32)| match gating.scores {
        Scores::Softmax => (expert, logit),
        _ => (expert, score(gating, logit, 0.0) + bias.map_or(0.0, |bias| bias[expert as usize])),
    };
    ranked.extend((0..).zip(logits).map(choice_score));
    if gating.kept_groups < gating.groups {
        keep_groups(ranked, gating);
    }
    keep_largest(ranked, gating.top_k);
}

/// Gives the experts in `ranked` their weights.
fn weigh(logits: &[f32], gating: &Gating, scales: Option<&Vec<f32>>, ranked: &mut [(u32, f32)]) {
    let best = logits[ranked[0].0 as usize];
    let score = |logit: f32| score(gating, logit, best);
    ranked.iter_mut().for_each(|(expert, weight)| *weight = score(logits[*expert as usize]));
    let total = match (gating.renormalizes, gating.scores) {
        (true, _) => ranked.iter().map(|(_, weight)| weight).sum::<f32>() + LEAST_TOTAL,
        (false, Scores::Softmax) => logits.iter().copied().map(score).sum(),
        (false, _) => 1.0,
    };
    for (expert, weight) in ranked {
        *weight = *weight / total * gating.scale * scales.map_or(1.0, |it| it[*expert as usize]);
    }
}

pub(super) fn gate(
    cpu: &Cpu,
    logits: &Rows,
    gating: Gating,
    terms: GateTerms<Cpu>,
    residual: &Rows,
    step_share: f32,
    out: &mut Routes,
) -> Result<()> {
    let lengths = [terms.choice_bias, terms.weight_scales].map(|it| it.map(Vec::len));
    gating.check(logits.shape(), residual.count, lengths, terms.chosen.map(Rows::shape))?;
    let last_expert = logits.width as u32 - 1;
    let top_k = gating.top_k;
    out.step_exponents.resize(logits.count, 0);
    out.pairs.resize(logits.count * top_k, Pair::zeroed());
    let (exponents, pairs) =
        (Disjoint::new(&mut out.step_exponents), Disjoint::new(&mut out.pairs));
    cpu.pool.run(logits.count, |rows| {
        let mut ranked = Vec::with_capacity(logits.width);
        for row in rows {
            ranked.clear();
            match terms.chosen.map(|chosen| chosen.row(row).iter()) {
                Some(chosen) => {
                    ranked.extend(chosen.map(|&it| ((it as u32).min(last_expert), 0.0)))
                }
                None => choose(logits.row(row), &gating, terms.choice_bias, &mut ranked),
            }
            weigh(logits.row(row), &gating, terms.weight_scales, &mut ranked);
            // SAFETY: each row belongs to one task.
            let (exponent, pairs) =
                unsafe { (exponents.slice(row, 1), pairs.slice(row * top_k, top_k)) };
            exponent[0] = step_exponent(cpu.isa, residual, row, step_share);
            for (pair, &(expert, weight)) in pairs.iter_mut().zip(&ranked) {
                *pair = Pair { row: row as u32, expert, weight };
            }
        }
    });
    Ok(())
}

pub(super) fn combine(
    cpu: &Cpu,
    residual: &mut Rows,
    sums: &Sums,
    routes: &Routes,
    scale: f32,
) -> Result<()> {
    let rows: Vec<_> = sums.rows().collect();
    check_shape("combine", "rows", residual.count, rows.len())?;
    check_shape("combine", "steps", residual.count, routes.step_exponents.len())?;
    check_shape("combine", "width", residual.width, sums.width)?;
    residual.update(cpu, |row, out| match rows[row] {
        Some(steps) => {
            let step = libm::ldexpf(scale, routes.step_exponents[row].into());
            out.iter_mut().zip(steps).for_each(|(out, &steps)| *out += steps as f32 * step);
        }
        None => out.fill(f32::NAN),
    });
    Ok(())
}

pub(super) fn add_sums(total: &mut Sums, part: &Sums) -> Result<()> {
    check_shape("add_sums", "rows", total.faulty.len(), part.faulty.len())?;
    check_shape("add_sums", "width", total.width, part.width)?;
    total.faulty.iter_mut().zip(&part.faulty).for_each(|(total, part)| *total |= part);
    // An expert node may have sent any number, which must not cause a panic.
    total.values.iter_mut().zip(&part.values).for_each(|(sum, it)| *sum = sum.wrapping_add(*it));
    Ok(())
}
