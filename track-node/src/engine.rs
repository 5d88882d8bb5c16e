//! The loops of a track node's compute thread. A lead schedules, runs and post-processes; a
//! follower only runs.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::mpsc;
use trackyard_experts::is_device_lost;
use trackyard_generation::{Event, Failure};
use trackyard_kernels::{Device, Scored};
use trackyard_wire::group::{Capacity, Step, StepSequence, Wipe};

use crate::Options;
use crate::encoder::{Encoder, Progress};
use crate::forward::Forward;
use crate::grammars::{MASK_TIME, prepare_in_turn};
use crate::group::{Current, Order, Session};
use crate::intake::Arrival;
use crate::metrics::TrackMetrics;
use crate::request::Request;
use crate::room::Room;
use crate::scheduler::{Chunk, Index, Pace, Scheduler, Sequence};
use crate::speedometer::Speedometer;
use crate::tiles::HeldTile;

/// The encoder gets this part of the pause limit after each step, beside the step's half.
const ENCODER_PART: u32 = 8;

/// Ends the group over a failed step, and says why. Only a lost device ends the node.
fn abort(session: &mut Session, error: anyhow::Error) -> Result<Failure> {
    if is_device_lost(&*error) {
        return Err(error);
    }
    tracing::warn!("a step failed: {error}");
    let failure = error.downcast().unwrap_or_else(|e| Failure::Internal(e.to_string()));
    session.abort(&failure);
    Ok(failure)
}

pub(crate) fn follow<D: Device>(
    mut sessions: mpsc::Receiver<Session>,
    mut forward: Forward<D>,
    metrics: TrackMetrics,
) -> Result<()> {
    while let Some(mut session) = sessions.blocking_recv() {
        while let Ok(order) = session.next_order() {
            let ran = match order {
                Order::Wipe(wipe) => forward.wipe(&wipe),
                Order::Step(step) => {
                    let _timer = metrics.step_seconds.start_timer();
                    metrics.running.set(step.sequences.len() as i64);
                    forward.run(&step, &[], &mut session).and_then(|()| forward.finish())
                }
            };
            metrics.running.set(0);
            if let Err(error) = ran {
                forward.rest();
                abort(&mut session, error)?;
            }
        }
        forward.wipe_all()?;
    }
    Ok(())
}

pub(crate) struct Engine<D: Device> {
    arrivals: mpsc::UnboundedReceiver<Arrival>,
    group: Arc<Current>,
    /// The session in whose caches the running sequences are.
    session: Option<u64>,
    scheduler: Scheduler<Request>,
    forward: Forward<D>,
    /// The tile that the encoder has begun.
    encoding: Option<(Weak<HeldTile>, Progress)>,
    encoder_time: Duration,
    lanes: Option<u8>,
    states: Option<Capacity>,
    chunk_tokens: usize,
    speedometer: Speedometer,
    metrics: TrackMetrics,
}

impl<D: Device> Engine<D> {
    pub fn new(
        arrivals: mpsc::UnboundedReceiver<Arrival>,
        group: Arc<Current>,
        forward: Forward<D>,
        room: &Room,
        options: &Options,
        metrics: TrackMetrics,
    ) -> Self {
        let pace = Pace::new(forward.spec(), room.demand.windows.clone());
        let final_length = |request: &Request| request.final_length;
        let scheduler = Scheduler::new(room.demand.clone(), pace, options.clone(), final_length);
        Self {
            arrivals,
            group,
            session: None,
            scheduler,
            forward,
            encoding: None,
            encoder_time: options.pause_limit / ENCODER_PART,
            lanes: options.lanes,
            states: room.states,
            chunk_tokens: options.chunk_tokens,
            speedometer: Speedometer::default(),
            metrics,
        }
    }

    pub fn index(&self) -> Index {
        self.scheduler.index()
    }

    pub fn speedometer(&self) -> Speedometer {
        self.speedometer.clone()
    }

    /// Returns when the intake is gone, or a device is.
    pub fn run(mut self) -> Result<()> {
        while let Some((prompt, request)) = self.arrivals.blocking_recv() {
            self.scheduler.add(prompt, request);
            self.run_until_idle()?;
        }
        Ok(())
    }

    pub fn run_until_idle(&mut self) -> Result<()> {
        let group = self.group.clone();
        loop {
            self.forward.heartbeat.beat();
            while let Ok((prompt, request)) = self.arrivals.try_recv() {
                self.scheduler.add(prompt, request);
            }
            self.scheduler.remove(Request::is_over);
            if self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty() {
                self.wipe(group.session().ok().as_deref_mut())?;
                self.report();
                self.forward.rest();
                return self.encode();
            }
            match group.session() {
                Ok(mut session) => self.advance(&mut session)?,
                Err(failure) => {
                    self.scheduler.requests().for_each(|r| r.end(Event::Failed(failure.clone())))
                }
            }
            self.encode()?;
        }
    }

    /// Works on the tiles that running sequences wait for, for a while.
    fn encode(&mut self) -> Result<()> {
        let start = Instant::now();
        loop {
            let begun = self.encoding.take().and_then(|(tile, at)| Some((tile.upgrade()?, at)));
            let next = || Some((self.scheduler.next_tile()?, Progress::default()));
            let Some((held, mut progress)) = begun.or_else(next) else {
                let used =
                    self.forward.encoder.as_mut().filter(|_| self.forward.privacy.wipes_memory());
                return used.map_or(Ok(()), Encoder::wipe);
            };
            // This thread may still hold the network, which the next step is too far off to serve.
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
            if start.elapsed() >= self.encoder_time {
                return Ok(());
            }
        }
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

    /// Clears what has been released, on all members.
    fn wipe(&mut self, session: Option<&mut Session>) -> Result<()> {
        let wipe = self.scheduler.take_released();
        if !self.forward.privacy.wipes_memory() || wipe == Wipe::default() {
            return Ok(());
        }
        // A follower that does not hear of it has lost its group, and so wipes everything.
        if let Some(session) = session
            && let Err(error) = session.announce_wipe(&wipe)
        {
            abort(session, error)?;
        }
        self.forward.wipe(&wipe)
    }

    fn report(&self) {
        self.metrics.running.set(self.scheduler.running.len() as i64);
        self.metrics.waiting.set(self.scheduler.waiting.len() as i64);
        let (used, kept) = self.scheduler.pages();
        self.metrics.kv_pages_used.set(used as i64);
        self.metrics.kv_pages_kept.set(kept as i64);
        self.metrics.states_used.set(self.scheduler.states_used() as i64);
    }

    fn advance(&mut self, session: &mut Session) -> Result<()> {
        if self.session.replace(session.id) != Some(session.id) {
            self.metrics
                .preemptions
                .inc_by(self.scheduler.restart(session.capacity, self.states) as u64);
            self.metrics.kv_pages.set(session.capacity.pages as i64);
            self.forward.wipe_all()?;
        }
        for request in self.scheduler.outgrown() {
            let cause = "the sequence has outgrown the KV cache of its track group";
            request.end(Event::Failed(Failure::Interrupted(cause.into())));
        }
        let unmasked = self.scheduler.requests().filter_map(|it| Some((it.mask_due()?, it)));
        prepare_in_turn(unmasked, Request::prepare_mask);
        self.scheduler.remove(Request::is_over);
        let step = self.scheduler.plan(|request| request.mask_due().is_none());
        self.wipe(Some(session))?;
        self.metrics.preemptions.inc_by(step.preempted as u64);
        self.report();
        if step.chunks.is_empty() {
            return Ok(());
        }
        let start = Instant::now();
        self.speedometer.begin(&self.scheduler.pace, step.work);
        let ran = self.step(&step.chunks, session);
        let seconds = start.elapsed().as_secs_f64();
        self.metrics.step_seconds.observe(seconds);
        if ran.is_ok() {
            self.scheduler.pace.observe(step.work, seconds);
        }
        self.speedometer.end(&self.scheduler.pace, self.chunk_tokens);
        let Err(error) = ran else { return Ok(()) };
        self.forward.rest();
        let failure = abort(session, error)?;
        let end = |request: &mut Request| request.end(Event::Failed(failure.clone()));
        // Or each step's worth of the queue would wait for the missing shard in its turn.
        if matches!(failure, Failure::Unavailable(_)) {
            self.scheduler.requests().for_each(end);
        }
        step.chunks
            .iter()
            .for_each(|chunk| end(&mut self.scheduler.running[chunk.sequence].request));
        Ok(())
    }

    fn step(&mut self, chunks: &[Chunk], session: &mut Session) -> Result<()> {
        let (moves, state_moves) = self.scheduler.take_moves();
        let mut step = Step { moves, state_moves, ..Step::default() };
        let (mut draws, mut usable) = (Vec::new(), Vec::new());
        let mask_deadline = Instant::now() + MASK_TIME;
        for Chunk { sequence, positions, draft, state } in chunks {
            let Sequence { tokens, tables, request, .. } = &mut self.scheduler.running[*sequence];
            if let Some((asked, cached)) = request.note_scheduled(positions.start) {
                self.metrics.prefix_queries.inc_by(asked as u64);
                self.metrics.prefix_hits.inc_by(cached as u64);
            }
            let scored = positions.start.max(request.next_scored)..positions.end;
            let (own, guesses) = request.draws(tokens, draft, scored.clone(), mask_deadline);
            draws.extend(own);
            usable.push(guesses);
            step.sequences.push(StepSequence {
                first_position: positions.start as u32,
                rows: positions.len() as u32,
                scored: scored.len() as u32,
                adapter: request.adapter,
                tables: tables.clone(),
                state: state.clone(),
            });
        }

        let inputs = chunks.iter().flat_map(|Chunk { sequence, positions, draft, .. }| {
            let Sequence { tokens, tiles, .. } = &self.scheduler.running[*sequence];
            let all = tokens[positions.start..positions.end - draft.len()].iter().chain(draft);
            positions.clone().zip(all).map(|(position, &token)| tiles.input(position, token))
        });
        let inputs: Vec<_> = inputs.collect();
        step.micro_batches = self.lanes.unwrap_or_else(|| self.forward.lanes(inputs.len()) as u8);
        session.announce(&step)?;
        self.forward.run(&step, &inputs, session)?;
        let mut results = self.forward.sample(&draws)?;
        self.forward.finish()?;
        let mut faulty = Vec::new();
        for ((chunk, stretch), usable) in chunks.iter().zip(&step.sequences).zip(usable) {
            if self.accept((chunk, usable), results.drain(..stretch.scored as usize)).is_none() {
                faulty.push(chunk.sequence);
            }
        }
        // The last goes first, since each removal moves the sequences behind it.
        for index in faulty.into_iter().rev() {
            if let Some(request) = self.scheduler.discard(index) {
                let cause = "the model's activations overflowed or are not numbers";
                request.end(Event::Failed(Failure::Internal(cause.into())));
            }
        }
        Ok(())
    }

    /// A row after a wrong guess has seen that guess, so it and the rest are thrown away. Returns
    /// `None` at a row that counts and has no numbers.
    fn accept(
        &mut self,
        (chunk, usable_guesses): (&Chunk, usize),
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
        for (guess, scored) in chunk.draft[..usable_guesses].iter().zip(results) {
            if request.is_over() || tokens.last() != Some(guess) {
                break;
            }
            request.accept(tokens, scored?);
            *computed += 1;
            self.metrics.accepted.inc();
        }
        Some(())
    }
}
