//! Divides a batch's attention into tasks, and gives them to the kernel for the cache's format.

use std::ops::Range;

use super::batch::Batch;
use super::cache::{Cache, keys_and_values, value_vectors};
use super::gathered::{self, RowSource, StoredRow};
use super::handle::Cpu;
use super::passes::{Pass, Tasks};
use super::pool::Disjoint;
use super::rows::Rows;
use super::softmax::{BLOCK_TOKENS, GROUP_QUERIES, Query, SCORE_VECTORS, TILE_QUERIES, Tile};
use super::{f16_attention, q8_attention};
use crate::aligned::Aligned;
use crate::batch::{Positions, RowPosition};
use crate::error::check_shape;
use crate::{AttentionShape, Element, PAGE_TOKENS, Result};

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
    let tile_queries = even_share.clamp(1, TILE_QUERIES).next_multiple_of(GROUP_QUERIES);
    let attend_tile: fn(_, &Tile, &mut Pass, &mut _) = match cache.element {
        Element::Q8 => q8_attention::attend_tile,
        _ => f16_attention::attend_tile,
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
    // With fewer tasks than threads, no tile has more than one group.
    let tasks = Tasks {
        count: shape.kv_heads * tiles.len(),
        visible: &visible,
        block_positions: BLOCK_TOKENS,
        score_vectors: SCORE_VECTORS,
        value_vectors: value_vectors(shape),
    };
    tasks.run(cpu, scores, |tasks, pass| {
        let mut results = Aligned::zeros(tile_queries * value_vectors(shape));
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
