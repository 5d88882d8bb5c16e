//! Sizes the caches by the pages that are in use, so that hot experts can have the rest.
//!
//! Low pages are handed out first, so a cache needs only its pages up to the highest in use.

use std::iter::repeat;

use crate::memory::MemoryPlan;

/// A cache grows and shrinks by this part of its capacity, since each change copies it.
const PARTS: usize = 32;

pub(crate) struct Lending {
    capacities: Vec<usize>,
    page_bytes: Vec<u64>,
    /// The pages that every cache of each pool has at least.
    pub pages: Vec<usize>,
}

impl Lending {
    /// Returns `None` if the plan has no expert cache.
    pub fn new(plan: &MemoryPlan) -> Option<Self> {
        plan.copies.filter(|copies| copies.most_cached_bytes > 0)?;
        let capacities: Vec<_> = plan.capacities.iter().map(|pool| pool.pages).collect();
        let pages = capacities.iter().map(|all| all.div_ceil(PARTS)).collect();
        Some(Self { capacities, page_bytes: plan.sizes.page_bytes.clone(), pages })
    }

    pub fn bytes(&self, pages: &[usize]) -> u64 {
        pages.iter().zip(&self.page_bytes).map(|(&pages, bytes)| pages as u64 * bytes).sum()
    }

    /// Returns each pool's size with room for the pages below its end, and so many parts more.
    /// A pool without an end has no page in use.
    fn sizes(&self, ends: &[usize], spare_parts: usize) -> impl Iterator<Item = usize> {
        self.capacities.iter().zip(ends.iter().chain(repeat(&0))).map(move |(&all, &end)| {
            let part = all.div_ceil(PARTS).max(1);
            ((end.div_ceil(part) + spare_parts) * part).min(all)
        })
    }

    pub fn grown(&self, ends: &[usize]) -> Vec<usize> {
        self.sizes(ends, 0).zip(&self.pages).map(|(needed, &pages)| needed.max(pages)).collect()
    }

    /// One spare part keeps a pool from shrinking and growing in turn.
    pub fn trimmed(&self, ends: &[usize]) -> Vec<usize> {
        self.sizes(ends, 1).zip(&self.pages).map(|(enough, &pages)| enough.min(pages)).collect()
    }
}
