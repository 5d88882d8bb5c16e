//! The reference that the other instruction sets are tested against.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::cast;
use half::f16;

use super::ops::{self, Quads, Simd, split_nibbles};
use crate::cpu::blocks::{Block, Q4Block, Q8Block};
use crate::cpu::isa::LANES;
use crate::operand::Int8Block;

type Lanes = [f32; LANES];
type Words = [u32; LANES];

#[derive(Clone, Copy)]
pub struct Scalar;

/// Multiplies one block by each row. `level` maps the block's codes to their levels.
fn dot<const R: usize>(
    block: &impl Block,
    level: fn(u8) -> i32,
    rows: [&Int8Block; R],
) -> [Lanes; R] {
    let levels: [_; LANES] = from_fn(|lane| block.get(lane).0.map(level));
    let dot = |levels: &[i32], row: &Int8Block| {
        levels.iter().zip(row.values).map(|(level, value)| level * i32::from(value)).sum::<i32>()
    };
    rows.map(|row| from_fn(|lane| dot(&levels[lane], row) as f32))
}

/// Multiplies some groups of a block by one row. A copy in every tile would be slow to compile.
#[inline(never)]
fn dot_groups(block: &Q8Block, groups: Range<usize>, start: i32, row: &Int8Block) -> Lanes {
    let mut sums = [start; LANES];
    for group in groups {
        for (sum, codes) in sums.iter_mut().zip(&block.groups[group]) {
            for (&code, &value) in codes.iter().zip(&row.values.as_chunks::<4>().0[group]) {
                *sum += i32::from(code) * i32::from(value);
            }
        }
    }
    sums.map(|sum| sum as f32)
}

#[inline(never)]
fn add_quads(sums: &mut Words, quads: &Quads, factor: u32) {
    for (sum, quad) in sums.iter_mut().zip(quads) {
        for (stored, factor) in quad.to_le_bytes().into_iter().zip(factor.to_le_bytes()) {
            *sum = sum.wrapping_add_signed(i32::from(stored.cast_signed()) * i32::from(factor));
        }
    }
}

impl Simd for Scalar {
    type F32 = Lanes;
    type Words = Words;

    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    fn load(self, values: &Lanes) -> Lanes {
        *values
    }

    fn load_f16(self, bits: &[u16; LANES]) -> Lanes {
        bits.map(|bits| f16::from_bits(bits).to_f32())
    }

    fn load_bf16_pairs(self, bits: &[u32; LANES]) -> [Lanes; 2] {
        [bits.map(|b| f32::from_bits(b << 16)), bits.map(|b| f32::from_bits(b & 0xffff_0000))]
    }

    fn store(self, vector: Lanes) -> Lanes {
        vector
    }

    fn add(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| a[i] + b[i])
    }

    fn sub(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| a[i] - b[i])
    }

    fn mul(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| a[i] * b[i])
    }

    fn div(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| a[i] / b[i])
    }

    fn fma(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        from_fn(|i| a[i].mul_add(b[i], c[i]))
    }

    fn max(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    fn min(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }

    fn shift_into_exponent(self, vector: Lanes) -> Lanes {
        vector.map(|value| f32::from_bits(value.to_bits() << 23))
    }

    fn widen(self, halves: &[u16; LANES]) -> Words {
        halves.map(u32::from)
    }

    fn and(self, a: Words, b: Words) -> Words {
        from_fn(|i| a[i] & b[i])
    }

    fn xor(self, a: Words, b: Words) -> Words {
        from_fn(|i| a[i] ^ b[i])
    }

    fn add_words(self, a: Words, b: Words) -> Words {
        from_fn(|i| a[i].wrapping_add(b[i]))
    }

    fn widen_signed(self, bytes: &[i8; LANES]) -> Words {
        bytes.map(|byte| i32::from(byte).cast_unsigned())
    }

    fn to_floats(self, words: Words) -> Lanes {
        words.map(|word| word.cast_signed() as f32)
    }

    fn times(self, words: Words, factor: u32) -> Words {
        words.map(|word| word * factor)
    }

    fn shift_left(self, words: Words, bits: u32) -> Words {
        words.map(|word| word << bits)
    }

    fn shift_right(self, words: Words, bits: u32) -> Words {
        words.map(|word| word >> bits)
    }

    fn shift_each_right(self, words: Words, bits: Words) -> Words {
        from_fn(|i| words[i] >> bits[i])
    }

    fn look_up(self, table: Words, indices: Words) -> Words {
        let [table, indices]: [[[u8; 16]; 4]; 2] = cast([table, indices]);
        let pick =
            |quarter: usize, index: u8| table[quarter].get(usize::from(index)).map_or(0, |it| *it);
        cast::<[_; 4], _>(from_fn(|quarter| indices[quarter].map(|index| pick(quarter, index))))
    }

    fn look_up_nibbles(self, table: Words, nibbles: u64) -> Lanes {
        let table: [i8; 64] = cast(table);
        split_nibbles(nibbles).map(|index| table[usize::from(index)].into())
    }

    fn add_products<const Q: usize, const C: usize>(
        self,
        stored: [[&Quads; ops::RUN]; C],
        factors: [&[u32; ops::RUN]; Q],
        sums: &mut [[Words; C]; Q],
    ) {
        for (sums, factors) in sums.iter_mut().zip(factors) {
            for (sums, stored) in sums.iter_mut().zip(stored) {
                for (quads, factor) in stored.into_iter().zip(factors) {
                    add_quads(sums, quads, *factor);
                }
            }
        }
    }

    fn dot_q8<const P: usize, const R: usize>(
        self,
        weights: [&Q8Block; P],
        rows: [&Int8Block; R],
    ) -> [[Lanes; R]; P] {
        weights.map(|block| dot(block, |code| (code as i8).into(), rows))
    }

    fn dot_q4<const P: usize, const R: usize>(
        self,
        weights: [&Q4Block; P],
        rows: [&Int8Block; R],
    ) -> [[Lanes; R]; P] {
        weights.map(|block| dot(block, |code| i32::from(code) - 8, rows))
    }

    fn dot_span<const SPAN: usize, const RUN: usize, const P: usize, const R: usize>(
        self,
        codes: [&Q8Block; P],
        span: usize,
        zero_point: Option<i32>,
        rows: [&Int8Block; R],
    ) -> [[Lanes; R]; P] {
        let own = span * SPAN / 4..(span + 1) * SPAN / 4;
        let start = |row: &Int8Block| row.start::<SPAN>(span, zero_point);
        codes.map(|block| rows.map(|row| dot_groups(block, own.clone(), start(row), row)))
    }
}
