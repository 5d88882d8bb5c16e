//! Appends to caches of rows, and launches `sparse.cu`.

use super::batch::Batch;
use super::cache::Cache;
use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::mirrored;
use super::programs::{MAX_INDEX_QUERY_WIDTH, SPAN_GROUPS};
use super::rows::{RowOpKind, Rows, RowsView, Vector};
use crate::error::check_index;
use crate::{Filter, Paged, Result};

mirrored! {
    struct RowsCache {
        values: Address,
        places: Address,
        pages: Address,
        parts: u32,
        part_width: u32,
        part_stride: u32,
        ratio: u32,
    }
    struct AppendRows { rows: RowsView, cache: RowsCache }
    struct FilterArguments {
        cache: RowsCache,
        terms: Address,
        out: Address,
        ratio: u32,
        taps: u32,
        distance: u32,
        is_softmax: u32,
    }
    struct Index {
        keys: RowsCache,
        queries: Address,
        weights: Address,
        scores: Address,
        picks: Address,
        first_row: u32,
        heads: u32,
        most_groups: u32,
        count: u32,
    }
}

/// The number of heads that `score` multiplies at a time.
const TILE_HEADS: usize = 16;

impl RowsCache {
    pub fn of(cache: &Cache, batch: &Batch) -> Result<Self> {
        let layout = cache.layout.rows()?;
        Ok(Self {
            values: cache.memory.address,
            places: batch.places,
            pages: batch.pages,
            parts: layout.parts as u32,
            part_width: layout.part_width as u32,
            part_stride: layout.part_stride() as u32,
            ratio: layout.ratio as u32,
        })
    }
}

pub(super) fn append(cuda: &Cuda, cache: &mut Cache, rows: &Rows, batch: &Batch) -> Result<()> {
    let layout = cache.layout.rows()?;
    layout.check_append(&batch.positions, rows.shape(), cache.pages)?;
    let op = AppendRows { rows: rows.view(), cache: RowsCache::of(cache, batch)? };
    cuda.row_op(RowOpKind::AppendRows, rows.count, layout.width(), op, &[op.rows.layout()]);
    Ok(())
}

pub(super) fn filter(
    cuda: &Cuda,
    rows: &Paged<Cuda>,
    filter: &Filter<Vector>,
    out: &mut Rows,
) -> Result<()> {
    let (layout, batch) = (rows.cache.layout.rows()?, &rows.batch.positions);
    filter.check(layout, filter.vector().map(|vector| vector.len))?;
    batch.check_pages("filter", rows.cache.pages)?;
    let (taps, distance) = filter.taps();
    let arguments = FilterArguments {
        cache: RowsCache::of(rows.cache, rows.batch)?,
        terms: filter.vector().map_or(0, |vector| vector.values.address),
        out: out.reshape(cuda, batch.rows.len(), layout.part_width)?.values,
        ratio: filter.ratio() as u32,
        taps: taps as u32,
        distance: distance as u32,
        is_softmax: matches!(filter, Filter::Softmax { .. }).into(),
    };
    let kernel = cuda.kernels.filter;
    cuda.queue.launch(kernel, [out.count, out.width.div_ceil(kernel.threads as usize)], &arguments);
    Ok(())
}

pub(super) fn pick(
    cuda: &Cuda,
    keys: &Paged<Cuda>,
    queries: &Rows,
    weights: Option<&Rows>,
    count: usize,
    scores: &mut Rows,
    out: &mut Rows,
) -> Result<()> {
    let (layout, batch) = (keys.cache.layout.rows()?, &keys.batch.positions);
    let heads =
        layout.check_pick(batch, queries.shape(), weights.map(Rows::shape), keys.cache.pages)?;
    check_index("pick", "pick", 0, count)?;
    let padded_width = heads.next_multiple_of(TILE_HEADS) * layout.part_stride();
    check_index("pick", "column", padded_width - 1, MAX_INDEX_QUERY_WIDTH)?;
    let (most_groups, band_rows) = layout.score_band(batch);
    let mut index = Index {
        keys: RowsCache::of(keys.cache, keys.batch)?,
        queries: queries.view().values,
        weights: weights.map_or(0, |weights| weights.view().values),
        scores: scores.reshape(cuda, band_rows, most_groups)?.values,
        picks: out.reshape(cuda, queries.count, count)?.values,
        first_row: 0,
        heads: heads as u32,
        most_groups: most_groups as u32,
        count: count as u32,
    };
    for first in (0..queries.count).step_by(band_rows) {
        let rows = band_rows.min(queries.count - first);
        index.first_row = first as u32;
        cuda.queue.launch(cuda.kernels.score, [rows, most_groups.div_ceil(SPAN_GROUPS)], &index);
        cuda.queue.launch(cuda.kernels.pick, [rows, 1], &index);
    }
    Ok(())
}
