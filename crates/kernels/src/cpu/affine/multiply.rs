//! The product of a strip of an affine format.
//!
//! Spans are added in order. With `dot` as the exact product of a span's levels and activations,
//! `total` as the sum of those activations and `step` as their scale, a span adds
//! `dot × (scale × step)`, or `(dot × scale + offset × total) × step` in a format with offsets.
//!
//! One row is multiplied as the weights stream by. For more rows, a chunk of the strip is unpacked
//! once into the L1 cache, and all tiles read it there. Both ways do the same arithmetic.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use std::cell::RefCell;

use super::unpack::Unpacked;
use crate::affine::{Layout, Levels, for_affine};
use crate::cpu::isa::Isa;
use crate::cpu::multiply::{Tile, add_scaled};
use crate::cpu::prefetch::{Prefetch, READ_AHEAD_BYTES};
use crate::cpu::simd::{LANES, Simd, kernel};
use crate::format::BLOCK;
use crate::operand::Int8Block;
use crate::{Affine, Operand};

/// The blocks of both panels that are unpacked at a time. They take at most 24 kB.
const CHUNK_BLOCKS: usize = 16;

type Strip = [[f32; LANES]; 2];

thread_local! {
    static UNPACKED: RefCell<Vec<[Unpacked; 2]>> =
        RefCell::new((0..CHUNK_BLOCKS).map(|_| [Unpacked::ZERO; 2]).collect());
}

/// Some consecutive blocks of a strip, unpacked.
#[derive(Clone, Copy)]
struct Chunk<'a> {
    format: Affine,
    first_block: usize,
    blocks: &'a [[Unpacked; 2]],
}

/// Returns the amount by which a format's unpacked levels are too large.
#[inline(always)]
fn zero_point(layout: Layout) -> i32 {
    if matches!(layout.levels, Levels::Centered) { 1 << (layout.bits - 1) } else { 0 }
}

/// Adds the products of one span of a block to a tile of `P` panels by `R` rows.
#[inline(always)]
fn add_span<S: Simd, const FORMAT: usize, const P: usize, const R: usize>(
    simd: S,
    weights: [&Unpacked; P],
    span: usize,
    zero_point: i32,
    rows: [&Int8Block; R],
    sums: &mut Tile<S, P, R>,
) {
    let layout = const { Affine::ALL[FORMAT].layout() };
    let (mut totals, mut starts) = ([0; R], [0; R]);
    for row in 0..R {
        totals[row] = match span {
            _ if layout.span == BLOCK => rows[row].sum,
            0 => rows[row].first_half_sum,
            _ => rows[row].sum - rows[row].first_half_sum,
        };
        starts[row] = if layout.has_offsets() { 0 } else { -zero_point * totals[row] };
    }
    let mut levels = [&weights[0].levels; P];
    for panel in 1..P {
        levels[panel] = &weights[panel].levels;
    }
    let dots = if const { matches!(Affine::ALL[FORMAT].layout().levels, Levels::Table(_)) } {
        simd.dot_q8(levels, rows)
    } else {
        simd.dot_span::<FORMAT, P, R>(levels, span, starts, rows)
    };
    for panel in 0..P {
        let scales = simd.load(&weights[panel].scales[span]);
        if const { !Affine::ALL[FORMAT].layout().has_offsets() } {
            add_scaled(simd, dots[panel], scales, rows, &mut sums[panel]);
            continue;
        }
        let offsets = simd.load(&weights[panel].offsets[span]);
        for row in 0..R {
            let total = simd.to_floats(simd.words(totals[row].cast_unsigned()));
            let steps = simd.fma(offsets, total, simd.mul(dots[panel][row], scales));
            sums[panel][row] = simd.fma(steps, simd.splat(rows[row].scale), sums[panel][row]);
        }
    }
}

#[inline(always)]
fn one_row_as<S: Simd, const FORMAT: usize>(
    simd: S,
    strip: &[u8],
    row: &[Int8Block],
    out: &mut Strip,
) {
    let layout = const { Affine::ALL[FORMAT].layout() };
    // A constant step lets the compiler unroll the prefetches.
    let ahead = Prefetch::spread(&strip[..LANES * layout.bytes()], layout.columns / BLOCK);
    let (mut ahead, mut block) = (ahead.skip(READ_AHEAD_BYTES), Unpacked::ZERO);
    for (panel, out) in strip.chunks_exact(strip.len() / 2).zip(out) {
        let (mut sums, zero_point) = ([[simd.splat(0.0)]], zero_point(layout));
        for (index, values) in row.iter().enumerate() {
            ahead.step();
            block.set::<S, FORMAT>(simd, panel, index);
            add_span::<S, FORMAT, 1, 1>(simd, [&block], 0, zero_point, [values], &mut sums);
            if layout.span < BLOCK {
                add_span::<S, FORMAT, 1, 1>(simd, [&block], 1, zero_point, [values], &mut sums);
            }
        }
        *out = simd.store(sums[0][0]);
    }
}

kernel! {
    fn one_row(simd, format: Affine, strip: &[u8], row: &[Int8Block], out: &mut Strip) {
        for_affine!(format, FORMAT => one_row_as::<_, { FORMAT as usize }>(simd, strip, row, out));
    }
}

kernel! {
    fn unpack_chunk(
        simd,
        format: Affine,
        strip: &[u8],
        first_block: usize,
        out: &mut [[Unpacked; 2]],
        ahead: &mut Prefetch,
    ) {
        for (half, panel) in strip.chunks_exact(strip.len() / 2).enumerate() {
            for_affine!(format, FORMAT => for (index, out) in (first_block..).zip(&mut *out) {
                ahead.step();
                out[half].set::<_, { FORMAT as usize }>(simd, panel, index);
            });
        }
    }
}

/// Adds a chunk's products to the outputs of `P` panels and `R` rows, with all sums in registers.
#[inline(always)]
fn tile<S: Simd, const FORMAT: usize, const P: usize, const R: usize>(
    simd: S,
    chunk: Chunk,
    first_panel: usize,
    input: &Operand,
    rows: &[u32],
    out: &mut [Strip],
    ahead: &mut Prefetch,
) {
    let Chunk { format, first_block, blocks } = chunk;
    let zero_point = zero_point(format.layout());
    let rows: [&[Int8Block]; R] = std::array::from_fn(|row| {
        &input.integer_row(rows[row] as usize)[first_block..][..blocks.len()]
    });
    let mut sums = [[simd.splat(0.0); R]; P];
    for panel in 0..P {
        for row in 0..R {
            sums[panel][row] = simd.load(&out[row][first_panel + panel]);
        }
    }
    for (index, both) in blocks.iter().enumerate() {
        let weights: [_; P] = std::array::from_fn(|panel| &both[(first_panel + panel) % 2]);
        // SAFETY: every row was cut to the chunk's length above.
        let values = rows.map(|row| unsafe { row.get_unchecked(index) });
        ahead.step();
        for span in 0..const { BLOCK / Affine::ALL[FORMAT].layout().span } {
            add_span::<S, FORMAT, P, R>(simd, weights, span, zero_point, values, &mut sums);
        }
    }
    for panel in 0..P {
        for row in 0..R {
            out[row][first_panel + panel] = simd.store(sums[panel][row]);
        }
    }
}

#[inline(always)]
fn tiles<S: Simd, const FORMAT: usize>(
    simd: S,
    chunk: Chunk,
    input: &Operand,
    rows: &[u32],
    out: &mut [Strip],
    ahead: &mut Prefetch,
) {
    for (rows, out) in rows.chunks(S::TILE_ROWS).zip(out.chunks_mut(S::TILE_ROWS)) {
        if const { S::WIDE } {
            match rows.len() {
                6 => tile::<S, FORMAT, 2, 6>(simd, chunk, 0, input, rows, out, ahead),
                5 => tile::<S, FORMAT, 2, 5>(simd, chunk, 0, input, rows, out, ahead),
                4 => tile::<S, FORMAT, 2, 4>(simd, chunk, 0, input, rows, out, ahead),
                3 => tile::<S, FORMAT, 2, 3>(simd, chunk, 0, input, rows, out, ahead),
                2 => tile::<S, FORMAT, 2, 2>(simd, chunk, 0, input, rows, out, ahead),
                _ => tile::<S, FORMAT, 2, 1>(simd, chunk, 0, input, rows, out, ahead),
            }
        } else {
            for panel in 0..2 {
                match rows.len() {
                    4 => tile::<S, FORMAT, 1, 4>(simd, chunk, panel, input, rows, out, ahead),
                    3 => tile::<S, FORMAT, 1, 3>(simd, chunk, panel, input, rows, out, ahead),
                    2 => tile::<S, FORMAT, 1, 2>(simd, chunk, panel, input, rows, out, ahead),
                    _ => tile::<S, FORMAT, 1, 1>(simd, chunk, panel, input, rows, out, ahead),
                }
            }
        }
    }
}

kernel! {
    /// Adds a chunk's products with all rows to `out`.
    fn multiply_chunk(
        simd,
        chunk: Chunk,
        input: &Operand,
        rows: &[u32],
        out: &mut [Strip],
        ahead: &mut Prefetch,
    ) {
        // Once unpacked, formats with the same spans and kind of levels differ only in the width of
        // their codes. They share the tiles of the widest.
        macro_rules! tiles_of {
            ($widest:ident) => {
                tiles::<_, { Affine::$widest as usize }>(simd, chunk, input, rows, out, ahead)
            };
        }
        match chunk.format {
            Affine::Q4_1 | Affine::Q5_1 | Affine::Q4K | Affine::Q5K => tiles_of!(Q5K),
            Affine::Q5_0 => tiles_of!(Q5_0),
            Affine::Q2K => tiles_of!(Q2K),
            Affine::Q3K | Affine::Q6K => tiles_of!(Q6K),
            Affine::Iq4Nl | Affine::Iq4Xs => tiles_of!(Iq4Xs),
        }
    }
}

kernel! {
    /// Returns how many tiles cover a strip for this many rows.
    fn count_tiles(_simd, rows: usize) -> usize {
        rows.div_ceil(S::TILE_ROWS) * if S::WIDE { 1 } else { 2 }
    }
}

/// Sets `out[i]` to the product of `strip` with row `rows[i]` of `input`, and prefetches `next`.
pub(in crate::cpu) fn multiply_strip(
    isa: Isa,
    format: Affine,
    strip: &[u8],
    next: &[u8],
    input: &Operand,
    rows: &[u32],
    out: &mut [Strip],
) {
    if let ([row], false) = (rows, strip.is_empty()) {
        return one_row(isa, format, strip, input.integer_row(*row as usize), &mut out[0]);
    }
    let blocks = input.blocks_per_row();
    let mut ahead = Prefetch::spread(next, (2 + count_tiles(isa, rows.len())) * blocks);
    out[..rows.len()].fill(Strip::default());
    UNPACKED.with_borrow_mut(|unpacked| {
        for first_block in (0..blocks).step_by(CHUNK_BLOCKS) {
            let blocks = &mut unpacked[..CHUNK_BLOCKS.min(blocks - first_block)];
            unpack_chunk(isa, format, strip, first_block, blocks, &mut ahead);
            let chunk = Chunk { format, first_block, blocks };
            multiply_chunk(isa, chunk, input, rows, out, &mut ahead);
        }
    });
}
