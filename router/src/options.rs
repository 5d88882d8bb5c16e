//! A router's settings.

use std::time::Duration;

pub struct Options {
    pub replicas: usize,
    /// How often placement follows the traffic, if it does.
    pub rebalance: Option<Duration>,
    /// How long requests wait for a lost track group or shard to be replaced, while no loading
    /// advances.
    pub repair_wait: Duration,
    /// How long, from this router's start, requests wait for the cluster to be whole.
    pub start_wait: Duration,
    /// Whether request metrics appear under vLLM's prefix too.
    pub vllm_metrics: bool,
    /// Whether to publish the model even where the cluster serves another.
    pub replace_model: bool,
}
