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

use super::unpack::{SuperBlock, Unpacked, is_wide, zero_point};
use crate::affine::{Layout, for_affine};
use crate::cpu::isa::Isa;
use crate::cpu::multiply::{Tile, add_scaled};
use crate::cpu::prefetch::{Prefetch, paired_distance, single_distance};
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
    zero_point: i32,
    first_block: usize,
    blocks: &'a [[Unpacked; 2]],
}

/// What is left of a layout once it is unpacked. Formats that agree on it share their tiles.
#[derive(Clone, Copy)]
struct Arithmetic {
    span: usize,
    has_offsets: bool,
    /// The groups of a span over which pairs of products can be summed in 16 bits. It is zero for
    /// levels that stay signed.
    run: usize,
}

impl Arithmetic {
    const fn of(layout: Layout) -> Self {
        let [low, high] = layout.level_range();
        let mut run = if is_wide(layout) { 0 } else { layout.span / 4 };
        while run as i32 * 2 * (high - low) * i8::MAX as i32 > i16::MAX as i32 {
            run /= 2;
        }
        Self { span: layout.span, has_offsets: layout.has_offsets(), run }
    }
}

/// An [`Arithmetic`] that is known when the code is compiled.
struct Fixed<const SPAN: usize, const HAS_OFFSETS: bool, const RUN: usize>;

trait AddSpan {
    const SPANS: usize;

    /// Adds the products of one span of a block to a tile of `P` panels by `R` rows.
    fn add_span<S: Simd, const P: usize, const R: usize>(
        simd: S,
        weights: [&Unpacked; P],
        span: usize,
        zero_point: i32,
        rows: [&Int8Block; R],
        sums: &mut Tile<S, P, R>,
    );
}

impl<const SPAN: usize, const HAS_OFFSETS: bool, const RUN: usize> AddSpan
    for Fixed<SPAN, HAS_OFFSETS, RUN>
{
    const SPANS: usize = BLOCK / SPAN;

    #[inline(always)]
    fn add_span<S: Simd, const P: usize, const R: usize>(
        simd: S,
        weights: [&Unpacked; P],
        span: usize,
        zero_point: i32,
        rows: [&Int8Block; R],
        sums: &mut Tile<S, P, R>,
    ) {
        let mut levels = [&weights[0].levels; P];
        for panel in 1..P {
            levels[panel] = &weights[panel].levels;
        }
        let dots = if const { RUN == 0 } {
            simd.dot_q8(levels, rows)
        } else {
            let zero_point = if HAS_OFFSETS { None } else { Some(zero_point) };
            simd.dot_span::<SPAN, RUN, P, R>(levels, span, zero_point, rows)
        };
        for panel in 0..P {
            let scales = simd.load(&weights[panel].scales[span]);
            if const { !HAS_OFFSETS } {
                add_scaled(simd, dots[panel], scales, rows, &mut sums[panel]);
                continue;
            }
            let offsets = simd.load(&weights[panel].offsets[span]);
            for row in 0..R {
                let total = simd.splat(rows[row].float_total::<SPAN>(span));
                let steps = simd.fma(offsets, total, simd.mul(dots[panel][row], scales));
                sums[panel][row] = simd.fma(steps, simd.splat(rows[row].scale), sums[panel][row]);
            }
        }
    }
}

#[inline(always)]
fn add_block<S: Simd, A: AddSpan, const P: usize, const R: usize>(
    simd: S,
    weights: [&Unpacked; P],
    zero_point: i32,
    rows: [&Int8Block; R],
    sums: &mut Tile<S, P, R>,
) {
    A::add_span(simd, weights, 0, zero_point, rows, sums);
    if const { A::SPANS == 2 } {
        A::add_span(simd, weights, 1, zero_point, rows, sums);
    }
}

#[inline(always)]
fn halves(strip: &[u8]) -> [&[u8]; 2] {
    strip.split_at(strip.len() / 2).into()
}

/// Multiplies one or two panels side by side by one row, as their weights stream by.
#[inline(always)]
fn stream<S: Simd, A: AddSpan, const FORMAT: usize, const P: usize>(
    simd: S,
    panels: [&[u8]; P],
    aheads: &mut [Prefetch; P],
    row: &[Int8Block],
    out: &mut [[f32; LANES]],
) {
    let blocks = const { Affine::ALL[FORMAT].layout().blocks() };
    let zero_point = const { zero_point(Affine::ALL[FORMAT].layout()) };
    let (mut sums, mut unpacked) = ([[[simd.splat(0.0)]]; P], Unpacked::ZERO);
    for (index, values) in row.chunks_exact(blocks).enumerate() {
        let first = SuperBlock::<S, FORMAT>::new(simd, panels[0], index);
        let last = SuperBlock::<S, FORMAT>::new(simd, panels[P - 1], index);
        for block in 0..blocks {
            // The compiler would leave a loop over the panels rolled.
            macro_rules! add {
                ($super_block:ident, $panel:expr) => {
                    aheads[$panel].step();
                    $super_block.unpack(simd, block, &mut unpacked);
                    let (rows, sums) = ([&values[block]], &mut sums[$panel]);
                    add_block::<S, A, 1, 1>(simd, [&unpacked], zero_point, rows, sums);
                };
            }
            add!(first, 0);
            if const { P == 2 } {
                add!(last, P - 1);
            }
        }
    }
    for panel in 0..P {
        out[panel] = simd.store(sums[panel][0][0]);
    }
}

kernel! {
    fn one_row<const FORMAT: usize, const SPAN: usize, const HAS_OFFSETS: bool, const RUN: usize>(
        simd,
        strip: &[u8],
        next: &[u8],
        row: &[Int8Block],
        out: &mut Strip,
    ) {
        let layout = const { Affine::ALL[FORMAT].layout() };
        // A constant step lets the compiler unroll the prefetches.
        let step_bytes = LANES * layout.bytes() / layout.blocks();
        let (panels, nexts) = (halves(strip), halves(next));
        // Zen 5 reads one long stream up to a sixth faster than two short ones. CPUs without
        // AVX-512 get more of their memory's bandwidth from two streams at once.
        if const { S::WIDE } {
            let ahead = &mut [Prefetch::ahead_of(strip, next, single_distance(), step_bytes)];
            for (panel, out) in panels.into_iter().zip(out.chunks_mut(1)) {
                stream::<S, Fixed<SPAN, HAS_OFFSETS, RUN>, FORMAT, 1>(simd, [panel], ahead, row, out);
            }
        } else {
            let aheads = &mut [
                Prefetch::ahead_of(panels[0], nexts[0], paired_distance(), step_bytes),
                Prefetch::ahead_of(panels[1], nexts[1], paired_distance(), step_bytes),
            ];
            stream::<S, Fixed<SPAN, HAS_OFFSETS, RUN>, FORMAT, 2>(simd, panels, aheads, row, out);
        }
    }
}

kernel! {
    fn unpack_chunk<const FORMAT: usize>(
        simd,
        strip: &[u8],
        first_block: usize,
        out: &mut [[Unpacked; 2]],
        ahead: &mut Prefetch,
    ) {
        let blocks = const { Affine::ALL[FORMAT].layout().blocks() };
        for (panel, half) in halves(strip).into_iter().zip(0..2) {
            for (index, out) in (first_block / blocks..).zip(out.chunks_exact_mut(blocks)) {
                let super_block = SuperBlock::<S, FORMAT>::new(simd, panel, index);
                for block in 0..blocks {
                    ahead.step();
                    super_block.unpack(simd, block, &mut out[block][half]);
                }
            }
        }
    }
}

/// Adds a chunk's products to the outputs of `P` panels and `R` rows, with all sums in registers.
#[inline(always)]
fn tile<S: Simd, A: AddSpan, const P: usize, const R: usize>(
    simd: S,
    chunk: Chunk,
    first_panel: usize,
    input: &Operand,
    rows: &[u32],
    out: &mut [Strip],
    ahead: &mut Prefetch,
) {
    let Chunk { zero_point, first_block, blocks } = chunk;
    let mut own: [&[Int8Block]; R] = [&[]; R];
    let mut sums = [[simd.splat(0.0); R]; P];
    for row in 0..R {
        own[row] = &input.integer_row(rows[row] as usize)[first_block..][..blocks.len()];
        for panel in 0..P {
            sums[panel][row] = simd.load(&out[row][first_panel + panel]);
        }
    }
    if R > 2 {
        simd.keep_in_memory(&mut sums);
    }
    for (index, both) in blocks.iter().enumerate() {
        let weights: [_; P] = std::array::from_fn(|panel| &both[(first_panel + panel) % 2]);
        // SAFETY: every row was cut to the chunk's length above.
        let values = own.map(|row| unsafe { row.get_unchecked(index) });
        ahead.step();
        add_block::<S, A, P, R>(simd, weights, zero_point, values, &mut sums);
    }
    for panel in 0..P {
        for row in 0..R {
            out[row][first_panel + panel] = simd.store(sums[panel][row]);
        }
    }
}

#[inline(always)]
fn tiles<S: Simd, A: AddSpan>(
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
                6 => tile::<S, A, 2, 6>(simd, chunk, 0, input, rows, out, ahead),
                5 => tile::<S, A, 2, 5>(simd, chunk, 0, input, rows, out, ahead),
                4 => tile::<S, A, 2, 4>(simd, chunk, 0, input, rows, out, ahead),
                3 => tile::<S, A, 2, 3>(simd, chunk, 0, input, rows, out, ahead),
                2 => tile::<S, A, 2, 2>(simd, chunk, 0, input, rows, out, ahead),
                _ => tile::<S, A, 2, 1>(simd, chunk, 0, input, rows, out, ahead),
            }
        } else {
            for panel in 0..2 {
                match rows.len() {
                    4 => tile::<S, A, 1, 4>(simd, chunk, panel, input, rows, out, ahead),
                    3 => tile::<S, A, 1, 3>(simd, chunk, panel, input, rows, out, ahead),
                    2 => tile::<S, A, 1, 2>(simd, chunk, panel, input, rows, out, ahead),
                    _ => tile::<S, A, 1, 1>(simd, chunk, panel, input, rows, out, ahead),
                }
            }
        }
    }
}

kernel! {
    /// Adds a chunk's products with all rows to `out`.
    fn multiply_chunk<const SPAN: usize, const HAS_OFFSETS: bool, const RUN: usize>(
        simd,
        chunk: Chunk,
        input: &Operand,
        rows: &[u32],
        out: &mut [Strip],
        ahead: &mut Prefetch,
    ) {
        tiles::<S, Fixed<SPAN, HAS_OFFSETS, RUN>>(simd, chunk, input, rows, out, ahead);
    }
}

kernel! {
    /// Returns how many tiles cover a strip for this many rows.
    fn count_tiles(_simd, rows: usize) -> usize {
        rows.div_ceil(S::TILE_ROWS) * if S::WIDE { 1 } else { 2 }
    }
}

/// The kernels of one format.
#[allow(clippy::type_complexity, reason = "these are the signatures of the kernels above")]
struct Kernels {
    zero_point: i32,
    one_row: fn(Isa, &[u8], &[u8], &[Int8Block], &mut Strip),
    unpack_chunk: fn(Isa, &[u8], usize, &mut [[Unpacked; 2]], &mut Prefetch),
    multiply_chunk: fn(Isa, Chunk, &Operand, &[u32], &mut [Strip], &mut Prefetch),
}

impl Kernels {
    fn of(format: Affine) -> &'static Self {
        for_affine!(format, FORMAT => {
            const OWN: Arithmetic = Arithmetic::of(FORMAT.layout());
            &const {
                Kernels {
                    zero_point: zero_point(FORMAT.layout()),
                    one_row: one_row::<{ FORMAT as usize }, { OWN.span }, { OWN.has_offsets }, { OWN.run }>,
                    unpack_chunk: unpack_chunk::<{ FORMAT as usize }>,
                    multiply_chunk: multiply_chunk::<{ OWN.span }, { OWN.has_offsets }, { OWN.run }>,
                }
            }
        })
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
    let &Kernels { zero_point, one_row, unpack_chunk, multiply_chunk } = Kernels::of(format);
    if let [row] = rows {
        return one_row(isa, strip, next, input.integer_row(*row as usize), &mut out[0]);
    }
    let blocks = input.blocks_per_row();
    let mut ahead = Prefetch::spread(next, (2 + count_tiles(isa, rows.len())) * blocks);
    out[..rows.len()].fill(Strip::default());
    UNPACKED.with_borrow_mut(|unpacked| {
        for first_block in (0..blocks).step_by(CHUNK_BLOCKS) {
            let blocks = &mut unpacked[..CHUNK_BLOCKS.min(blocks - first_block)];
            unpack_chunk(isa, strip, first_block, blocks, &mut ahead);
            let chunk = Chunk { zero_point, first_block, blocks };
            multiply_chunk(isa, chunk, input, rows, out, &mut ahead);
        }
    });
}
