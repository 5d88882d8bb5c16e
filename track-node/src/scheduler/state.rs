//! A running sequence's recurrent state, and the snapshots of it that the prefix cache keeps.
//!
//! A state is as large as thousands of positions' keys and values, so there is none for most
//! prefixes. Snapshots are taken where a later prompt is likely to branch off.

use trackyard_generation::PrefixKey;
use trackyard_kernels::PAGE_TOKENS;
use trackyard_wire::group::{StateAt, StatePlan};

use super::pool::{Name, Pool};

/// Templates end a prompt with a few tokens that its next turn leaves out, such as an open think block.
const PROMPT_MARGIN: usize = 8;
/// An answer's one snapshot moves on after so many tokens.
const ANSWER_STRIDE: usize = 4 * PAGE_TOKENS;

pub(super) struct State {
    own: u32,
    /// Until its first step, this may be a snapshot.
    at: StateAt,
    /// Where the cache had keys and values but no state, and near the end of the prompt.
    wanted: [usize; 2],
    prompt_tokens: usize,
    answer_snapshot: Option<Name>,
    planned: Option<StatePlan>,
}

/// `keys` has one for no tokens, and then one for each page.
pub(super) fn snapshot_name(keys: &[PrefixKey], position: usize) -> Name {
    (0, keys[position / PAGE_TOKENS])
}

impl State {
    /// From the snapshot after `cached` tokens, if any. Takes nothing unless there is room.
    pub fn start(
        pool: &mut Pool,
        keys: &[PrefixKey],
        [cached, branch, prompt_tokens]: [usize; 3],
    ) -> Option<Self> {
        let snapshot = (cached > 0).then(|| snapshot_name(keys, cached));
        if pool.free() <= usize::from(snapshot.is_some_and(|name| !pool.is_in_use(name))) {
            return None;
        }
        let shared = pool.share(snapshot.as_slice()).pop().flatten();
        let own = pool.take()?;
        let near_end = prompt_tokens.saturating_sub(PROMPT_MARGIN) / PAGE_TOKENS * PAGE_TOKENS;
        Some(Self {
            own,
            at: StateAt { page: shared.unwrap_or(own), position: cached as u32 },
            wanted: [branch, near_end],
            prompt_tokens,
            answer_snapshot: None,
            planned: None,
        })
    }

    /// For a step whose rows are certain up to `end`.
    pub fn plan(&mut self, pool: &mut Pool, keys: &[PrefixKey], end: usize) -> StatePlan {
        let latest =
            Some(end / ANSWER_STRIDE * ANSWER_STRIDE).filter(|&at| at > self.prompt_tokens);
        let mut due: Vec<_> = self.wanted.into_iter().chain(latest).collect();
        due.retain(|&at| {
            let is_passed = (self.at.position as usize + 1..=end).contains(&at);
            is_passed && pool.keeps_prefixes() && !pool.has(snapshot_name(keys, at))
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
            let name = snapshot_name(keys, position as usize);
            if has_run {
                pool.name(page, name);
                let is_in_answer = position as usize > self.prompt_tokens;
                let outdated = is_in_answer.then(|| self.answer_snapshot.replace(name)).flatten();
                outdated.into_iter().for_each(|name| pool.forget(name));
            }
            pool.leave(page);
        }
    }

    /// It must have settled.
    pub fn stop(self, pool: &mut Pool) {
        if self.at.page != self.own {
            pool.leave(self.at.page);
        }
        pool.leave(self.own);
    }
}
