//! The engine's loop body: schedule a step, run it, and accept its tokens.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use trackyard_experts::is_device_lost;
use trackyard_generation::{Event, Failure};
use trackyard_kernels::{Device, Scored};

use crate::draft::Drafter;
use crate::encoder::{Encoder, Progress};
use crate::forward::{Forward, Inputs};
use crate::group::{Group, abort};
use crate::layers::History;
use crate::memory::MemoryPlan;
use crate::metrics::EngineMetrics;
use crate::request::{Arrival, Draws, MASK_TIME, Request, prepare_in_turn};
use crate::scheduler::{Chunk, Pace, PrefixIndex, Scheduler, Sequence};
use crate::step::{Step, StepSequence};
use crate::tiles::HeldTile;

/// After each step, the image encoder gets this part of the pause limit, beside the step's half.
const ENCODER_PART: u32 = 8;

/// Hears of each step's start and end, so that another thread can tell how fast the engine is.
pub trait StepTimer: Send {
    /// `work` is the step's amount of each term of the [`Pace`].
    fn begin(&self, work: [f64; 5]);
    fn end(&self, pace: &Pace, chunk_tokens: usize);
}

/// The unit value times nothing.
impl StepTimer for () {
    fn begin(&self, _: [f64; 5]) {}
    fn end(&self, _: &Pace, _: usize) {}
}

/// What a step must yield of one sequence.
struct Needs {
    /// The numbers of its last rows whose logits, and whose last states, are wanted.
    logits: usize,
    states: usize,
    usable_drafts: usize,
}

/// The engine of a track group's lead, or of a track that is alone.
///
/// Its methods return an error only when a device is lost. Any other failure ends the requests
/// that it concerns, with an event.
pub struct Engine<D: Device> {
    pub(crate) scheduler: Scheduler<Request>,
    pub(crate) forward: Forward<D>,
    pub(crate) plan: MemoryPlan,
    /// The id of the group in whose caches the running sequences are.
    group_id: Option<u64>,
    /// The tile that the encoder has begun.
    encoding: Option<(Weak<HeldTile>, Progress)>,
    timer: Box<dyn StepTimer>,
    metrics: EngineMetrics,
}

impl<D: Device> Engine<D> {
    pub fn new(
        forward: Forward<D>,
        plan: MemoryPlan,
        drafter: Box<dyn Drafter>,
        timer: Box<dyn StepTimer>,
    ) -> Self {
        let demand = plan.sizes.demand.clone();
        let pace = Pace::new(&forward.model().spec);
        Self {
            scheduler: Scheduler::new(demand, pace, plan.options.clone(), drafter),
            metrics: forward.metrics.clone(),
            forward,
            plan,
            group_id: None,
            encoding: None,
            timer,
        }
    }

    pub fn prefix_index(&self) -> PrefixIndex {
        self.scheduler.index()
    }

    pub fn add(&mut self, arrival: Arrival) {
        self.scheduler.add(arrival.prompt, arrival.request);
    }

    /// Removes the sequences that have ended, which puts their last pages into the prefix cache.
    pub fn remove_ended(&mut self) {
        self.scheduler.remove(Request::is_over);
    }

    /// Runs one step, and returns whether there was any request. Without a group, all requests
    /// end with that failure. Call [`Engine::encode_images`] after each call.
    pub fn step(&mut self, group: Result<&mut dyn Group<D>, Failure>) -> Result<bool> {
        self.forward.heartbeat.beat();
        self.scheduler.remove(Request::is_over);
        self.forward.trim_caches(|| self.scheduler.page_ends());
        if self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty() {
            self.wipe_released(group.ok())?;
            self.report();
            self.forward.rest();
            return Ok(false);
        }
        match group {
            Ok(group) => self.schedule_and_run(group)?,
            Err(failure) => self.fail_all(&failure),
        }
        Ok(true)
    }

    fn fail_all(&mut self, failure: &Failure) {
        self.scheduler.requests().for_each(|request| request.end(Event::Failed(failure.clone())));
    }

    /// Starts over with empty caches of the size that all members have, if the group is a new one
    /// or the pages do not hold what the scheduler believes.
    pub(crate) fn enter(&mut self, group: &dyn Group<D>) -> Result<()> {
        let has_lost_moves = std::mem::take(&mut self.forward.has_lost_moves);
        if self.group_id.replace(group.id()) == Some(group.id()) && !has_lost_moves {
            return Ok(());
        }
        let own = self.plan.capacities.iter().enumerate();
        let capacities: Vec<_> = own.map(|(pool, &own)| group.capacity(pool, own)).collect();
        self.metrics.preemptions.inc_by(self.scheduler.restart(&capacities) as u64);
        self.metrics.kv_pages.set(self.scheduler.usage().kv_pages as i64);
        self.forward.wipe_all()
    }

    fn schedule_and_run(&mut self, group: &mut dyn Group<D>) -> Result<()> {
        self.enter(group)?;
        for request in self.scheduler.outgrown() {
            let cause = "the sequence has outgrown the KV cache of its track group";
            request.end(Event::Failed(Failure::Interrupted(cause.into())));
        }
        let unmasked = self.scheduler.requests().filter_map(|it| Some((it.mask_due()?, it)));
        prepare_in_turn(unmasked, Request::prepare_mask);
        self.scheduler.remove(Request::is_over);
        let mut schedule = self.scheduler.plan(|request| request.mask_due().is_none());
        self.wipe_released(Some(group))?;
        self.metrics.preemptions.inc_by(schedule.preempted as u64);
        self.report();
        if schedule.chunks.is_empty() {
            return Ok(());
        }

        let start = Instant::now();
        self.timer.begin(self.scheduler.pace.amounts(schedule.work));
        let ran = self.run(&mut schedule.chunks, group);
        let seconds = start.elapsed().as_secs_f64();
        self.metrics.step_seconds.observe(seconds);
        if ran.is_ok() {
            self.scheduler.pace.observe(schedule.work, seconds);
            self.scheduler
                .pace
                .observe_round_trips(schedule.work, self.forward.round_trip_seconds());
        }
        self.timer.end(&self.scheduler.pace, self.plan.chunk_tokens());

        let Err(error) = ran else { return Ok(()) };
        self.forward.rest();
        let failure = abort(group, error)?;
        // The queue fails too, or each step's worth of it would wait for the shard in its turn.
        if matches!(failure, Failure::Unavailable(_)) {
            self.fail_all(&failure);
        }
        for chunk in &schedule.chunks {
            self.scheduler.running[chunk.sequence].request.end(Event::Failed(failure.clone()));
        }
        Ok(())
    }

    /// Runs the chunks through the model, and gives each request its tokens.
    fn run(&mut self, chunks: &mut [Chunk], group: &mut dyn Group<D>) -> Result<()> {
        let mut step = Step { moves: self.scheduler.take_moves(), ..Step::default() };
        let (mut draws, mut needs) = (Vec::new(), Vec::new());
        let mask_deadline = Instant::now() + MASK_TIME;
        for Chunk { sequence, positions, draft, caches } in &mut *chunks {
            let Sequence { tokens, request, reached, number, .. } =
                &mut self.scheduler.running[*sequence];
            self.metrics
                .recomputed
                .inc_by(positions.end.min(*reached).saturating_sub(positions.start) as u64);
            *reached = (positions.end - draft.len()).max(*reached);
            if let Some((asked, cached)) = request.note_scheduled(positions.start) {
                self.metrics.prefix_queries.inc_by(asked as u64);
                self.metrics.prefix_hits.inc_by(cached as u64);
            }
            let scored = positions.start.max(request.next_scored)..positions.end;
            let Draws { draws: own, usable_drafts } =
                request.draws(tokens, draft, scored.clone(), mask_deadline);
            let states =
                self.scheduler.drafter.wanted_states(*number, tokens.len(), positions.clone());
            draws.extend((scored.len()..states).map(|_| None).chain(own.into_iter().map(Some)));
            needs.push(Needs { logits: scored.len(), states, usable_drafts });
            step.sequences.push(StepSequence {
                first_position: positions.start as u32,
                rows: positions.len() as u32,
                scored: scored.len().max(states) as u32,
                adapter: request.adapter,
                caches: std::mem::take(caches),
            });
        }

        let (mut inputs, mut histories) = (Vec::new(), Vec::new());
        for Chunk { sequence, positions, draft, .. } in &*chunks {
            let Sequence { tokens, tiles, .. } = &self.scheduler.running[*sequence];
            let own =
                tokens[positions.start..positions.end - draft.len()].iter().chain(draft).copied();
            inputs.extend(
                positions.clone().zip(own.clone()).map(|(at, token)| tiles.input(at, token)),
            );
            histories.extend(History::of_each(&tokens[..positions.start], own));
        }
        let best = || self.forward.micro_batches(inputs.len()) as u8;
        step.micro_batches = self.plan.options.micro_batches.unwrap_or_else(best);
        group.announce(&step)?;
        self.forward.run(
            &step,
            Inputs { embedded: &inputs, tokens: &histories, states: &[] },
            group,
        )?;
        let wants_states = needs.iter().any(|needs| needs.states > 0);
        let states = if wants_states { self.forward.last_states()? } else { Vec::new() };
        let mut results = self.forward.sample(draws)?;
        self.forward.finish()?;

        let mut faulty = Vec::new();
        for (chunk, needs) in chunks.iter().zip(&needs) {
            if self.accept(chunk, needs.usable_drafts, results.drain(..needs.logits)).is_none() {
                faulty.push(chunk.sequence);
            }
        }
        self.pass_on_states(chunks, &needs, &states);
        // The last goes first, since each removal moves the sequences behind it.
        for index in faulty.into_iter().rev() {
            if let Some(request) = self.scheduler.discard(index) {
                let cause = "the model's activations overflowed or are not numbers";
                request.end(Event::Failed(Failure::Internal(cause.into())));
            }
        }
        Ok(())
    }

    /// Gives the drafter the last states that it has asked for. `states` has a row for each row
    /// that ran to the end.
    fn pass_on_states(&mut self, chunks: &[Chunk], needs: &[Needs], states: &[f32]) {
        let (width, mut end) = (self.forward.model().spec.state_width(), 0);
        for (chunk, needs) in chunks.iter().zip(needs) {
            end += needs.logits.max(needs.states);
            let Sequence { number, computed, .. } = self.scheduler.running[chunk.sequence];
            let first = chunk.positions.end - needs.states;
            if needs.states > 0 && computed > first {
                let own = &states[(end - needs.states) * width..][..(computed - first) * width];
                self.scheduler.drafter.take_states(number, first, own);
            }
        }
    }

    /// Accepts a chunk's results, and verifies its draft. The rows after a rejected draft token
    /// have seen that token, so they are thrown away. Returns `None` if a row that counts is not
    /// finite.
    fn accept(
        &mut self,
        chunk: &Chunk,
        usable_drafts: usize,
        mut results: impl ExactSizeIterator<Item = Option<Scored>>,
    ) -> Option<()> {
        let Sequence { tokens, computed, request, .. } =
            &mut self.scheduler.running[chunk.sequence];
        let certain = results.len() - chunk.draft.len();
        for scored in results.by_ref().take(certain) {
            request.accept(tokens, scored?);
        }
        *computed = chunk.positions.end - chunk.draft.len();
        self.metrics.drafted.inc_by(chunk.draft.len() as u64);
        for (drafted, scored) in chunk.draft[..usable_drafts].iter().zip(results) {
            if request.is_over() || tokens.last() != Some(drafted) {
                break;
            }
            request.accept(tokens, scored?);
            *computed += 1;
            self.metrics.accepted.inc();
        }
        Some(())
    }

    /// Works for a while on the image tiles that running sequences wait for. This needs no group.
    pub fn encode_images(&mut self) -> Result<()> {
        let (start, time) = (Instant::now(), self.encoder_time());
        loop {
            let begun = self.encoding.take().and_then(|(tile, at)| Some((tile.upgrade()?, at)));
            let next = || Some((self.scheduler.next_tile()?, Progress::default()));
            let Some((held, mut progress)) = begun.or_else(next) else {
                let wipes = self.forward.privacy.wipes_memory();
                return self
                    .forward
                    .encoder
                    .as_mut()
                    .filter(|_| wipes)
                    .map_or(Ok(()), Encoder::wipe);
            };
            // An executor may still hold the network, and the next step is too far off to serve it.
            self.forward.rest();
            let Some(encoder) = &mut self.forward.encoder else { return Ok(()) };
            let stage_start = Instant::now();
            match encoder.advance(&held.tile, &mut progress) {
                Ok(false) => self.encoding = Some((Arc::downgrade(&held), progress)),
                Ok(true) => {
                    held.rows.get_or_init(|| progress.rows);
                    self.metrics.tiles.inc();
                }
                Err(error) => return self.fail_images(error),
            }
            self.metrics.encoder_seconds.inc_by(stage_start.elapsed().as_secs_f64());
            if start.elapsed() >= time {
                return Ok(());
            }
        }
    }

    fn encoder_time(&self) -> Duration {
        self.plan.options.pause_limit / ENCODER_PART
    }

    fn fail_images(&mut self, error: anyhow::Error) -> Result<()> {
        if is_device_lost(&*error) {
            return Err(error);
        }
        tracing::warn!("the encoder failed: {error}");
        for Sequence { tiles, computed, request, .. } in &mut self.scheduler.running {
            if tiles.missing(*computed).next().is_some() {
                request.end(Event::Failed(Failure::Internal(error.to_string())));
            }
        }
        Ok(())
    }

    /// In private mode, zeroes on all members what sequences have released.
    fn wipe_released(&mut self, group: Option<&mut dyn Group<D>>) -> Result<()> {
        let wipe = self.scheduler.take_released();
        if !self.forward.privacy.wipes_memory() || wipe.is_empty() {
            return Ok(());
        }
        // A follower that does not hear of it has lost its group, and so wipes everything.
        if let Some(group) = group
            && let Err(error) = group.announce_wipe(&wipe)
        {
            abort(group, error)?;
        }
        self.forward.wipe(&wipe)
    }

    pub(crate) fn report(&self) {
        let usage = self.scheduler.usage();
        self.metrics.running.set(self.scheduler.running.len() as i64);
        self.metrics.waiting.set(self.scheduler.waiting.len() as i64);
        self.metrics.kv_pages_used.set(usage.used as i64);
        self.metrics.kv_pages_kept.set(usage.kept as i64);
        self.metrics.states_used.set(usage.states_used as i64);
    }
}
