//! AVX2 with FMA and F16C: two registers make the sixteen lanes.
//!
//! Every `unsafe` block here needs only those instructions, which an `Avx2` value proves.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use std::arch::{asm, x86_64::*};

use bytemuck::cast;

use super::ops::{self, Quads, Simd, split_nibbles};
use crate::cpu::blocks::{Q4Block, Q8Block};
use crate::cpu::isa::LANES;
use crate::cpu::multiply::groups;
use crate::operand::Int8Block;

type Lanes = [__m256; 2];
type Words = [__m256i; 2];

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn new() -> Self {
        Self(())
    }
}

/// Makes the compiler finish a sum of a tile with `R` rows at this point. Left to itself, it works
/// through a tile row by row and copies the weights to the stack, which takes half as long again.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order<const R: usize>(mut sum: __m256i) -> __m256i {
    if R > 1 {
        unsafe { asm!("/* {0} */", inout(ymm_reg) sum, options(nostack, preserves_flags)) };
    }
    sum
}

macro_rules! lanewise {
    ($type:ty: $($name:ident($($argument:ident),+) = $intrinsic:ident;)+) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),+) -> $type {
            unsafe { [$intrinsic($($argument[0]),+), $intrinsic($($argument[1]),+)] }
        }
    )+};
}

impl Simd for Avx2 {
    type F32 = Lanes;
    type Words = Words;

    lanewise! {
        Lanes:
        add(a, b) = _mm256_add_ps;
        sub(a, b) = _mm256_sub_ps;
        mul(a, b) = _mm256_mul_ps;
        div(a, b) = _mm256_div_ps;
        fma(a, b, c) = _mm256_fmadd_ps;
        max(a, b) = _mm256_max_ps;
        min(a, b) = _mm256_min_ps;
    }
    lanewise! {
        Words:
        and(a, b) = _mm256_and_si256;
        xor(a, b) = _mm256_xor_si256;
        add_words(a, b) = _mm256_add_epi32;
        shift_each_right(words, bits) = _mm256_srlv_epi32;
        look_up(table, indices) = _mm256_shuffle_epi8;
    }

    #[inline(always)]
    fn widen(self, halves: &[u16; LANES]) -> Words {
        let [low, high]: [__m128i; 2] = cast(*halves);
        unsafe { [_mm256_cvtepu16_epi32(low), _mm256_cvtepu16_epi32(high)] }
    }

    #[inline(always)]
    fn widen_signed(self, bytes: &[i8; LANES]) -> Words {
        let low: __m128i = cast(*bytes);
        unsafe { [_mm256_cvtepi8_epi32(low), _mm256_cvtepi8_epi32(_mm_srli_si128::<8>(low))] }
    }

    #[inline(always)]
    fn to_floats(self, words: Words) -> Lanes {
        unsafe { [_mm256_cvtepi32_ps(words[0]), _mm256_cvtepi32_ps(words[1])] }
    }

    #[inline(always)]
    fn times(self, words: Words, factor: u32) -> Words {
        let factor = cast([factor as u16; 16]);
        unsafe { [_mm256_mullo_epi16(words[0], factor), _mm256_mullo_epi16(words[1], factor)] }
    }

    #[inline(always)]
    fn shift_left(self, words: Words, bits: u32) -> Words {
        let bits = cast([bits; 8]);
        unsafe { [_mm256_sllv_epi32(words[0], bits), _mm256_sllv_epi32(words[1], bits)] }
    }

    #[inline(always)]
    fn shift_right(self, words: Words, bits: u32) -> Words {
        let bits = cast([bits; 8]);
        unsafe { [_mm256_srlv_epi32(words[0], bits), _mm256_srlv_epi32(words[1], bits)] }
    }

    #[inline(always)]
    fn look_up_nibbles(self, table: Words, nibbles: u64) -> Lanes {
        unsafe {
            let low =
                _mm_shuffle_epi8(_mm256_castsi256_si128(table[0]), cast(split_nibbles(nibbles)));
            let high = _mm_srli_si128::<8>(low);
            [
                _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(low)),
                _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(high)),
            ]
        }
    }

    #[inline(always)]
    fn keep_in_memory<T>(self, sums: &mut T) {
        std::hint::black_box(sums);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        unsafe { [_mm256_set1_ps(value); 2] }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Lanes {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, bits: &[u16; LANES]) -> Lanes {
        let [low, high]: [__m128i; 2] = cast(*bits);
        unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] }
    }

    #[inline(always)]
    fn load_bf16_pairs(self, bits: &[u32; LANES]) -> [Lanes; 2] {
        let [a, b]: [__m256i; 2] = cast(*bits);
        unsafe {
            let high = _mm256_set1_epi32(-0x1_0000);
            [
                cast([_mm256_slli_epi32::<16>(a), _mm256_slli_epi32::<16>(b)]),
                cast([_mm256_and_si256(a, high), _mm256_and_si256(b, high)]),
            ]
        }
    }

    #[inline(always)]
    fn store(self, vector: Lanes) -> [f32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn max_lanes(self, [low, high]: Lanes) -> f32 {
        unsafe {
            let [low, high] = cast(_mm256_max_ps(low, high));
            let four = _mm_max_ps(low, high);
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn shift_into_exponent(self, vector: Lanes) -> Lanes {
        let [a, b]: [__m256i; 2] = cast(vector);
        unsafe { cast([_mm256_slli_epi32::<23>(a), _mm256_slli_epi32::<23>(b)]) }
    }

    #[inline(always)]
    fn round_to_bytes(self, [a, b, c, d]: [Lanes; ops::RUN]) -> [[u32; ops::RUN]; ops::RUN] {
        let mut bytes = self.words(0);
        for half in 0..2 {
            unsafe {
                let low =
                    _mm256_packs_epi32(_mm256_cvtps_epi32(a[half]), _mm256_cvtps_epi32(b[half]));
                let high =
                    _mm256_packs_epi32(_mm256_cvtps_epi32(c[half]), _mm256_cvtps_epi32(d[half]));
                bytes[half] = _mm256_packs_epi16(low, high);
            }
        }
        cast(bytes)
    }

    #[inline(always)]
    fn add_products<const Q: usize, const C: usize>(
        self,
        stored: [[&Quads; ops::RUN]; C],
        factors: [&[u32; ops::RUN]; Q],
        sums: &mut [[Words; C]; Q],
    ) {
        unsafe {
            let ones = _mm256_set1_epi16(1);
            for c in 0..C {
                let mut short = [self.words(0); Q];
                for step in 0..ops::RUN {
                    let signed: Words = cast(*stored[c][step]);
                    for q in 0..Q {
                        let factor = _mm256_set1_epi32(factors[q][step].cast_signed());
                        for half in 0..2 {
                            let pairs = _mm256_maddubs_epi16(factor, signed[half]);
                            short[q][half] = in_order::<Q>(_mm256_add_epi16(short[q][half], pairs));
                        }
                    }
                }
                for q in 0..Q {
                    let [low, high] = short[q];
                    let wide = [_mm256_madd_epi16(low, ones), _mm256_madd_epi16(high, ones)];
                    sums[q][c] = self.add_words(sums[q][c], wide);
                }
            }
        }
    }

    /// `maddubs` wants one side unsigned and saturates at 16 bits. Moving the weight's sign onto
    /// the activation keeps a pair of products within 2 × 127².
    #[inline(always)]
    fn dot_q8<const P: usize, const R: usize>(
        self,
        weights: [&Q8Block; P],
        rows: [&Int8Block; R],
    ) -> [[Lanes; R]; P] {
        let mut out = [[self.splat(0.0); R]; P];
        unsafe {
            let ones = _mm256_set1_epi16(1);
            for panel in 0..P {
                let mut sums = [[_mm256_setzero_si256(); 2]; R];
                groups!(|group| {
                    let signed: [__m256i; 2] = cast(weights[panel].groups[group]);
                    let magnitudes = [_mm256_abs_epi8(signed[0]), _mm256_abs_epi8(signed[1])];
                    for row in 0..R {
                        let values = _mm256_set1_epi32(rows[row].group(group));
                        for half in 0..2 {
                            let values = _mm256_sign_epi8(values, signed[half]);
                            let pairs = _mm256_maddubs_epi16(magnitudes[half], values);
                            let quads = _mm256_madd_epi16(pairs, ones);
                            sums[row][half] =
                                in_order::<R>(_mm256_add_epi32(sums[row][half], quads));
                        }
                    }
                });
                for row in 0..R {
                    for half in 0..2 {
                        out[panel][row][half] = _mm256_cvtepi32_ps(sums[row][half]);
                    }
                }
            }
        }
        out
    }

    /// The sums stay in 16 bits, since a block's sixteen products per half-lane fit: 16 × 15 × 127
    /// < 2^15.
    #[inline(always)]
    fn dot_q4<const P: usize, const R: usize>(
        self,
        weights: [&Q4Block; P],
        rows: [&Int8Block; R],
    ) -> [[Lanes; R]; P] {
        let mut out = [[self.splat(0.0); R]; P];
        unsafe {
            let (ones, nibble) = (_mm256_set1_epi16(1), _mm256_set1_epi8(0xf));
            for panel in 0..P {
                let mut sums = [[_mm256_setzero_si256(); 2]; R];
                groups!(|group| {
                    let mut levels: [__m256i; 2] = cast(weights[panel].codes.0[group / 2]);
                    for half in 0..2 {
                        if group % 2 == 1 {
                            levels[half] = _mm256_srli_epi16::<4>(levels[half]);
                        }
                        levels[half] = _mm256_and_si256(levels[half], nibble);
                    }
                    for row in 0..R {
                        let values = _mm256_set1_epi32(rows[row].group(group));
                        for half in 0..2 {
                            let pairs = _mm256_maddubs_epi16(levels[half], values);
                            sums[row][half] =
                                in_order::<R>(_mm256_add_epi16(sums[row][half], pairs));
                        }
                    }
                });
                for row in 0..R {
                    let offset = _mm256_slli_epi32::<3>(_mm256_set1_epi32(rows[row].sum));
                    for half in 0..2 {
                        let sum = _mm256_madd_epi16(sums[row][half], ones);
                        out[panel][row][half] = _mm256_cvtepi32_ps(_mm256_sub_epi32(sum, offset));
                    }
                }
            }
        }
        out
    }

    /// Two products always fit 16 bits, and so do four of the smaller levels: 4 × 63 × 127 < 2^15.
    #[inline(always)]
    fn dot_unsigned<const OFFSET: i32, const R: usize>(
        self,
        levels: [Words; 8],
        rows: [&Int8Block; R],
    ) -> [Lanes; R] {
        let mut out = [self.splat(0.0); R];
        unsafe {
            let (ones, mut sums) = (_mm256_set1_epi16(1), [self.words(0); R]);
            for row in 0..R {
                sums[row] = self.words((-OFFSET * rows[row].sum) as u32);
            }
            for pair in 0..4 {
                for row in 0..R {
                    let first = _mm256_set1_epi32(rows[row].group(2 * pair));
                    let second = _mm256_set1_epi32(rows[row].group(2 * pair + 1));
                    for half in 0..2 {
                        let a = _mm256_maddubs_epi16(levels[2 * pair][half], first);
                        let b = _mm256_maddubs_epi16(levels[2 * pair + 1][half], second);
                        let both = match OFFSET {
                            ..=32 => _mm256_madd_epi16(_mm256_add_epi16(a, b), ones),
                            _ => _mm256_add_epi32(
                                _mm256_madd_epi16(a, ones),
                                _mm256_madd_epi16(b, ones),
                            ),
                        };
                        sums[row][half] = in_order::<R>(_mm256_add_epi32(sums[row][half], both));
                    }
                }
            }
            for row in 0..R {
                out[row] = [_mm256_cvtepi32_ps(sums[row][0]), _mm256_cvtepi32_ps(sums[row][1])];
            }
        }
        out
    }

    /// The zero point is taken out in floats, which is exact and needs no scalar work.
    #[inline(always)]
    fn dot_span<const SPAN: usize, const RUN: usize, const P: usize, const R: usize>(
        self,
        codes: [&Q8Block; P],
        span: usize,
        zero_point: Option<i32>,
        rows: [&Int8Block; R],
    ) -> [[Lanes; R]; P] {
        let mut out = [[self.splat(0.0); R]; P];
        unsafe {
            let ones = _mm256_set1_epi16(1);
            for panel in 0..P {
                let (mut sums, mut short) = ([self.words(0); R], [self.words(0); R]);
                groups!(|index| if index < SPAN / 4 {
                    let group = span * SPAN / 4 + index;
                    let codes: Words = cast(codes[panel].groups[group]);
                    for row in 0..R {
                        let values = _mm256_set1_epi32(rows[row].group(group));
                        for half in 0..2 {
                            let (short, sum) = (&mut short[row][half], &mut sums[row][half]);
                            *short =
                                _mm256_add_epi16(*short, _mm256_maddubs_epi16(codes[half], values));
                            if (index + 1).is_multiple_of(RUN) {
                                *sum = in_order::<R>(_mm256_add_epi32(
                                    *sum,
                                    _mm256_madd_epi16(*short, ones),
                                ));
                                *short = _mm256_setzero_si256();
                            } else {
                                *short = in_order::<R>(*short);
                            }
                        }
                    }
                });
                for row in 0..R {
                    let dots = &mut out[panel][row];
                    *dots = self.to_floats(sums[row]);
                    if let Some(zero_point) = zero_point {
                        let total = self.splat(rows[row].float_total::<SPAN>(span));
                        *dots = self.fma(total, self.splat(-zero_point as f32), *dots);
                    }
                }
            }
        }
        out
    }
}
