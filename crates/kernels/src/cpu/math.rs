//! Our own versions of the functions that libraries compute differently from platform to platform.

use super::simd::{LANES, Simd, fold_halves};
use crate::Squash;
use crate::row_ops::GELU;

/// Returns `e^x` within two units in the last place: exactly 1 at 0, and exactly 0 from -88 down.
#[inline(always)]
pub(super) fn exp<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    // Adding this leaves round(x / ln 2) + 127, the biased exponent, in the lowest bits.
    const SHIFT: f32 = ((3 << 22) + 127) as f32;
    // This is ln 2 in two parts, the first so short that its products are exact.
    const LN2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let x = simd.min(simd.splat(88.0), simd.max(simd.splat(-88.0), x));
    let shifted = simd.fma(x, simd.splat(std::f32::consts::LOG2_E), simd.splat(SHIFT));
    let whole = simd.sub(shifted, simd.splat(SHIFT));
    let mut rest = x;
    for part in LN2 {
        rest = simd.fma(whole, simd.splat(-part), rest);
    }
    let mut series = simd.splat(1.0 / 5040.0);
    for coefficient in TAYLOR {
        series = simd.fma(series, rest, simd.splat(coefficient));
    }
    simd.mul(series, simd.shift_into_exponent(shifted))
}

/// Returns `x / (1 + e^y)`. That is the sigmoid of `-y` if `x` is 1, and its SiLU if `x` is `-y`.
#[inline(always)]
pub(super) fn over_one_plus_exp<S: Simd>(simd: S, x: S::F32, y: S::F32) -> S::F32 {
    simd.div(x, simd.add(simd.splat(1.0), exp(simd, y)))
}

#[inline(always)]
pub(super) fn squash<S: Simd>(simd: S, values: &[f32; LANES], kind: Squash) -> [f32; LANES] {
    let (x, one) = (simd.load(values), simd.splat(1.0));
    let negated = simd.sub(simd.splat(0.0), x);
    simd.store(match kind {
        Squash::Sigmoid => over_one_plus_exp(simd, one, negated),
        Squash::Silu => over_one_plus_exp(simd, x, negated),
        Squash::Gelu => {
            let slope = simd.fma(simd.mul(x, x), simd.splat(-GELU[1]), simd.splat(-GELU[0]));
            over_one_plus_exp(simd, x, simd.mul(x, slope))
        }
        Squash::Tanh => {
            simd.sub(over_one_plus_exp(simd, simd.splat(2.0), simd.add(negated, negated)), one)
        }
        Squash::Identity => x,
    })
}

pub(super) fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { libm::log1pf(libm::expf(x)) }
}

pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-x))
}

#[inline(always)]
pub(super) fn sum_lanes<S: Simd>(simd: S, vector: S::F32) -> f32 {
    fold_halves(simd.store(vector), |a, b| a + b)
}

#[inline(always)]
pub(super) fn any_greater<S: Simd>(simd: S, a: S::F32, b: S::F32) -> bool {
    simd.store(a).into_iter().zip(simd.store(b)).fold(false, |any, (a, b)| any | (a > b))
}

#[inline(always)]
pub(super) fn mean<S: Simd>(simd: S, row: &[f32]) -> f32 {
    let (whole, rest) = row.as_chunks();
    let mut last = [0.0; LANES];
    last[..rest.len()].copy_from_slice(rest);
    let mut sum = simd.load(&last);
    for values in whole {
        sum = simd.add(sum, simd.load(values));
    }
    sum_lanes(simd, sum) / row.len() as f32
}

#[inline(always)]
pub(super) fn mean_square<S: Simd>(simd: S, row: &[f32]) -> f32 {
    let (whole, rest) = row.as_chunks();
    let mut last = [0.0; LANES];
    last[..rest.len()].copy_from_slice(rest);
    let mut sum = simd.splat(0.0);
    for values in whole {
        let values = simd.load(values);
        sum = simd.fma(values, values, sum);
    }
    let last = simd.load(&last);
    sum_lanes(simd, simd.fma(last, last, sum)) / row.len() as f32
}
