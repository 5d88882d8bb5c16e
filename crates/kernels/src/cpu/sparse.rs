//! Finds the rows that each query of sparse attention reads.

use std::ops::Range;

use super::cache::{Cache, HalfVector};
use super::gathered::{self, RowSource, StoredRow};
use super::handle::Cpu;
use super::passes::Lanes;
use super::rows::Rows;
use crate::batch::{Positions, RowPosition};
use crate::error::check_shape;
use crate::sparse::Pattern;
use crate::{Paged, Result, RowsLayout, Sparse};

/// A cache of rows, with the pages that a batch has in it.
#[derive(Clone, Copy)]
pub(super) struct RowsCache<'a> {
    pub cache: &'a Cache,
    pub layout: RowsLayout,
    pub batch: &'a Positions,
}

impl<'a> RowsCache<'a> {
    pub fn of(paged: &Paged<'a, Cpu>) -> Result<Self> {
        let layout = paged.cache.layout.rows()?;
        Ok(Self { cache: paged.cache, layout, batch: &paged.batch.positions })
    }

    /// Returns one part of a group's row, in the sequence of the batch's row `query`.
    #[inline(always)]
    pub fn part(&self, query: usize, group: usize, part: usize) -> &'a [HalfVector] {
        let pages = &self.batch.segments[self.batch.rows[query].segment].pages;
        self.cache.part(self.layout, self.layout.row_of(pages, group), part)
    }
}

struct Picked<'a> {
    own: RowsCache<'a>,
    summaries: Option<RowsCache<'a>>,
    picks: Option<&'a Rows>,
    pattern: Pattern,
    /// The number of parts from a head's key to its value, unless the key is a latent.
    to_value: Option<usize>,
}

impl RowSource for Picked<'_> {
    fn visible(&self, query: usize) -> Range<usize> {
        0..self.pattern.at(self.own.batch.rows[query].position).len()
    }

    fn row(&self, query: usize, kv_head: usize, number: usize) -> StoredRow<'_> {
        let RowPosition { position, .. } = self.own.batch.rows[query];
        let (attended, ratio) = (self.pattern.at(position), self.pattern.ratio);
        let group = |pick: usize| match self.picks {
            Some(picks) => (picks.row(query)[pick] as usize).min((position + 1) / ratio - 1),
            None => pick,
        };
        let (cache, row) = match (number.checked_sub(attended.picked_rows), self.summaries) {
            (Some(recent), _) => (self.own, attended.recent.start + recent),
            (None, Some(summaries)) => (summaries, group(number)),
            (None, None) => (self.own, group(number / ratio) * ratio + number % ratio),
        };
        let value = self.to_value.map(|parts| cache.part(query, row, kv_head + parts));
        [cache.part(query, row, kv_head), value.unwrap_or_default()]
    }
}

pub(super) fn attend(
    cpu: &Cpu,
    sparse: &Sparse<Cpu>,
    qkv: &Rows,
    scores: &mut Vec<Lanes>,
    out: &mut Rows,
) -> Result<()> {
    let (shape, own) = (&sparse.own.cache.layout.sparse()?, RowsCache::of(&sparse.own)?);
    shape.check("attend", own.batch, qkv.shape(), shape.query_width(), own.cache.pages)?;
    check_shape("attend", "sinks", shape.heads, sparse.sinks.map_or(shape.heads, Vec::len))?;
    let summaries = sparse.summaries.as_ref().map(RowsCache::of).transpose()?;
    let pattern = Pattern::of(
        sparse,
        (own.layout, own.batch),
        summaries.map(|it| (it.layout, it.batch, it.cache.pages)),
        sparse.picks.map(Rows::shape),
    )?;
    let to_value = shape.latent_width.is_none().then_some(shape.kv_heads);
    let source = Picked { own, summaries, picks: sparse.picks, pattern, to_value };
    gathered::attend(cpu, shape, &source, qkv, sparse.sinks, scores, out);
    Ok(())
}
