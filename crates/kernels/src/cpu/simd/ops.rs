//! The operations that every instruction set provides.

use crate::cpu::blocks::{Planes, Q4Block, Q8Block};
use crate::cpu::isa::LANES;
use crate::operand::Int8Block;
use crate::planes::{self, Field};

/// Four bytes for each lane.
pub(in crate::cpu) type Quads = [u32; LANES];
/// The number of [`Quads`] in one call of [`Simd::add_products`].
pub(in crate::cpu) const RUN: usize = 4;

/// The operations on sixteen lanes. A value of an implementing type proves that the CPU has its
/// instructions.
pub(in crate::cpu) trait Simd: Copy {
    /// Sixteen floats.
    type F32: Copy;
    /// Sixteen words of 32 bits.
    type Words: bytemuck::Pod;
    /// Whether the registers hold tiles of two panels by six rows, instead of one by four.
    const WIDE: bool = false;
    const TILE_ROWS: usize = if Self::WIDE { 6 } else { 4 };

    fn splat(self, value: f32) -> Self::F32;
    fn load(self, values: &[f32; LANES]) -> Self::F32;
    fn load_f16(self, bits: &[u16; LANES]) -> Self::F32;
    /// Loads pairs of bf16, and returns the low halves and then the high halves.
    fn load_bf16_pairs(self, bits: &[u32; LANES]) -> [Self::F32; 2];
    fn store(self, vector: Self::F32) -> [f32; LANES];

    fn add(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn sub(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn mul(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn div(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// Returns `a × b + c`, rounded once.
    fn fma(self, a: Self::F32, b: Self::F32, c: Self::F32) -> Self::F32;
    /// Returns `if a > b { a } else { b }`, so a NaN in `b` survives.
    fn max(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// Returns `if a < b { a } else { b }`.
    fn min(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// Returns the largest lane, as [`fold_halves`] finds it with [`Simd::max`].
    #[inline(always)]
    fn max_lanes(self, vector: Self::F32) -> f32 {
        fold_halves(self.store(vector), |a, b| if a > b { a } else { b })
    }
    /// Shifts each lane's bits left by the width of the mantissa.
    fn shift_into_exponent(self, vector: Self::F32) -> Self::F32;

    #[inline(always)]
    fn words(self, value: u32) -> Self::Words {
        bytemuck::cast([value; LANES])
    }
    fn widen(self, halves: &[u16; LANES]) -> Self::Words;
    fn widen_signed(self, bytes: &[i8; LANES]) -> Self::Words;
    #[inline(always)]
    fn widen_bytes(self, bytes: &[u8; LANES]) -> Self::Words {
        self.and(self.widen_signed(bytemuck::cast_ref(bytes)), self.words(0xff))
    }
    #[inline(always)]
    fn bits_as_floats(self, words: Self::Words) -> Self::F32 {
        self.load(&bytemuck::cast(words))
    }
    /// Converts signed words to floats.
    fn to_floats(self, words: Self::Words) -> Self::F32;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// Multiplies each 16-bit half of each word by `factor`. No product may overflow.
    fn times(self, words: Self::Words, factor: u32) -> Self::Words;
    fn shift_left(self, words: Self::Words, bits: u32) -> Self::Words;
    fn shift_right(self, words: Self::Words, bits: u32) -> Self::Words;
    /// Shifts each word by its own number of bits, which is below 32.
    fn shift_each_right(self, words: Self::Words, bits: Self::Words) -> Self::Words;
    /// Shuffles bytes as x86's `pshufb` does. Each byte of `indices` picks one of the 16 bytes that
    /// its four lanes have in `table`, or gives zero if its top bit is set. Bits 4 to 6 of an index
    /// must be clear.
    fn look_up(self, table: Self::Words, indices: Self::Words) -> Self::Words;
    /// Looks up signed bytes in the start of `table`: by the low nibbles for the first eight lanes,
    /// and by the high nibbles for the rest.
    fn look_up_nibbles(self, table: Self::Words, nibbles: u64) -> Self::F32;
    /// Keeps a tile's float sums out of the registers, if the integer sums need all of them.
    #[inline(always)]
    fn keep_in_memory<T>(self, _sums: &mut T) {}

    /// Rounds values from 0 to 127 to the nearest byte, with ties to the even one. Word `[i][v]` of
    /// the result has the `i`-th four lanes of vector `v`.
    #[inline(always)]
    fn round_to_bytes(self, vectors: [Self::F32; RUN]) -> [[u32; RUN]; RUN] {
        let mut words = [[0; RUN]; RUN];
        for (index, vector) in vectors.into_iter().enumerate() {
            // Adding this leaves the rounded value in the lowest bits.
            let rounded = self.store(self.add(vector, self.splat((1 << 23) as f32)));
            let fours: [u32; RUN] = bytemuck::cast(rounded.map(|it| it.to_bits() as u8));
            words.iter_mut().zip(fours).for_each(|(words, four)| words[index] = four);
        }
        words
    }
    /// Adds to `sums[q][c]` the products of the signed bytes in `stored[c]` with the bytes in
    /// `factors[q]`, which are below 128. Over the whole run, the products of each word's first two
    /// bytes must add up within 16 bits, and so must those of its last two.
    fn add_products<const Q: usize, const C: usize>(
        self,
        stored: [[&Quads; RUN]; C],
        factors: [&[u32; RUN]; Q],
        sums: &mut [[Self::Words; C]; Q],
    );

    /// Returns the exact, unscaled products of one block of `P` panels with one block of `R` rows.
    fn dot_q8<const P: usize, const R: usize>(
        self,
        weights: [&Q8Block; P],
        rows: [&Int8Block; R],
    ) -> [[Self::F32; R]; P];
    fn dot_q4<const P: usize, const R: usize>(
        self,
        weights: [&Q4Block; P],
        rows: [&Int8Block; R],
    ) -> [[Self::F32; R]; P];
    /// Returns the exact products of one span of `SPAN` columns, whose levels are unsigned codes
    /// below 128, less the zero point. The codes are so small that a pair of products, summed over
    /// `RUN` groups, fits 16 bits.
    fn dot_span<const SPAN: usize, const RUN: usize, const P: usize, const R: usize>(
        self,
        codes: [&Q8Block; P],
        span: usize,
        zero_point: Option<i32>,
        rows: [&Int8Block; R],
    ) -> [[Self::F32; R]; P];
    /// Returns the exact products for unsigned levels, laid out as in [`Q8Block`]. Each level is
    /// `OFFSET` too large and is below `2 × OFFSET`, which is at most 128.
    #[inline(always)]
    fn dot_unsigned<const OFFSET: i32, const R: usize>(
        self,
        levels: [Self::Words; 8],
        rows: [&Int8Block; R],
    ) -> [Self::F32; R] {
        let block = Q8Block { groups: bytemuck::cast(levels), scales: [0; LANES] };
        let [mut dots] = self.dot_q8([&block], rows);
        for (dot, row) in dots.iter_mut().zip(rows) {
            *dot = self.sub(*dot, self.splat((OFFSET * row.sum) as f32));
        }
        dots
    }
}

/// Combines the low half of the lanes with the high half, until one is left.
#[inline(always)]
pub(in crate::cpu) fn fold_halves(
    mut lanes: [f32; LANES],
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

/// Returns the eight low nibbles, and then the eight high ones.
#[inline(always)]
pub(super) fn split_nibbles(nibbles: u64) -> [u8; LANES] {
    bytemuck::cast([nibbles, nibbles >> 4].map(|eight| eight & 0x0f0f_0f0f_0f0f_0f0f))
}

impl Int8Block {
    /// Returns four consecutive values, as a SIMD lane holds them.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub(super) fn group(&self, index: usize) -> i32 {
        bytemuck::cast(self.values.as_chunks::<4>().0[index])
    }
}

/// Unpacks one group of every lane, with a byte for each code. There is a plane for each bit.
#[inline(always)]
pub(in crate::cpu) fn unpack_group<S: Simd>(
    simd: S,
    planes: &[[u8; 4 * LANES]],
    group: usize,
) -> S::Words {
    let mut codes = simd.words(0);
    for Field { plane, rotation, mask } in planes::fields(planes.len(), group) {
        let words = bytemuck::cast(planes[plane]);
        let moved = match rotation {
            ..8 => simd.shift_right(words, rotation),
            _ => simd.shift_left(words, u32::BITS - rotation),
        };
        codes = simd.xor(codes, simd.and(moved, simd.words(mask)));
    }
    codes
}

impl<const BITS: usize> Planes<BITS> {
    #[inline(always)]
    pub fn group<S: Simd>(&self, simd: S, group: usize) -> S::Words {
        unpack_group(simd, bytemuck::cast_slice(&self.0), group)
    }
}
