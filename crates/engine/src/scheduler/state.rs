//! A running sequence's recurrent state, and the snapshots of it that the prefix cache keeps.
//!
//! A state is as large as thousands of positions' keys and values, so there is none for most
//! prefixes. Snapshots are taken where a later prompt is likely to branch off.

use trackyard_generation::PrefixKey;
use trackyard_kernels::PAGE_TOKENS;

use super::pool::{Name, Pool};
use crate::cache::PrefixHit;
use crate::step::{StateAt, StatePlan};

/// One snapshot follows the sequence, and moves on after so many tokens of its prompt or its answer.
const PROMPT_STRIDE: usize = 64 * PAGE_TOKENS;
const ANSWER_STRIDE: usize = 4 * PAGE_TOKENS;

pub(super) struct State {
    group: usize,
    own: u32,
    /// The current state. Until the sequence's first step, it may be a shared snapshot.
    at: StateAt,
    /// Snapshots are wanted where the cache had keys but no state, and near the prompt's end.
    wanted: [usize; 2],
    prompt_tokens: usize,
    moving_snapshot: Option<Name>,
    planned: Option<StatePlan>,
}

impl State {
    /// Takes a page for the state, which starts from the `shared` snapshot if there is one.
    pub fn start(
        pool: &mut Pool,
        group: usize,
        shared: Option<u32>,
        hit: PrefixHit,
        prompt_tokens: usize,
    ) -> Option<Self> {
        let own = pool.take()?;
        Some(Self {
            group,
            own,
            at: StateAt { page: shared.unwrap_or(own), position: hit.tokens() as u32 },
            wanted: hit.branches(prompt_tokens),
            prompt_tokens,
            moving_snapshot: None,
            planned: None,
        })
    }

    /// `keys` has the key of the empty prefix, and then one for each page.
    fn snapshot_name(&self, keys: &[PrefixKey], position: usize) -> Name {
        (self.group, keys[position / PAGE_TOKENS])
    }

    /// Plans a step whose rows up to `end` are no draft tokens.
    pub fn plan(&mut self, pool: &mut Pool, keys: &[PrefixKey], end: usize) -> StatePlan {
        let latest = match end < self.wanted[1] {
            true => Some(end / PROMPT_STRIDE * PROMPT_STRIDE),
            false => {
                Some(end / ANSWER_STRIDE * ANSWER_STRIDE).filter(|&at| at > self.prompt_tokens)
            }
        };
        let mut due: Vec<_> = self.wanted.into_iter().chain(latest).collect();
        due.retain(|&at| {
            let is_passed = (self.at.position as usize + 1..=end).contains(&at);
            is_passed && pool.keeps_prefixes() && !pool.has(self.snapshot_name(keys, at))
        });
        due.sort_unstable();
        due.dedup();
        let take = |at: usize| Some(StateAt { page: pool.take()?, position: at as u32 });
        let (snapshots, end) = (due.into_iter().filter_map(take).collect(), end as u32);
        let plan =
            StatePlan { start: self.at, snapshots, end: StateAt { page: self.own, position: end } };
        self.planned.insert(plan).clone()
    }

    /// Offers the last step's snapshots to others, unless that step has failed.
    pub fn settle(&mut self, pool: &mut Pool, keys: &[PrefixKey], computed: usize) {
        let Some(StatePlan { start, snapshots, end }) = self.planned.take() else { return };
        let has_run = end.position as usize <= computed;
        if has_run {
            self.at = end;
            if start.page != self.own {
                pool.leave(start.page);
            }
        }
        for StateAt { page, position } in snapshots {
            let name = self.snapshot_name(keys, position as usize);
            if has_run {
                pool.name(page, name);
                let moving = (!self.wanted.contains(&(position as usize))).then_some(name);
                let outdated = std::mem::replace(&mut self.moving_snapshot, moving);
                outdated.into_iter().for_each(|name| pool.forget(name));
            }
            pool.leave(page);
        }
    }

    /// Gives up the state's pages. It must have settled.
    pub fn stop(self, pool: &mut Pool) {
        if self.at.page != self.own {
            pool.leave(self.at.page);
        }
        pool.leave(self.own);
    }
}
