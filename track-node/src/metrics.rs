use prometheus::{Counter, Histogram, IntCounter, IntGauge, Result};
use trackyard_experts::TokenCounts;
use trackyard_metrics::Metrics;
use trackyard_wire::control::Load;

#[derive(Clone)]
pub(crate) struct DispatchMetrics {
    pub seconds: Histogram,
    /// Network, queue and compute, of the call that each layer waited for longest.
    pub parts: [Histogram; 3],
    pub retries: IntCounter,
    pub sent_bytes: IntCounter,
    pub received_bytes: IntCounter,
}

impl DispatchMetrics {
    pub fn new(metrics: &Metrics) -> Result<Self> {
        Ok(Self {
            seconds: metrics
                .durations("dispatch_seconds", "Time from a layer's dispatch to its sums")?,
            parts: metrics.durations_by(
                "dispatch_part_seconds",
                "Where the call that a layer waited for longest spent its time",
                "part",
                ["network", "queue", "compute"],
            )?,
            retries: metrics.counter(
                "dispatch_retries_total",
                "Calls made for others that failed or were late",
            )?,
            sent_bytes: metrics.exact().counter("dispatch_sent_bytes_total", "Bytes of calls")?,
            received_bytes: metrics
                .exact()
                .counter("dispatch_received_bytes_total", "Bytes of sums")?,
        })
    }
}

#[derive(Clone)]
pub(crate) enum ExpertMetrics {
    Local(TokenCounts),
    Remote(DispatchMetrics),
}

#[derive(Clone)]
pub(crate) struct TrackMetrics {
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
    pub drafted: IntCounter,
    pub accepted: IntCounter,
    pub syncs: IntCounter,
    pub sync_seconds: Histogram,
    pub preemptions: IntCounter,
    pub tokens: IntCounter,
    pub step_seconds: Histogram,
    pub tiles: IntCounter,
    pub encoder_seconds: Counter,
    experts: ExpertMetrics,
}

impl TrackMetrics {
    pub fn new(metrics: &Metrics, experts: ExpertMetrics) -> Result<Self> {
        Ok(Self {
            running: metrics.gauge("sequences_running", "Sequences that hold KV pages")?,
            waiting: metrics.gauge("sequences_waiting", "Sequences in the queue")?,
            kv_pages: metrics.gauge("kv_pages", "Pages in the KV cache")?,
            kv_pages_used: metrics.gauge("kv_pages_used", "Pages that sequences hold")?,
            kv_pages_kept: metrics.gauge("kv_pages_kept", "Pages that hold a prefix for later")?,
            states: metrics.gauge("recurrent_states", "Room for recurrent states")?,
            states_used: metrics.gauge("recurrent_states_used", "Those that sequences hold")?,
            prefix_queries: metrics.counter("prefix_cache_queries_total", "Prompt tokens begun")?,
            prefix_hits: metrics.counter("prefix_cache_hits_total", "Those that were cached")?,
            drafted: metrics.counter("spec_decode_num_draft_tokens_total", "Guesses run")?,
            accepted: metrics
                .counter("spec_decode_num_accepted_tokens_total", "Those that were right")?,
            kv_page_bytes: metrics
                .gauge("kv_page_bytes", "Memory that a page takes on this node")?,
            syncs: metrics.counter("syncs_total", "Sync points, at which the tracks are summed")?,
            sync_seconds: metrics
                .durations("sync_seconds", "Time that a state takes to exchange")?,
            preemptions: metrics
                .counter("num_preemptions_total", "Sequences set back to recompute")?,
            tokens: metrics.counter("track_tokens_total", "Tokens run through the model")?,
            step_seconds: metrics.durations("step_seconds", "Time of one step")?,
            tiles: metrics.counter("encoder_tiles_total", "Tiles of images encoded")?,
            encoder_seconds: metrics.seconds("encoder_seconds_total", "Time that they took")?,
            experts,
        })
    }

    pub fn sequences(&self) -> u64 {
        (self.running.get() + self.waiting.get()) as u64
    }

    pub fn load(&self) -> Load {
        let own = Load {
            tokens: self.tokens.get(),
            sequences: self.sequences(),
            busy_seconds: self.step_seconds.get_sample_sum() + self.encoder_seconds.get(),
            kv_pages: self.kv_pages.get() as u64,
            kv_pages_used: self.kv_pages_used.get() as u64,
            ..Load::default()
        };
        match &self.experts {
            ExpertMetrics::Local(counts) => Load { shards: counts(), ..own },
            ExpertMetrics::Remote(DispatchMetrics { parts, .. }) => Load {
                dispatches: parts[0].get_sample_count(),
                dispatch_seconds: parts.each_ref().map(Histogram::get_sample_sum),
                ..own
            },
        }
    }
}
