//! Reports a track's counters to routers.

use std::collections::BTreeMap;

use prometheus::Histogram;
use trackyard_engine::{EngineMetrics, LocalShards};
use trackyard_wire::control::Load;

use crate::dispatch::DispatchMetrics;

#[derive(Clone)]
pub(crate) struct LoadReporter {
    pub engine: EngineMetrics,
    pub local_shards: Vec<LocalShards>,
    /// Only a track that uses expert nodes dispatches.
    pub dispatch: Option<DispatchMetrics>,
}

impl LoadReporter {
    pub fn read(&self) -> Load {
        let engine = &self.engine;
        // An expert may run both where it is held and as a copy.
        let mut shards = BTreeMap::new();
        for (id, tokens) in self.local_shards.iter().flat_map(|shards| (shards.token_counts)()) {
            *shards.entry(id).or_default() += tokens;
        }
        let mut load = Load {
            tokens: engine.tokens.get(),
            sequences: engine.sequences(),
            shards: shards.into_iter().collect(),
            busy_seconds: engine.step_seconds.get_sample_sum() + engine.encoder_seconds.get(),
            kv_pages: engine.kv_pages.get() as u64,
            kv_pages_used: engine.kv_pages_used.get() as u64,
            recomputed_tokens: engine.recomputed.get(),
            expert_cache_queries: engine.expert_cache_queries.get(),
            expert_cache_hits: engine.expert_cache_hits.get(),
            ..Load::default()
        };
        if let Some(DispatchMetrics { parts, .. }) = &self.dispatch {
            load.dispatches = parts[0].get_sample_count();
            load.dispatch_seconds = parts.each_ref().map(Histogram::get_sample_sum);
        }
        load
    }
}
