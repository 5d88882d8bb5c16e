//! A sequence's tokens, and its pages in each cache group.

use std::cmp::Reverse;
use std::ops::Range;

use trackyard_generation::{PREFIX_BLOCK_TOKENS, PrefixKey};
use trackyard_kernels::PAGE_TOKENS;
use trackyard_model::Retention;

use super::pool::{Name, Pool};
use super::state::State;
use crate::cache::{Demand, Entry, PrefixHit, first_needed};
use crate::step::{PageTable, SequenceCache};
use crate::tiles::Tiles;

const _: () = assert!(PREFIX_BLOCK_TOKENS == PAGE_TOKENS);

/// What a sequence starts from.
pub(crate) struct Prompt {
    pub tokens: Vec<u32>,
    pub tiles: Tiles,
    pub cache_scope: PrefixKey,
    pub tenant: u64,
    /// A prompt that is scored needs logits, so it cannot skip a cached prefix.
    pub is_scored: bool,
    /// Whether the last tokens were generated on another track.
    pub is_started: bool,
}

/// What a running sequence holds in one cache group.
enum Holding {
    Table(PageTable),
    State(State),
}

/// When a step is planned, `computed < tokens.len()`. A running sequence then has pages for all its
/// tokens, or in a group with a window, for those that its next chunk can see.
pub(crate) struct Sequence<T> {
    pub tokens: Vec<u32>,
    /// The sequence gets no rows while a tile beyond its cached prefix is not encoded.
    pub tiles: Tiles,
    /// The number of tokens that are in the cache.
    pub computed: usize,
    /// The most tokens that have ever been computed, here or on another track.
    pub reached: usize,
    pub request: T,
    /// Sequences are numbered in order of arrival.
    pub number: u64,
    pub(super) tenant: u64,
    /// Whether it has taken the room of another tenant's sequences, which it may do only once.
    pub(super) has_displaced: bool,
    /// The number of later sequences that were admitted while this one waited.
    pub(super) overtaken: usize,
    /// The number of its tokens that the prefix cache had when the sequence arrived.
    pub(super) likely_cached: usize,
    /// A running sequence has a holding in each cache group, and a waiting one has none.
    holdings: Vec<Holding>,
    skips_cache: bool,
    /// Whether the sequence has ever taken a cached prefix, which it has then not computed itself.
    has_shared: bool,
    /// The client has had tokens once the sequence is longer than this.
    unstarted_length: usize,
    /// The cache scope, and then the key of each full page so far.
    keys: Vec<PrefixKey>,
    named_pages: usize,
    /// The positions at which later prompts are likely to need a window.
    branches: [usize; 2],
}

fn names(keys: &[PrefixKey], group: usize, pages: Range<usize>) -> impl Iterator<Item = Name> {
    keys[1..][pages].iter().map(move |&key| (group, key))
}

/// Returns whether each pool has as many free pages as `needed` says.
fn has_room(pools: &[Pool], needed: &[usize]) -> bool {
    pools.iter().zip(needed).all(|(pool, &needed)| needed <= pool.free())
}

impl<T> Sequence<T> {
    pub(super) fn new(prompt: Prompt, request: T, number: u64) -> Self {
        Self {
            unstarted_length: if prompt.is_started { 0 } else { prompt.tokens.len() },
            reached: if prompt.is_started { prompt.tokens.len() - 1 } else { 0 },
            tokens: prompt.tokens,
            tiles: prompt.tiles,
            computed: 0,
            request,
            number,
            tenant: prompt.tenant,
            has_displaced: false,
            overtaken: 0,
            likely_cached: 0,
            holdings: Vec::new(),
            skips_cache: prompt.is_scored,
            has_shared: false,
            keys: vec![prompt.cache_scope],
            named_pages: 0,
            branches: [0; 2],
        }
    }

    pub(super) fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    pub(super) fn is_decoding(&self) -> bool {
        self.computed > 0 && self.pending() == 1
    }

    pub(super) fn is_started(&self) -> bool {
        self.tokens.len() > self.unstarted_length
    }

    /// The lowest priority goes first. A stream that stands still is worse than one that begins
    /// late.
    pub(super) fn priority(&self) -> (bool, u64) {
        (!self.is_started(), self.number)
    }

    fn update_keys(&mut self) {
        let known = self.keys.len() - 1;
        let new = self.keys[known].chain(&self.tokens, known * PAGE_TOKENS, &self.tiles.placed);
        self.keys.extend(new);
    }

    /// Finds the longest prefix that the sequence could skip.
    pub(super) fn find_prefix(&mut self, pools: &[Pool], demand: &Demand) -> PrefixHit {
        if self.skips_cache || !pools.iter().any(Pool::keeps_prefixes) {
            return PrefixHit::default();
        }
        self.update_keys();
        let has = |Entry { group, page }| {
            pools[demand.groups[group].pool].has((group, self.keys[page + 1]))
        };
        // The last token is always run, for its logits.
        demand.find_prefix(0, (self.tokens.len() - 1) / PAGE_TOKENS, has)
    }

    /// Takes the cached prefix and new pages, if the whole prompt fits. Windows take their pages
    /// chunk by chunk all the same.
    pub(super) fn start(&mut self, pools: &mut [Pool], demand: &Demand) -> bool {
        let hit = self.find_prefix(pools, demand);
        let first = |retention| first_needed(retention, hit.tokens());
        let mut needed: Vec<_> =
            (0..pools.len()).map(|pool| demand.pages(pool, self.tokens.len())).collect();
        let mut wanted = vec![Vec::new(); pools.len()];
        for (index, group) in demand.groups.iter().enumerate() {
            for name in names(&self.keys, index, first(group.retention)..hit.pages) {
                // A page in use costs nothing, unless a window moves on to a page of its own. A
                // snapshot is held beside the sequence's own state.
                match (group.retention, pools[group.pool].is_in_use(name)) {
                    (Retention::All, true) => needed[group.pool] -= 1,
                    (Retention::Snapshot, false) => needed[group.pool] += 1,
                    _ => {}
                }
                wanted[group.pool].push(name);
            }
        }
        if !has_room(pools, &needed) {
            return false;
        }

        let mut shared = vec![Vec::new(); demand.groups.len()];
        for (pool, names) in pools.iter_mut().zip(wanted) {
            for (page, (group, _)) in pool.share(&names).into_iter().zip(names) {
                shared[group].extend(page);
            }
        }
        for (index, (group, mut pages)) in demand.groups.iter().zip(shared).enumerate() {
            self.holdings.extend(match group.retention {
                Retention::Snapshot => {
                    State::start(&mut pools[group.pool], index, pages.pop(), hit, self.tokens.len())
                        .map(Holding::State)
                }
                kept => Some(Holding::Table(PageTable { released: first(kept) as u32, pages })),
            });
        }
        (self.computed, self.named_pages) = (hit.tokens(), hit.pages);
        self.branches = hit.branches(self.tokens.len());
        self.has_shared |= hit.pages > 0;
        self.grow(pools, demand, 0)
    }

    /// Takes the pages for all tokens and `extra` more. If too few are free, it takes none and
    /// returns false.
    pub(super) fn grow(&mut self, pools: &mut [Pool], demand: &Demand, extra: usize) -> bool {
        let (all, next) = (self.tokens.len() + extra, self.computed + demand.chunk_tokens);
        let missing = |table: &PageTable, retention| {
            let end = if retention == Retention::All { all } else { all.min(next) };
            end.div_ceil(PAGE_TOKENS).saturating_sub(table.released as usize + table.pages.len())
        };
        let mut needed = vec![0; pools.len()];
        for (holding, group) in self.holdings.iter().zip(&demand.groups) {
            if let Holding::Table(table) = holding {
                needed[group.pool] += missing(table, group.retention);
            }
        }
        if !has_room(pools, &needed) {
            return false;
        }
        for (holding, group) in self.holdings.iter_mut().zip(&demand.groups) {
            if let Holding::Table(table) = holding {
                let new = 0..missing(table, group.retention);
                table.pages.extend(new.filter_map(|_| pools[group.pool].take()));
            }
        }
        true
    }

    /// Returns the sequence's pages for a step whose rows up to `end` are no draft tokens.
    pub(super) fn plan_caches(
        &mut self,
        pools: &mut [Pool],
        demand: &Demand,
        end: usize,
    ) -> Vec<SequenceCache> {
        if demand.state_pool().is_some() {
            self.update_keys();
        }
        let holdings = self.holdings.iter_mut().zip(&demand.groups);
        let caches = holdings.map(|(holding, group)| match holding {
            Holding::Table(table) => SequenceCache::Table(table.clone()),
            Holding::State(state) => {
                SequenceCache::State(state.plan(&mut pools[group.pool], &self.keys, end))
            }
        });
        caches.collect()
    }

    /// Offers the last step's full pages and snapshots to other sequences, and leaves the pages
    /// that windows have passed.
    pub(super) fn settle(&mut self, pools: &mut [Pool], demand: &Demand) {
        let full = self.named_pages..self.computed / PAGE_TOKENS;
        self.named_pages = full.end;
        if !full.is_empty() && pools.iter().any(Pool::keeps_prefixes) {
            self.update_keys();
        }
        for (index, (holding, group)) in self.holdings.iter_mut().zip(&demand.groups).enumerate() {
            let pool = &mut pools[group.pool];
            match holding {
                Holding::Table(table) if pool.keeps_prefixes() && !full.is_empty() => {
                    let pages = &table.pages[full.start - table.released as usize..];
                    for (name, &page) in names(&self.keys, index, full.clone()).zip(pages) {
                        pool.name(page, name);
                    }
                }
                Holding::Table(_) => {}
                Holding::State(state) => state.settle(pool, &self.keys, self.computed),
            }
        }
        for (holding, group) in self.holdings.iter_mut().zip(&demand.groups) {
            if let Holding::Table(table) = holding {
                let first = first_needed(group.retention, self.computed);
                let passed = table.pages.drain(..first - table.released as usize);
                // A pool of windows is small, and one long prompt would push all others out of it.
                let is_likely = |index: usize| {
                    let needed = |&at: &usize| first_needed(group.retention, at)..=at / PAGE_TOKENS;
                    !demand.is_bounded(group.pool)
                        || self.branches.iter().any(|at| needed(at).contains(&index))
                };
                for (index, page) in (table.released as usize..).zip(passed) {
                    pools[group.pool].leave_as(page, is_likely(index));
                }
                table.released = first as u32;
            }
        }
    }

    /// Takes every prefix of the tokens out of the cache, after a step that gave no numbers.
    /// Returns whether the fault may lie in a prefix that the sequence took from there.
    pub(super) fn discard(&mut self, pools: &mut [Pool], demand: &Demand) -> bool {
        self.stop(pools, demand);
        for &key in &self.keys[1..] {
            for (index, group) in demand.groups.iter().enumerate() {
                pools[group.pool].forget((index, key));
            }
        }
        self.skips_cache = true;
        std::mem::take(&mut self.has_shared)
    }

    /// Leaves all pages. The last go first, since a prefix is of use without its end.
    pub(super) fn stop(&mut self, pools: &mut [Pool], demand: &Demand) {
        self.settle(pools, demand);
        let mut pages = Vec::new();
        for (holding, group) in self.holdings.drain(..).zip(&demand.groups) {
            match holding {
                Holding::Table(table) => {
                    let numbered = (table.released..).zip(table.pages);
                    pages.extend(numbered.map(|(index, page)| (index, group.pool, page)));
                }
                Holding::State(state) => state.stop(&mut pools[group.pool]),
            }
        }
        pages.sort_by_key(|&(index, ..)| Reverse(index));
        pages.into_iter().for_each(|(_, pool, page)| pools[pool].leave(page));
        (self.computed, self.named_pages) = (0, 0);
    }

    /// Returns each page that the sequence's tables hold, with its pool.
    #[cfg(test)]
    pub(super) fn table_pages(&self, demand: &Demand) -> Vec<(usize, u32)> {
        let mut pages = Vec::new();
        for (holding, group) in self.holdings.iter().zip(&demand.groups) {
            if let Holding::Table(table) = holding {
                pages.extend(table.pages.iter().map(|&page| (group.pool, page)));
            }
        }
        pages
    }
}
