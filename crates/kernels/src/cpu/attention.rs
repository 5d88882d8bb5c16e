//! Blocked attention with a running softmax.
//!
//! Blocks are fixed by absolute position. A position that a query cannot see gets a weight of
//! exactly zero and changes nothing, so a query's result is the same in whatever tile it runs.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use std::array::from_fn;
use std::ops::Range;

use super::batch::Batch;
use super::cache::{Cache, HalfVector, keys_and_values, value_vectors};
use super::gathered::{self, RowSource, StoredRow};
use super::handle::Cpu;
use super::math::{exp, max_lanes, sum_lanes};
use super::passes::{Lanes, Pass, Tasks};
use super::pool::Disjoint;
use super::prefetch::prefetch;
use super::q8_attention;
use super::rows::Rows;
use super::simd::{LANES, Simd, kernel};
use crate::batch::{Positions, RowPosition};
use crate::error::check_shape;
use crate::{AttentionShape, Element, PAGE_TOKENS, Result};

pub(super) const BLOCK_PAGES: usize = 4;
pub(super) const BLOCK_TOKENS: usize = BLOCK_PAGES * PAGE_TOKENS;
/// The number of queries that share each key and value as it is read.
pub(super) const TILE_QUERIES: usize = 4;

/// The vectors that a block's scores take between two passes.
const SCORE_VECTORS: usize = TILE_QUERIES * BLOCK_PAGES;

/// One query's scores for a block.
pub(super) type Scores = [Lanes; BLOCK_PAGES];

/// Stores or loads the scores of a pass's block number `index`, as the pass asks. Returns whether
/// the pass goes on to the values.
#[inline(always)]
pub(super) fn pass_scores(pass: &mut Pass, index: usize, own: &mut [Scores]) -> bool {
    let own = own.as_flattened_mut();
    let place = index * SCORE_VECTORS..index * SCORE_VECTORS + own.len();
    match pass {
        Pass::Whole => {}
        Pass::Keys { scores, .. } => scores[place].copy_from_slice(own),
        Pass::Values { scores, .. } => own.copy_from_slice(&scores[place]),
    }
    !matches!(pass, Pass::Keys { .. })
}

pub(super) struct Query<'a> {
    pub values: &'a [f32],
    pub visible: Range<usize>,
    pub sink: Option<f32>,
}

/// Queries of one sequence that use one KV head, in order of position.
pub(super) struct Tile<'a> {
    cache: &'a Cache,
    pub shape: &'a AttentionShape,
    pages: &'a [u32],
    kv_head: usize,
    pub queries: &'a [Query<'a>],
}

impl<'a> Tile<'a> {
    /// Returns this head's part of `page`, or of the nearest page that is visible.
    #[inline(always)]
    pub fn head_bytes(&self, page: usize, visible: &Range<usize>) -> &'a [u8] {
        let page = page.clamp(visible.start / PAGE_TOKENS, (visible.end - 1) / PAGE_TOKENS);
        self.cache.head_bytes(self.pages[page], self.kv_head)
    }

    #[inline(always)]
    fn head(&self, page: usize, visible: &Range<usize>) -> (&'a [HalfVector], &'a [HalfVector]) {
        keys_and_values(self.shape, self.head_bytes(page, visible))
    }
}

/// Computes `sums[q][c] += Σ_k factors[q][k] × vectors[c][k × stride]`, for `k` in `steps`, in
/// order. Meanwhile it prefetches the same part of `next`, since no hardware can predict where the
/// next page is.
#[inline(always)]
fn accumulate<S: Simd, const Q: usize, const C: usize>(
    simd: S,
    factors: [&[f32]; Q],
    vectors: [&[HalfVector]; C],
    next: [&[HalfVector]; C],
    stride: usize,
    steps: Range<usize>,
    sums: &mut [[S::F32; C]; Q],
) {
    assert!(factors.iter().all(|factors| steps.end <= factors.len()));
    assert!(vectors.iter().all(|vectors| steps.end * stride < vectors.len() + stride));
    for step in steps {
        let mut loaded = [simd.splat(0.0); C];
        for c in 0..C {
            // SAFETY: the assertions above cover this access and the one to `factors`.
            loaded[c] = simd.load_f16(unsafe { vectors[c].get_unchecked(step * stride) });
            prefetch::<1>(next[c].as_ptr().wrapping_add(step * stride).cast());
        }
        for q in 0..Q {
            let factor = simd.splat(unsafe { *factors[q].get_unchecked(step) });
            for c in 0..C {
                sums[q][c] = simd.fma(factor, loaded[c], sums[q][c]);
            }
        }
    }
}

/// Runs `Q` queries over `C` vectors at a time. Where fewer are left, the last is repeated.
#[inline(always)]
fn attend_as<S: Simd, const Q: usize, const C: usize>(
    simd: S,
    tile: &Tile,
    pass: &mut Pass,
    out: &mut [Lanes],
) {
    let shape = tile.shape;
    let vectors = value_vectors(shape);
    let queries: [&Query; Q] = from_fn(|q| &tile.queries[q.min(tile.queries.len() - 1)]);
    let visible = queries[0].visible.start..queries[Q - 1].visible.end;
    let zero = simd.splat(0.0);
    let mut largest = [f32::MIN; Q];
    let mut totals = [zero; Q];
    for q in 0..Q {
        if let Some(sink) = queries[q].sink {
            (largest[q], totals[q]) = (sink, simd.splat(1.0 / LANES as f32));
        }
    }
    out.fill([0.0; LANES]);

    let blocks = pass.blocks(visible.start / BLOCK_TOKENS..visible.end.div_ceil(BLOCK_TOKENS));
    let (own_vectors, reads_keys) = (pass.vectors(vectors), !matches!(pass, Pass::Values { .. }));
    for block in blocks.clone() {
        let start = block * BLOCK_TOKENS;
        // `seen` is the part of this block that some query sees, and `pages` hold that part.
        let seen = visible.start.saturating_sub(start)..(visible.end - start).min(BLOCK_TOKENS);
        let pages = seen.start / PAGE_TOKENS..seen.end.div_ceil(PAGE_TOKENS);
        let [mut stored, mut next] = [[(&[][..], &[][..]); BLOCK_PAGES]; 2];
        for page in 0..BLOCK_PAGES {
            stored[page] = tile.head(block * BLOCK_PAGES + page, &visible);
            next[page] = tile.head((block + 1) * BLOCK_PAGES + page, &visible);
        }

        let mut weights = [[[0.0; LANES]; BLOCK_PAGES]; Q];
        for first in (pages.start / C * C..if reads_keys { pages.end } else { 0 }).step_by(C) {
            let mut scores = [[zero; C]; Q];
            let keys = from_fn(|c| stored[first + c].0);
            let next_keys = from_fn(|c| next[first + c].0);
            let factors = queries.map(|q| q.values);
            accumulate(simd, factors, keys, next_keys, 1, 0..shape.head_width, &mut scores);
            for q in 0..Q {
                for c in 0..C {
                    let scaled = simd.mul(scores[q][c], simd.splat(shape.scale));
                    weights[q][first + c] = simd.store(scaled);
                }
            }
        }
        if !pass_scores(pass, block - blocks.start, &mut weights) {
            continue;
        }

        let mut corrections = [zero; Q];
        for q in 0..Q {
            let [from, to] = [queries[q].visible.start, queries[q].visible.end]
                .map(|position| position.saturating_sub(start).min(BLOCK_TOKENS));
            weights[q].as_flattened_mut()[..from].fill(f32::NEG_INFINITY);
            weights[q].as_flattened_mut()[to..].fill(f32::NEG_INFINITY);
            let mut lanes = simd.splat(largest[q]);
            for scores in &weights[q] {
                lanes = simd.max(simd.load(scores), lanes);
            }
            let new_largest = max_lanes(simd, lanes);
            corrections[q] = exp(simd, simd.splat(largest[q] - new_largest));
            largest[q] = new_largest;
            totals[q] = simd.mul(totals[q], corrections[q]);
            for scores in &mut weights[q] {
                let weight = exp(simd, simd.sub(simd.load(scores), simd.splat(new_largest)));
                totals[q] = simd.add(totals[q], weight);
                *scores = simd.store(weight);
            }
        }

        for first in own_vectors.clone().step_by(C) {
            let columns: [usize; C] = from_fn(|c| (first + c).min(own_vectors.end - 1));
            let mut sums = [[zero; C]; Q];
            for q in 0..Q {
                for c in 0..C {
                    let so_far = simd.load(&out[q * vectors + columns[c]]);
                    sums[q][c] = simd.mul(so_far, corrections[q]);
                }
            }
            for page in pages.clone() {
                // Slots outside `seen` hold another sequence's values, which may be NaN.
                let offset = page * PAGE_TOKENS;
                let slots = seen.start.saturating_sub(offset)..(seen.end - offset).min(PAGE_TOKENS);
                let mut values = [stored[page].1; C];
                let mut next_values = [next[page].1; C];
                for c in 0..C {
                    values[c] = &values[c][columns[c]..];
                    next_values[c] = &next_values[c][columns[c]..];
                }
                let factors = from_fn(|q| weights[q][page].as_slice());
                accumulate(simd, factors, values, next_values, vectors, slots, &mut sums);
            }
            for q in 0..Q {
                for c in 0..C {
                    out[q * vectors + columns[c]] = simd.store(sums[q][c]);
                }
            }
        }
    }

    for q in 0..Q {
        let total = simd.splat(sum_lanes(simd, totals[q]));
        for values in &mut out[q * vectors..][..vectors] {
            *values = simd.store(simd.div(simd.load(values), total));
        }
    }
}

kernel! {
    fn attend_tile(simd, tile: &Tile, pass: &mut Pass, out: &mut [Lanes]) {
        match (tile.queries.len(), S::WIDE) {
            (..=2, true) => attend_as::<S, 2, 4>(simd, tile, pass, out),
            (..=2, false) => attend_as::<S, 2, 2>(simd, tile, pass, out),
            (_, true) => attend_as::<S, TILE_QUERIES, 4>(simd, tile, pass, out),
            (_, false) => attend_as::<S, TILE_QUERIES, 1>(simd, tile, pass, out),
        }
    }
}

fn visible_positions(batch: &Positions, window: usize, row: usize) -> Range<usize> {
    let RowPosition { segment, position } = batch.rows[row];
    let end = batch.segments[segment].attended_end(position);
    end.saturating_sub(window)..end
}

/// The latents of all positions that a query sees, numbered by position.
struct Latents<'a> {
    cache: &'a Cache,
    shape: &'a AttentionShape,
    batch: &'a Positions,
    window: usize,
}

impl RowSource for Latents<'_> {
    fn visible(&self, query: usize) -> Range<usize> {
        visible_positions(self.batch, self.window, query)
    }

    fn row(&self, query: usize, _: usize, position: usize) -> StoredRow<'_> {
        let pages = &self.batch.segments[self.batch.rows[query].segment].pages;
        let (_, latents) =
            keys_and_values(self.shape, self.cache.head_bytes(pages[position / PAGE_TOKENS], 0));
        let vectors = value_vectors(self.shape);
        [&latents[position % PAGE_TOKENS * vectors..][..vectors], &[]]
    }
}

pub(super) fn attend(
    cpu: &Cpu,
    cache: &Cache,
    qkv: &Rows,
    window: Option<usize>,
    sinks: Option<&Vec<f32>>,
    batch: &mut Batch,
    out: &mut Rows,
) -> Result<()> {
    let (shape, Batch { positions: batch, scores, .. }) = (&cache.layout.attention()?, batch);
    shape.check("attend", batch, qkv.shape(), shape.query_width(), cache.pages)?;
    check_shape("attend", "sinks", shape.heads, sinks.map_or(shape.heads, Vec::len))?;
    let (width, group) = (shape.head_width, shape.heads / shape.kv_heads);
    let window = window.unwrap_or(usize::MAX).max(1);
    if shape.latent_width.is_some() {
        gathered::attend(
            cpu,
            shape,
            &Latents { cache, shape, batch, window },
            qkv,
            sinks,
            scores,
            out,
        );
        return Ok(());
    }

    // Tiles are large only where that leaves each thread several.
    let even_share = qkv.count * shape.heads / (2 * cpu.pool.threads());
    let (tile_queries, attend_tile): (_, fn(_, &Tile, &mut Pass, &mut _)) = match cache.element {
        Element::Q8 => (
            even_share.clamp(1, q8_attention::MOST_QUERIES).next_multiple_of(TILE_QUERIES),
            q8_attention::attend_tile,
        ),
        _ => (TILE_QUERIES, attend_tile),
    };
    // A KV head's queries are numbered row × group + head within the group.
    let mut tiles = Vec::new();
    let mut first = 0;
    for segment in &batch.segments {
        let end = first + segment.rows * group;
        tiles.extend((first..end).step_by(tile_queries).map(|q| q..end.min(q + tile_queries)));
        first = end;
    }

    out.reshape(qkv.count, shape.query_width());
    let stride = out.stride();
    let out = Disjoint::new(out.values_mut());
    let visible_to = |row: usize| visible_positions(batch, window, row);
    let visible = |task: usize| {
        let numbers = &tiles[task % tiles.len()];
        visible_to(numbers.start / group).start..visible_to((numbers.end - 1) / group).end
    };
    // With fewer tasks than threads, no tile has more than `TILE_QUERIES`.
    let tasks = Tasks {
        count: shape.kv_heads * tiles.len(),
        visible: &visible,
        block_positions: BLOCK_TOKENS,
        score_vectors: SCORE_VECTORS,
        value_vectors: value_vectors(shape),
    };
    tasks.run(cpu, scores, |tasks, pass| {
        let mut results = vec![[0.0; LANES]; tile_queries * value_vectors(shape)];
        let mut queries = Vec::with_capacity(tile_queries);
        for task in tasks {
            let (kv_head, numbers) = (task / tiles.len(), &tiles[task % tiles.len()]);
            let places =
                numbers.clone().map(|q| (q / group, (kv_head * group + q % group) * width));
            let segment = &batch.segments[batch.rows[numbers.start / group].segment];
            queries.clear();
            queries.extend(places.clone().map(|(row, column)| {
                let sink = sinks.map(|sinks| sinks[column / width]);
                Query { values: &qkv.row(row)[column..][..width], visible: visible_to(row), sink }
            }));
            attend_tile(
                cpu.isa,
                &Tile { cache, shape, pages: &segment.pages, kv_head, queries: &queries },
                pass,
                &mut results,
            );
            let own = pass.columns(width);
            for ((row, column), result) in places.zip(results.chunks(value_vectors(shape))) {
                // SAFETY: each column of each row is in one pass of one tile.
                let out = unsafe { out.slice(row * stride + column + own.start, own.len()) };
                out.copy_from_slice(&result.as_flattened()[own.clone()]);
            }
        }
    });
    Ok(())
}
