//! Counts the pages that a sequence needs in each pool.

use trackyard_kernels::PAGE_TOKENS;
use trackyard_model::Retention;

use super::layout::CacheGroup;
use crate::step::Capacity;

#[derive(Clone)]
pub(crate) struct Demand {
    pub groups: Vec<CacheGroup>,
    /// The most positions of a sequence that one step runs.
    pub chunk_tokens: usize,
}

impl Demand {
    /// Returns the most pages of a pool that a sequence of this length ever holds.
    pub fn pages(&self, pool: usize, tokens: usize) -> usize {
        let all = tokens.div_ceil(PAGE_TOKENS);
        let pages = |group: &CacheGroup| match group.retention {
            Retention::All => all,
            // A window's first and last page may both be partly used.
            Retention::Window(size) => {
                all.min((size + self.chunk_tokens).div_ceil(PAGE_TOKENS) + 1)
            }
            Retention::Snapshot => 1,
        };
        self.groups.iter().filter(|group| group.pool == pool).map(pages).sum()
    }

    /// Returns whether a sequence of this length fits pools of these capacities.
    pub fn fits(&self, tokens: usize, capacities: &[Capacity]) -> bool {
        capacities.iter().enumerate().all(|(pool, it)| self.pages(pool, tokens) <= it.pages)
    }

    /// Returns the length of the longest sequence that fits, up to `limit`.
    pub fn context_tokens(&self, capacities: &[Capacity], limit: usize) -> usize {
        let lengths = (1..=limit.div_ceil(PAGE_TOKENS)).map(|count| count * PAGE_TOKENS);
        lengths.take_while(|&tokens| self.fits(tokens, capacities)).last().unwrap_or(0).min(limit)
    }

    /// Returns the pool of recurrent states, if the model has such layers.
    pub fn state_pool(&self) -> Option<usize> {
        self.groups.iter().find(|it| it.retention == Retention::Snapshot).map(|it| it.pool)
    }

    /// Returns the window of each group that attention reads.
    pub fn windows(&self) -> Vec<Option<usize>> {
        let window = |group: &CacheGroup| match group.retention {
            Retention::All => Some(None),
            Retention::Window(size) => Some(Some(size)),
            Retention::Snapshot => None,
        };
        self.groups.iter().filter_map(window).collect()
    }
}
