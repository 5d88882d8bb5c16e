//! The loops of a track node's compute thread. A lead schedules, runs and post-processes; a
//! follower only runs.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::mpsc;
use trackyard_experts::is_device_lost;
use trackyard_kernels::{Device, Input};
use trackyard_wire::generation::{Event, Failure};
use trackyard_wire::group::Stretch;

use crate::Options;
use crate::forward::Forward;
use crate::group::{Current, Session};
use crate::intake::Arrival;
use crate::metrics::TrackMetrics;
use crate::request::Request;
use crate::scheduler::{Chunk, Scheduler};
use crate::startup::Room;

/// Rows of logits at a time: a whole chunk of them would outweigh the track's weights.
const LOGIT_ROWS: usize = 48;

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
        while let Ok(stretches) = session.next_step() {
            let _timer = metrics.step_seconds.start_timer();
            metrics.running.set(stretches.len() as i64);
            let ran = forward.run(&stretches, &[], &mut session).and_then(|()| forward.finish());
            metrics.running.set(0);
            if let Err(error) = ran {
                abort(&mut session, error)?;
            }
        }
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
        let scheduler = Scheduler::new(room.kv_pages, room.demand.clone(), options.max_running);
        Self { arrivals, group, session: None, scheduler, forward, metrics }
    }

    /// Returns when the intake is gone, or a device is.
    pub fn run(mut self) -> Result<()> {
        while let Some((tokens, request)) = self.arrivals.blocking_recv() {
            self.scheduler.add(tokens, request);
            self.run_until_idle()?;
        }
        Ok(())
    }

    pub fn run_until_idle(&mut self) -> Result<()> {
        let group = self.group.clone();
        loop {
            while let Ok((tokens, request)) = self.arrivals.try_recv() {
                self.scheduler.add(tokens, request);
            }
            self.scheduler.remove(Request::is_over);
            if self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty() {
                self.report();
                return Ok(());
            }
            match group.session() {
                Ok(mut session) => self.advance(&mut session)?,
                Err(failure) => {
                    self.scheduler.requests().for_each(|r| r.end(Event::Failed(failure.clone())))
                }
            }
        }
    }

    fn report(&self) {
        self.metrics.running.set(self.scheduler.running.len() as i64);
        self.metrics.waiting.set(self.scheduler.waiting.len() as i64);
        self.metrics.kv_pages_used.set(self.scheduler.used_pages() as i64);
    }

    fn advance(&mut self, session: &mut Session) -> Result<()> {
        if self.session.replace(session.id) != Some(session.id) {
            self.metrics.preemptions.inc_by(self.scheduler.restart(session.kv_pages) as u64);
            self.metrics.kv_pages.set(session.kv_pages as i64);
        }
        // The intake knows this node's cache, and a follower's may be smaller.
        for request in self.scheduler.too_long(|request| request.final_length) {
            let cause = "the request is too long for the smallest KV cache of its track group";
            request.end(Event::Failed(Failure::Unavailable(cause.into())));
        }
        self.scheduler.remove(Request::is_over);
        let step = self.scheduler.plan();
        self.metrics.preemptions.inc_by(step.preempted as u64);
        self.report();
        if !step.chunks.is_empty()
            && let Err(error) = self.step(&step.chunks, session)
        {
            let failure = abort(session, error)?;
            let end = |request: &mut Request| request.end(Event::Failed(failure.clone()));
            // Or each step's worth of the queue would wait for the missing shard in its turn.
            if matches!(failure, Failure::Unavailable(_)) {
                self.scheduler.requests().for_each(end);
            }
            step.chunks
                .iter()
                .for_each(|chunk| end(&mut self.scheduler.running[chunk.sequence].request));
        }
        Ok(())
    }

    fn step(&mut self, chunks: &[Chunk], session: &mut Session) -> Result<()> {
        let _timer = self.metrics.step_seconds.start_timer();
        let (mut inputs, mut stretches) = (Vec::new(), Vec::new());
        // For each row whose logits are needed, its sequence and its draw.
        let (mut owners, mut draws) = (Vec::new(), Vec::new());
        for Chunk { sequence: index, positions } in chunks {
            let sequence = &mut self.scheduler.running[*index];
            sequence.request.note_scheduled();
            let scored = positions.start.max(sequence.request.next_scored)..positions.end;
            owners.extend(scored.clone().map(|_| *index));
            draws.extend(
                scored.clone().map(|position| sequence.request.draw(&sequence.tokens, position)),
            );
            inputs.extend(sequence.tokens[positions.clone()].iter().copied().map(Input::Token));
            stretches.push(Stretch {
                first_position: positions.start as u32,
                rows: positions.len() as u32,
                scored: scored.len() as u32,
                adapter: sequence.request.adapter,
                tables: sequence.tables.clone(),
            });
            sequence.computed = positions.end;
        }

        session.announce(&stretches)?;
        self.forward.run(&stretches, &inputs, session)?;

        let mut results = Vec::with_capacity(draws.len());
        for draws in draws.chunks(LOGIT_ROWS) {
            results.extend(self.forward.sample(results.len()..results.len() + draws.len(), draws)?);
        }
        self.forward.finish()?;
        for (owner, scored) in owners.into_iter().zip(results) {
            let sequence = &mut self.scheduler.running[owner];
            sequence.request.accept(&mut sequence.tokens, scored);
        }
        Ok(())
    }
}
