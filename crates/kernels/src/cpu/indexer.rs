//! Scores the groups of a sequence for each query, and picks the best.
//!
//! A lane is a head. An indexer with few heads fills the lanes with those of several rows.

use std::ops::Range;

use super::gathered::{BLOCK_ROWS, prefetch_row, score_block, widen};
use super::handle::Cpu;
use super::passes::Lanes;
use super::pool::Disjoint;
use super::rows::Rows;
use super::sample::keep_largest;
use super::simd::{LANES, kernel};
use super::sparse::RowsCache;
use crate::error::check_index;
use crate::{Paged, Result};

/// The number of groups that one task scores.
const SPAN_GROUPS: usize = 512;

/// Rows of one sequence whose heads share the lanes.
#[derive(Default)]
struct Tile {
    rows: Range<usize>,
    /// The lanes that each row takes, in each of the runs of heads.
    row_lanes: usize,
    /// The queries of each run of heads, column by column.
    queries: Vec<Lanes>,
    /// The weights of each run of heads. An unused lane has none.
    weights: Vec<Lanes>,
}

impl Tile {
    fn fill(&mut self, rows: Range<usize>, heads: usize, queries: &Rows, weights: Option<&Rows>) {
        let (width, runs) = (queries.width / heads, heads.div_ceil(LANES));
        self.queries.resize(runs * width, [0.0; LANES]);
        self.weights.resize(runs, [0.0; LANES]);
        self.row_lanes = heads.min(LANES);
        for (index, row) in rows.clone().enumerate() {
            for (head, values) in queries.row(row).chunks(width).enumerate() {
                let (run, lane) = (head / LANES, index * self.row_lanes + head % LANES);
                let columns = self.queries[run * width..].iter_mut();
                columns.zip(values).for_each(|(lanes, value)| lanes[lane] = *value);
                self.weights[run][lane] = weights.map_or(1.0, |it| it.row(row)[head]);
            }
        }
        self.rows = rows;
    }
}

kernel! {
    /// Gives each lane's weighted score for each of `groups`, of which there are at most a block.
    fn score_groups(
        simd,
        keys: &RowsCache,
        tile: &Tile,
        groups: Range<usize>,
        block: &mut [Lanes],
    ) -> [Lanes; BLOCK_ROWS] {
        let (count, vectors, zero) = (groups.len(), block.len() / BLOCK_ROWS, simd.splat(0.0));
        for (group, floats) in groups.zip(block.chunks_mut(vectors)) {
            widen(simd, keys.part(tile.rows.start, group, 0), floats);
        }
        let (block, mut totals) = (block.as_flattened(), [[0.0; LANES]; BLOCK_ROWS]);
        for (queries, weights) in tile.queries.chunks(keys.layout.part_width).zip(&tile.weights) {
            let scores = match S::WIDE {
                true => score_block::<S, 8, 1>(simd, queries.as_chunks().0, block, count),
                false => score_block::<S, 4, 1>(simd, queries.as_chunks().0, block, count),
            };
            for (total, [score]) in totals.iter_mut().zip(scores) {
                let sum = simd.fma(simd.max(score, zero), simd.load(weights), simd.load(total));
                *total = simd.store(sum);
            }
        }
        totals
    }
}

/// Fills `scores` with a row for each of the batch's rows in `band`.
fn score(
    cpu: &Cpu,
    keys: &RowsCache,
    queries: &Rows,
    weights: Option<&Rows>,
    band: Range<usize>,
    scores: &mut Rows,
) {
    let (heads, places) = (queries.width / keys.layout.part_width, &keys.batch.rows);
    let (mut tasks, mut first) = (Vec::new(), band.start);
    for sequence in places[band.clone()].chunk_by(|a, b| a.segment == b.segment) {
        for rows in sequence.chunks((LANES / heads).max(1)) {
            let end = (rows[rows.len() - 1].position + 1) / keys.layout.ratio;
            let spans = (0..end).step_by(SPAN_GROUPS).map(|at| at..end.min(at + SPAN_GROUPS));
            tasks.extend(spans.map(|span| (first..first + rows.len(), span)));
            first += rows.len();
        }
    }
    let stride = scores.stride();
    let scores = Disjoint::new(scores.values_mut());
    cpu.pool.run(tasks.len(), |range| {
        let mut block = vec![[0.0; LANES]; BLOCK_ROWS * keys.layout.part_stride() / LANES];
        let mut tile = Tile::default();
        for (rows, span) in &tasks[range] {
            if tile.rows != *rows {
                tile.fill(rows.clone(), heads, queries, weights);
            }
            for start in span.clone().step_by(BLOCK_ROWS) {
                let groups = start..span.end.min(start + BLOCK_ROWS);
                let next = groups.end..span.end.min(groups.end + BLOCK_ROWS);
                next.for_each(|group| prefetch_row(keys.part(rows.start, group, 0)));
                let totals = score_groups(cpu.isa, keys, &tile, groups.clone(), &mut block);
                for (index, row) in rows.clone().enumerate() {
                    let at = (row - band.start) * stride + start;
                    // SAFETY: each span of each row is in one task.
                    let out = unsafe { scores.slice(at, groups.len()) };
                    for (out, lanes) in out.iter_mut().zip(&totals) {
                        *out = lanes[index * tile.row_lanes..][..tile.row_lanes].iter().sum();
                    }
                }
            }
        }
    });
}

pub(super) fn pick(
    cpu: &Cpu,
    keys: &Paged<Cpu>,
    queries: &Rows,
    weights: Option<&Rows>,
    count: usize,
    scores: &mut Rows,
    out: &mut Rows,
) -> Result<()> {
    let keys = RowsCache::of(keys)?;
    let RowsCache { cache, layout, batch } = keys;
    layout.check_pick(batch, queries.shape(), weights.map(Rows::shape), cache.pages)?;
    check_index("pick", "pick", 0, count)?;
    let (most_groups, band_rows) = layout.score_band(batch);
    scores.reshape(band_rows, most_groups);
    out.reshape(queries.count, count);
    let stride = out.stride();
    let out = Disjoint::new(out.values_mut());
    for first in (0..queries.count).step_by(band_rows) {
        let band = first..queries.count.min(first + band_rows);
        score(cpu, &keys, queries, weights, band.clone(), scores);
        cpu.pool.run(band.len(), |rows| {
            let mut ranked = Vec::new();
            for row in rows {
                let groups = (batch.rows[first + row].position + 1) / layout.ratio;
                // The sign of a NaN differs between CPUs, so it counts as the lowest score.
                let own = scores.row(row)[..groups].iter().map(|score| score.max(f32::MIN));
                ranked.clear();
                ranked.extend((0..).zip(own));
                keep_largest(&mut ranked, count);
                ranked.sort_unstable_by_key(|&(group, _)| group);
                // SAFETY: each row is in one task.
                let out = unsafe { out.slice((first + row) * stride, count) };
                out.fill(0.0);
                out.iter_mut().zip(&ranked).for_each(|(out, &(group, _))| *out = group as f32);
            }
        });
    }
    Ok(())
}
