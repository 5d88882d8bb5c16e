//! Float activations, and the operations that take them row by row.

use std::ops::Range;

use super::handle::Cpu;
use super::math::{mean, mean_square, sigmoid, squash};
use super::matrix::Matrix;
use super::pool::Disjoint;
use super::simd::{LANES, kernel};
use crate::aligned::Aligned;
use crate::error::{check_index, check_shape};
use crate::format::BLOCK;
use crate::operand::Int8Block;
use crate::row_ops::{RowsShape, check_gates, check_heads, check_joined};
use crate::{Encoding, Input, Norm, Operand, Result, Squash};

/// Rows of activations. Each is padded with zeros to whole blocks, so that no kernel needs a tail
/// loop.
#[derive(Default)]
pub struct Rows {
    pub(super) count: usize,
    pub(super) width: usize,
    values: Aligned<f32>,
}

impl Rows {
    pub(super) fn stride(&self) -> usize {
        self.width.next_multiple_of(BLOCK)
    }

    pub(super) fn shape(&self) -> RowsShape {
        RowsShape { count: self.count, width: self.width }
    }

    /// Gives the rows a new shape, zeroes the padding, and leaves the rest unspecified.
    pub(super) fn reshape(&mut self, count: usize, width: usize) {
        (self.count, self.width) = (count, width);
        self.values.resize(count * self.stride());
        for row in 0..count {
            self.padded_mut(row)[width..].fill(0.0);
        }
    }

    pub(super) fn values_mut(&mut self) -> &mut [f32] {
        &mut self.values
    }

    pub(super) fn padded(&self, row: usize) -> &[f32] {
        &self.values[row * self.stride()..][..self.stride()]
    }

    fn padded_mut(&mut self, row: usize) -> &mut [f32] {
        let stride = self.stride();
        &mut self.values[row * stride..][..stride]
    }

    pub(super) fn row(&self, row: usize) -> &[f32] {
        &self.padded(row)[..self.width]
    }

    pub(super) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let width = self.width;
        &mut self.padded_mut(row)[..width]
    }

    /// Calls `body` with each row's index and values, in parallel.
    pub(super) fn update(&mut self, cpu: &Cpu, body: impl Fn(usize, &mut [f32]) + Sync) {
        let (count, width, stride) = (self.count, self.width, self.stride());
        let values = Disjoint::new(self.values_mut());
        cpu.pool.run(count, |rows| {
            // SAFETY: each row belongs to one task.
            rows.for_each(|row| body(row, unsafe { values.slice(row * stride, width) }));
        });
    }
}

pub(super) fn embed(table: &Matrix, inputs: &[Input], scale: f32, out: &mut Rows) -> Result<()> {
    out.reshape(inputs.len(), table.shape.columns);
    for (row, input) in inputs.iter().enumerate() {
        let out = out.row_mut(row);
        match *input {
            Input::Token(token) => {
                check_index("embed", "token", token as usize, table.shape.rows)?;
                table.read_row(token as usize, out);
            }
            Input::Embedding(values) => {
                check_shape("embed", "width", table.shape.columns, values.len())?;
                out.copy_from_slice(values);
            }
        }
        out.iter_mut().for_each(|value| *value *= scale);
    }
    Ok(())
}

pub(super) fn select(rows: &Rows, wanted: &[usize], out: &mut Rows) -> Result<()> {
    out.reshape(wanted.len(), rows.width);
    for (to, &from) in wanted.iter().enumerate() {
        check_index("select", "row", from, rows.count)?;
        out.row_mut(to).copy_from_slice(rows.row(from));
    }
    Ok(())
}

kernel! {
    fn normalize(simd, row: &[f32], weight: &[f32], norm: Norm, out: &mut [f32]) {
        out.copy_from_slice(row);
        if norm.weights_first {
            out.iter_mut().zip(weight).for_each(|(value, weight)| *value *= weight);
        }
        let scale = 1.0 / (mean_square(simd, out) + norm.epsilon).sqrt();
        for (value, &weight) in out.iter_mut().zip(weight) {
            *value = *value * scale * if norm.weights_first { 1.0 } else { weight };
        }
    }
}

pub(super) fn rms_norm(
    cpu: &Cpu,
    rows: &Rows,
    weight: &[f32],
    norm: Norm,
    out: &mut Rows,
) -> Result<()> {
    check_shape("rms_norm", "width", weight.len(), rows.width)?;
    out.reshape(rows.count, rows.width);
    out.update(cpu, |row, out| normalize(cpu.isa, rows.row(row), weight, norm, out));
    Ok(())
}

kernel! {
    fn standardize(simd, row: &[f32], weights: &[Vec<f32>; 2], epsilon: f32, out: &mut [f32]) {
        let mean = mean(simd, row);
        out.iter_mut().zip(row).for_each(|(out, value)| *out = value - mean);
        let scale = 1.0 / (mean_square(simd, out) + epsilon).sqrt();
        for ((value, weight), bias) in out.iter_mut().zip(&weights[0]).zip(&weights[1]) {
            *value = *value * scale * weight + bias;
        }
    }
}

pub(super) fn layer_norm(
    cpu: &Cpu,
    rows: &Rows,
    weights: &[Vec<f32>; 2],
    epsilon: f32,
    out: &mut Rows,
) -> Result<()> {
    weights.iter().try_for_each(|it| check_shape("layer_norm", "width", it.len(), rows.width))?;
    out.reshape(rows.count, rows.width);
    out.update(cpu, |row, out| standardize(cpu.isa, rows.row(row), weights, epsilon, out));
    Ok(())
}

pub(super) fn norm_heads(
    cpu: &Cpu,
    rows: &mut Rows,
    columns: Range<usize>,
    head_width: usize,
    weight: &[f32],
    epsilon: f32,
) -> Result<()> {
    check_heads(&columns, head_width, weight.len(), rows.width)?;
    rows.update(cpu, |_, row| {
        let columns = &mut row[columns.clone()];
        let before = columns.to_vec();
        let heads = before.chunks(head_width).zip(weight.chunks(head_width).cycle());
        for ((head, weight), out) in heads.zip(columns.chunks_mut(head_width)) {
            normalize(cpu.isa, head, weight, Norm::new(epsilon), out);
        }
    });
    Ok(())
}

pub(super) fn join_heads(cpu: &Cpu, sides: [&Rows; 2], heads: usize, out: &mut Rows) -> Result<()> {
    check_joined(sides.map(Rows::shape), heads)?;
    let [first, second] = sides.map(|side| side.width / heads);
    out.reshape(sides[0].count, heads * (first + second));
    out.update(cpu, |row, out| {
        for (head, out) in out.chunks_mut(first + second).enumerate() {
            out[..first].copy_from_slice(&sides[0].row(row)[head * first..][..first]);
            out[first..].copy_from_slice(&sides[1].row(row)[head * second..][..second]);
        }
    });
    Ok(())
}

kernel! {
    fn modulate_row(simd, row: &mut [f32], gates: &[f32], kind: Squash) {
        for (values, gates) in row.chunks_mut(LANES).zip(gates.as_chunks().0) {
            values.iter_mut().zip(squash(simd, gates, kind)).for_each(|(value, by)| *value *= by);
        }
    }
}

pub(super) fn modulate(cpu: &Cpu, rows: &mut Rows, gates: &Rows, kind: Squash) -> Result<()> {
    check_gates(rows.shape(), gates.shape())?;
    rows.update(cpu, |row, values| match *gates.row(row) {
        [gate] => {
            let mut factor = [gate];
            match kind {
                Squash::Sigmoid => factor = [sigmoid(gate)],
                Squash::Silu => factor = [sigmoid(gate) * gate],
                _ => squash_row(cpu.isa, &mut factor, 1.0, kind, 1.0),
            }
            let [factor] = factor;
            values.iter_mut().for_each(|value| *value *= factor);
        }
        _ => modulate_row(cpu.isa, values, gates.padded(row), kind),
    });
    Ok(())
}

kernel! {
    fn squash_row(simd, row: &mut [f32], inner: f32, kind: Squash, outer: f32) {
        let (whole, rest) = row.as_chunks_mut();
        let mut last = [0.0; LANES];
        last[..rest.len()].copy_from_slice(rest);
        for values in whole.iter_mut().chain([&mut last]) {
            let squashed = squash(simd, &values.map(|value| value * inner), kind);
            *values = simd.store(simd.mul(simd.load(&squashed), simd.splat(outer)));
        }
        rest.copy_from_slice(&last[..rest.len()]);
    }
}

pub(super) fn squash_rows(cpu: &Cpu, rows: &mut Rows, inner: f32, kind: Squash, outer: f32) {
    rows.update(cpu, |_, row| squash_row(cpu.isa, row, inner, kind, outer));
}

pub(super) fn add(cpu: &Cpu, residual: &mut Rows, update: &Rows, scale: f32) -> Result<()> {
    check_shape("add", "rows", residual.count, update.count)?;
    check_shape("add", "width", residual.width, update.width)?;
    residual.update(cpu, |row, out| {
        out.iter_mut().zip(update.row(row)).for_each(|(out, value)| *out += scale * value);
    });
    Ok(())
}

/// An operand whose blocks the tasks of one loop fill.
pub(super) enum OperandWriter<'a> {
    F32(Disjoint<'a, [f32; BLOCK]>),
    Int8(Disjoint<'a, Int8Block>),
}

impl<'a> OperandWriter<'a> {
    pub fn new(operand: &'a mut Operand) -> Self {
        match operand.encoding {
            Encoding::F32 => Self::F32(Disjoint::new(&mut operand.floats)),
            Encoding::Int8 => Self::Int8(Disjoint::new(&mut operand.integers)),
        }
    }

    /// # Safety
    /// No other task may write block `index`.
    #[inline(always)]
    pub unsafe fn write(&self, index: usize, values: &[f32; BLOCK]) {
        match self {
            Self::F32(blocks) => unsafe { blocks.slice(index, 1)[0] = *values },
            Self::Int8(blocks) => unsafe {
                blocks.slice(index, 1)[0] = Int8Block::quantize(values)
            },
        }
    }
}

kernel! {
    fn encode_row(_simd, values: &[f32], row: usize, out: &OperandWriter) {
        let (whole, rest) = values.as_chunks();
        let mut last = [0.0; BLOCK];
        last[..rest.len()].copy_from_slice(rest);
        let blocks = values.len().div_ceil(BLOCK);
        for index in 0..blocks {
            // SAFETY: `encode` gives each row to one task.
            unsafe { out.write(row * blocks + index, whole.get(index).unwrap_or(&last)) };
        }
    }
}

/// Encodes rows for a product. Each of a row's `heads` becomes a row of `out`.
pub(super) fn encode(cpu: &Cpu, rows: &Rows, heads: usize, encoding: Encoding, out: &mut Operand) {
    let width = rows.width / heads;
    out.reshape(encoding, rows.count * heads, width);
    let out = OperandWriter::new(out);
    cpu.pool.run(rows.count * heads, |range| {
        for row in range {
            encode_row(cpu.isa, &rows.row(row / heads)[row % heads * width..][..width], row, &out);
        }
    });
}
