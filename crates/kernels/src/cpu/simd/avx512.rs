//! AVX-512 with VNNI: one register makes the sixteen lanes.
//!
//! Every `unsafe` block here needs only those instructions, which an `Avx512` value proves.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::avx2::Avx2;
use super::ops::{self, Quads, Simd, split_nibbles};
use crate::cpu::blocks::{Q4Block, Q8Block};
use crate::cpu::isa::LANES;
use crate::operand::Int8Block;

#[derive(Clone, Copy)]
pub struct Avx512(());

/// A block whose levels `vpdpbusd` can read as unsigned bytes, each `OFFSET` too large.
trait Unsigned {
    const OFFSET: i32;
    fn group(&self, simd: Avx512, index: usize) -> __m512i;
}

impl Unsigned for Q8Block {
    const OFFSET: i32 = 128;

    #[inline(always)]
    fn group(&self, _: Avx512, index: usize) -> __m512i {
        unsafe { _mm512_xor_si512(cast(self.groups[index]), _mm512_set1_epi8(-128)) }
    }
}

impl Unsigned for Q4Block {
    const OFFSET: i32 = 8;

    #[inline(always)]
    fn group(&self, simd: Avx512, index: usize) -> __m512i {
        self.codes.group(simd, index)
    }
}

impl Avx512 {
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
    pub fn new() -> Self {
        Self(())
    }

    #[inline(always)]
    fn dot<B: Unsigned, const P: usize, const R: usize>(
        self,
        weights: [&B; P],
        rows: [&Int8Block; R],
    ) -> [[__m512; R]; P] {
        let mut out = [[self.splat(0.0); R]; P];
        unsafe {
            let mut sums = [[_mm512_setzero_si512(); P]; R];
            for row in 0..R {
                sums[row] = [_mm512_set1_epi32(-B::OFFSET * rows[row].sum); P];
            }
            for group in 0..8 {
                let mut levels = [_mm512_setzero_si512(); P];
                for panel in 0..P {
                    levels[panel] = weights[panel].group(self, group);
                }
                for row in 0..R {
                    let values = _mm512_set1_epi32(rows[row].group(group));
                    for panel in 0..P {
                        let sum = &mut sums[row][panel];
                        *sum = _mm512_dpbusd_epi32(*sum, levels[panel], values);
                    }
                }
            }
            for row in 0..R {
                for panel in 0..P {
                    out[panel][row] = _mm512_cvtepi32_ps(sums[row][panel]);
                }
            }
        }
        out
    }
}

macro_rules! lanewise {
    ($type:ty: $($name:ident($($argument:ident),+) = $intrinsic:ident;)+) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),+) -> $type {
            unsafe { $intrinsic($($argument),+) }
        }
    )+};
}

impl Simd for Avx512 {
    type F32 = __m512;
    type Words = __m512i;
    const WIDE: bool = true;

    lanewise! {
        __m512:
        add(a, b) = _mm512_add_ps;
        sub(a, b) = _mm512_sub_ps;
        mul(a, b) = _mm512_mul_ps;
        div(a, b) = _mm512_div_ps;
        fma(a, b, c) = _mm512_fmadd_ps;
        max(a, b) = _mm512_max_ps;
        min(a, b) = _mm512_min_ps;
    }
    lanewise! {
        __m512i:
        and(a, b) = _mm512_and_si512;
        xor(a, b) = _mm512_xor_si512;
        add_words(a, b) = _mm512_add_epi32;
        shift_each_right(words, bits) = _mm512_srlv_epi32;
        look_up(table, indices) = _mm512_shuffle_epi8;
    }

    #[inline(always)]
    fn widen(self, halves: &[u16; LANES]) -> __m512i {
        unsafe { _mm512_cvtepu16_epi32(cast(*halves)) }
    }

    #[inline(always)]
    fn widen_signed(self, bytes: &[i8; LANES]) -> __m512i {
        unsafe { _mm512_cvtepi8_epi32(cast(*bytes)) }
    }

    #[inline(always)]
    fn to_floats(self, words: __m512i) -> __m512 {
        unsafe { _mm512_cvtepi32_ps(words) }
    }

    #[inline(always)]
    fn times(self, words: __m512i, factor: u32) -> __m512i {
        unsafe { _mm512_mullo_epi16(words, _mm512_set1_epi16(factor as i16)) }
    }

    #[inline(always)]
    fn shift_left(self, words: __m512i, bits: u32) -> __m512i {
        unsafe { _mm512_sllv_epi32(words, self.words(bits)) }
    }

    #[inline(always)]
    fn shift_right(self, words: __m512i, bits: u32) -> __m512i {
        unsafe { _mm512_srlv_epi32(words, self.words(bits)) }
    }

    #[inline(always)]
    fn look_up_nibbles(self, table: __m512i, nibbles: u64) -> __m512 {
        unsafe {
            let bytes =
                _mm_shuffle_epi8(_mm512_castsi512_si128(table), cast(split_nibbles(nibbles)));
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes))
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> __m512 {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, bits: &[u16; LANES]) -> __m512 {
        unsafe { _mm512_cvtph_ps(cast(*bits)) }
    }

    #[inline(always)]
    fn load_bf16_pairs(self, bits: &[u32; LANES]) -> [__m512; 2] {
        let bits = cast(*bits);
        unsafe {
            let high = _mm512_and_si512(bits, _mm512_set1_epi32(-0x1_0000));
            [cast(_mm512_slli_epi32::<16>(bits)), cast(high)]
        }
    }

    #[inline(always)]
    fn store(self, vector: __m512) -> [f32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn max_lanes(self, vector: __m512) -> f32 {
        unsafe { Avx2::new() }.max_lanes(cast(vector))
    }

    #[inline(always)]
    fn shift_into_exponent(self, vector: __m512) -> __m512 {
        unsafe { cast(_mm512_slli_epi32::<23>(cast(vector))) }
    }

    #[inline(always)]
    fn round_to_bytes(self, [a, b, c, d]: [__m512; ops::RUN]) -> [[u32; ops::RUN]; ops::RUN] {
        unsafe {
            let low = _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b));
            let high = _mm512_packs_epi32(_mm512_cvtps_epi32(c), _mm512_cvtps_epi32(d));
            cast(_mm512_packs_epi16(low, high))
        }
    }

    #[inline(always)]
    fn add_products<const Q: usize, const C: usize>(
        self,
        stored: [[&Quads; ops::RUN]; C],
        factors: [&[u32; ops::RUN]; Q],
        sums: &mut [[__m512i; C]; Q],
    ) {
        for step in 0..ops::RUN {
            for q in 0..Q {
                let factor = self.words(factors[q][step]);
                for c in 0..C {
                    sums[q][c] =
                        unsafe { _mm512_dpbusd_epi32(sums[q][c], factor, cast(*stored[c][step])) };
                }
            }
        }
    }

    #[inline(always)]
    fn dot_q8<const P: usize, const R: usize>(
        self,
        weights: [&Q8Block; P],
        rows: [&Int8Block; R],
    ) -> [[__m512; R]; P] {
        self.dot(weights, rows)
    }

    #[inline(always)]
    fn dot_q4<const P: usize, const R: usize>(
        self,
        weights: [&Q4Block; P],
        rows: [&Int8Block; R],
    ) -> [[__m512; R]; P] {
        self.dot(weights, rows)
    }

    #[inline(always)]
    fn dot_span<const SPAN: usize, const RUN: usize, const P: usize, const R: usize>(
        self,
        codes: [&Q8Block; P],
        span: usize,
        zero_point: Option<i32>,
        rows: [&Int8Block; R],
    ) -> [[__m512; R]; P] {
        let (groups, mut out) = (SPAN / 4, [[self.splat(0.0); R]; P]);
        unsafe {
            let mut sums = [[_mm512_setzero_si512(); P]; R];
            for row in 0..R {
                sums[row] = [_mm512_set1_epi32(rows[row].start::<SPAN>(span, zero_point)); P];
            }
            for index in 0..groups {
                let group = span * groups + index;
                for row in 0..R {
                    let values = _mm512_set1_epi32(rows[row].group(group));
                    for panel in 0..P {
                        let sum = &mut sums[row][panel];
                        *sum = _mm512_dpbusd_epi32(*sum, cast(codes[panel].groups[group]), values);
                    }
                }
            }
            for row in 0..R {
                for panel in 0..P {
                    out[panel][row] = self.to_floats(sums[row][panel]);
                }
            }
        }
        out
    }
}
