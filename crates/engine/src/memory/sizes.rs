//! The memory that a model's caches take for each sequence.

use std::ops::Range;

use anyhow::Result;
use trackyard_kernels::{Device, KvFormat};
use trackyard_model::ModelSpec;

use crate::cache::{CacheLayout, Demand};

#[derive(Clone)]
pub struct CacheSizes {
    pub(crate) layout: CacheLayout,
    pub demand: Demand,
    /// The size of a page in each pool.
    pub(crate) page_bytes: Vec<u64>,
    /// The size of one sequence's state, over all recurrent layers.
    pub state_bytes: u64,
}

impl CacheSizes {
    /// Works out the sizes on a node that runs `tracks`.
    pub fn new(
        device: &impl Device,
        spec: &ModelSpec,
        tracks: Range<usize>,
        chunk_tokens: usize,
        kv_format: KvFormat,
    ) -> Result<Self> {
        let layout = CacheLayout::of(spec, tracks, kv_format)?;
        let demand = Demand { groups: layout.groups.clone(), chunk_tokens };
        let page_bytes = layout.page_bytes(device);
        let state_bytes = demand.state_pool().map_or(0, |pool| page_bytes[pool]);
        Ok(Self { layout, demand, page_bytes, state_bytes })
    }

    /// Returns the pools of keys and values. They come before the pool of recurrent states.
    pub(crate) fn kv_pools(&self) -> Range<usize> {
        0..self.demand.state_pool().unwrap_or(self.page_bytes.len())
    }

    pub(crate) fn pool_bytes(&self, pool: usize, tokens: usize) -> u64 {
        self.page_bytes[pool] * self.demand.pages(pool, tokens) as u64
    }

    /// Returns the size of a cache group's page on this node, or zero if there is no such group.
    pub fn group_page_bytes(&self, group: usize) -> u64 {
        self.demand.groups.get(group).map_or(0, |group| self.page_bytes[group.pool])
    }

    /// Returns the size of the keys and values of one sequence of this length.
    pub fn kv_bytes(&self, tokens: usize) -> u64 {
        self.kv_pools().map(|pool| self.pool_bytes(pool, tokens)).sum()
    }

    /// Returns the pools of which a sequence needs a bounded share however long it is, and then the
    /// others.
    pub(crate) fn bounded_and_growing(&self) -> (Vec<usize>, Vec<usize>) {
        let pools = (0..self.page_bytes.len()).filter(|&pool| self.page_bytes[pool] > 0);
        pools.partition(|&pool| self.demand.is_bounded(pool))
    }

    /// Returns what one sequence of this length takes in these pools.
    pub(crate) fn bytes_in(&self, pools: &[usize], tokens: usize) -> u64 {
        pools.iter().map(|&pool| self.pool_bytes(pool, tokens)).sum()
    }

    /// Returns the smallest `--kv-cache` with which so many sequences of this length are sure to
    /// run together.
    pub fn cache_bytes(&self, sequences: u64, tokens: usize) -> u64 {
        let (bounded, growing) = self.bounded_and_growing();
        let own = self.bytes_in(&bounded, usize::MAX);
        let grown = sequences * self.bytes_in(&growing, tokens);
        // The bounded pools get half of the cache if they can use it, and never more.
        if own == 0 {
            grown
        } else {
            2 * grown.max(sequences * own) + self.bytes_in(&growing, 1) + own
        }
    }
}
