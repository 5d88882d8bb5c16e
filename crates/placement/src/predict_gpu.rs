//! The speed of one GPU whose experts are in host memory, with a cache of the hot ones.

use crate::predict::{Hardware, LayerOutline, Machine, Outline, Workload, predict};

/// Granite's hit rates by the share of experts that are cached, from `hit_rate.rs` in the experts'
/// benchmarks.
const HIT_RATES: [(f64, f64); 5] = [(0.0, 0.0), (0.1, 0.27), (0.25, 0.53), (0.5, 0.8), (1.0, 1.0)];
/// The time that a layer takes to go from the GPU to the host and back. It is an estimate.
const HANDOVER_SECONDS: f64 = 40e-6;

pub struct GpuMachine {
    pub gpu: Machine,
    pub host: Machine,
    pub bus_bytes_per_second: f64,
    /// The share of the experts that the GPU holds.
    pub cached_share: f64,
}

impl GpuMachine {
    pub fn hit_rate(&self) -> f64 {
        let share = self.cached_share;
        let around = HIT_RATES.array_windows().find(|[_, above]| share <= above.0);
        around.map_or(1.0, |[a, b]| a.1 + (b.1 - a.1) * (share - a.0) / (b.0 - a.0))
    }

    /// The GPU and the host work at once, and the host's share is streamed if that is sooner.
    fn layer_seconds(&self, layer: &LayerOutline, tokens: usize) -> f64 {
        // Returns the bytes read and the operations of a share of the experts and of the pairs.
        let work = |experts: f64, pairs: f64| {
            let (experts, pairs) = (experts * layer.experts as f64, pairs * layer.top_k as f64);
            let read = experts * (1.0 - (1.0 - (pairs / experts).min(1.0)).powi(tokens as i32));
            (
                read * layer.shard_bytes as f64,
                2.0 * pairs * (tokens as u64 * layer.shard_weights) as f64,
            )
        };
        let (hits, misses) = (
            work(self.cached_share, self.hit_rate()),
            work(1.0 - self.cached_share, 1.0 - self.hit_rate()),
        );
        let streamed = (misses.0 / self.bus_bytes_per_second)
            .max(self.gpu.seconds(hits.0 + misses.0, hits.1 + misses.1));
        let divided = self.gpu.seconds(hits.0, hits.1).max(self.host.seconds(misses.0, misses.1));
        let handover = if self.cached_share < 1.0 { HANDOVER_SECONDS } else { 0.0 };
        handover + divided.min(streamed)
    }

    /// Predicts the tokens per second.
    pub fn predict(&self, outline: &Outline, workload: Workload) -> f64 {
        let gpu = Hardware {
            track: self.gpu,
            track_nodes: 1,
            expert: self.gpu,
            expert_nodes: 0,
            replicas: 1,
            link_bytes_per_second: 1.0,
            round_trip_seconds: 0.0,
        };
        let dense = predict(&Outline { layers: Vec::new(), ..outline.clone() }, &gpu, workload);
        let tokens = workload.sequences * workload.new_tokens;
        let experts: f64 = outline.layers.iter().map(|it| self.layer_seconds(it, tokens)).sum();
        tokens as f64 / (dense.track_seconds + experts)
    }
}
