//! The products of attention over keys and values in f16, which are summed in f32.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use std::array::from_fn;
use std::ops::Range;

use super::cache::{HalfVector, keys_and_values};
use super::math::exp;
use super::passes::{Lanes, Pass};
use super::simd::{Simd, kernel};
use super::softmax::{
    BLOCK_PAGES, GROUP_QUERIES, Group, NextBlock, Products, Scores, Tile, attend_as,
};
use crate::{AttentionShape, PAGE_TOKENS};

/// Computes `sums[q][c] += Σ_k factors[q][k] × vectors[c][k × stride]`, for `k` in `steps`, in
/// order.
#[inline(always)]
fn accumulate<S: Simd, const Q: usize, const C: usize>(
    simd: S,
    factors: [&[f32]; Q],
    vectors: [&[HalfVector]; C],
    stride: usize,
    steps: Range<usize>,
    next: &mut NextBlock,
    sums: &mut [[S::F32; C]; Q],
) {
    assert!(factors.iter().all(|factors| steps.end <= factors.len()));
    assert!(vectors.iter().all(|vectors| steps.end * stride < vectors.len() + stride));
    for step in steps {
        // The prefetch keeps pace with the reading, in which two vectors make a line.
        if step.is_multiple_of(2 * BLOCK_PAGES / C) {
            next.step(1);
        }
        let mut loaded = [simd.splat(0.0); C];
        for c in 0..C {
            // SAFETY: the assertions above cover this access and the one to `factors`.
            loaded[c] = simd.load_f16(unsafe { vectors[c].get_unchecked(step * stride) });
        }
        for q in 0..Q {
            let factor = simd.splat(unsafe { *factors[q].get_unchecked(step) });
            for c in 0..C {
                sums[q][c] = simd.fma(factor, loaded[c], sums[q][c]);
            }
        }
    }
}

struct Floats<'a, const Q: usize> {
    shape: &'a AttentionShape,
    queries: [&'a [f32]; Q],
}

#[inline(always)]
fn pages(seen: &Range<usize>) -> Range<usize> {
    seen.start / PAGE_TOKENS..seen.end.div_ceil(PAGE_TOKENS)
}

impl<'a, const Q: usize> Products<'a, Q> for Floats<'a, Q> {
    const SCORE_UNIT: f32 = 1.0;

    #[inline(always)]
    fn new(tile: &Tile<'a>, first: usize, _: &mut [Lanes]) -> Self {
        Self { shape: tile.shape, queries: from_fn(|q| tile.query(first + q).values) }
    }

    #[inline(always)]
    fn exp<S: Simd>(simd: S, score: S::F32) -> S::F32 {
        exp(simd, score)
    }

    #[inline(always)]
    fn score<S: Simd, const C: usize>(&self, simd: S, group: Group, scores: &mut [Scores; Q]) {
        let (shape, pages) = (self.shape, pages(&group.seen));
        for first in (pages.start / C * C..pages.end).step_by(C) {
            let (mut keys, mut sums) = ([&[][..]; C], [[simd.splat(0.0); C]; Q]);
            for c in 0..C {
                keys[c] = keys_and_values(shape, group.block[first + c]).0;
            }
            accumulate(simd, self.queries, keys, 1, 0..shape.head_width, group.next, &mut sums);
            for q in 0..Q {
                for c in 0..C {
                    scores[q][first + c] =
                        simd.store(simd.mul(sums[q][c], simd.splat(shape.scale)));
                }
            }
        }
    }

    #[inline(always)]
    fn add_values<S: Simd, const C: usize>(
        &self,
        simd: S,
        Group { block, seen, next }: Group,
        weights: &[Scores; Q],
        own: &Range<usize>,
        out: &mut [Lanes],
    ) {
        let vectors = out.len() / Q;
        for first in own.clone().step_by(C) {
            // Where fewer are left, the last is repeated.
            let columns: [usize; C] = from_fn(|c| (first + c).min(own.end - 1));
            let mut sums = [[simd.splat(0.0); C]; Q];
            for q in 0..Q {
                for c in 0..C {
                    sums[q][c] = simd.load(&out[q * vectors + columns[c]]);
                }
            }
            for page in pages(&seen) {
                // Slots outside `seen` hold another sequence's values, which may be NaN.
                let offset = page * PAGE_TOKENS;
                let slots = seen.start.saturating_sub(offset)..(seen.end - offset).min(PAGE_TOKENS);
                let mut values = [keys_and_values(self.shape, block[page]).1; C];
                for c in 0..C {
                    values[c] = &values[c][columns[c]..];
                }
                let factors = from_fn(|q| weights[q][page].as_slice());
                accumulate(simd, factors, values, vectors, slots, next, &mut sums);
            }
            for q in 0..Q {
                for c in 0..C {
                    out[q * vectors + columns[c]] = simd.store(sums[q][c]);
                }
            }
        }
    }
}

kernel! {
    pub(super) fn attend_tile(simd, tile: &Tile, pass: &mut Pass, out: &mut [Lanes]) {
        match (tile.queries.len(), S::WIDE) {
            (..=2, true) => attend_as::<S, Floats<_>, 2, 4>(simd, tile, pass, out),
            (..=2, false) => attend_as::<S, Floats<_>, 2, 2>(simd, tile, pass, out),
            (_, true) => attend_as::<S, Floats<_>, GROUP_QUERIES, 4>(simd, tile, pass, out),
            (_, false) => attend_as::<S, Floats<_>, GROUP_QUERIES, 1>(simd, tile, pass, out),
        }
    }
}
