//! The metrics of a track's calls to expert nodes.

use prometheus::{Histogram, IntCounter, Result};
use trackyard_metrics::Metrics;

#[derive(Clone)]
pub(crate) struct DispatchMetrics {
    pub seconds: Histogram,
    /// The network, queue and compute times of the call that each layer waited for longest.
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
