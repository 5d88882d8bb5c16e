//! NEON with the dot-product extension: four registers make the sixteen lanes.
//!
//! Every `unsafe` block here needs only those instructions, which a `Neon` value proves.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use std::arch::{aarch64::*, asm};

use bytemuck::cast;

use super::ops::{self, Quads, Simd, split_nibbles};
use crate::cpu::blocks::{Q4Block, Q8Block};
use crate::cpu::isa::LANES;
use crate::operand::Int8Block;

type Lanes = [float32x4_t; 4];
type Words = [uint32x4_t; 4];

#[derive(Clone, Copy)]
pub struct Neon(());

/// A block whose levels `sdot` can read as signed bytes.
trait Signed {
    /// Returns four rows' part of a group.
    fn quarter(&self, group: usize, quarter: usize) -> int8x16_t;
}

impl Signed for Q8Block {
    #[inline(always)]
    fn quarter(&self, group: usize, quarter: usize) -> int8x16_t {
        cast(self.groups[group].as_chunks::<4>().0[quarter])
    }
}

impl Signed for Q4Block {
    #[inline(always)]
    fn quarter(&self, group: usize, quarter: usize) -> int8x16_t {
        let nibbles = nibbles(cast(self.codes.0[group / 2].as_chunks::<4>().0[quarter]), group);
        unsafe { vsubq_s8(cast(nibbles), vdupq_n_s8(8)) }
    }
}

#[inline(always)]
fn nibbles(packed: uint8x16_t, group: usize) -> uint8x16_t {
    unsafe {
        if group % 2 == 1 { vshrq_n_u8::<4>(packed) } else { vandq_u8(packed, vdupq_n_u8(0xf)) }
    }
}

/// Adds to each lane its four levels times group `GROUP` of `values`. The intrinsic for this is
/// not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const GROUP: usize>(mut sum: int32x4_t, levels: int8x16_t, values: int8x16_t) -> int32x4_t {
    unsafe {
        asm!(
            "sdot {sum:v}.4s, {levels:v}.16b, {values:v}.4b[{group}]",
            sum = inout(vreg) sum,
            levels = in(vreg) levels,
            values = in(vreg) values,
            group = const GROUP,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl Neon {
    #[target_feature(enable = "dotprod")]
    pub fn new() -> Self {
        Self(())
    }

    #[inline(always)]
    fn dot<B: Signed, const P: usize, const R: usize>(
        self,
        weights: [&B; P],
        rows: [&Int8Block; R],
    ) -> [[Lanes; R]; P] {
        let mut out = [[self.splat(0.0); R]; P];
        for panel in 0..P {
            // The compiler would leave a loop rolled, and pass `out` through the stack.
            self.dot_quarter(weights[panel], 0, rows, &mut out[panel]);
            self.dot_quarter(weights[panel], 1, rows, &mut out[panel]);
            self.dot_quarter(weights[panel], 2, rows, &mut out[panel]);
            self.dot_quarter(weights[panel], 3, rows, &mut out[panel]);
        }
        out
    }

    #[inline(always)]
    fn dot_quarter<B: Signed, const R: usize>(
        self,
        block: &B,
        quarter: usize,
        rows: [&Int8Block; R],
        out: &mut [Lanes; R],
    ) {
        for row in 0..R {
            let halves: [int8x16_t; 2] = cast(rows[row].values);
            unsafe {
                let mut sum = vdupq_n_s32(0);
                for half in 0..2 {
                    sum = sdot::<0>(sum, block.quarter(4 * half, quarter), halves[half]);
                    sum = sdot::<1>(sum, block.quarter(4 * half + 1, quarter), halves[half]);
                    sum = sdot::<2>(sum, block.quarter(4 * half + 2, quarter), halves[half]);
                    sum = sdot::<3>(sum, block.quarter(4 * half + 3, quarter), halves[half]);
                }
                out[row][quarter] = vcvtq_f32_s32(sum);
            }
        }
    }

    /// Multiplies one span of codes, which are small enough for `sdot` to read as signed bytes.
    #[inline(always)]
    fn span_quarter<const SPAN: usize, const R: usize>(
        self,
        block: &Q8Block,
        span: usize,
        quarter: usize,
        zero_point: Option<i32>,
        rows: [&Int8Block; R],
        out: &mut [Lanes; R],
    ) {
        let count = SPAN / 16;
        for row in 0..R {
            let halves: [int8x16_t; 2] = cast(rows[row].values);
            unsafe {
                let mut sum = vdupq_n_s32(rows[row].start::<SPAN>(span, zero_point));
                for index in 0..count {
                    let half = span * count + index;
                    sum = sdot::<0>(sum, block.quarter(4 * half, quarter), halves[half]);
                    sum = sdot::<1>(sum, block.quarter(4 * half + 1, quarter), halves[half]);
                    sum = sdot::<2>(sum, block.quarter(4 * half + 2, quarter), halves[half]);
                    sum = sdot::<3>(sum, block.quarter(4 * half + 3, quarter), halves[half]);
                }
                out[row][quarter] = vcvtq_f32_s32(sum);
            }
        }
    }
}

/// Evaluates `$value` for each quarter `$q`.
macro_rules! quarters {
    ($q:ident => $value:expr) => {
        unsafe {
            let mut out = [bytemuck::Zeroable::zeroed(); 4];
            for $q in 0..4 {
                out[$q] = $value;
            }
            out
        }
    };
}

impl Simd for Neon {
    type F32 = Lanes;
    type Words = Words;

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        cast([value; LANES])
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Lanes {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, bits: &[u16; LANES]) -> Lanes {
        let bits: [uint16x4_t; 4] = cast(*bits);
        quarters!(q => vcvt_f32_f16(vreinterpret_f16_u16(bits[q])))
    }

    #[inline(always)]
    fn load_bf16_pairs(self, bits: &[u32; LANES]) -> [Lanes; 2] {
        let bits: [uint32x4_t; 4] = cast(*bits);
        [
            quarters!(q => cast(vshlq_n_u32::<16>(bits[q]))),
            quarters!(q => cast(vandq_u32(bits[q], vdupq_n_u32(0xffff_0000)))),
        ]
    }

    #[inline(always)]
    fn store(self, vector: Lanes) -> [f32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn add(self, a: Lanes, b: Lanes) -> Lanes {
        quarters!(q => vaddq_f32(a[q], b[q]))
    }

    #[inline(always)]
    fn sub(self, a: Lanes, b: Lanes) -> Lanes {
        quarters!(q => vsubq_f32(a[q], b[q]))
    }

    #[inline(always)]
    fn mul(self, a: Lanes, b: Lanes) -> Lanes {
        quarters!(q => vmulq_f32(a[q], b[q]))
    }

    #[inline(always)]
    fn div(self, a: Lanes, b: Lanes) -> Lanes {
        quarters!(q => vdivq_f32(a[q], b[q]))
    }

    #[inline(always)]
    fn fma(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        quarters!(q => vfmaq_f32(c[q], a[q], b[q]))
    }

    // These avoid `fmax` and `fmin`, which treat NaN and signed zeros unlike x86.
    #[inline(always)]
    fn max(self, a: Lanes, b: Lanes) -> Lanes {
        quarters!(q => vbslq_f32(vcgtq_f32(a[q], b[q]), a[q], b[q]))
    }

    #[inline(always)]
    fn min(self, a: Lanes, b: Lanes) -> Lanes {
        quarters!(q => vbslq_f32(vcltq_f32(a[q], b[q]), a[q], b[q]))
    }

    #[inline(always)]
    fn shift_into_exponent(self, vector: Lanes) -> Lanes {
        quarters!(q => cast(vshlq_n_u32::<23>(cast(vector[q]))))
    }

    #[inline(always)]
    fn widen(self, halves: &[u16; LANES]) -> Words {
        let halves: [uint16x4_t; 4] = cast(*halves);
        quarters!(q => vmovl_u16(halves[q]))
    }

    #[inline(always)]
    fn and(self, a: Words, b: Words) -> Words {
        quarters!(q => vandq_u32(a[q], b[q]))
    }

    #[inline(always)]
    fn xor(self, a: Words, b: Words) -> Words {
        quarters!(q => veorq_u32(a[q], b[q]))
    }

    #[inline(always)]
    fn add_words(self, a: Words, b: Words) -> Words {
        quarters!(q => vaddq_u32(a[q], b[q]))
    }

    #[inline(always)]
    fn widen_signed(self, bytes: &[i8; LANES]) -> Words {
        let bytes: int8x16_t = cast(*bytes);
        let halves: [int16x4_t; 4] =
            unsafe { cast([vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)]) };
        quarters!(q => cast(vmovl_s16(halves[q])))
    }

    #[inline(always)]
    fn to_floats(self, words: Words) -> Lanes {
        quarters!(q => vcvtq_f32_s32(cast(words[q])))
    }

    #[inline(always)]
    fn times(self, words: Words, factor: u32) -> Words {
        quarters!(q => vmulq_n_u32(words[q], factor))
    }

    #[inline(always)]
    fn shift_left(self, words: Words, bits: u32) -> Words {
        quarters!(q => vshlq_u32(words[q], vdupq_n_s32(bits as i32)))
    }

    #[inline(always)]
    fn shift_right(self, words: Words, bits: u32) -> Words {
        quarters!(q => vshlq_u32(words[q], vdupq_n_s32(-(bits as i32))))
    }

    #[inline(always)]
    fn shift_each_right(self, words: Words, bits: Words) -> Words {
        quarters!(q => vshlq_u32(words[q], vnegq_s32(cast(bits[q]))))
    }

    #[inline(always)]
    fn look_up(self, table: Words, indices: Words) -> Words {
        quarters!(q => cast(vqtbl1q_u8(cast(table[q]), cast(indices[q]))))
    }

    #[inline(always)]
    fn look_up_nibbles(self, table: Words, nibbles: u64) -> Lanes {
        let bytes = unsafe { vqtbl1q_s8(cast(table[0]), cast(split_nibbles(nibbles))) };
        let halves: [int16x4_t; 4] =
            unsafe { cast([vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)]) };
        quarters!(q => vcvtq_f32_s32(vmovl_s16(halves[q])))
    }

    #[inline(always)]
    fn add_products<const Q: usize, const C: usize>(
        self,
        stored: [[&Quads; ops::RUN]; C],
        factors: [&[u32; ops::RUN]; Q],
        sums: &mut [[Words; C]; Q],
    ) {
        for c in 0..C {
            for quarter in 0..4 {
                let signed: [int8x16_t; ops::RUN] =
                    stored[c].map(|quads| cast(quads.as_chunks::<4>().0[quarter]));
                for q in 0..Q {
                    let (factors, mut sum) = (cast(*factors[q]), cast(sums[q][c][quarter]));
                    unsafe {
                        sum = sdot::<0>(sum, signed[0], factors);
                        sum = sdot::<1>(sum, signed[1], factors);
                        sum = sdot::<2>(sum, signed[2], factors);
                        sum = sdot::<3>(sum, signed[3], factors);
                    }
                    sums[q][c][quarter] = cast(sum);
                }
            }
        }
    }

    #[inline(always)]
    fn dot_q8<const P: usize, const R: usize>(
        self,
        weights: [&Q8Block; P],
        rows: [&Int8Block; R],
    ) -> [[Lanes; R]; P] {
        self.dot(weights, rows)
    }

    #[inline(always)]
    fn dot_q4<const P: usize, const R: usize>(
        self,
        weights: [&Q4Block; P],
        rows: [&Int8Block; R],
    ) -> [[Lanes; R]; P] {
        self.dot(weights, rows)
    }

    #[inline(always)]
    fn dot_span<const SPAN: usize, const RUN: usize, const P: usize, const R: usize>(
        self,
        codes: [&Q8Block; P],
        span: usize,
        zero_point: Option<i32>,
        rows: [&Int8Block; R],
    ) -> [[Lanes; R]; P] {
        let mut out = [[self.splat(0.0); R]; P];
        for panel in 0..P {
            // The compiler would leave a loop rolled, and pass `out` through the stack.
            self.span_quarter::<SPAN, R>(codes[panel], span, 0, zero_point, rows, &mut out[panel]);
            self.span_quarter::<SPAN, R>(codes[panel], span, 1, zero_point, rows, &mut out[panel]);
            self.span_quarter::<SPAN, R>(codes[panel], span, 2, zero_point, rows, &mut out[panel]);
            self.span_quarter::<SPAN, R>(codes[panel], span, 3, zero_point, rows, &mut out[panel]);
        }
        out
    }
}
