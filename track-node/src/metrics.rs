use prometheus::{Histogram, IntCounter, IntGauge, Result};
use trackyard_service::Metrics;

#[derive(Clone)]
pub(crate) struct TrackMetrics {
    pub running: IntGauge,
    pub waiting: IntGauge,
    pub kv_pages: IntGauge,
    pub kv_pages_used: IntGauge,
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
            preemptions: metrics
                .counter("num_preemptions_total", "Sequences set back to recompute")?,
            tokens: metrics.counter("track_tokens_total", "Tokens run through the model")?,
            step_seconds: metrics.durations("step_seconds", "Time of one step")?,
        })
    }
}
