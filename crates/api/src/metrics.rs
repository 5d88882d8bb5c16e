//! The front end's metrics, named as vLLM names them so that its dashboards carry over.

use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry};

use crate::output::EndReason;

pub struct Metrics {
    pub prompt_tokens: IntCounter,
    pub generation_tokens: IntCounter,
    pub resumptions: IntCounter,
    pub time_to_first_token: Histogram,
    pub inter_token_latency: Histogram,
    pub request_latency: Histogram,
    pub http_requests: IntCounterVec,
    successes: IntCounterVec,
}

impl Metrics {
    pub fn register(registry: &Registry) -> prometheus::Result<Self> {
        let opts = |name, help| Opts::new(name, help).namespace("trackyard");
        let counter = |name, help| registered(registry, IntCounter::with_opts(opts(name, help))?);
        let counters = |name, help, labels: &[&str]| {
            registered(registry, IntCounterVec::new(opts(name, help), labels)?)
        };
        let seconds = |name, help| {
            // From 1 ms, a fast decode step, to 14 minutes, a long answer.
            let buckets = prometheus::exponential_buckets(0.001, 1.6, 30)?;
            let opts = HistogramOpts::from(opts(name, help)).buckets(buckets);
            registered(registry, Histogram::with_opts(opts)?)
        };
        let metrics = Self {
            prompt_tokens: counter("prompt_tokens_total", "Prompt tokens admitted.")?,
            generation_tokens: counter("generation_tokens_total", "Tokens generated.")?,
            resumptions: counter("resumptions_total", "Sequences taken up after a lost track.")?,
            time_to_first_token: seconds(
                "time_to_first_token_seconds",
                "Time from a request's arrival to a sequence's first token.",
            )?,
            inter_token_latency: seconds(
                "inter_token_latency_seconds",
                "Time between a sequence's tokens.",
            )?,
            request_latency: seconds(
                "e2e_request_latency_seconds",
                "Time from a request's arrival to a sequence's end.",
            )?,
            http_requests: counters(
                "http_requests_total",
                "HTTP responses begun.",
                &["route", "status"],
            )?,
            successes: counters(
                "request_success_total",
                "Sequences that ran to their end.",
                &["finished_reason"],
            )?,
        };
        // A series that starts at zero lets `rate` see its first increase.
        metrics.successes(EndReason::Stop);
        metrics.successes(EndReason::Length);
        Ok(metrics)
    }

    pub fn successes(&self, reason: EndReason) -> IntCounter {
        self.successes.with_label_values(&[reason.name()])
    }
}

fn registered<C>(registry: &Registry, collector: C) -> prometheus::Result<C>
where
    C: Collector + Clone + 'static,
{
    registry.register(Box::new(collector.clone()))?;
    Ok(collector)
}
