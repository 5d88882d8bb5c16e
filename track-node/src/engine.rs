//! The track's loop: schedule, run, post-process.

use anyhow::Result;
use tokio::sync::mpsc;
use trackyard_experts::is_device_lost;
use trackyard_kernels::{Device, Input, Segment};
use trackyard_wire::generation::{Event, Failure};

use crate::forward::Forward;
use crate::intake::Arrival;
use crate::metrics::TrackMetrics;
use crate::request::Request;
use crate::scheduler::{Chunk, Scheduler};

/// Rows of logits at a time: a whole chunk of them would outweigh the track's weights.
const LOGIT_ROWS: usize = 48;

pub(crate) struct Engine<D: Device> {
    arrivals: mpsc::UnboundedReceiver<Arrival>,
    scheduler: Scheduler<Request>,
    forward: Forward<D>,
    metrics: TrackMetrics,
}

impl<D: Device> Engine<D> {
    pub fn new(
        arrivals: mpsc::UnboundedReceiver<Arrival>,
        scheduler: Scheduler<Request>,
        forward: Forward<D>,
        metrics: TrackMetrics,
    ) -> Self {
        Self { arrivals, scheduler, forward, metrics }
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
        loop {
            while let Ok((tokens, request)) = self.arrivals.try_recv() {
                self.scheduler.add(tokens, request);
            }
            self.scheduler.remove(Request::is_over);
            let step = self.scheduler.plan();
            self.metrics.preemptions.inc_by(step.preempted as u64);
            self.metrics.running.set(self.scheduler.running.len() as i64);
            self.metrics.waiting.set(self.scheduler.waiting() as i64);
            self.metrics.kv_pages_used.set(self.scheduler.used_pages() as i64);
            if step.chunks.is_empty() {
                return Ok(());
            }
            match self.step(&step.chunks) {
                Ok(()) => {}
                Err(error) if is_device_lost(&*error) => return Err(error),
                Err(error) => self.fail(&step.chunks, error),
            }
        }
    }

    fn fail(&mut self, chunks: &[Chunk], error: anyhow::Error) {
        tracing::warn!("a step of {} sequences failed: {error}", chunks.len());
        let failure = error.downcast().unwrap_or_else(|e| Failure::Internal(e.to_string()));
        for chunk in chunks {
            self.scheduler.running[chunk.sequence].request.end(Event::Failed(failure.clone()));
        }
    }

    fn step(&mut self, chunks: &[Chunk]) -> Result<()> {
        let _timer = self.metrics.step_seconds.start_timer();
        let (mut inputs, mut segments) = (Vec::new(), Vec::new());
        // The rows whose logits are needed, and for each, its sequence and draw.
        let (mut rows, mut owners, mut draws) = (Vec::new(), Vec::new(), Vec::new());
        for Chunk { sequence: index, positions } in chunks {
            let sequence = &mut self.scheduler.running[*index];
            for position in positions.start.max(sequence.request.next_scored)..positions.end {
                rows.push(inputs.len() + position - positions.start);
                owners.push(*index);
                draws.push(sequence.request.draw(&sequence.tokens, position));
            }
            inputs.extend(sequence.tokens[positions.clone()].iter().copied().map(Input::Token));
            segments.push(Segment {
                first_position: positions.start,
                rows: positions.len(),
                pages: sequence.pages.clone(),
                adapter: sequence.request.adapter,
            });
            sequence.computed = positions.end;
        }

        self.forward.run(&inputs, &segments)?;
        self.metrics.tokens.inc_by(inputs.len() as u64);

        let mut results = Vec::with_capacity(rows.len());
        for (rows, draws) in rows.chunks(LOGIT_ROWS).zip(draws.chunks(LOGIT_ROWS)) {
            results.extend(self.forward.sample(rows, draws)?);
        }
        self.forward.finish()?;
        for (owner, scored) in owners.into_iter().zip(results) {
            let sequence = &mut self.scheduler.running[owner];
            sequence.request.accept(&mut sequence.tokens, scored);
        }
        Ok(())
    }
}
