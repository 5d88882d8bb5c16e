//! The matrix product, one strip of 32 outputs at a time.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use super::affine;
use super::blocks::{Bf16Block, for_format};
use super::handle::Cpu;
use super::isa::Isa;
use super::matrix::Matrix;
use super::multiply::{BlockWeights, Input, Multiply};
use super::pool::Disjoint;
use super::prefetch::{Prefetch, single_distance};
use super::rows::Rows;
use super::simd::{LANES, Simd, kernel};
use crate::aligned::Aligned;
use crate::format::BLOCK;
use crate::{Operand, Result, WeightFormat};

/// Up to this many rows, a product's time is that of reading its weights. That is fastest one panel
/// after the other, prefetched just ahead. With more rows, the next strip is prefetched while this
/// one is multiplied.
const FEW_ROWS: usize = 2;

/// One row's outputs for one strip.
pub(super) type Strip = [[f32; LANES]; 2];

/// The weights of one strip.
#[derive(Clone, Copy)]
pub(super) struct StripWeights<'a> {
    matrix: &'a Matrix,
    index: usize,
}

impl<'a> StripWeights<'a> {
    #[inline(always)]
    pub fn new(matrix: &'a Matrix, index: usize) -> Self {
        Self { matrix, index }
    }
}

/// Multiplies `P` panels by `R` rows, with all sums in registers.
#[inline(always)]
fn tile<S: Simd, B: Multiply, const P: usize, const R: usize>(
    simd: S,
    matrix: &Matrix,
    first_panel: usize,
    input: &Operand,
    rows: &[u32],
    out: &mut [Strip],
    ahead: &mut Prefetch,
) {
    let blocks = input.blocks_per_row();
    let panels: [_; P] = std::array::from_fn(|p| matrix.panel::<B>(first_panel + p));
    let (headers, panels) = (panels.map(|panel| panel.0), panels.map(|panel| &panel.1[..blocks]));
    let mut tables = [B::tables(simd, None); P];
    for panel in 0..P {
        tables[panel] = B::tables(simd, headers[panel]);
    }
    let rows: [&[B::Input]; R] = std::array::from_fn(|r| B::Input::row(input, rows[r] as usize));
    let mut sums = [[simd.splat(0.0); R]; P];
    if const { R > 2 && B::Input::IS_INTEGER } {
        simd.keep_in_memory(&mut sums);
    }
    for block in 0..blocks {
        // SAFETY: every panel and row was cut to `blocks` elements above.
        let weights = panels.map(|panel| unsafe { panel.get_unchecked(block) });
        let values = rows.map(|row| unsafe { row.get_unchecked(block) });
        ahead.step();
        B::accumulate(
            simd,
            BlockWeights { index: block, weights, tables: &mut tables },
            values,
            &mut sums,
        );
    }
    for panel in 0..P {
        if let Some(header) = headers[panel] {
            let scales =
                simd.load(&header.scales.map(|bits| f32::from_bits(u32::from(bits) << 16)));
            for row in 0..R {
                sums[panel][row] = simd.mul(sums[panel][row], scales);
            }
        }
        for row in 0..R {
            out[row][(first_panel + panel) % 2] = simd.store(sums[panel][row]);
        }
    }
}

/// Multiplies `P` panels by all rows. The panels stay in the L1 cache while the rows pass by.
#[inline(always)]
fn panels<S: Simd, B: Multiply, const P: usize>(
    simd: S,
    matrix: &Matrix,
    first: usize,
    input: &Operand,
    rows: &[u32],
    out: &mut [Strip],
    ahead: &mut Prefetch,
) {
    for (rows, out) in rows.chunks(S::TILE_ROWS).zip(out.chunks_mut(S::TILE_ROWS)) {
        match rows.len() {
            6 if S::WIDE => tile::<S, B, P, 6>(simd, matrix, first, input, rows, out, ahead),
            5 if S::WIDE => tile::<S, B, P, 5>(simd, matrix, first, input, rows, out, ahead),
            4 => tile::<S, B, P, 4>(simd, matrix, first, input, rows, out, ahead),
            3 => tile::<S, B, P, 3>(simd, matrix, first, input, rows, out, ahead),
            2 => tile::<S, B, P, 2>(simd, matrix, first, input, rows, out, ahead),
            _ => tile::<S, B, P, 1>(simd, matrix, first, input, rows, out, ahead),
        }
    }
}

#[inline(always)]
fn strip_as<S: Simd, B: Multiply>(
    simd: S,
    strip: StripWeights,
    next: StripWeights,
    input: &Operand,
    rows: &[u32],
    out: &mut [Strip],
) {
    let StripWeights { matrix, index: strip } = strip;
    let is_paired = S::WIDE && rows.len() > FEW_ROWS;
    let passes = rows.len().div_ceil(S::TILE_ROWS) * if is_paired { 1 } else { 2 };
    let steps = passes * input.blocks_per_row();
    let (own, next) = (matrix.strip_bytes(strip), next.matrix.strip_bytes(next.index));
    let mut ahead = if rows.len() > FEW_ROWS {
        Prefetch::spread(next, steps)
    } else {
        Prefetch::ahead_of(own, next, single_distance(), own.len().div_ceil(steps.max(1)))
    };
    if is_paired {
        panels::<S, B, 2>(simd, matrix, 2 * strip, input, rows, out, &mut ahead);
    } else {
        for panel in 2 * strip..2 * strip + 2 {
            panels::<S, B, 1>(simd, matrix, panel, input, rows, out, &mut ahead);
        }
    }
}

kernel! {
    /// Multiplies a strip of any format that is not affine.
    fn multiply_blocks(
        simd,
        strip: StripWeights,
        next: StripWeights,
        input: &Operand,
        rows: &[u32],
        out: &mut [Strip],
    ) {
        for_format!(
            strip.matrix.shape.format,
            strip_as::<_, Bf16Block>(simd, strip, next, input, rows, out),
            _ => (),
            strip_as::<_, B>(simd, strip, next, input, rows, out)
        );
    }
}

/// Sets `out[i]` to the product of `strip` with row `rows[i]` of `input`. `next` is the strip that
/// will likely follow on this thread.
pub(super) fn multiply_strip(
    isa: Isa,
    strip: StripWeights,
    next: StripWeights,
    input: &Operand,
    rows: &[u32],
    out: &mut [Strip],
) {
    if let WeightFormat::Affine(format) = strip.matrix.shape.format {
        let [strip, next] = [strip, next].map(|it| it.matrix.strip_bytes(it.index));
        affine::multiply_strip(isa, format, strip, next, input, rows, out);
    } else {
        multiply_blocks(isa, strip, next, input, rows, out);
    }
    if let Some(bias) = strip.matrix.bias.get(strip.index) {
        for outputs in &mut out[..rows.len()] {
            outputs.as_flattened_mut().iter_mut().zip(bias).for_each(|(out, bias)| *out += bias);
        }
    }
}

pub(super) fn product(cpu: &Cpu, matrix: &Matrix, input: &Operand, out: &mut Rows) -> Result<()> {
    by_head(cpu, matrix, 1, matrix.shape.rows, input, out)
}

/// Multiplies each head by its own `outputs` rows of the matrix. `input` has a row for each head of
/// each row of `out`.
pub(super) fn by_head(
    cpu: &Cpu,
    matrix: &Matrix,
    heads: usize,
    outputs: usize,
    input: &Operand,
    out: &mut Rows,
) -> Result<()> {
    matrix.shape.check_input("product", input.encoding, input.width)?;
    let (count, head_strips) = (input.rows / heads, outputs.div_ceil(BLOCK));
    let rows_of = |head| (head as u32..input.rows as u32).step_by(heads);
    let rows: Vec<u32> = (0..heads).flat_map(rows_of).collect();
    out.reshape(count, heads * outputs);
    let stride = out.stride();
    let out = Disjoint::new(out.values_mut());
    cpu.pool.run(matrix.strips(), |strips| {
        let mut results = Aligned::<Strip>::zeros(count);
        for strip in strips {
            let (head, first) = (strip / head_strips, strip % head_strips * BLOCK);
            let rows = &rows[head * count..][..count];
            let next = StripWeights::new(matrix, (strip + 1) % matrix.strips());
            multiply_strip(
                cpu.isa,
                StripWeights::new(matrix, strip),
                next,
                input,
                rows,
                &mut results,
            );
            let columns = BLOCK.min(outputs - first);
            for (row, result) in results.iter().enumerate() {
                // SAFETY: each strip's columns belong to one task.
                let out = unsafe { out.slice(row * stride + head * outputs + first, columns) };
                out.copy_from_slice(&result.as_flattened()[..columns]);
            }
        }
    });
    Ok(())
}
