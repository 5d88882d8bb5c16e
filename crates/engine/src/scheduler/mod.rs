//! Decides what each step runs and who holds which KV pages. It touches no tensor and no clock.

mod copies;
mod drafts;
mod fairness;
mod pace;
mod pool;
mod sequence;
mod state;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use self::fairness::Fairness;
pub use self::pace::Pace;
pub(crate) use self::pace::Work;
use self::pool::Pool;
pub use self::pool::PrefixIndex;
pub(crate) use self::sequence::{Prompt, Sequence};
use crate::cache::Demand;
use crate::draft::{Drafted, Drafter};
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
    /// The index of all pools, which outlives a restart.
    index: PrefixIndex,
    demand: Demand,
    options: Options,
    pub drafter: Box<dyn Drafter>,
    fairness: Fairness,
    arrivals: u64,
    tiles_begun: u64,
    has_ended_one: bool,
    /// The prompt that had the last step to itself.
    lone: Option<u64>,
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
    pub fn new(demand: Demand, pace: Pace, options: Options, drafter: Box<dyn Drafter>) -> Self {
        Self {
            pace,
            pools: Vec::new(),
            index: PrefixIndex::default(),
            demand,
            options,
            drafter,
            fairness: Fairness::default(),
            arrivals: 0,
            tiles_begun: 0,
            has_ended_one: false,
            lone: None,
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
        (0..running).rev().for_each(|index| self.preempt(index));
        self.pools = capacities.iter().map(|&it| Pool::new(it, self.index.clone())).collect();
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

    /// Returns for each pool a page above all whose contents are still needed.
    pub fn page_ends(&mut self) -> Vec<usize> {
        self.pools.iter_mut().map(Pool::end).collect()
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
    pub fn plan(&mut self, is_ready: impl Fn(&T) -> bool) -> Schedule
    where
        T: Drafted,
    {
        self.count_tenants();
        let preempted = self.grow() + self.displace();
        let held = self.held_tenants();
        let mut plan = Plan { spare_rows: self.demand.chunk_tokens, ..Plan::default() };
        for sequence in self.running.iter().filter(|sequence| sequence.is_decoding()) {
            if !is_ready(&sequence.request) || held.contains(&sequence.tenant) {
                plan.sitting_out.insert(sequence.number);
                continue;
            }
            plan.work = self.pace.with_decode(plan.work, sequence.computed);
            plan.shares.insert(sequence.number, Share { rows: 1, draft: Vec::new() });
        }
        self.charge_decoding(&plan);
        self.plan_prompts(&mut plan);
        self.plan_drafts(&mut plan);
        let held_seconds = self.fairness.held_seconds + self.pace.predict(plan.work);
        self.fairness.held_seconds = if held.is_empty() { 0.0 } else { held_seconds };
        let chunks = self.running.iter_mut().enumerate().filter_map(|(index, sequence)| {
            let Share { rows, draft } = plan.shares.remove(&sequence.number)?;
            let positions = sequence.computed..sequence.computed + rows + draft.len();
            let caches =
                sequence.plan_caches(&mut self.pools, &self.demand, sequence.computed + rows);
            Some(Chunk { sequence: index, positions, draft, caches })
        });
        Schedule { chunks: chunks.collect(), work: plan.work, preempted }
    }

    /// Returns a tenant's oldest prompt, and all its prompts from the shortest to the longest. A
    /// stream that has started counts as older than any that has not.
    fn prompts_of(&self, tenant: u64, plan: &Plan) -> Option<(u64, Vec<u64>)> {
        let is_open = |s: &&Sequence<T>| {
            s.tenant == tenant
                && !plan.shares.contains_key(&s.number)
                && !plan.sitting_out.contains(&s.number)
        };
        let (begun, queued) =
            (self.running.iter().filter(is_open), self.waiting.iter().filter(is_open));
        // A started stream that still waits has just found no room.
        let unstarted = queued.clone().filter(|s| !s.is_started());
        let (_, oldest) = begun.clone().chain(unstarted).map(Sequence::priority).min()?;
        let queued = queued.map(|s| (s.pending() - s.likely_cached, s.number));
        let mut prompts: Vec<_> = begun.map(|s| (s.pending(), s.number)).chain(queued).collect();
        prompts.sort_unstable();
        Some((oldest, prompts.into_iter().map(|(_, number)| number).collect()))
    }

    /// The least served tenant goes first. Its oldest prompt gets half the time, so that it
    /// finishes, and its shortest share the rest.
    fn plan_prompts(&mut self, plan: &mut Plan) {
        let was_lone = self.lone.take();
        // This sequence now bars the way, so it needs its pages even if it gets no time yet.
        if let Some(first) =
            self.first_waiting().filter(|s| s.is_started() || s.overtaken >= MOST_OVERTAKEN)
        {
            self.admit(first.number);
        }
        let tenants = self.fairness.order().into_iter();
        let mut prompts: Vec<_> =
            tenants.filter_map(|it| Some((it, self.prompts_of(it, plan)?))).collect();
        let Some(&(_, (oldest, _))) = prompts.first() else { return };

        self.lone = (self.running.len() + self.waiting.len() == 1).then_some(oldest);
        let share = if self.lone.is_some() { LONE_STEP } else { SHARED_STEP };
        let without = self.pace.predict(plan.work);
        let limit = share * self.options.pause_limit.as_secs_f64() - self.fairness.held_seconds;
        // Where decoding alone takes that long, prompts still get half of each step.
        let end =
            limit.max(2.0 * without).max(self.lone.map_or(0.0, |_| self.pace.least_lone_seconds()));
        // What arrived during a lone step has waited for most of the limit already.
        if was_lone.is_some() && self.lone.is_none() {
            for (tenant, (_, numbers)) in &mut prompts {
                numbers.retain(|&number| Some(number) != was_lone);
                self.grant_to_tenant(plan, *tenant, None, numbers, end);
            }
            if plan.spare_rows < self.demand.chunk_tokens {
                return;
            }
        }
        for (tenant, (oldest, numbers)) in prompts {
            self.grant_to_tenant(plan, tenant, Some(oldest), &numbers, end);
        }
    }

    /// Gives a tenant's prompts the time until the step takes `end` seconds, and charges it.
    fn grant_to_tenant(
        &mut self,
        plan: &mut Plan,
        tenant: u64,
        oldest: Option<u64>,
        numbers: &[u64],
        end: f64,
    ) {
        let start = self.pace.predict(plan.work);
        if let Some(oldest) = oldest {
            self.grant(plan, oldest, plan.spare_rows.div_ceil(2), start.midpoint(end));
        }
        self.grant_in_order(plan, numbers, end);
        self.fairness.charge(tenant, self.pace.predict(plan.work) - start);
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

    /// Starts a waiting sequence, unless one that has waited for longer bars the way. A tenant's
    /// sequences never bar those of a tenant that has less running.
    fn admit(&mut self, number: u64) -> Option<usize> {
        let own = &self.waiting[self.waiting.binary_search_by_key(&number, |s| s.number).ok()?];
        let mut first = self.first_waiting()?;
        if self.running_of(own.tenant) < self.running_of(first.tenant) {
            let same = self.waiting.iter().filter(|it| it.tenant == own.tenant);
            first = same.min_by_key(|sequence| sequence.priority())?;
        }
        let keeps_order = own.is_started() || !first.is_started();
        let may_pass = first.number == number || keeps_order && first.overtaken < MOST_OVERTAKEN;
        may_pass.then(|| self.start(number))?
    }

    /// Starts a waiting sequence if it finds a place and its pages. Returns its index.
    fn start(&mut self, number: u64) -> Option<usize> {
        let index = self.waiting.binary_search_by_key(&number, |s| s.number).ok()?;
        let has_place = self.running.len() < self.options.max_running;
        if !(has_place && self.waiting[index].start(&mut self.pools, &self.demand)) {
            return None;
        }
        self.waiting[..index].iter_mut().for_each(|sequence| sequence.overtaken += 1);
        Some(insert(&mut self.running, self.waiting.remove(index)))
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
                let youngest = self.next_preempted();
                self.preempt(youngest);
                index -= usize::from(youngest < index);
                preempted += 1;
            }
        }
        preempted
    }
}
