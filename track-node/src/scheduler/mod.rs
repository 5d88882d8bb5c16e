//! Decides what each step runs and who holds which KV pages. It touches no tensor and no clock.

mod draft;
mod pace;
mod pool;
mod sequence;
mod state;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use trackyard_kernels::{MAX_REPLAYED, PAGE_TOKENS};
use trackyard_wire::group::{Capacity, Move, StatePlan, Wipe};

pub(crate) use self::pace::{Pace, Work};
pub(crate) use self::pool::Index;
use self::pool::{Pool, Pools};
pub(crate) use self::sequence::{Prompt, Sequence};
use crate::Options;
use crate::paging::Demand;
use crate::tiles::HeldTile;

/// The share of the pause limit that a step is planned for. The rest is for wrong predictions. A
/// prompt alone gets more, since it only delays what may arrive.
const SHARED_STEP: f64 = 0.5;
const LONE_STEP: f64 = 0.75;
/// Prompts get this many rows however slow the machine is.
const LEAST_CHUNK: usize = 8;
/// Then no later sequence is admitted until it has been.
const MOST_OVERTAKEN: usize = 32;
/// A guess is run if it promises this many times the step's tokens per second.
const DRAFT_MARGIN: f64 = 1.25;
/// Below this chance it is not, since a row's predicted time may be far too low.
const LEAST_CHANCE: f64 = 0.4;

/// Positions to run of the sequence at this index of [`Scheduler::running`].
pub(crate) struct Chunk {
    pub sequence: usize,
    pub positions: Range<usize>,
    /// Guesses, which stand at the last of the positions.
    pub draft: Vec<u32>,
    pub state: Option<StatePlan>,
}

#[derive(Default)]
pub(crate) struct Step {
    pub chunks: Vec<Chunk>,
    pub work: Work,
    pub preempted: usize,
}

/// A step in the making.
#[derive(Default)]
struct Plan {
    /// By a sequence's number: its rows, less its draft.
    shares: BTreeMap<u64, (usize, Vec<u32>)>,
    sitting_out: BTreeSet<u64>,
    work: Work,
    /// What is left of `chunk_tokens`.
    spare_rows: usize,
}

pub(crate) struct Scheduler<T> {
    pub pace: Pace,
    pools: Pools,
    index: Index,
    demand: Demand,
    options: Options,
    arrivals: u64,
    tiles_begun: u64,
    has_ended_one: bool,
    /// The prompt that had the last step to itself.
    lone: Option<u64>,
    /// The length at which a request ends.
    final_length: fn(&T) -> usize,
    /// Both in order of arrival.
    pub running: Vec<Sequence<T>>,
    pub waiting: Vec<Sequence<T>>,
}

fn insert<T>(sequences: &mut Vec<Sequence<T>>, sequence: Sequence<T>) -> usize {
    let index = sequences.partition_point(|other| other.number < sequence.number);
    sequences.insert(index, sequence);
    index
}

impl<T> Scheduler<T> {
    /// It has no pages until [`Scheduler::restart`].
    pub fn new(
        demand: Demand,
        pace: Pace,
        options: Options,
        final_length: fn(&T) -> usize,
    ) -> Self {
        let (pools, index, arrivals, running, waiting) = Default::default();
        Self {
            pace,
            pools,
            index,
            demand,
            options,
            arrivals,
            tiles_begun: 0,
            has_ended_one: false,
            lone: None,
            final_length,
            running,
            waiting,
        }
    }

    pub fn index(&self) -> Index {
        self.index.clone()
    }

    /// A sequence that has [outgrown](Self::outgrown) the cache must be removed before a plan.
    pub fn add(&mut self, prompt: Prompt, request: T) {
        self.arrivals += 1;
        let mut sequence = Sequence::new(prompt, request, self.arrivals, &self.demand);
        sequence.likely_cached = sequence.cached_pages(&self.pools, &self.demand).0 * PAGE_TOKENS;
        self.waiting.push(sequence);
    }

    /// The requests whose tokens so far have outgrown the whole cache.
    pub fn outgrown(&mut self) -> impl Iterator<Item = &mut T> {
        let (demand, total) = (&self.demand, self.pools.pages.capacity.pages);
        let all = self.running.iter_mut().chain(&mut self.waiting);
        all.filter(move |it| demand.pages(it.tokens.len()) > total).map(|it| &mut it.request)
    }

    /// For a running sequence whose step gave no numbers. It is computed again if its cached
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
        let is_one_over = self.requests().any(|request| over(request));
        self.has_ended_one |= is_one_over;
        self.waiting.retain(|sequence| !over(&sequence.request));
        for mut sequence in self.running.extract_if(.., |sequence| over(&sequence.request)) {
            sequence.stop(&mut self.pools, &self.demand);
        }
    }

    /// Starts over with an empty cache. Returns how many sequences were running.
    pub fn restart(&mut self, pages: Capacity, states: Option<Capacity>) -> usize {
        let running = self.running.len();
        (0..running).for_each(|_| self.preempt_youngest());
        let states = states.map(|states| Pool::new(states, Index::default()));
        self.pools = Pools { pages: Pool::new(pages, self.index.clone()), states };
        running
    }

    /// Those that sequences hold, and those that hold a prefix for nobody.
    pub fn pages(&self) -> (usize, usize) {
        (self.pools.pages.used(), self.pools.pages.kept())
    }

    pub fn states_used(&self) -> usize {
        self.pools.states.as_ref().map_or(0, Pool::used)
    }

    /// What the device must do before the step that was last planned, with pages and with states.
    pub fn take_moves(&mut self) -> (Vec<Move>, Vec<Move>) {
        let take = |pool: &mut Pool| std::mem::take(&mut pool.moves);
        (take(&mut self.pools.pages), self.pools.states.as_mut().map(take).unwrap_or_default())
    }

    /// What has been released since the last call. The step that was last planned may use it again.
    pub fn take_released(&mut self) -> Wipe {
        let take = |pool: &mut Pool| std::mem::take(&mut pool.released);
        Wipe {
            pages: take(&mut self.pools.pages),
            states: self.pools.states.as_mut().map(take).unwrap_or_default(),
            buffers: std::mem::take(&mut self.has_ended_one),
        }
    }

    /// The next for the encoder. The oldest prompt and the one that lacks the fewest take turns.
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

    /// Every decoding sequence gets its token, then prompts get their time, and guesses what is left.
    /// A decoding sequence for which `is_ready` is false sits the step out.
    pub fn plan(&mut self, is_ready: impl Fn(&T) -> bool) -> Step {
        let preempted = self.grow();
        let mut plan = Plan { spare_rows: self.demand.chunk_tokens, ..Plan::default() };
        for sequence in self.running.iter().filter(|sequence| sequence.is_decoding()) {
            if !is_ready(&sequence.request) {
                plan.sitting_out.insert(sequence.number);
                continue;
            }
            plan.work = self.pace.with_decode(plan.work, sequence.computed);
            plan.shares.insert(sequence.number, (1, Vec::new()));
        }
        self.plan_prompts(&mut plan);
        self.plan_drafts(&mut plan);
        let chunks = self.running.iter_mut().enumerate().filter_map(|(index, sequence)| {
            let (rows, draft) = plan.shares.remove(&sequence.number)?;
            let positions = sequence.computed..sequence.computed + rows + draft.len();
            let state = sequence.plan_state(&mut self.pools, sequence.computed + rows);
            Some(Chunk { sequence: index, positions, draft, state })
        });
        Step { chunks: chunks.collect(), work: plan.work, preempted }
    }

    /// The oldest prompt gets half the time, so that it finishes, and the shortest share the rest.
    /// A stream that has started counts as older than any that has not.
    fn plan_prompts(&mut self, plan: &mut Plan) {
        let was_lone = self.lone.take();
        // It now bars the way, so it needs its pages even if it gets no time yet.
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
        self.grant(plan, oldest, (plan.spare_rows.div_ceil(2), without + time / 2.0));
        self.grant_in_order(plan, &numbers, without + time);
    }

    fn grant_in_order(&mut self, plan: &mut Plan, numbers: &[u64], seconds: f64) {
        for &number in numbers {
            if !self.grant(plan, number, (plan.spare_rows, seconds)) {
                break;
            }
        }
    }

    /// Adds at most `rows` of a prompt, while the step stays within `seconds`. False once it is full.
    fn grant(&mut self, plan: &mut Plan, number: u64, (rows, seconds): (usize, f64)) -> bool {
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
        let (given, _) = plan.shares.entry(number).or_default();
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

    /// Adds guesses for as long as they raise the step's expected tokens per second.
    fn plan_drafts(&mut self, plan: &mut Plan) {
        let decoding = self.running.iter_mut().filter(|sequence| sequence.is_decoding());
        // Each with the chance that its draft so far is right.
        let mut open: Vec<_> = decoding.map(|sequence| (sequence, 1.0)).collect();
        let mut expected = open.len() as f64;
        let most = self.pools.states.as_ref().map_or(usize::MAX, |_| MAX_REPLAYED);
        for _ in 0..self.options.draft_tokens.min(self.demand.chunk_tokens - 1).min(most) {
            open.retain_mut(|(sequence, chance)| {
                let Some((_, draft)) = plan.shares.get_mut(&sequence.number) else { return false };
                sequence.drafter.follow(&sequence.tokens);
                let Some((token, odds)) = sequence.drafter.guess(&sequence.tokens, draft) else {
                    return false;
                };
                *chance *= odds;
                let position = sequence.tokens.len() + draft.len();
                let work = self.pace.with_chunk(plan.work, position..position + 1);
                let (before, after) = (self.pace.predict(plan.work), self.pace.predict(work));
                let pays = *chance * before >= DRAFT_MARGIN * expected * (after - before);
                let is_taken = pays
                    && *chance >= LEAST_CHANCE
                    && plan.spare_rows > 0
                    && position + 1 < (self.final_length)(&sequence.request)
                    && sequence.fill(&mut self.pools.pages, &self.demand, draft.len() + 1);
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
            if self.running[index].fill(&mut self.pools.pages, &self.demand, 0) {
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
