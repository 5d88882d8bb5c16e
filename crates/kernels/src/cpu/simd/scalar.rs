//! The reference that the other instruction sets are tested against.

use std::array::from_fn;

use half::f16;

use super::{LANES, Simd};
use crate::cpu::blocks::{Mxfp4Block, Q4Block, Q8Block};
use crate::operand::Int8Block;

type Lanes = [f32; LANES];

#[derive(Clone, Copy)]
pub struct Scalar;

fn dot(weight: impl Fn(usize, usize) -> i32, row: &Int8Block) -> Lanes {
    from_fn(|lane| {
        let terms = row.values.iter().enumerate();
        terms.map(|(column, &value)| weight(lane, column) * i32::from(value)).sum::<i32>() as f32
    })
}

impl Simd for Scalar {
    type F32 = Lanes;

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

    fn dot_q8<const P: usize, const R: usize>(
        self,
        weights: [&Q8Block; P],
        rows: [&Int8Block; R],
    ) -> [[Lanes; R]; P] {
        weights.map(|block| rows.map(|row| dot(|lane, column| block.level(lane, column), row)))
    }

    fn dot_q4<const P: usize, const R: usize>(
        self,
        weights: [&Q4Block; P],
        rows: [&Int8Block; R],
    ) -> [[Lanes; R]; P] {
        weights.map(|block| rows.map(|row| dot(|lane, column| block.level(lane, column), row)))
    }

    fn dot_mxfp4<const P: usize, const R: usize>(
        self,
        weights: [&Mxfp4Block; P],
        rows: [&Int8Block; R],
    ) -> [[Lanes; R]; P] {
        weights.map(|block| rows.map(|row| dot(|lane, column| block.level(lane, column), row)))
    }
}
