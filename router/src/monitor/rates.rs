//! Rates and latencies, from one look at the counters to the next.

use std::collections::{BTreeMap, VecDeque};

use prometheus::Histogram;
use serde::Serialize;
use trackyard_api::RequestMetrics;
use trackyard_wire::control::Load;

use super::reading::Reading;

const HISTORY: usize = 120;

/// The totals of this router's own requests: generated tokens, and the sum and count of each
/// latency.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    generated: u64,
    first_token: (f64, u64),
    inter_token: (f64, u64),
}

impl Totals {
    pub fn of(requests: &RequestMetrics) -> Self {
        let read =
            |histogram: &Histogram| (histogram.get_sample_sum(), histogram.get_sample_count());
        Self {
            generated: requests.generation_tokens.get(),
            first_token: read(&requests.time_to_first_token),
            inter_token: read(&requests.inter_token_latency),
        }
    }
}

#[derive(Clone, Serialize)]
pub(super) struct NodeRates {
    /// The share of the time that the node spent in calls or steps.
    busy: f64,
    tokens_per_second: f64,
    kv_cache_usage: Option<f64>,
}

/// One point of the history. Latencies are means, and absent where nothing happened.
#[derive(Clone, Serialize)]
pub(super) struct Sample {
    /// The sample's time, in seconds of Unix time.
    time: f64,
    /// The tokens through all track groups, prompts included.
    tokens_per_second: f64,
    generated_per_second: f64,
    /// The tokens whose pages tracks have fetched since the last sample.
    fetched_tokens: f64,
    /// The tokens that tracks have computed a second time since then.
    recomputed_tokens: f64,
    /// The share of pairs that expert caches have run since then.
    expert_cache_hit_rate: Option<f64>,
    first_token_seconds: Option<f64>,
    inter_token_seconds: Option<f64>,
    /// The parts of a layer's round trip: network, queue and compute.
    dispatch_seconds: Option<[f64; 3]>,
}

#[derive(Clone, Default)]
pub(super) struct Rates {
    pub nodes: BTreeMap<String, NodeRates>,
    pub history: VecDeque<Sample>,
    totals: Totals,
}

impl Reading {
    fn rates(&self) -> NodeRates {
        let Load { kv_pages, kv_pages_used, .. } = self.now;
        NodeRates {
            busy: self.rate(|load| load.busy_seconds).min(1.0),
            tokens_per_second: self.rate(|load| load.tokens as f64),
            kv_cache_usage: (kv_pages > 0).then(|| kv_pages_used as f64 / kv_pages as f64),
        }
    }
}

impl Rates {
    pub fn observe(&mut self, readings: &[Reading], totals: Totals, time: f64) {
        self.nodes = readings.iter().map(|r| (r.member.id.clone(), r.rates())).collect();
        let before = std::mem::replace(&mut self.totals, totals);
        let mean = |(sum, count): (f64, u64), (old_sum, old_count): (f64, u64)| {
            (count > old_count).then(|| (sum - old_sum) / (count - old_count) as f64)
        };
        let all = |counter: &dyn Fn(&Load) -> f64| {
            readings.iter().map(|r| r.growth(counter)).sum::<f64>()
        };
        let dispatches = all(&|load| load.dispatches as f64);
        let parts = || [0, 1, 2].map(|part| all(&|load| load.dispatch_seconds[part]) / dispatches);
        let queries = all(&|load| load.expert_cache_queries as f64);
        let hit_rate = || all(&|load| load.expert_cache_hits as f64) / queries;
        let leads = readings.iter().filter(|reading| !reading.member.group.is_empty());
        let seconds = self.history.back().map_or(1.0, |last| (time - last.time).max(1e-3));
        self.history.push_back(Sample {
            time,
            tokens_per_second: leads.map(|lead| lead.rates().tokens_per_second).sum(),
            generated_per_second: (totals.generated - before.generated) as f64 / seconds,
            fetched_tokens: all(&|load| load.fetched_tokens as f64),
            recomputed_tokens: all(&|load| load.recomputed_tokens as f64),
            expert_cache_hit_rate: (queries > 0.0).then(hit_rate),
            first_token_seconds: mean(totals.first_token, before.first_token),
            inter_token_seconds: mean(totals.inter_token, before.inter_token),
            dispatch_seconds: (dispatches > 0.0).then(parts),
        });
        if self.history.len() > HISTORY {
            self.history.pop_front();
        }
    }
}
