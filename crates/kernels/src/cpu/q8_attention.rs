//! The products of attention over 8-bit keys and values, which are exact sums of integers.
//!
//! A block's softmax weights are rounded to seven bits with a scale of their own. Their total is
//! taken before that rounding. Scores are in powers of two.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use std::array::from_fn;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::passes::{Lanes, Pass};
use super::q8_cache::{Head, SHORT_SUM_LIMIT, code_query};
use super::simd::{RUN, Simd, kernel};
use super::softmax::{BLOCK_PAGES, Block, GROUP_QUERIES, Group, Products, Scores, Tile, attend_as};
use crate::PAGE_TOKENS;

/// A block with smaller weights counts as having none.
const LEAST_WEIGHT: f32 = 1e-30;

const _: () = assert!(BLOCK_PAGES == RUN && PAGE_TOKENS == 4 * RUN);

struct Codes<const Q: usize> {
    /// The queries' codes for each run of columns.
    runs: Vec<[[u32; RUN]; Q]>,
    /// What the products of each query's codes are multiplied by.
    factors: [f32; Q],
}

#[inline(always)]
fn heads<'a>(&[a, b, c, d]: &Block<'a>) -> [Head<'a>; BLOCK_PAGES] {
    [Head::of(a), Head::of(b), Head::of(c), Head::of(d)]
}

/// Multiplies each query's weights by the values' scales, and rounds them. Returns their scale, and
/// for each four slots their codes in each page.
#[inline(always)]
fn code_weights<S: Simd, const Q: usize>(
    simd: S,
    block: &[Head; BLOCK_PAGES],
    weights: &[Scores; Q],
) -> ([f32; Q], [[[u32; BLOCK_PAGES]; RUN]; Q]) {
    let mut scaled = [[simd.splat(0.0); BLOCK_PAGES]; Q];
    let (mut scales, mut codes) = ([0.0; Q], [[[0; BLOCK_PAGES]; RUN]; Q]);
    for q in 0..Q {
        let mut slot_sums = simd.splat(LEAST_WEIGHT);
        for page in 0..BLOCK_PAGES {
            let [_, value_scales] = simd.load_bf16_pairs(block[page].scales);
            scaled[q][page] = simd.mul(simd.load(&weights[q][page]), value_scales);
            slot_sums = simd.add(slot_sums, scaled[q][page]);
        }
        // Two slots of all four pages share a 16-bit sum of products.
        scales[q] = simd.max_lanes(slot_sums) * (2.0 / SHORT_SUM_LIMIT);
    }
    for q in 0..Q {
        for weights in &mut scaled[q] {
            *weights = simd.mul(*weights, simd.splat(1.0 / scales[q]));
        }
        codes[q] = simd.round_to_bytes(scaled[q]);
    }
    (scales, codes)
}

impl<const Q: usize> Products<'_, Q> for Codes<Q> {
    const SCORE_UNIT: f32 = LOG2_E;

    #[inline(always)]
    fn new(tile: &Tile, first: usize, scratch: &mut [Lanes]) -> Self {
        let (mut runs, mut factors) = (vec![[[0; RUN]; Q]; scratch.len()], [0.0; Q]);
        for q in 0..Q {
            let codes = runs.iter_mut().map(|run| &mut run[q]);
            let factor = code_query(tile.query(first + q).values, scratch, codes);
            factors[q] = factor * (tile.shape.scale * LOG2_E);
        }
        Self { runs, factors }
    }

    /// Returns `2^x` within 0.02%. It is exactly 0 from -127 down.
    #[inline(always)]
    fn exp<S: Simd>(simd: S, x: S::F32) -> S::F32 {
        // Adding this leaves round(x) + 127, the biased exponent, in the lowest bits.
        const SHIFT: f32 = ((3 << 22) + 127) as f32;
        let x = simd.max(simd.splat(-127.0), x);
        let shifted = simd.add(x, simd.splat(SHIFT));
        let rest = simd.sub(x, simd.sub(shifted, simd.splat(SHIFT)));
        let mut series = simd.splat(0.055_008_9);
        for coefficient in [0.242_211, 0.693_282_9, 1.0] {
            series = simd.fma(series, rest, simd.splat(coefficient));
        }
        simd.mul(series, simd.shift_into_exponent(shifted))
    }

    #[inline(always)]
    fn score<S: Simd, const C: usize>(&self, simd: S, group: Group, scores: &mut [Scores; Q]) {
        let block = heads(group.block);
        // This covers the headers. The rest of the prefetch keeps pace with the reading.
        group.next.step(2);
        for first in (0..BLOCK_PAGES).step_by(C) {
            let keys: [_; C] = from_fn(|c| &block[first + c].keys[..self.runs.len()]);
            let mut sums = [from_fn(|c| bytemuck::cast(*block[first + c].starts)); Q];
            for (run, codes) in self.runs.iter().enumerate() {
                group.next.step(C);
                let stored = from_fn(|c| keys[c][run].each_ref());
                simd.add_products::<Q, C>(stored, codes.each_ref(), &mut sums);
            }
            for c in 0..C {
                let [key_scales, _] = simd.load_bf16_pairs(block[first + c].scales);
                for q in 0..Q {
                    let products = simd.mul(simd.to_floats(sums[q][c]), key_scales);
                    scores[q][first + c] =
                        simd.store(simd.mul(products, simd.splat(self.factors[q])));
                }
            }
        }
    }

    #[inline(always)]
    fn add_values<S: Simd, const C: usize>(
        &self,
        simd: S,
        group: Group,
        weights: &[Scores; Q],
        own: &Range<usize>,
        out: &mut [Lanes],
    ) {
        let (block, vectors) = (heads(group.block), out.len() / Q);
        let (scales, codes) = code_weights(simd, &block, weights);
        for first in own.clone().step_by(C) {
            // Where fewer are left, the last is repeated.
            let columns: [usize; C] = from_fn(|c| (first + c).min(own.end - 1));
            let values: [[_; RUN]; C] =
                from_fn(|c| from_fn(|page| &block[page].values[columns[c]]));
            let mut sums = [[simd.words(0); C]; Q];
            for slots in 0..RUN {
                group.next.step(C);
                let stored = from_fn(|c| from_fn(|page| &values[c][page][slots]));
                simd.add_products::<Q, C>(stored, from_fn(|q| &codes[q][slots]), &mut sums);
            }
            for q in 0..Q {
                for c in 0..C {
                    if first + c < own.end {
                        let (out, sum) =
                            (&mut out[q * vectors + first + c], simd.to_floats(sums[q][c]));
                        *out = simd.store(simd.fma(sum, simd.splat(scales[q]), simd.load(out)));
                    }
                }
            }
        }
    }
}

kernel! {
    pub(super) fn attend_tile(simd, tile: &Tile, pass: &mut Pass, out: &mut [Lanes]) {
        match (tile.queries.len(), S::WIDE) {
            (..=2, true) => attend_as::<S, Codes<_>, 2, 4>(simd, tile, pass, out),
            (..=2, false) => attend_as::<S, Codes<_>, 2, 1>(simd, tile, pass, out),
            (_, true) => attend_as::<S, Codes<_>, GROUP_QUERIES, 4>(simd, tile, pass, out),
            (_, false) => attend_as::<S, Codes<_>, GROUP_QUERIES, 1>(simd, tile, pass, out),
        }
    }
}
