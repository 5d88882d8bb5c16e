//! The front end's metrics, named as vLLM names them so that its dashboards carry over.

use prometheus::{Gauge, Histogram, IntCounter, IntCounterVec, IntGauge, exponential_buckets};
use trackyard_metrics::Metrics;

use crate::output::EndReason;

pub struct RequestMetrics {
    /// The share of KV cache pages in use, which the backend sets.
    pub kv_cache_usage: Gauge,
    pub generation_tokens: IntCounter,
    pub time_to_first_token: Histogram,
    pub inter_token_latency: Histogram,
    pub(crate) prompt_tokens: IntCounter,
    pub(crate) waiting: IntGauge,
    pub(crate) running: IntGauge,
    pub(crate) paused: IntGauge,
    pub(crate) request_latency: Histogram,
    pub(crate) queue_time: Histogram,
    pub(crate) prefill_time: Histogram,
    pub(crate) decode_time: Histogram,
    pub(crate) prompt_length: Histogram,
    pub(crate) generation_length: Histogram,
    pub(crate) resumptions: IntCounter,
    pub(crate) failures: IntCounter,
    pub(crate) http_requests: IntCounterVec,
    pub(crate) guard_hits: IntCounterVec,
    pub(crate) guard_failures: IntCounter,
    pub(crate) left_out: IntCounter,
    pub(crate) truncations: IntCounter,
    successes: IntCounterVec,
    key_tokens: [IntCounterVec; 3],
}

/// The tokens of one API key's name.
pub(crate) struct KeyCounters {
    pub prompt: IntCounter,
    pub cached: IntCounter,
    pub generated: IntCounter,
}

impl RequestMetrics {
    /// Registers the metrics. With `vllm_prefix`, the metrics that vLLM has too appear a second
    /// time, under its full names.
    pub fn new(metrics: &Metrics, model_name: &str, vllm_prefix: bool) -> prometheus::Result<Self> {
        let own = metrics.clone().labelled("model_name", model_name);
        let shared = own.clone().with_second_prefix(vllm_prefix.then_some("vllm:"));
        // The buckets reach from 1 ms, a fast decode step, to 14 minutes, a long answer.
        let seconds =
            |name, help| shared.histogram(name, help, exponential_buckets(0.001, 1.6, 30)?);
        let tokens = |name, help| shared.histogram(name, help, exponential_buckets(1.0, 2.0, 19)?);
        let by_key = |name, help| own.open_counters(name, help, &["key"]);
        let reasons = EndReason::ALL.map(EndReason::name);
        let metrics = Self {
            kv_cache_usage: shared
                .fraction("kv_cache_usage_perc", "KV pages in use, from 0 to 1")?,
            generation_tokens: shared.counter("generation_tokens_total", "Tokens generated")?,
            time_to_first_token: seconds(
                "time_to_first_token_seconds",
                "From arrival to a first token",
            )?,
            inter_token_latency: seconds("inter_token_latency_seconds", "Between two tokens")?,
            prompt_tokens: shared.counter("prompt_tokens_total", "Prompt tokens admitted")?,
            waiting: shared.gauge("num_requests_waiting", "Sequences that are held or queued")?,
            running: shared.gauge("num_requests_running", "Sequences that a track has begun")?,
            paused: own
                .gauge("num_requests_paused", "Sequences that wait for their client to read")?,
            request_latency: seconds("e2e_request_latency_seconds", "From arrival to the end")?,
            queue_time: seconds("request_queue_time_seconds", "From arrival to the first step")?,
            prefill_time: seconds("request_prefill_time_seconds", "From that to the first token")?,
            decode_time: seconds("request_decode_time_seconds", "From that to the end")?,
            prompt_length: tokens("request_prompt_tokens", "A sequence's prompt")?,
            generation_length: tokens("request_generation_tokens", "A sequence's answer")?,
            resumptions: own
                .counter("resumptions_total", "Sequences taken up after a lost track")?,
            failures: own
                .counter("request_failure_total", "Sequences that failed once admitted")?,
            http_requests: own.open_counters(
                "http_requests_total",
                "HTTP responses begun",
                &["route", "status"],
            )?,
            guard_hits: own.open_counters(
                "guard_hits_total",
                "Prompts and answers that the guard has blocked",
                &["category", "side"],
            )?,
            guard_failures: own.counter("guard_failures_total", "Checks without a verdict")?,
            left_out: own.counter(
                "attachments_left_out_total",
                "Images and files in prompts that became notes",
            )?,
            truncations: own
                .counter("truncations_total", "Prompts whose oldest turns were left out")?,
            successes: shared.counters(
                "request_success_total",
                "Sequences that ran to their end",
                "finished_reason",
                &reasons,
            )?,
            key_tokens: [
                by_key("key_prompt_tokens_total", "Prompt tokens admitted, by the key's name")?,
                by_key("key_cached_tokens_total", "Those of them that were cached")?,
                by_key("key_generation_tokens_total", "Tokens generated, by the key's name")?,
            ],
        };
        // Older releases of vLLM use these names.
        shared.alias("gpu_cache_usage_perc", metrics.kv_cache_usage.clone())?;
        shared.alias("time_per_output_token_seconds", metrics.inter_token_latency.clone())?;
        Ok(metrics)
    }

    pub(crate) fn of_key(&self, name: &str) -> KeyCounters {
        let [prompt, cached, generated] =
            self.key_tokens.each_ref().map(|counters| counters.with_label_values(&[name]));
        KeyCounters { prompt, cached, generated }
    }

    pub(crate) fn successes(&self, reason: EndReason) -> IntCounter {
        self.successes.with_label_values(&[reason.name()])
    }
}
