//! Decides what each step runs and who holds which KV pages. It touches no tensor and no clock.

mod pace;
mod pool;
mod sequence;
mod state;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::iter::repeat_with;
use std::ops::Range;
use std::sync::Arc;

use trackyard_kernels::MAX_REPLAYED;

pub use self::pace::Pace;
use self::pace::Work;
use self::pool::Pool;
pub use self::pool::PrefixIndex;
pub(crate) use self::sequence::{Prompt, Sequence};
use crate::cache::Demand;
use crate::draft::{Draft, Drafter, Proposal};
use crate::options::Options;
use crate::step::{Capacity, Move, SequenceCache, Wipe};
use crate::tiles::HeldTile;

/// The share of the pause limit that a step is planned for. The rest is for wrong predictions. A
/// prompt alone gets more, since it only delays what may arrive.
const SHARED_STEP: f64 = 0.5;
const LONE_STEP: f64 = 0.75;
/// Prompts get this many rows however slow the machine is.
const LEAST_CHUNK: usize = 8;
/// Once so many have overtaken a waiting sequence, no later one is admitted before it.
const MOST_OVERTAKEN: usize = 32;
/// A draft token is run if it promises this many times the step's tokens per second.
const DRAFT_MARGIN: f64 = 1.25;
/// No draft token is run below this chance, since a row's predicted time may be far too low.
const LEAST_CHANCE: f64 = 0.4;

/// The positions that a step runs of one sequence.
pub(crate) struct Chunk {
    /// An index of [`Scheduler::running`].
    pub sequence: usize,
    pub positions: Range<usize>,
    /// The draft tokens, which stand at the last of the positions.
    pub draft: Vec<u32>,
    pub caches: Vec<SequenceCache>,
}

/// The scheduler's decision for one step.
pub(crate) struct Schedule {
    pub chunks: Vec<Chunk>,
    pub work: Work,
    pub preempted: usize,
}

/// One sequence's part of a step in the making.
#[derive(Default)]
struct Share {
    /// The number of rows before the draft tokens.
    rows: usize,
    draft: Vec<u32>,
}

/// A step in the making. Sequences are known by their numbers.
#[derive(Default)]
struct Plan {
    shares: BTreeMap<u64, Share>,
    sitting_out: BTreeSet<u64>,
    work: Work,
    /// The rows that are left of `chunk_tokens`.
    spare_rows: usize,
}

/// Counts of cache pages.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Usage {
    pub kv_pages: usize,
    /// The KV pages that sequences hold.
    pub used: usize,
    /// The KV pages that hold a prefix for nobody.
    pub kept: usize,
    /// The recurrent states that sequences hold.
    pub states_used: usize,
}

pub(crate) struct Scheduler<T> {
    pub pace: Pace,
    pools: Vec<Pool>,
    /// The first pool's index, which outlives a restart.
    index: PrefixIndex,
    demand: Demand,
    options: Options,
    drafter: Box<dyn Drafter>,
    arrivals: u64,
    tiles_begun: u64,
    has_ended_one: bool,
    /// The prompt that had the last step to itself.
    lone: Option<u64>,
    /// Returns the length at which a request ends.
    final_length: fn(&T) -> usize,
    /// The running and the waiting sequences are each in order of arrival.
    pub running: Vec<Sequence<T>>,
    pub waiting: Vec<Sequence<T>>,
}

fn insert<T>(sequences: &mut Vec<Sequence<T>>, sequence: Sequence<T>) -> usize {
    let index = sequences.partition_point(|other| other.number < sequence.number);
    sequences.insert(index, sequence);
    index
}

impl<T> Scheduler<T> {
    /// Makes a scheduler that has no pages until [`Scheduler::restart`].
    pub fn new(
        demand: Demand,
        pace: Pace,
        options: Options,
        drafter: Box<dyn Drafter>,
        final_length: fn(&T) -> usize,
    ) -> Self {
        Self {
            pace,
            pools: Vec::new(),
            index: PrefixIndex::default(),
            demand,
            options,
            drafter,
            arrivals: 0,
            tiles_begun: 0,
            has_ended_one: false,
            lone: None,
            final_length,
            running: Vec::new(),
            waiting: Vec::new(),
        }
    }

    pub fn index(&self) -> PrefixIndex {
        self.index.clone()
    }

    /// Queues a sequence. If it has [outgrown](Self::outgrown) the cache, it must be removed before
    /// the next plan.
    pub fn add(&mut self, prompt: Prompt, request: T) {
        self.arrivals += 1;
        let mut sequence = Sequence::new(prompt, request, self.arrivals);
        sequence.likely_cached = sequence.find_prefix(&self.pools, &self.demand).tokens();
        self.waiting.push(sequence);
    }

    /// Returns the requests whose tokens so far have outgrown the whole cache.
    pub fn outgrown(&mut self) -> impl Iterator<Item = &mut T> {
        let demand = &self.demand;
        let capacities: Vec<_> = self.pools.iter().map(|pool| pool.capacity).collect();
        let all = self.running.iter_mut().chain(&mut self.waiting);
        all.filter(move |it| !demand.fits(it.tokens.len(), &capacities)).map(|it| &mut it.request)
    }

    /// Stops a running sequence whose step gave no numbers. It is computed again if its cached
    /// prefix may be to blame. Otherwise this returns its request, which the caller must end.
    pub fn discard(&mut self, index: usize) -> Option<&mut T> {
        let mut sequence = self.running.remove(index);
        let deserves_retry = sequence.discard(&mut self.pools, &self.demand);
        sequence.likely_cached = 0;
        let index = insert(&mut self.waiting, sequence);
        (!deserves_retry).then(|| &mut self.waiting[index].request)
    }

    pub fn requests(&mut self) -> impl Iterator<Item = &mut T> {
        self.running.iter_mut().chain(&mut self.waiting).map(|sequence| &mut sequence.request)
    }

    /// Removes the sequences that `over` picks, and frees their pages.
    pub fn remove(&mut self, over: impl Fn(&T) -> bool) {
        let waiting = self.waiting.extract_if(.., |sequence| over(&sequence.request));
        let running = self.running.extract_if(.., |sequence| over(&sequence.request));
        for mut sequence in waiting.chain(running) {
            sequence.stop(&mut self.pools, &self.demand);
            self.drafter.forget(sequence.number);
            self.has_ended_one = true;
        }
    }

    /// Starts over with empty pools of these capacities. Returns how many sequences were running.
    pub fn restart(&mut self, capacities: &[Capacity]) -> usize {
        let running = self.running.len();
        (0..running).for_each(|_| self.preempt_youngest());
        let indices = [self.index.clone()].into_iter().chain(repeat_with(PrefixIndex::default));
        self.pools =
            capacities.iter().zip(indices).map(|(&it, index)| Pool::new(it, index)).collect();
        running
    }

    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        for (index, pool) in self.pools.iter().enumerate() {
            if Some(index) == self.demand.state_pool() {
                usage.states_used += pool.used();
            } else {
                usage.kv_pages += pool.capacity.pages;
                usage.used += pool.used();
                usage.kept += pool.kept();
            }
        }
        usage
    }

    /// Returns each pool's copies, which the device must make before the step that was last
    /// planned.
    pub fn take_moves(&mut self) -> Vec<Vec<Move>> {
        self.pools.iter_mut().map(|pool| std::mem::take(&mut pool.moves)).collect()
    }

    /// Returns what has been released since the last call. The step that was last planned may use
    /// those pages again.
    pub fn take_released(&mut self) -> Wipe {
        Wipe {
            pages: self.pools.iter_mut().map(|pool| std::mem::take(&mut pool.released)).collect(),
            buffers: std::mem::take(&mut self.has_ended_one),
        }
    }

    /// Picks the encoder's next tile. The oldest prompt and the one that lacks the fewest take
    /// turns.
    pub fn next_tile(&mut self) -> Option<Arc<HeldTile>> {
        let lacks = self.running.iter().map(|it| (&it.tiles, it.computed));
        let lacks = lacks.filter_map(|(tiles, computed)| {
            Some((tiles.missing(computed).next()?, tiles.missing(computed).count()))
        });
        let is_oldests = self.tiles_begun.is_multiple_of(2);
        let (tile, _) = lacks.min_by_key(|(_, count)| if is_oldests { 0 } else { *count })?;
        self.tiles_begun += 1;
        Some(tile.clone())
    }

    /// Plans a step. Every decoding sequence gets its token, then prompts get their time, and draft
    /// tokens what is left. A decoding sequence for which `is_ready` is false sits the step out.
    pub fn plan(&mut self, is_ready: impl Fn(&T) -> bool) -> Schedule {
        let preempted = self.grow();
        let mut plan = Plan { spare_rows: self.demand.chunk_tokens, ..Plan::default() };
        for sequence in self.running.iter().filter(|sequence| sequence.is_decoding()) {
            if !is_ready(&sequence.request) {
                plan.sitting_out.insert(sequence.number);
                continue;
            }
            plan.work = self.pace.with_decode(plan.work, sequence.computed);
            plan.shares.insert(sequence.number, Share { rows: 1, draft: Vec::new() });
        }
        self.plan_prompts(&mut plan);
        self.plan_drafts(&mut plan);
        let chunks = self.running.iter_mut().enumerate().filter_map(|(index, sequence)| {
            let Share { rows, draft } = plan.shares.remove(&sequence.number)?;
            let positions = sequence.computed..sequence.computed + rows + draft.len();
            let caches =
                sequence.plan_caches(&mut self.pools, &self.demand, sequence.computed + rows);
            Some(Chunk { sequence: index, positions, draft, caches })
        });
        Schedule { chunks: chunks.collect(), work: plan.work, preempted }
    }

    /// The oldest prompt gets half the time, so that it finishes, and the shortest share the rest.
    /// A stream that has started counts as older than any that has not.
    fn plan_prompts(&mut self, plan: &mut Plan) {
        let was_lone = self.lone.take();
        // This sequence now bars the way, so it needs its pages even if it gets no time yet.
        if let Some(first) =
            self.first_waiting().filter(|s| s.is_started() || s.overtaken >= MOST_OVERTAKEN)
        {
            self.admit(first.number);
        }
        let unserved = self.running.iter().filter(|s| !plan.shares.contains_key(&s.number));
        let unserved = unserved.filter(|s| !plan.sitting_out.contains(&s.number));
        let begun = unserved.clone().map(|s| (s.pending(), s.number));
        let queued = self.waiting.iter().map(|s| (s.pending() - s.likely_cached, s.number));
        let mut prompts: Vec<_> = begun.chain(queued).collect();
        prompts.sort_unstable();
        // A started stream that still waits has just found no room.
        let unstarted = self.waiting.iter().filter(|s| !s.is_started());
        let Some((_, oldest)) = unserved.chain(unstarted).map(Sequence::priority).min() else {
            return;
        };

        self.lone = (self.running.len() + self.waiting.len() == 1).then_some(oldest);
        let share = if self.lone.is_some() { LONE_STEP } else { SHARED_STEP };
        let without = self.pace.predict(plan.work);
        // Where decoding alone takes that long, prompts still get half of each step.
        let time = (share * self.options.pause_limit.as_secs_f64() - without).max(without);
        let mut numbers: Vec<_> = prompts.into_iter().map(|(_, number)| number).collect();
        // What arrived during a lone step has waited for most of the limit already.
        if was_lone.is_some() && self.lone.is_none() {
            numbers.retain(|&number| Some(number) != was_lone);
            self.grant_in_order(plan, &numbers, without + time);
            if plan.spare_rows < self.demand.chunk_tokens {
                return;
            }
        }
        self.grant(plan, oldest, plan.spare_rows.div_ceil(2), without + time / 2.0);
        self.grant_in_order(plan, &numbers, without + time);
    }

    fn grant_in_order(&mut self, plan: &mut Plan, numbers: &[u64], seconds: f64) {
        for &number in numbers {
            if !self.grant(plan, number, plan.spare_rows, seconds) {
                break;
            }
        }
    }

    /// Adds at most `rows` of a prompt, while the step stays within `seconds`. Returns false once
    /// the step is full.
    fn grant(&mut self, plan: &mut Plan, number: u64, rows: usize, seconds: f64) -> bool {
        let least = LEAST_CHUNK.saturating_sub(self.demand.chunk_tokens - plan.spare_rows);
        if rows == 0 || least == 0 && self.pace.predict(plan.work) >= seconds {
            return false;
        }
        let found = self.running.binary_search_by_key(&number, |sequence| sequence.number);
        let Some(index) = found.ok().or_else(|| self.admit(number)) else { return true };
        let sequence = &self.running[index];
        if sequence.tiles.missing(sequence.computed).next().is_some() {
            return true;
        }
        let given = &mut plan.shares.entry(number).or_default().rows;
        let (first, wanted) = (sequence.computed + *given, sequence.pending() - *given);
        let with = |rows: usize| self.pace.with_chunk(plan.work, first..first + rows);
        let fits =
            |rows: &usize| *rows <= least.max(1) || self.pace.predict(with(*rows)) <= seconds;
        let granted = (1..=wanted.min(rows)).take_while(fits).count();
        (plan.work, *given) = (with(granted), *given + granted);
        plan.spare_rows -= granted;
        granted == wanted
    }

    fn first_waiting(&self) -> Option<&Sequence<T>> {
        self.waiting.iter().min_by_key(|sequence| sequence.priority())
    }

    fn admit(&mut self, number: u64) -> Option<usize> {
        let index = self.waiting.binary_search_by_key(&number, |s| s.number).ok()?;
        let (own, first) = (&self.waiting[index], self.first_waiting()?);
        let keeps_order = own.is_started() || !first.is_started();
        let may_pass = first.number == number || keeps_order && first.overtaken < MOST_OVERTAKEN;
        let has_place = may_pass && self.running.len() < self.options.max_running;
        if !(has_place && self.waiting[index].start(&mut self.pools, &self.demand)) {
            return None;
        }
        self.waiting[..index].iter_mut().for_each(|sequence| sequence.overtaken += 1);
        Some(insert(&mut self.running, self.waiting.remove(index)))
    }

    /// Adds draft tokens for as long as they raise the step's expected tokens per second.
    fn plan_drafts(&mut self, plan: &mut Plan) {
        let decoding = self.running.iter_mut().filter(|sequence| sequence.is_decoding());
        // Each open sequence comes with the chance that its draft so far is accepted.
        let mut open: Vec<_> = decoding.map(|sequence| (sequence, 1.0)).collect();
        let mut expected = open.len() as f64;
        open.retain(|(sequence, _)| plan.shares.contains_key(&sequence.number));
        // A recurrent state is saved before its draft, and can replay only so many accepted tokens.
        let most = self.demand.state_pool().map_or(usize::MAX, |_| MAX_REPLAYED);
        for _ in 0..self.options.draft_tokens.min(self.demand.chunk_tokens - 1).min(most) {
            if open.is_empty() {
                return;
            }
            let drafts = open.iter().map(|(sequence, _)| Draft {
                sequence: sequence.number,
                tokens: &sequence.tokens,
                draft: &plan.shares[&sequence.number].draft,
            });
            let mut proposals = self.drafter.propose(&drafts.collect::<Vec<_>>()).into_iter();
            open.retain_mut(|(sequence, chance)| {
                let Some(Proposal { token, chance: odds }) = proposals.next().flatten() else {
                    return false;
                };
                *chance *= odds;
                let draft = &mut plan.shares.entry(sequence.number).or_default().draft;
                let position = sequence.tokens.len() + draft.len();
                let work = self.pace.with_chunk(plan.work, position..position + 1);
                let (before, after) = (self.pace.predict(plan.work), self.pace.predict(work));
                let pays = *chance * before >= DRAFT_MARGIN * expected * (after - before);
                let is_taken = pays
                    && *chance >= LEAST_CHANCE
                    && plan.spare_rows > 0
                    && position + 1 < (self.final_length)(&sequence.request)
                    && sequence.grow(&mut self.pools, &self.demand, draft.len() + 1);
                if is_taken {
                    draft.push(token);
                    (plan.work, expected) = (work, expected + *chance);
                    plan.spare_rows -= 1;
                }
                is_taken
            });
        }
    }

    /// Gives running sequences room for their new tokens. Where there is none, the youngest start
    /// over later, so that the oldest always finishes.
    fn grow(&mut self) -> usize {
        self.running.iter_mut().for_each(|sequence| sequence.settle(&mut self.pools, &self.demand));
        let (mut index, mut preempted) = (0, 0);
        while index < self.running.len() {
            if self.running[index].grow(&mut self.pools, &self.demand, 0) {
                index += 1;
            } else {
                self.preempt_youngest();
                preempted += 1;
            }
        }
        preempted
    }

    fn preempt_youngest(&mut self) {
        if let Some(mut youngest) = self.running.pop() {
            youngest.stop(&mut self.pools, &self.demand);
            insert(&mut self.waiting, youngest);
        }
    }
}
