//! Each weight format's product of one block, which unpacks the weights in registers.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use std::array::from_fn;

use bytemuck::{Pod, cast};

use super::blocks::{
    AstcBlock, Bf16Block, Header, Mxfp4Block, PaletteBlock, Planes, Q4Block, Q8Block,
};
use super::simd::{LANES, Simd};
use crate::affine::FP4_LEVELS;
use crate::format::BLOCK;
use crate::operand::Int8Block;
use crate::{Operand, astc};

/// The offset that makes the levels of palettes and of MXFP4 unsigned.
const NARROW_OFFSET: i32 = 32;

/// The tables in which a panel's codes are looked up.
type Tables<S> = [[<S as Simd>::Words; 2]; 2];

/// The weights of one block of columns, for `P` panels.
pub(super) struct BlockWeights<'a, S: Simd, B, const P: usize> {
    /// The index of the block within its panels.
    pub index: usize,
    pub weights: [&'a B; P],
    pub tables: &'a mut [Tables<S>; P],
}

pub(super) type Tile<S, const P: usize, const R: usize> = [[<S as Simd>::F32; R]; P];

/// Builds an array with a value for each group. The compiler would leave a loop rolled, with its
/// shifts and masks as variables.
macro_rules! groups {
    (|$group:ident| $value:expr) => {
        groups!($group, $value, 0 1 2 3 4 5 6 7)
    };
    ($group:ident, $value:expr, $($index:literal)+) => {
        [$({
            let $group: usize = $index;
            $value
        }),+]
    };
}
pub(in crate::cpu) use groups;

/// A block of activations in the encoding that a weight format consumes.
pub(super) trait Input: Sized {
    const IS_INTEGER: bool;

    fn row(input: &Operand, row: usize) -> &[Self];
}

impl Input for [f32; BLOCK] {
    const IS_INTEGER: bool = false;

    #[inline(always)]
    fn row(input: &Operand, row: usize) -> &[Self] {
        input.float_row(row)
    }
}

impl Input for Int8Block {
    const IS_INTEGER: bool = true;

    #[inline(always)]
    fn row(input: &Operand, row: usize) -> &[Self] {
        input.integer_row(row)
    }
}

/// A block of weights that can be multiplied by a block of activations.
pub(super) trait Multiply: Pod {
    type Input: Input;

    /// Returns the tables to start a panel with.
    #[inline(always)]
    fn tables<S: Simd>(simd: S, _: Option<&Header>) -> Tables<S> {
        [[simd.words(0); 2]; 2]
    }

    /// Adds one block's products to a tile of `P` panels by `R` rows. Blocks come in order.
    fn accumulate<S: Simd, const P: usize, const R: usize>(
        simd: S,
        block: BlockWeights<S, Self, P>,
        rows: [&Self::Input; R],
        sums: &mut Tile<S, P, R>,
    );
}

impl Multiply for Bf16Block {
    type Input = [f32; BLOCK];

    #[inline(always)]
    fn accumulate<S: Simd, const P: usize, const R: usize>(
        simd: S,
        block: BlockWeights<S, Self, P>,
        rows: [&Self::Input; R],
        sums: &mut Tile<S, P, R>,
    ) {
        for pair in 0..BLOCK / 2 {
            for panel in 0..P {
                let columns = simd.load_bf16_pairs(&block.weights[panel].pairs[pair]);
                for half in 0..2 {
                    for row in 0..R {
                        let value = simd.splat(rows[row][2 * pair + half]);
                        sums[panel][row] = simd.fma(columns[half], value, sums[panel][row]);
                    }
                }
            }
        }
    }
}

#[inline(always)]
pub(super) fn add_scaled<S: Simd, const R: usize>(
    simd: S,
    dots: [S::F32; R],
    scales: S::F32,
    rows: [&Int8Block; R],
    sums: &mut [S::F32; R],
) {
    for row in 0..R {
        sums[row] = simd.fma(dots[row], simd.mul(scales, simd.splat(rows[row].scale)), sums[row]);
    }
}

macro_rules! multiply_levels {
    ($block:ty, $dot:ident) => {
        impl Multiply for $block {
            type Input = Int8Block;

            #[inline(always)]
            fn accumulate<S: Simd, const P: usize, const R: usize>(
                simd: S,
                block: BlockWeights<S, Self, P>,
                rows: [&Int8Block; R],
                sums: &mut Tile<S, P, R>,
            ) {
                let dots = simd.$dot(block.weights, rows);
                for panel in 0..P {
                    let scales = simd.load_f16(&block.weights[panel].scales);
                    add_scaled(simd, dots[panel], scales, rows, &mut sums[panel]);
                }
            }
        }
    };
}
multiply_levels!(Q8Block, dot_q8);
multiply_levels!(Q4Block, dot_q4);

#[inline(always)]
fn narrow_table<S: Simd>(levels: [i8; 16]) -> S::Words {
    cast([levels.map(|level| level.wrapping_add(NARROW_OFFSET as i8)); 4])
}

#[inline(always)]
fn dot_looked_up<S: Simd, const BITS: usize, const R: usize>(
    simd: S,
    codes: &Planes<BITS>,
    table: S::Words,
    rows: [&Int8Block; R],
) -> [S::F32; R] {
    simd.dot_unsigned::<NARROW_OFFSET, R>(
        groups!(|group| simd.look_up(table, codes.group(simd, group))),
        rows,
    )
}

impl Multiply for Mxfp4Block {
    type Input = Int8Block;

    #[inline(always)]
    fn accumulate<S: Simd, const P: usize, const R: usize>(
        simd: S,
        block: BlockWeights<S, Self, P>,
        rows: [&Int8Block; R],
        sums: &mut Tile<S, P, R>,
    ) {
        for panel in 0..P {
            let Self { codes, exponents } = block.weights[panel];
            let dots = dot_looked_up(simd, codes, narrow_table::<S>(FP4_LEVELS), rows);
            let mut scales = [0.0; LANES];
            for (scale, &exponent) in scales.iter_mut().zip(exponents) {
                *scale = f32::from_bits(u32::from(exponent) << 23);
            }
            add_scaled(simd, dots, simd.load(&scales), rows, &mut sums[panel]);
        }
    }
}

impl<const BITS: usize> Multiply for PaletteBlock<BITS> {
    type Input = Int8Block;

    #[inline(always)]
    fn tables<S: Simd>(_: S, header: Option<&Header>) -> Tables<S> {
        let palette = header.map(|header| header.palette).unwrap_or_default();
        [[narrow_table::<S>(palette.levels), cast([palette.multipliers; 4])]; 2]
    }

    #[inline(always)]
    fn accumulate<S: Simd, const P: usize, const R: usize>(
        simd: S,
        block: BlockWeights<S, Self, P>,
        rows: [&Int8Block; R],
        sums: &mut Tile<S, P, R>,
    ) {
        for panel in 0..P {
            let Self { codes, multipliers } = block.weights[panel];
            let [levels, table] = block.tables[panel][0];
            let dots = dot_looked_up(simd, codes, levels, rows);
            let scales = simd.look_up_nibbles(table, u64::from_le_bytes(*multipliers));
            add_scaled(simd, dots, scales, rows, &mut sums[panel]);
        }
    }
}

/// Returns each lane's six levels, as [`astc::luminance`] has them: four in one word and two in
/// another.
#[inline(always)]
fn astc_tables<S: Simd>(simd: S, endpoints: &[u16; LANES]) -> [S::Words; 2] {
    let (both, fields) = (simd.widen(endpoints), simd.words(0x00ff_00ff));
    // Two fields of 16 bits work on a level and its mirror image at once.
    let ends = simd.and(simd.xor(both, simd.shift_left(both, 8)), fields);
    let swapped = simd.xor(simd.shift_left(ends, 16), simd.shift_right(ends, 16));
    let mut inner = [ends; 2];
    for (levels, &share) in inner.iter_mut().zip(&astc::SHARES[1..]) {
        let mixed = simd.add_words(simd.times(ends, 64 - share), simd.times(swapped, share));
        let carry = simd.shift_right(simd.add_words(mixed, simd.words(0x0020_0020)), 8);
        *levels =
            simd.and(simd.shift_right(simd.add_words(mixed, simd.and(carry, fields)), 6), fields);
    }
    // The first word has levels 0, 1, 5 and 4, and the second has levels 2 and 3.
    [simd.xor(ends, simd.shift_left(inner[0], 8)), inner[1]]
}

impl Multiply for AstcBlock {
    type Input = Int8Block;

    #[inline(always)]
    fn accumulate<S: Simd, const P: usize, const R: usize>(
        simd: S,
        block: BlockWeights<S, Self, P>,
        rows: [&Int8Block; R],
        sums: &mut Tile<S, P, R>,
    ) {
        // This gives each code's byte in the first table, or in the second if the top bit is set.
        const PLACES: [u8; 16] = [0, 1, 0x80, 0x82, 3, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let own: [u32; LANES] = from_fn(|lane| lane as u32 % 4 * 0x0404_0404);
        let index = block.index;
        for panel in 0..P {
            // Blocks alternate between the two tables. An index into those compiles to no branch.
            let is_earlier = (1_usize << (index % 9)) - 1;
            block.tables[panel][index % 2] = astc_tables(simd, &block.weights[panel].endpoints);
            let levels = groups!(|group| {
                let [first, second] = &block.tables[panel][(index ^ is_earlier >> group) % 2];
                let codes = block.weights[panel].codes.group(simd, group);
                let places = simd.xor(simd.look_up(cast([PLACES; 4]), codes), cast(own));
                let second = simd.look_up(*second, simd.xor(places, simd.words(0x8080_8080)));
                simd.xor(simd.look_up(*first, places), second)
            });
            let dots = simd.dot_unsigned::<{ astc::ZERO }, R>(levels, rows);
            add_scaled(simd, dots, simd.splat(1.0), rows, &mut sums[panel]);
        }
    }
}
