//! Holds the caches' pages on a device, copies them to and from host memory, and wipes them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use trackyard_kernels::Device;

use super::layout::{CacheGroup, CacheLayout, CacheSlot};
use crate::step::{Capacity, Move, PageCopy, SequenceCache, Step, StepSequence};

const NO_POOL: &str = "there is no such pool of pages";

struct PoolStore<D: Device> {
    capacity: Capacity,
    /// The pages that a new cache gets.
    pages: usize,
    /// The allocated caches, by their index in [`CacheLayout::caches`].
    caches: BTreeMap<usize, D::Cache>,
    /// The pages that a GPU has evicted. Each slot has one page of each cache.
    host_slots: Vec<Vec<Box<[u8]>>>,
    /// No page from this one on has been written, since low pages are handed out first.
    written_end: u32,
}

pub(crate) struct CacheStore<D: Device> {
    layout: CacheLayout,
    pools: Vec<PoolStore<D>>,
}

impl<D: Device> PoolStore<D> {
    fn run_moves(&mut self, device: &D, moves: &[Move]) -> Result<()> {
        let slots = &mut self.host_slots;
        for slot in moves.iter().map(|each| each.slot as usize) {
            ensure!(slot < self.capacity.host_pages, "the host has no slot {slot}");
            slots.resize(slots.len().max(slot + 1), Vec::new());
            slots[slot].resize(self.caches.len(), Box::default());
        }
        // A copy to the host waits for the device, so neighbours go together.
        for moves in moves.chunk_by(|a, b| a.to_host == b.to_host) {
            let pages: Vec<_> = moves.iter().map(|each| each.page).collect();
            for (index, cache) in self.caches.values_mut().enumerate() {
                if moves[0].to_host {
                    let bytes = device.export_pages(cache, &pages)?;
                    for (each, page) in moves.iter().zip(bytes.chunks(bytes.len() / pages.len())) {
                        slots[each.slot as usize][index] = page.into();
                    }
                } else {
                    for each in moves {
                        device.import_page(cache, each.page, &slots[each.slot as usize][index])?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Pages that were never written are skipped, since touching them would make them resident.
    fn wipe(&mut self, device: &D, pages: &[u32]) -> Result<()> {
        let mut pages: Vec<_> = pages.iter().copied().filter(|&it| it < self.written_end).collect();
        pages.sort_unstable();
        for run in pages.chunk_by(|a, b| a + 1 == *b) {
            for cache in self.caches.values_mut() {
                device.wipe_pages(cache, run[0]..=run[run.len() - 1])?;
            }
        }
        Ok(())
    }
}

impl<D: Device> CacheStore<D> {
    /// Makes a store with a capacity for each pool, in which no cache is allocated yet.
    pub fn new(layout: CacheLayout, capacities: &[Capacity]) -> Self {
        let pool = |&capacity: &Capacity| PoolStore {
            capacity,
            pages: capacity.pages,
            caches: BTreeMap::new(),
            host_slots: Vec::new(),
            written_end: 0,
        };
        Self { layout, pools: capacities.iter().map(pool).collect() }
    }

    pub fn groups(&self) -> &[CacheGroup] {
        &self.layout.groups
    }

    /// Allocates one of the layout's caches, unless that has been done.
    pub fn allocate(&mut self, device: &D, cache: usize) -> Result<()> {
        let spec = self.layout.caches[cache];
        let pool = &mut self.pools[spec.pool];
        if !pool.caches.contains_key(&cache) {
            pool.caches.insert(cache, device.new_cache(spec.format, pool.pages)?);
        }
        Ok(())
    }

    pub fn allocate_all(&mut self, device: &D) -> Result<()> {
        (0..self.layout.caches.len()).try_for_each(|cache| self.allocate(device, cache))
    }

    /// Gives each pool's caches so many pages. After a failure, the next call resizes them all.
    pub fn resize(&mut self, device: &D, pages: &[usize]) -> Result<()> {
        for (pool, &pages) in
            self.pools.iter_mut().zip(pages).filter(|(it, pages)| it.pages != **pages)
        {
            pool.pages = 0;
            pool.caches.values_mut().try_for_each(|cache| device.resize_cache(cache, pages))?;
            pool.pages = pages;
        }
        Ok(())
    }

    /// Returns for each pool a page above all that the moves and the sequences name.
    pub fn page_ends(&self, moves: &[Vec<Move>], sequences: &[StepSequence]) -> Vec<usize> {
        let mut ends = vec![0; self.pools.len()];
        let raise = |end: &mut usize, page: u32| *end = (page as usize + 1).max(*end);
        for (end, moves) in ends.iter_mut().zip(moves) {
            moves.iter().for_each(|each| raise(end, each.page));
        }
        for (cache, group) in sequences.iter().flat_map(|it| it.caches.iter().zip(self.groups())) {
            let end = &mut ends[group.pool];
            match cache {
                SequenceCache::Table(table) => table.pages.iter().for_each(|&it| raise(end, it)),
                SequenceCache::State(plan) => {
                    let states = plan.snapshots.iter().chain([&plan.start, &plan.end]);
                    states.for_each(|state| raise(end, state.page));
                }
            }
        }
        ends
    }

    /// Frees a cache, unless a later layer reads it.
    pub fn free_unless_shared(&mut self, cache: usize) {
        let spec = self.layout.caches[cache];
        if !spec.is_shared {
            self.pools[spec.pool].caches.remove(&cache);
        }
    }

    pub fn get(&mut self, slot: CacheSlot) -> Result<&mut D::Cache> {
        let pool = &mut self.pools[self.layout.caches[slot.cache].pool];
        pool.caches.get_mut(&slot.cache).context("a layer's cache is not allocated")
    }

    pub fn read(&self, slot: CacheSlot) -> Result<&D::Cache> {
        let pool = &self.pools[self.layout.caches[slot.cache].pool];
        pool.caches.get(&slot.cache).context("a layer's cache is not allocated")
    }

    /// Makes a step's copies between the device and the host.
    pub fn run_moves(&mut self, device: &D, moves: &[Vec<Move>]) -> Result<()> {
        // A follower has no caches in a pool that only the lead's layers use.
        let mut pools = self.pools.iter_mut().zip(moves).filter(|it| !it.0.caches.is_empty());
        pools.try_for_each(|(pool, moves)| pool.run_moves(device, moves))
    }

    /// Returns the bytes that one page has in each of this node's caches.
    pub fn export_page(&mut self, device: &D, copy: &PageCopy) -> Result<Vec<u8>> {
        self.run_moves(device, &copy.moves)?;
        let (pool, mut bytes) = (self.pools.get(copy.pool).context(NO_POOL)?, Vec::new());
        for cache in pool.caches.values() {
            let part = device.export_pages(cache, &[copy.page])?;
            bytes.reserve((part.len() * pool.caches.len()).saturating_sub(bytes.len()));
            bytes.extend(part);
        }
        Ok(bytes)
    }

    pub fn import_page(&mut self, device: &D, copy: &PageCopy, mut bytes: &[u8]) -> Result<()> {
        self.run_moves(device, &copy.moves)?;
        for (&index, cache) in &mut self.pools.get_mut(copy.pool).context(NO_POOL)?.caches {
            let length = device.cache_page_bytes(self.layout.caches[index].format);
            device.import_page(
                cache,
                copy.page,
                bytes.split_off(..length).context("a page is too short")?,
            )?;
        }
        ensure!(bytes.is_empty(), "a page is too long");
        Ok(())
    }

    /// Notes the pages that a step may write, so that they can be wiped later.
    pub fn note_written(&mut self, step: &Step) {
        let ends = self.page_ends(&[], &step.sequences);
        for (pool, end) in self.pools.iter_mut().zip(ends) {
            pool.written_end = pool.written_end.max(end.min(pool.capacity.pages) as u32);
        }
    }

    /// Returns the pages of each pool that may have been written.
    pub fn written(&self) -> Vec<Vec<u32>> {
        self.pools.iter().map(|pool| (0..pool.written_end).collect()).collect()
    }

    /// Zeroes these pages of each pool.
    pub fn wipe(&mut self, device: &D, pages: &[Vec<u32>]) -> Result<()> {
        self.pools.iter_mut().zip(pages).try_for_each(|(pool, pages)| pool.wipe(device, pages))
    }
}
