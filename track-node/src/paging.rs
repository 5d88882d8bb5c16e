//! How layers share the KV cache's pages.
//!
//! Layers with the same window give up their pages together, so they can share a page table. They
//! are cut into runs of one length, each with a table, and the n-th layers of all runs share a
//! cache. A page is then the same size in every table, and one pool serves them all.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use trackyard_kernels::{PAGE_TOKENS, PageFormat};
use trackyard_model::ModelSpec;

/// Where a layer's keys and values are.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub table: usize,
    pub cache: usize,
}

/// The same for every track of a model.
#[derive(Clone)]
pub(crate) struct Paging {
    /// For each table.
    pub windows: Vec<Option<usize>>,
    /// For each layer.
    pub slots: Vec<Slot>,
    /// Of one track.
    pub caches: usize,
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// That of all the track's layers.
pub(crate) fn page_layout(spec: &ModelSpec, track: usize) -> Result<PageFormat> {
    let mut shapes = spec.attentions(track).map(|attention| attention.shape);
    let Some(first) = shapes.next() else { bail!("track {track} has no attention") };
    ensure!(shapes.all(|shape| shape == first), "a track's layers must have one shape of heads");
    Ok(PageFormat::attention(first))
}

/// For each recurrent layer of these tracks. One page of each makes a sequence's state.
pub(crate) fn state_layouts(spec: &ModelSpec, tracks: Range<usize>) -> Vec<PageFormat> {
    tracks.flat_map(|track| spec.deltas(track)).map(|it| PageFormat::recurrent(it.shape)).collect()
}

impl Paging {
    pub fn of(spec: &ModelSpec) -> Result<Self> {
        let kinds: Vec<_> = spec.attentions(0).map(|it| (it.shares_cache, it.window)).collect();
        let owned = kinds.iter().filter(|kind| kind.0.is_none());
        let counts = owned.map(|kind| kinds.iter().filter(|other| *other == kind).count());
        let caches = counts.fold(0, greatest_common_divisor);
        let (mut windows, mut slots) = (Vec::new(), Vec::<Slot>::new());
        for (layer, &kind) in kinds.iter().enumerate() {
            let window = match kind {
                (None, window) => window,
                (Some(earlier), _) if earlier < layer => {
                    slots.push(slots[earlier]);
                    continue;
                }
                (Some(later), _) => bail!("layer {layer} cannot read the cache of {later}"),
            };
            let previous =
                kinds[..layer].iter().rposition(|other| *other == kind).map(|l| slots[l]);
            slots.push(match previous {
                Some(Slot { table, cache }) if cache + 1 < caches => {
                    Slot { table, cache: cache + 1 }
                }
                _ => {
                    windows.push(window);
                    Slot { table: windows.len() - 1, cache: 0 }
                }
            });
        }
        Ok(Self { windows, slots, caches })
    }
}

/// What sequences need of the pool, where a step takes at most `chunk_tokens` of each.
#[derive(Clone)]
pub(crate) struct Demand {
    pub windows: Vec<Option<usize>>,
    pub chunk_tokens: usize,
}

impl Demand {
    /// The most pages that a sequence of this length ever holds.
    pub fn pages(&self, tokens: usize) -> usize {
        let all = tokens.div_ceil(PAGE_TOKENS);
        // A window's first and last page may both be partly used.
        let windowed = |window: usize| (window + self.chunk_tokens).div_ceil(PAGE_TOKENS) + 1;
        self.windows
            .iter()
            .map(|window| window.map_or(all, |window| windowed(window).min(all)))
            .sum()
    }

    /// The longest sequence that fits, up to `limit`.
    pub fn context_tokens(&self, pages: usize, limit: usize) -> usize {
        let lengths = (1..=limit.div_ceil(PAGE_TOKENS)).map(|count| count * PAGE_TOKENS);
        lengths.take_while(|&tokens| self.pages(tokens) <= pages).last().unwrap_or(0).min(limit)
    }
}
