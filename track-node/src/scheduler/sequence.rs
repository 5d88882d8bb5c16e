//! A sequence's tokens, and its pages in each table.

use std::cmp::Reverse;
use std::ops::Range;

use trackyard_generation::{PrefixKey, STEP_TOKENS};
use trackyard_kernels::PAGE_TOKENS;
use trackyard_wire::group::{PageTable, StatePlan};

use super::draft::Drafter;
use super::pool::{Name, Pool, Pools};
use super::state::{State, snapshot_name};
use crate::paging::Demand;
use crate::tiles::Tiles;

const _: () = assert!(STEP_TOKENS == PAGE_TOKENS);

/// What a sequence starts from.
pub(crate) struct Prompt {
    pub tokens: Vec<u32>,
    pub tiles: Tiles,
    pub cache_scope: PrefixKey,
    /// Then it needs logits, which no cache has.
    pub is_scored: bool,
    /// Whether its last tokens were generated on another track.
    pub is_started: bool,
}

/// Always `computed < tokens.len()` when a step is planned. A running sequence then has pages for
/// all its tokens; or in a table with a window, for those that its next chunk can see.
pub(crate) struct Sequence<T> {
    pub tokens: Vec<u32>,
    /// It gets no rows while it lacks one that is not in its cached prefix.
    pub tiles: Tiles,
    /// How many tokens have their keys and values in the cache.
    pub computed: usize,
    pub tables: Vec<PageTable>,
    pub request: T,
    /// Lower for one that came earlier.
    pub(super) number: u64,
    /// How many later ones were admitted while it waited.
    pub(super) overtaken: usize,
    /// The tokens that were cached when it came.
    pub(super) likely_cached: usize,
    pub(super) drafter: Drafter,
    skips_cache: bool,
    /// Whether it has ever taken a cached prefix, which it has then not computed itself.
    has_shared: bool,
    /// Its client has had tokens once it is longer than this.
    unstarted_length: usize,
    /// The scope, and then the key of each full page so far.
    keys: Vec<PrefixKey>,
    named_pages: usize,
    state: Option<State>,
}

/// The first page that a window still needs, once so many tokens are computed.
fn first_seen(window: Option<usize>, computed: usize) -> usize {
    window.map_or(0, |window| (computed + 1).saturating_sub(window)) / PAGE_TOKENS
}

impl<T> Sequence<T> {
    pub(super) fn new(prompt: Prompt, request: T, number: u64, demand: &Demand) -> Self {
        Self {
            unstarted_length: if prompt.is_started { 0 } else { prompt.tokens.len() },
            tokens: prompt.tokens,
            tiles: prompt.tiles,
            computed: 0,
            tables: vec![PageTable::default(); demand.windows.len()],
            request,
            number,
            overtaken: 0,
            likely_cached: 0,
            drafter: Drafter::default(),
            skips_cache: prompt.is_scored,
            has_shared: false,
            keys: vec![prompt.cache_scope],
            named_pages: 0,
            state: None,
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

    /// Lower goes first: a stream that stands still is worse than one that begins later.
    pub(super) fn priority(&self) -> (bool, u64) {
        (!self.is_started(), self.number)
    }

    fn update_keys(&mut self) {
        let known = self.keys.len() - 1;
        self.keys.extend(self.keys[known].chain(
            &self.tokens,
            known * PAGE_TOKENS,
            &self.tiles.placed,
        ));
    }

    fn names(&self, table: usize, pages: Range<usize>) -> impl Iterator<Item = Name> {
        self.keys[1..][pages].iter().map(move |&key| (table, key))
    }

    /// The most pages that it could skip: up to there, every layer has what it would still read.
    /// And how many that would be, were it not for recurrent layers.
    pub(super) fn cached_pages(&mut self, pools: &Pools, demand: &Demand) -> (usize, usize) {
        let Pools { pages: pool, states } = pools;
        if self.skips_cache || !pool.keeps_prefixes() {
            return (0, 0);
        }
        self.update_keys();
        // For each table, where its unbroken run of pages begins.
        let (mut runs, mut best) = (vec![0; self.tables.len()], (0, 0));
        // The last token is always run, for its logits.
        for end in 1..=(self.tokens.len() - 1) / PAGE_TOKENS {
            for (table, run) in runs.iter_mut().enumerate() {
                *run = if pool.has((table, self.keys[end])) { *run } else { end };
            }
            let mut tables = runs.iter().zip(&demand.windows);
            if tables.all(|(&run, &window)| run <= first_seen(window, end * PAGE_TOKENS)) {
                let name = snapshot_name(&self.keys, end * PAGE_TOKENS);
                let has_state = states.as_ref().is_none_or(|states| states.has(name));
                best = (if has_state { end } else { best.0 }, end);
            }
        }
        best
    }

    /// Takes its cached prefix and new pages, if the whole prompt fits. Windows take theirs chunk
    /// by chunk all the same.
    pub(super) fn start(&mut self, pools: &mut Pools, demand: &Demand) -> bool {
        let (cached, branch) = self.cached_pages(pools, demand);
        let Pools { pages: pool, states } = pools;
        let seen = |window| first_seen(window, cached * PAGE_TOKENS)..cached;
        let tables = demand.windows.iter().enumerate();
        let names: Vec<_> = tables.flat_map(|(table, &w)| self.names(table, seen(w))).collect();
        let is_shared = |name: &&Name| demand.windows[name.0].is_none() && pool.is_in_use(**name);
        if demand.pages(self.tokens.len()) > pool.free() + names.iter().filter(is_shared).count() {
            return false;
        }
        if let Some(states) = states {
            let marks = [cached * PAGE_TOKENS, branch * PAGE_TOKENS, self.tokens.len()];
            let Some(state) = State::start(states, &self.keys, marks) else { return false };
            self.state = Some(state);
        }
        for (page, (table, _)) in pool.share(&names).into_iter().zip(names) {
            self.tables[table].pages.extend(page);
        }
        for (table, &window) in self.tables.iter_mut().zip(&demand.windows) {
            table.released = seen(window).start as u32;
        }
        (self.computed, self.named_pages) = (cached * PAGE_TOKENS, cached);
        self.has_shared |= cached > 0;
        self.fill(pool, demand, 0)
    }

    /// Takes the pages for its tokens and `extra` more. False, and none is taken, if too few are free.
    pub(super) fn fill(&mut self, pool: &mut Pool, demand: &Demand, extra: usize) -> bool {
        let (all, next) = (self.tokens.len() + extra, self.computed + demand.chunk_tokens);
        let missing = |table: &PageTable, window: &Option<usize>| {
            let end = window.map_or(all, |_| all.min(next));
            end.div_ceil(PAGE_TOKENS).saturating_sub(table.released as usize + table.pages.len())
        };
        let needed: usize =
            self.tables.iter().zip(&demand.windows).map(|(t, w)| missing(t, w)).sum();
        let enough = needed <= pool.free();
        for (table, window) in self.tables.iter_mut().zip(&demand.windows).filter(|_| enough) {
            table.pages.extend((0..missing(table, window)).filter_map(|_| pool.take()));
        }
        enough
    }

    /// For a step whose rows are certain up to `end`.
    pub(super) fn plan_state(&mut self, pools: &mut Pools, end: usize) -> Option<StatePlan> {
        let states = pools.states.as_mut()?;
        self.update_keys();
        Some(self.state.as_mut()?.plan(states, &self.keys, end))
    }

    /// Offers its newly full pages to others, and leaves those that its windows have passed.
    pub(super) fn settle(&mut self, pools: &mut Pools, demand: &Demand) {
        let Pools { pages: pool, states } = pools;
        if let Some((state, states)) = self.state.as_mut().zip(states.as_mut()) {
            state.settle(states, &self.keys, self.computed);
        }
        let full = self.named_pages..self.computed / PAGE_TOKENS;
        if pool.keeps_prefixes() && !full.is_empty() {
            self.update_keys();
            for (index, table) in self.tables.iter().enumerate() {
                let pages = &table.pages[full.start - table.released as usize..];
                self.names(index, full.clone())
                    .zip(pages)
                    .for_each(|(n, &page)| pool.name(page, n));
            }
        }
        self.named_pages = full.end;
        for (table, &window) in self.tables.iter_mut().zip(&demand.windows) {
            let first = first_seen(window, self.computed);
            table.pages.drain(..first - table.released as usize).for_each(|page| pool.leave(page));
            table.released = first as u32;
        }
    }

    /// Takes every prefix of its tokens out of the cache, after a step that gave no numbers. Returns
    /// whether the fault may lie in what it took from there, so that it should be computed again.
    pub(super) fn discard(&mut self, pools: &mut Pools, demand: &Demand) -> bool {
        self.stop(pools, demand);
        for &key in &self.keys[1..] {
            (0..self.tables.len()).for_each(|table| pools.pages.forget((table, key)));
            pools.states.iter_mut().for_each(|states| states.forget((0, key)));
        }
        self.skips_cache = true;
        std::mem::take(&mut self.has_shared)
    }

    /// Leaves all its pages, the last first: a prefix is of use without its end.
    pub(super) fn stop(&mut self, pools: &mut Pools, demand: &Demand) {
        self.settle(pools, demand);
        if let Some((state, states)) = self.state.take().zip(pools.states.as_mut()) {
            state.stop(states);
        }
        let tables = self.tables.iter_mut().map(std::mem::take);
        let mut pages: Vec<_> = tables.flat_map(|t| (t.released..).zip(t.pages)).collect();
        pages.sort_by_key(|&(index, _)| Reverse(index));
        pages.into_iter().for_each(|(_, page)| pools.pages.leave(page));
        (self.computed, self.named_pages) = (0, 0);
    }
}
