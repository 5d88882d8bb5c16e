//! Attention over 8-bit keys and values, in which both products are exact sums of integers.
//!
//! As in `attention.rs`, blocks are fixed by absolute position, and a position that a query cannot
//! see changes nothing. A block's softmax weights are rounded to seven bits with a scale of their
//! own. Their total is taken before that rounding. Scores are in powers of two.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use std::array::from_fn;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::attention::{BLOCK_PAGES, BLOCK_TOKENS, Scores, TILE_QUERIES, Tile, pass_scores};
use super::math::{max_lanes, sum_lanes};
use super::passes::{Lanes, Pass};
use super::prefetch::prefetch;
use super::q8_cache::{Head, SHORT_SUM_LIMIT, code_query, runs};
use super::simd::{LANES, Quads, RUN, Simd, kernel};
use crate::PAGE_TOKENS;

/// The most queries that use a block while it is in the L1 cache.
pub(super) const MOST_QUERIES: usize = 8 * TILE_QUERIES;
/// A block with smaller weights counts as having none.
const LEAST_WEIGHT: f32 = 1e-30;

const _: () = assert!(BLOCK_PAGES == RUN && PAGE_TOKENS == 4 * RUN);

type Block<'a> = [Head<'a>; BLOCK_PAGES];

/// A query's running softmax.
struct Softmax {
    totals: [f32; LANES],
    largest: f32,
    /// What the products of the query's codes are multiplied by.
    factor: f32,
    visible: Range<usize>,
}

/// Returns `2^x` within 0.02%, for `x` up to 0. It is exactly 0 from -127 down.
#[inline(always)]
fn exp2<S: Simd>(simd: S, x: S::F32) -> S::F32 {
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
fn prefetch_run(run: &[Quads; RUN]) {
    run.iter().for_each(|quads| prefetch::<1>(quads.as_ptr().cast()));
}

/// Scores a block for `Q` queries, `C` pages at a time.
#[inline(always)]
fn score<S: Simd, const Q: usize, const C: usize>(
    simd: S,
    block: &Block,
    next: Option<&Block>,
    codes: &[[[u32; RUN]; Q]],
    queries: &[Softmax; Q],
    scores: &mut [Scores; Q],
) {
    for first in (0..BLOCK_PAGES).step_by(C) {
        let keys: [_; C] = from_fn(|c| &block[first + c].keys[..codes.len()]);
        let mut sums = [from_fn(|c| bytemuck::cast(*block[first + c].starts)); Q];
        for (run, codes) in codes.iter().enumerate() {
            if let Some(next) = next {
                (0..C).for_each(|c| prefetch_run(&next[first + c].keys[run]));
            }
            let stored = from_fn(|c| keys[c][run].each_ref());
            simd.add_products::<Q, C>(stored, codes.each_ref(), &mut sums);
        }
        for c in 0..C {
            let [key_scales, _] = simd.load_bf16_pairs(block[first + c].scales);
            for q in 0..Q {
                let products = simd.mul(simd.to_floats(sums[q][c]), key_scales);
                scores[q][first + c] =
                    simd.store(simd.mul(products, simd.splat(queries[q].factor)));
            }
        }
    }
}

impl Softmax {
    /// Takes in a block's scores, and scales `out` to any new largest one. Returns the scale and
    /// the codes of the values' weights.
    #[inline(always)]
    fn weigh<S: Simd>(
        &mut self,
        simd: S,
        block: &Block,
        start: usize,
        scores: &mut Scores,
        out: &mut [[f32; LANES]],
    ) -> (f32, [[u32; RUN]; BLOCK_PAGES]) {
        if start < self.visible.start || self.visible.end < start + BLOCK_TOKENS {
            let [from, to] = [self.visible.start, self.visible.end]
                .map(|position| position.saturating_sub(start).min(BLOCK_TOKENS));
            scores.as_flattened_mut()[..from].fill(f32::NEG_INFINITY);
            scores.as_flattened_mut()[to..].fill(f32::NEG_INFINITY);
        }
        let (mut lanes, mut totals) = (simd.splat(self.largest), simd.load(&self.totals));
        for scores in &*scores {
            lanes = simd.max(simd.load(scores), lanes);
        }
        let largest = max_lanes(simd, lanes);
        if largest > self.largest {
            let correction = exp2(simd, simd.splat(self.largest - largest));
            (self.largest, totals) = (largest, simd.mul(totals, correction));
            for values in out {
                *values = simd.store(simd.mul(simd.load(values), correction));
            }
        }
        let mut weights = [simd.splat(0.0); BLOCK_PAGES];
        let mut slot_sums = simd.splat(LEAST_WEIGHT);
        for page in 0..BLOCK_PAGES {
            let weight = exp2(simd, simd.sub(simd.load(&scores[page]), simd.splat(self.largest)));
            totals = simd.add(totals, weight);
            weights[page] = simd.mul(weight, simd.load_bf16_pairs(block[page].scales)[1]);
            slot_sums = simd.add(slot_sums, weights[page]);
        }
        self.totals = simd.store(totals);
        // Two slots of all four pages share a 16-bit sum of products.
        let scale = max_lanes(simd, slot_sums) * (2.0 / SHORT_SUM_LIMIT);
        let (inverse, mut codes) = (simd.splat(1.0 / scale), [[0; RUN]; BLOCK_PAGES]);
        for page in 0..BLOCK_PAGES {
            codes[page] = bytemuck::cast(simd.round_to_bytes(simd.mul(weights[page], inverse)));
        }
        (scale, codes)
    }
}

/// Adds a block's weighted values to `Q` queries' results, `C` vectors at a time.
#[inline(always)]
fn add_values<S: Simd, const Q: usize, const C: usize>(
    simd: S,
    block: &Block,
    next: Option<&Block>,
    codes: &[[[u32; BLOCK_PAGES]; Q]; RUN],
    scales: [f32; Q],
    own: &Range<usize>,
    out: &mut [[f32; LANES]],
) {
    let vectors = out.len() / Q;
    for first in own.clone().step_by(C) {
        // Where fewer are left, the last is repeated.
        let columns: [usize; C] = from_fn(|c| (first + c).min(own.end - 1));
        let values: [[_; RUN]; C] = from_fn(|c| from_fn(|page| &block[page].values[columns[c]]));
        let mut sums = [[simd.words(0); C]; Q];
        for group in 0..RUN {
            if let Some(next) = next {
                columns.iter().for_each(|&column| prefetch_run(&next[group].values[column]));
            }
            let stored = from_fn(|c| from_fn(|page| &values[c][page][group]));
            simd.add_products::<Q, C>(stored, codes[group].each_ref(), &mut sums);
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

#[inline(always)]
fn find_block<'a>(tile: &Tile<'a>, index: usize, visible: &Range<usize>) -> Block<'a> {
    let first = index * BLOCK_PAGES;
    [
        Head::of(tile.head_bytes(first, visible)),
        Head::of(tile.head_bytes(first + 1, visible)),
        Head::of(tile.head_bytes(first + 2, visible)),
        Head::of(tile.head_bytes(first + 3, visible)),
    ]
}

/// Runs the tile's queries `Q` at a time. Where fewer are left, the last is repeated.
#[inline(always)]
fn attend_as<S: Simd, const Q: usize, const C: usize>(
    simd: S,
    tile: &Tile,
    pass: &mut Pass,
    out: &mut [Lanes],
) {
    let (runs, count) = (runs(tile.shape.head_width), tile.queries.len().next_multiple_of(Q));
    let out = &mut out[..count * runs];
    let mut codes = vec![[[0; RUN]; Q]; count / Q * runs];
    let (mut own_codes, mut softmaxes) = (vec![[0; RUN]; runs], Vec::with_capacity(count));
    for index in 0..count {
        let query = &tile.queries[index.min(tile.queries.len() - 1)];
        let factor = code_query(query.values, &mut out[..runs], &mut own_codes);
        for (codes, own) in codes[index / Q * runs..].iter_mut().zip(&own_codes) {
            codes[index % Q] = *own;
        }
        softmaxes.push(Softmax {
            totals: [query.sink.map_or(0.0, |_| 1.0 / LANES as f32); LANES],
            largest: query.sink.map_or(f32::MIN, |sink| sink * LOG2_E),
            factor: factor * (tile.shape.scale * LOG2_E),
            visible: query.visible.clone(),
        });
    }
    out.fill([0.0; LANES]);

    let visible = softmaxes[0].visible.start..softmaxes[count - 1].visible.end;
    let blocks = pass.blocks(visible.start / BLOCK_TOKENS..visible.end.div_ceil(BLOCK_TOKENS));
    let own_vectors = pass.vectors(runs);
    let mut following = find_block(tile, blocks.start, &visible);
    let (mut scores, mut weights) =
        ([[[0.0; LANES]; BLOCK_PAGES]; Q], [[[0; BLOCK_PAGES]; Q]; RUN]);
    for index in blocks.clone() {
        let (block, start) = (
            std::mem::replace(&mut following, find_block(tile, index + 1, &visible)),
            index * BLOCK_TOKENS,
        );
        for head in &following {
            [head.scales, head.starts].iter().for_each(|it| prefetch::<1>(it.as_ptr().cast()));
        }
        // No hardware can predict where the next page is, so the first queries prefetch it.
        let mut next = Some(&following);
        let groups = softmaxes.as_chunks_mut::<Q>().0.iter_mut().zip(codes.chunks_exact(runs));
        for ((queries, codes), out) in groups.zip(out.chunks_exact_mut(Q * runs)) {
            if queries[Q - 1].visible.end <= start
                || start + BLOCK_TOKENS <= queries[0].visible.start
            {
                continue;
            }
            if !matches!(pass, Pass::Values { .. }) {
                score::<S, Q, C>(simd, &block, next, codes, queries, &mut scores);
            }
            if !pass_scores(pass, index - blocks.start, &mut scores) {
                continue;
            }
            let mut scales = [0.0; Q];
            for (q, out) in out.chunks_exact_mut(runs).enumerate() {
                let (scale, codes) = queries[q].weigh(simd, &block, start, &mut scores[q], out);
                scales[q] = scale;
                for group in 0..RUN {
                    weights[group][q] = from_fn(|page| codes[page][group]);
                }
            }
            add_values::<S, Q, C>(simd, &block, next.take(), &weights, scales, &own_vectors, out);
        }
    }

    for (softmax, out) in softmaxes.iter().zip(out.chunks_exact_mut(runs)) {
        let total = simd.splat(sum_lanes(simd, simd.load(&softmax.totals)));
        for values in out {
            *values = simd.store(simd.div(simd.load(values), total));
        }
    }
}

kernel! {
    pub(super) fn attend_tile(simd, tile: &Tile, pass: &mut Pass, out: &mut [Lanes]) {
        match (tile.queries.len(), S::WIDE) {
            (..=2, true) => attend_as::<S, 2, 4>(simd, tile, pass, out),
            (..=2, false) => attend_as::<S, 2, 1>(simd, tile, pass, out),
            (_, true) => attend_as::<S, TILE_QUERIES, 4>(simd, tile, pass, out),
            (_, false) => attend_as::<S, TILE_QUERIES, 1>(simd, tile, pass, out),
        }
    }
}
