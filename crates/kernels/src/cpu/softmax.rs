//! Blocked attention with a running softmax, for either format of the KV cache.
//!
//! Blocks are fixed by absolute position. A position that a query cannot see gets a weight of
//! exactly zero and changes nothing, so a query's result is the same in whatever tile it runs.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use std::ops::Range;

use super::cache::{Cache, value_vectors};
use super::math::{any_greater, sum_lanes};
use super::passes::{Lanes, Pass};
use super::prefetch::{CACHE_LINE, prefetch};
use super::simd::{LANES, Simd};
use crate::aligned::Aligned;
use crate::{AttentionShape, PAGE_TOKENS};

pub(super) const BLOCK_PAGES: usize = 4;
pub(super) const BLOCK_TOKENS: usize = BLOCK_PAGES * PAGE_TOKENS;
/// The number of queries that share each key and value in registers.
pub(super) const GROUP_QUERIES: usize = 4;
/// The most queries that use a block while it is in the L1 cache.
pub(super) const TILE_QUERIES: usize = 8 * GROUP_QUERIES;
/// The vectors that a block's scores take between two passes, whose tiles have one group.
pub(super) const SCORE_VECTORS: usize = GROUP_QUERIES * BLOCK_PAGES;

/// One query's scores for a block.
pub(super) type Scores = [Lanes; BLOCK_PAGES];
/// One KV head's part of each page of a block.
pub(super) type Block<'a> = [&'a [u8]; BLOCK_PAGES];

pub(super) struct Query<'a> {
    pub values: &'a [f32],
    pub visible: Range<usize>,
    pub sink: Option<f32>,
}

/// Queries of one sequence that use one KV head, in order of position.
pub(super) struct Tile<'a> {
    pub cache: &'a Cache,
    pub shape: &'a AttentionShape,
    pub pages: &'a [u32],
    pub kv_head: usize,
    pub queries: &'a [Query<'a>],
}

impl<'a> Tile<'a> {
    /// Returns a query, or the last one for the padding of the last group.
    #[inline(always)]
    pub fn query(&self, index: usize) -> &'a Query<'a> {
        &self.queries[index.min(self.queries.len() - 1)]
    }

    /// Returns the positions that some of these queries see.
    #[inline(always)]
    fn visible(&self, queries: Range<usize>) -> Range<usize> {
        self.query(queries.start).visible.start..self.query(queries.end - 1).visible.end
    }

    /// Returns a block, with the nearest visible page in place of each that no query sees.
    #[inline(always)]
    fn block(&self, index: usize) -> Block<'a> {
        let (visible, mut block) = (self.visible(0..self.queries.len()), [&[][..]; BLOCK_PAGES]);
        for (page, head) in (index * BLOCK_PAGES..).zip(&mut block) {
            let page = page.min((visible.end - 1) / PAGE_TOKENS).max(visible.start / PAGE_TOKENS);
            *head = self.cache.head_bytes(self.pages[page], self.kv_head);
        }
        block
    }
}

/// Prefetches the next block a little at a time, since no hardware can predict where its pages are.
pub(super) struct NextBlock<'a> {
    block: Block<'a>,
    /// The bytes of each page that have been asked for, and those that are due.
    asked: usize,
    due: usize,
    /// The bytes that fall due when one group has read a line.
    pace: usize,
}

impl NextBlock<'_> {
    /// Keeps pace with a group that reads so many lines of each page.
    #[inline(always)]
    pub fn step(&mut self, lines: usize) {
        self.due += lines * self.pace;
        while self.asked < self.due {
            for page in self.block {
                prefetch::<1>(page.as_ptr().wrapping_add(self.asked));
            }
            self.asked += CACHE_LINE;
        }
    }
}

/// The part of a block that one group of queries works on.
pub(super) struct Group<'a, 'b> {
    pub block: &'b Block<'a>,
    /// The slots of the block that some query of the group sees.
    pub seen: Range<usize>,
    pub next: &'b mut NextBlock<'a>,
}

/// The two products of attention in one format of the cache. A value holds `Q` queries, in the form
/// in which they are multiplied. `C` is the number of vectors that each has in registers.
pub(super) trait Products<'a, const Q: usize> {
    /// What a natural logarithm is multiplied by to become a score.
    const SCORE_UNIT: f32;

    /// Takes the tile's queries from `first` on. `scratch` has room for one of them.
    fn new(tile: &Tile<'a>, first: usize, scratch: &mut [Lanes]) -> Self;
    /// Turns a score that is at most zero into a weight.
    fn exp<S: Simd>(simd: S, score: S::F32) -> S::F32;
    fn score<S: Simd, const C: usize>(&self, simd: S, group: Group, scores: &mut [Scores; Q]);
    /// Adds the weighted values to the vectors `own` of each query's result.
    fn add_values<S: Simd, const C: usize>(
        &self,
        simd: S,
        group: Group,
        weights: &[Scores; Q],
        own: &Range<usize>,
        out: &mut [Lanes],
    );
}

/// A query's running softmax.
struct Softmax {
    totals: Lanes,
    largest: f32,
    visible: Range<usize>,
}

/// Returns the slots of the block at position `start` that are in `visible`.
#[inline(always)]
fn slots(visible: &Range<usize>, start: usize) -> Range<usize> {
    let slot = |position: usize| position.saturating_sub(start).min(BLOCK_TOKENS);
    slot(visible.start)..slot(visible.end)
}

impl Softmax {
    /// Takes in a block's scores, scales `out` to any new largest one, and turns them into weights.
    #[inline(always)]
    fn weigh<'a, S: Simd, P: Products<'a, Q>, const Q: usize>(
        &mut self,
        simd: S,
        start: usize,
        scores: &mut Scores,
        out: &mut [Lanes],
    ) {
        if start < self.visible.start || self.visible.end < start + BLOCK_TOKENS {
            let seen = slots(&self.visible, start);
            scores.as_flattened_mut()[..seen.start].fill(f32::NEG_INFINITY);
            scores.as_flattened_mut()[seen.end..].fill(f32::NEG_INFINITY);
        }
        let (mut largest, mut totals) = (simd.splat(self.largest), simd.load(&self.totals));
        let mut lanes = largest;
        for scores in &*scores {
            lanes = simd.max(simd.load(scores), lanes);
        }
        if any_greater(simd, lanes, largest) {
            self.largest = simd.max_lanes(lanes);
            let before = std::mem::replace(&mut largest, simd.splat(self.largest));
            let correction = P::exp(simd, simd.sub(before, largest));
            totals = simd.mul(totals, correction);
            for values in out {
                *values = simd.store(simd.mul(simd.load(values), correction));
            }
        }
        for scores in scores {
            let weights = P::exp(simd, simd.sub(simd.load(scores), largest));
            (*scores, totals) = (simd.store(weights), simd.add(totals, weights));
        }
        self.totals = simd.store(totals);
    }
}

/// Runs a tile in groups of `Q` queries. Each stage takes a block through all groups before the next
/// stage starts, so that the CPU overlaps one query's long chain of operations with the others'.
#[inline(always)]
pub(super) fn attend_as<'a, S: Simd, P: Products<'a, Q>, const Q: usize, const C: usize>(
    simd: S,
    tile: &Tile<'a>,
    pass: &mut Pass,
    out: &mut [Lanes],
) {
    let (vectors, count) = (value_vectors(tile.shape), tile.queries.len().next_multiple_of(Q));
    let (mut groups, mut softmaxes) = (Vec::with_capacity(count / Q), Vec::with_capacity(count));
    for first in (0..count).step_by(Q) {
        groups.push((P::new(tile, first, &mut out[..vectors]), tile.visible(first..first + Q)));
    }
    for Query { sink, visible, .. } in (0..count).map(|index| tile.query(index)) {
        softmaxes.push(Softmax {
            totals: [sink.map_or(0.0, |_| 1.0 / LANES as f32); LANES],
            largest: sink.map_or(f32::MIN, |sink| sink * P::SCORE_UNIT),
            visible: visible.clone(),
        });
    }
    let out = &mut out[..count * vectors];
    out.fill([0.0; LANES]);
    let scores = &mut *Aligned::<[Scores; Q]>::zeros(groups.len());

    let visible = tile.visible(0..count);
    let blocks = pass.blocks(visible.start / BLOCK_TOKENS..visible.end.div_ceil(BLOCK_TOKENS));
    let (own, pace) = (pass.vectors(vectors), CACHE_LINE.div_ceil(groups.len()));
    for index in blocks.clone() {
        let mut next = NextBlock { block: tile.block(index + 1), asked: 0, due: 0, pace };
        let (block, start) = (&tile.block(index), index * BLOCK_TOKENS);
        let active = groups.partition_point(|(_, visible)| visible.end <= start)
            ..groups.partition_point(|(_, visible)| visible.start < start + BLOCK_TOKENS);
        let place = (index - blocks.start) * SCORE_VECTORS;
        if let Pass::Values { scores: stored, .. } = pass {
            scores[0].as_flattened_mut().copy_from_slice(&stored[place..][..Q * BLOCK_PAGES]);
        } else {
            for ((queries, visible), scores) in
                groups[active.clone()].iter().zip(&mut scores[active.start..])
            {
                let group = Group { block, seen: slots(visible, start), next: &mut next };
                queries.score::<S, C>(simd, group, scores);
            }
        }
        if let Pass::Keys { scores: stored, .. } = pass {
            stored[place..][..Q * BLOCK_PAGES].copy_from_slice(scores[0].as_flattened());
            continue;
        }
        for query in active.start * Q..active.end * Q {
            let (scores, out) =
                (&mut scores.as_flattened_mut()[query], &mut out[query * vectors..][..vectors]);
            softmaxes[query].weigh::<S, P, Q>(simd, start, scores, out);
        }
        for index in active {
            let (queries, visible) = &groups[index];
            let group = Group { block, seen: slots(visible, start), next: &mut next };
            let out = &mut out[index * Q * vectors..][..Q * vectors];
            queries.add_values::<S, C>(simd, group, &scores[index], &own, out);
        }
    }

    for (softmax, out) in softmaxes.iter().zip(out.chunks_exact_mut(vectors)) {
        let total = simd.splat(sum_lanes(simd, simd.load(&softmax.totals)));
        for values in out {
            *values = simd.store(simd.div(simd.load(values), total));
        }
    }
}
