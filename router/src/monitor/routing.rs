//! Recent tokens by layer, expert and node.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde_json::{Value, json};
use trackyard_cluster::{Member, Role};
use trackyard_placement::ShardId;

use super::reading::Reading;

/// The number of experts that get a metric series on the router, whatever the model's size.
const HOT_EXPERTS: usize = 20;

/// Counts halve in this time, but no faster than so many tokens arrive for each expert. So an idle
/// cluster keeps its picture, and a quiet one's is not noise.
const HALF_LIFE: Duration = Duration::from_secs(10);
const HALF_LIFE_TOKENS: f64 = 200.0;

#[derive(Clone, Default)]
pub(super) struct Layer {
    pub track: u16,
    pub layer: u16,
    /// The layer's tokens since this router began.
    pub total: u64,
    /// The mean node's recent tokens over the busiest one's. It is absent before the first token,
    /// and without expert nodes.
    pub balance: Option<f64>,
    /// How evenly recent tokens chose experts, from 0 to 1. It is absent before the first token.
    pub entropy: Option<f64>,
    experts: Vec<f64>,
    nodes: BTreeMap<String, f64>,
}

impl Layer {
    /// Adds one look's tokens. Each of `counts` has a node's id, an expert and its new tokens.
    fn add(&mut self, counts: &[(&str, usize, u64)], nodes: &[&str], elapsed: Duration) {
        let new: u64 = counts.iter().map(|(.., tokens)| tokens).sum();
        let by_tokens = new as f64 / self.experts.len() as f64 / HALF_LIFE_TOKENS;
        let kept = 0.5_f64.powf(by_tokens.min(elapsed.div_duration_f64(HALF_LIFE)));
        let recent = |id: &&str| (id.to_string(), kept * self.nodes.get(*id).unwrap_or(&0.0));
        self.nodes = nodes.iter().map(recent).collect();
        self.experts.iter_mut().for_each(|tokens| *tokens *= kept);
        self.total += new;
        for &(node, expert, tokens) in counts {
            let counters = self.experts.get_mut(expert).into_iter().chain(self.nodes.get_mut(node));
            counters.for_each(|counter| *counter += tokens as f64);
        }

        let busiest = self.nodes.values().copied().fold(0.0, f64::max);
        let mean = self.nodes.values().sum::<f64>() / nodes.len() as f64;
        self.balance = (busiest > 0.0).then(|| mean / busiest);
        let sum: f64 = self.experts.iter().sum();
        let shares = self.experts.iter().filter(|&&tokens| tokens > 0.0).map(|tokens| tokens / sum);
        let most = (self.experts.len().max(2) as f64).ln();
        self.entropy = (sum > 0.0).then(|| shares.map(|p| -p * p.ln()).sum::<f64>() / most);
    }

    /// Returns each expert's tokens, as a multiple of the mean.
    fn loads(&self) -> impl Iterator<Item = f64> {
        let mean = self.experts.iter().sum::<f64>() / self.experts.len() as f64;
        self.experts.iter().map(move |tokens| if mean > 0.0 { tokens / mean } else { 0.0 })
    }
}

#[derive(Clone)]
pub(super) struct Routing {
    /// The layers, in order of track and layer.
    pub layers: Vec<Layer>,
    /// The hottest experts with their loads, hottest first.
    pub hottest: Vec<(ShardId, f64)>,
}

impl Routing {
    pub fn new(shards: impl Iterator<Item = ShardId>) -> Self {
        let mut layers: BTreeMap<_, Layer> = BTreeMap::new();
        for ShardId { track, layer, .. } in shards {
            let empty = || Layer { track, layer, ..Layer::default() };
            layers.entry((track, layer)).or_insert_with(empty).experts.push(0.0);
        }
        Self { layers: layers.into_values().collect(), hottest: Vec::new() }
    }

    fn index(&self, id: ShardId) -> Option<usize> {
        self.layers.binary_search_by_key(&(id.track, id.layer), |l| (l.track, l.layer)).ok()
    }

    pub fn observe(&mut self, readings: &[Reading], elapsed: Duration) {
        let mut counts = vec![Vec::new(); self.layers.len()];
        for Reading { member, before, now } in readings {
            let before: HashMap<_, _> = before.shards.iter().copied().collect();
            for &(id @ [track, layer, expert], tokens) in &now.shards {
                let new = tokens.saturating_sub(*before.get(&id).unwrap_or(&0));
                if let Some(index) = self.index(ShardId::on_track(track, layer, expert)) {
                    counts[index].push((member.id.as_str(), expert, new));
                }
            }
        }
        let members = readings.iter().map(|reading| &reading.member);
        let nodes: Vec<_> =
            members.filter(|m| m.role == Role::Expert).map(|m| m.id.as_str()).collect();
        self.layers
            .iter_mut()
            .zip(counts)
            .for_each(|(layer, counts)| layer.add(&counts, &nodes, elapsed));

        let loads = self.layers.iter().flat_map(|all @ &Layer { track, layer, .. }| {
            (0..).map(move |expert| ShardId { track, layer, expert }).zip(all.loads())
        });
        let mut loads: Vec<_> = loads.filter(|&(_, load)| load > 0.0).collect();
        loads.sort_by(|a, b| b.1.total_cmp(&a.1));
        self.hottest = loads.into_iter().take(HOT_EXPERTS).collect();
    }

    /// Describes the layers in JSON. Each expert's holders are given by their indices in `members`.
    pub fn describe<'a>(&self, members: impl Iterator<Item = &'a Member>) -> Vec<Value> {
        let mut holders: Vec<_> =
            self.layers.iter().map(|l| vec![Vec::new(); l.experts.len()]).collect();
        for (place, member) in members.enumerate() {
            for &id in member.shards.iter() {
                let found = self.index(id).and_then(|i| holders[i].get_mut(usize::from(id.expert)));
                found.into_iter().for_each(|holders| holders.push(place));
            }
        }
        let described = self.layers.iter().zip(holders).map(|(all, holders)| {
            let Layer { track, layer, balance, entropy, .. } = all;
            let loads: Vec<_> = all.loads().map(|load| (100.0 * load).round() / 100.0).collect();
            json!({
                "track": track, "layer": layer, "balance": balance, "entropy": entropy,
                "loads": loads, "holders": holders,
            })
        });
        described.collect()
    }
}

#[cfg(test)]
mod tests {
    use trackyard_wire::control::Load;

    use super::*;
    use crate::monitor::member;

    fn reading(id: &str, counts: [(usize, u64, u64); 2]) -> Reading {
        let load = |pick: fn((usize, u64, u64)) -> u64| Load {
            shards: counts.map(|count| ([0, 5, count.0], pick(count))).into(),
            ..Load::default()
        };
        Reading {
            member: member(id, []),
            before: load(|count| count.1),
            now: load(|count| count.2),
        }
    }

    fn routing() -> Routing {
        Routing::new([3, 5].into_iter().flat_map(|l| (0..4).map(move |e| ShardId::new(l, e))))
    }

    #[test]
    fn balance_and_entropy_are_those_of_the_new_tokens() {
        let mut routing = routing();
        let readings =
            [reading("a", [(0, 70, 90), (1, 0, 10)]), reading("b", [(2, 5, 15), (99, 0, 0)])];
        routing.observe(&readings, HALF_LIFE);
        let [idle, used] = &routing.layers[..] else { panic!("two layers") };
        assert_eq!((idle.total, idle.balance, idle.entropy), (0, None, None));
        assert_eq!((used.total, used.balance), (40, Some(20.0 / 30.0)));
        // Shares of 1/2, 1/4, 1/4 and 0 have 1.5 of at most 2 bits.
        assert!((used.entropy.unwrap() - 0.75).abs() < 1e-12);
        assert_eq!(routing.hottest[0], (ShardId::new(5, 0), 2.0));

        let holders = [
            member("a", [ShardId::new(5, 1)]),
            member("b", [ShardId::new(5, 1), ShardId::new(9, 9)]),
        ];
        let described = &routing.describe(holders.iter())[1];
        assert_eq!(described["loads"], json!([2.0, 1.0, 1.0, 0.0]));
        assert_eq!(described["holders"], json!([[], [0, 1], [], []]));
    }

    #[test]
    fn old_tokens_fade_only_as_new_ones_come() {
        let mut routing = routing();
        routing.observe(&[reading("a", [(0, 0, 1000), (1, 0, 0)])], HALF_LIFE);
        routing.observe(&[reading("a", [(0, 1000, 1000), (1, 0, 0)])], 100 * HALF_LIFE);
        assert_eq!(routing.layers[1].experts[0], 1000.0);
        routing.observe(&[reading("a", [(0, 1000, 1000), (1, 0, 9000)])], HALF_LIFE);
        assert_eq!(routing.layers[1].experts[..2], [500.0, 9000.0]);
    }
}
