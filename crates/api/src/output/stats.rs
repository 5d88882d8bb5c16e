//! Records one sequence's progress in the metrics and the request log.

use std::sync::Arc;

use prometheus::IntGauge;
use tokio::time::Instant;
use trackyard_generation::{Event, Failure, Generation};

use super::EndReason;
use crate::error::ApiError;
use crate::metrics::RequestMetrics;
use crate::request_log::{CANCELLED, FAILED, REFUSED, RequestLog};

pub struct SequenceStats {
    metrics: Arc<RequestMetrics>,
    log: RequestLog,
    /// A prompt's cached tokens count once, as in `usage`, however many choices it has.
    counts_cached: bool,
    prompt_tokens: usize,
    generated_tokens: usize,
    arrival: Instant,
    scheduled: Option<Instant>,
    /// The times of the first token and of the latest token.
    token_times: Option<(Instant, Instant)>,
    is_paused: bool,
    outcome: &'static str,
}

impl SequenceStats {
    pub fn new(
        metrics: Arc<RequestMetrics>,
        log: RequestLog,
        generation: &Generation,
        arrival: Instant,
    ) -> Self {
        metrics.waiting.inc();
        Self {
            metrics,
            log,
            counts_cached: generation.sampling.choice == 0,
            prompt_tokens: generation.prompt.len(),
            generated_tokens: 0,
            arrival,
            scheduled: None,
            token_times: None,
            is_paused: false,
            outcome: CANCELLED,
        }
    }

    fn gauge(&self) -> &IntGauge {
        match self.scheduled {
            _ if self.is_paused => &self.metrics.paused,
            Some(_) => &self.metrics.running,
            None => &self.metrics.waiting,
        }
    }

    /// Counts the sequence as paused while `wait` runs.
    pub async fn pause(&mut self, wait: impl Future<Output = ()>) {
        self.set_paused(true);
        wait.await;
        self.set_paused(false);
        // The client's pause is no latency of the model.
        self.token_times = self.token_times.map(|(first, _)| (first, Instant::now()));
    }

    fn set_paused(&mut self, is_paused: bool) {
        self.gauge().dec();
        self.is_paused = is_paused;
        self.gauge().inc();
    }

    pub fn fail(&mut self, failure: &Failure) {
        self.log.note_cause(ApiError::from(failure.clone()).cause());
        self.outcome = FAILED;
        // The other choices end too, and must not pass for the client's doing.
        self.log.note_outcome(FAILED);
    }

    pub fn refuse(&mut self, failure: &Failure) {
        self.log.note_cause(ApiError::from(failure.clone()).cause());
        self.outcome = REFUSED;
    }

    pub fn note(&mut self, event: &Event) {
        match event {
            Event::Failed(failure) => {
                self.fail(failure);
                return self.metrics.failures.inc();
            }
            Event::Scheduled { cached_tokens } if std::mem::take(&mut self.counts_cached) => {
                self.log.note_cached(*cached_tokens as usize);
            }
            _ => {}
        }
        let (now, metrics) = (Instant::now(), &self.metrics);
        let since = |then: Instant| (now - then).as_secs_f64();
        let scheduled = *self.scheduled.get_or_insert_with(|| {
            metrics.waiting.dec();
            metrics.running.inc();
            metrics.queue_time.observe(since(self.arrival));
            now
        });
        if matches!(event, Event::Token(_)) {
            let (first, _) = self.token_times.unwrap_or((now, now));
            match self.token_times.replace((first, now)) {
                Some((_, latest)) => metrics.inter_token_latency.observe(since(latest)),
                None => {
                    metrics.time_to_first_token.observe(since(self.arrival));
                    metrics.prefill_time.observe(since(scheduled));
                }
            }
            metrics.generation_tokens.inc();
            self.generated_tokens += 1;
            self.log.note_token();
        }
    }

    pub fn end(&mut self, reason: EndReason) {
        let metrics = &self.metrics;
        self.outcome = reason.name();
        metrics.successes(reason).inc();
        metrics.request_latency.observe(self.arrival.elapsed().as_secs_f64());
        metrics.prompt_length.observe(self.prompt_tokens as f64);
        metrics.generation_length.observe(self.generated_tokens as f64);
        if let Some((first, _)) = self.token_times {
            metrics.decode_time.observe(first.elapsed().as_secs_f64());
        }
    }
}

impl Drop for SequenceStats {
    fn drop(&mut self) {
        self.gauge().dec();
        self.log.note_outcome(self.outcome);
    }
}
