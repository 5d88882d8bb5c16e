use prometheus::{Histogram, IntCounter, IntGauge, Result};
use trackyard_service::Metrics;
use trackyard_wire::control::Load;

#[derive(Clone)]
pub(crate) struct TrackMetrics {
    pub running: IntGauge,
    pub waiting: IntGauge,
    pub kv_pages: IntGauge,
    pub kv_pages_used: IntGauge,
    pub kv_page_bytes: IntGauge,
    pub syncs: IntCounter,
    pub sync_seconds: Histogram,
    pub preemptions: IntCounter,
    pub tokens: IntCounter,
    pub step_seconds: Histogram,
}

impl TrackMetrics {
    pub fn new(metrics: &Metrics) -> Result<Self> {
        Ok(Self {
            running: metrics.gauge("num_requests_running", "Sequences that hold KV pages")?,
            waiting: metrics.gauge("num_requests_waiting", "Sequences in the queue")?,
            kv_pages: metrics.gauge("kv_pages", "Pages in the KV cache")?,
            kv_pages_used: metrics.gauge("kv_pages_used", "Pages that sequences hold")?,
            kv_page_bytes: metrics
                .gauge("kv_page_bytes", "Memory that a page takes on this node")?,
            syncs: metrics.counter("syncs_total", "Sync points, at which the tracks are summed")?,
            sync_seconds: metrics
                .durations("sync_seconds", "Time that a state takes to exchange")?,
            preemptions: metrics
                .counter("num_preemptions_total", "Sequences set back to recompute")?,
            tokens: metrics.counter("track_tokens_total", "Tokens run through the model")?,
            step_seconds: metrics.durations("step_seconds", "Time of one step")?,
        })
    }

    pub fn load(&self) -> Load {
        Load {
            tokens: self.tokens.get(),
            sequences: (self.running.get() + self.waiting.get()) as u64,
            ..Load::default()
        }
    }
}
