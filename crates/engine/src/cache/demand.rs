//! Counts the pages that a sequence needs in each pool.

use trackyard_kernels::PAGE_TOKENS;
use trackyard_model::Retention;

use super::layout::CacheGroup;
use crate::step::Capacity;

/// The cache groups of a model, and what a sequence needs of each.
#[derive(Clone)]
pub struct Demand {
    pub(crate) groups: Vec<CacheGroup>,
    /// The most positions of a sequence that one step runs.
    pub(crate) chunk_tokens: usize,
}

impl Demand {
    /// Returns the most pages of a pool that a sequence of this length ever holds.
    pub(crate) fn pages(&self, pool: usize, tokens: usize) -> usize {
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
    pub(crate) fn fits(&self, tokens: usize, capacities: &[Capacity]) -> bool {
        capacities.iter().enumerate().all(|(pool, it)| self.pages(pool, tokens) <= it.pages)
    }

    /// Returns the length of the longest sequence that fits, up to `limit`.
    pub(crate) fn context_tokens(&self, capacities: &[Capacity], limit: usize) -> usize {
        let lengths = (1..=limit.div_ceil(PAGE_TOKENS)).map(|count| count * PAGE_TOKENS);
        lengths.take_while(|&tokens| self.fits(tokens, capacities)).last().unwrap_or(0).min(limit)
    }

    /// Returns the pool of recurrent states, if the model has such layers.
    pub(crate) fn state_pool(&self) -> Option<usize> {
        self.groups.iter().find(|it| it.retention == Retention::Snapshot).map(|it| it.pool)
    }

    /// Returns whether a pool has only states or windows, while another keeps all positions.
    pub(crate) fn is_bounded(&self, pool: usize) -> bool {
        let mut growing = self.groups.iter().filter(|group| group.retention == Retention::All);
        Some(pool) == self.state_pool()
            || growing.clone().next().is_some() && growing.all(|group| group.pool != pool)
    }
}
