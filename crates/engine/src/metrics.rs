//! The engine's Prometheus metrics.

use prometheus::{Counter, Histogram, IntCounter, IntGauge, Result};
use trackyard_metrics::Metrics;

#[derive(Clone)]
pub struct EngineMetrics {
    pub running: IntGauge,
    pub waiting: IntGauge,
    pub kv_pages: IntGauge,
    pub kv_pages_used: IntGauge,
    pub kv_pages_kept: IntGauge,
    pub kv_page_bytes: IntGauge,
    pub states: IntGauge,
    pub states_used: IntGauge,
    pub prefix_queries: IntCounter,
    pub prefix_hits: IntCounter,
    pub recomputed: IntCounter,
    pub drafted: IntCounter,
    pub accepted: IntCounter,
    pub draft_seconds: Counter,
    pub expert_cache_queries: IntCounter,
    pub expert_cache_hits: IntCounter,
    pub expert_cache_fills: IntCounter,
    pub expert_cache_bytes: IntGauge,
    pub streamed_pairs: IntCounter,
    pub syncs: IntCounter,
    pub preemptions: IntCounter,
    pub tokens: IntCounter,
    pub step_seconds: Histogram,
    pub tiles: IntCounter,
    pub encoder_seconds: Counter,
}

impl EngineMetrics {
    pub(crate) fn new(metrics: &Metrics) -> Result<Self> {
        Ok(Self {
            running: metrics.gauge("sequences_running", "Sequences that hold KV pages")?,
            waiting: metrics.gauge("sequences_waiting", "Sequences in the queue")?,
            kv_pages: metrics.gauge("kv_pages", "Pages in the KV cache")?,
            kv_pages_used: metrics.gauge("kv_pages_used", "Pages that sequences hold")?,
            kv_pages_kept: metrics.gauge("kv_pages_kept", "Pages that hold a prefix for later")?,
            kv_page_bytes: metrics
                .gauge("kv_page_bytes", "Memory that a page takes on this node")?,
            states: metrics.gauge("recurrent_states", "Room for recurrent states")?,
            states_used: metrics
                .gauge("recurrent_states_used", "Recurrent states that sequences hold")?,
            prefix_queries: metrics.counter("prefix_cache_queries_total", "Prompt tokens begun")?,
            prefix_hits: metrics
                .counter("prefix_cache_hits_total", "Prompt tokens found in the prefix cache")?,
            recomputed: metrics.counter(
                "recomputed_tokens_total",
                "Tokens computed again after a resumption or a preemption",
            )?,
            drafted: metrics.counter("spec_decode_num_draft_tokens_total", "Draft tokens run")?,
            accepted: metrics
                .counter("spec_decode_num_accepted_tokens_total", "Draft tokens accepted")?,
            draft_seconds: metrics.seconds(
                "spec_decode_draft_seconds_total",
                "Time spent in the draft model or the prediction layer",
            )?,
            expert_cache_queries: metrics
                .counter("expert_cache_queries_total", "Pairs looked up in the expert cache")?,
            expert_cache_hits: metrics
                .counter("expert_cache_hits_total", "Pairs that the expert cache has run")?,
            expert_cache_fills: metrics
                .counter("expert_cache_fills_total", "Experts copied to the expert cache")?,
            expert_cache_bytes: metrics
                .gauge("expert_cache_bytes", "Memory that cached experts take")?,
            streamed_pairs: metrics.counter(
                "streamed_pairs_total",
                "Pairs run by experts that were copied for one chunk",
            )?,
            syncs: metrics.counter("syncs_total", "Sync points, at which the tracks are summed")?,
            preemptions: metrics
                .counter("num_preemptions_total", "Sequences set back to recompute")?,
            tokens: metrics.counter("track_tokens_total", "Tokens run through the model")?,
            step_seconds: metrics.durations("step_seconds", "Time of one step")?,
            tiles: metrics.counter("encoder_tiles_total", "Tiles of images encoded")?,
            encoder_seconds: metrics.seconds("encoder_seconds_total", "Time spent on tiles")?,
        })
    }

    /// Returns the number of sequences that run or wait.
    pub fn sequences(&self) -> u64 {
        (self.running.get() + self.waiting.get()) as u64
    }
}
