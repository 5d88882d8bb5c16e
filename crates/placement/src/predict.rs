//! The speed that a cluster should reach, from a model's outline and the hardware's figures.
//!
//! A step is the track's work, and then at each layer a round trip, the bytes through the track's
//! link, and the busiest expert node's work. They overlap only as far as the step has
//! micro-batches. The gate picks at random, and replicas are chosen as a track chooses them.

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::index::sample;

use crate::Overlap;
use crate::replicas::{Demand, Pair, READ_COST_TOKENS, choose};

/// The number of random steps that a prediction averages.
const TRIALS: usize = 64;

/// A model, as far as its speed and memory go.
#[derive(Clone, Debug)]
pub struct Outline {
    /// The bytes of all weights that tracks hold.
    pub track_bytes: u64,
    /// The bytes of those weights that each step reads.
    pub track_read_bytes: u64,
    /// The weights that every token meets, and those of the logits, which prompts skip.
    pub track_weights: u64,
    pub logit_weights: u64,
    /// The weights of tables that stay on disk.
    pub table_weights: u64,
    /// The bytes by which each token makes a long context's cache grow.
    pub kv_bytes_per_token: u64,
    /// The bytes and the operations that attention takes for each token of the context, over all
    /// layers. Windows and sparse attention make them smaller in a longer context.
    pub kv_read_bytes: u64,
    pub attention_operations: u64,
    /// The number of sync points, and the bytes of a token's state at each.
    pub syncs: usize,
    pub state_bytes: u64,
    /// The number of tracks that have experts. With split heads that is one, which does all the
    /// dispatching.
    pub expert_tracks: usize,
    /// The layers with experts, over all tracks.
    pub layers: Vec<LayerOutline>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerOutline {
    pub experts: usize,
    pub top_k: usize,
    pub shard_bytes: u64,
    pub shard_weights: u64,
    /// The bytes that one token sends to an expert node and gets back.
    pub row_bytes: u64,
}

impl Outline {
    pub fn expert_bytes(&self) -> u64 {
        self.layers.iter().map(|layer| layer.experts as u64 * layer.shard_bytes).sum()
    }

    /// Returns the bytes of weights that one token reads.
    pub fn bytes_per_token(&self) -> u64 {
        let chosen = self.layers.iter().map(|layer| layer.top_k as u64 * layer.shard_bytes);
        self.track_read_bytes + chosen.sum::<u64>()
    }

    /// Returns how many expert nodes hold the replicas, or `None` if a node is too small for one
    /// shard.
    pub fn nodes_needed(&self, memory_bytes: u64, replicas: usize) -> Option<usize> {
        let Some(largest) = self.layers.iter().map(|layer| layer.shard_bytes).max() else {
            return Some(0);
        };
        let usable = memory_bytes / largest * largest;
        let needed =
            (usable > 0).then(|| (self.expert_bytes() * replicas as u64).div_ceil(usable))?;
        Some(replicas.max(needed as usize))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub bytes_per_second: f64,
    pub operations_per_second: f64,
}

impl Machine {
    /// Takes GB/s, and 10^9 operations per second.
    pub fn in_giga(bandwidth: f64, gops: f64) -> Self {
        Self { bytes_per_second: 1e9 * bandwidth, operations_per_second: 1e9 * gops }
    }

    /// Reading and multiplying overlap only in part, which their root sum of squares stands for.
    pub(crate) fn seconds(&self, bytes: f64, operations: f64) -> f64 {
        (bytes / self.bytes_per_second).hypot(operations / self.operations_per_second)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    pub track: Machine,
    /// The number of track nodes in a group, which share the tracks' work evenly.
    pub track_nodes: usize,
    pub expert: Machine,
    /// The number of expert nodes. With none, the track runs the experts.
    pub expert_nodes: usize,
    pub replicas: usize,
    pub link_bytes_per_second: f64,
    pub round_trip_seconds: f64,
}

/// The size of one step.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub sequences: usize,
    /// The new tokens of each sequence: one for decode, or a chunk of its prompt for prefill.
    pub new_tokens: usize,
    pub context_tokens: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Prediction {
    pub tokens_per_second: f64,
    pub link_bytes_per_token: f64,
    pub track_seconds: f64,
    pub network_seconds: f64,
    /// The part of `network_seconds` that a faster link would not save.
    pub round_trip_seconds: f64,
    pub expert_seconds: f64,
}

/// Returns the holders of each expert of a layer, among nodes that hold any share of them.
fn deal_evenly(experts: usize, nodes: usize, replicas: usize) -> Vec<Vec<usize>> {
    // Each further copy is dealt round the nodes by a stride that changes with every lap.
    let holders = |expert: usize| {
        let stride = 1 + expert / nodes % (nodes - 1).max(1);
        (0..replicas.min(nodes)).map(|copy| (expert + copy * stride) % nodes).collect()
    };
    (0..experts).map(holders).collect()
}

/// Returns the holders of each expert of a layer, as evenly as the nodes' `shares` of one copy allow.
fn deal_within(experts: usize, shares: &[f64], replicas: usize) -> Vec<Vec<usize>> {
    let (mut holders, mut counts) = (vec![Vec::new(); experts], vec![0; shares.len()]);
    for expert in (0..replicas).flat_map(|_| 0..experts) {
        let spare = |node: usize| shares[node] * experts as f64 - counts[node] as f64;
        let others = (0..shares.len()).filter(|node| !holders[expert].contains(node));
        let roomiest = others.clone().max_by(|&a, &b| spare(a).total_cmp(&spare(b)));
        let fitting = others.filter(|&node| spare(node) >= 0.5).min_by_key(|&node| counts[node]);
        if let Some(node) = fitting.or(roomiest.filter(|_| holders[expert].is_empty())) {
            holders[expert].push(node);
            counts[node] += 1;
        }
    }
    holders
}

/// Simulates one layer. Returns the busiest node's seconds, and the rows sent over the link. With
/// `shares`, the first node is on the track's machine.
fn dispatch(
    layer: &LayerOutline,
    tokens: usize,
    hardware: &Hardware,
    shares: &[f64],
) -> (f64, f64) {
    let (nodes, machine) = match hardware.expert_nodes {
        0 => (1, hardware.track),
        nodes => (nodes, hardware.expert),
    };
    let expert_seconds = |tokens: usize| {
        let operations = 2.0 * (layer.shard_weights * tokens as u64) as f64;
        machine.seconds((layer.shard_bytes * tokens.min(1) as u64) as f64, operations)
    };
    let holders = match shares {
        [] => deal_evenly(layer.experts, nodes, hardware.replicas),
        shares => deal_within(layer.experts, shares, hardware.replicas),
    };
    let token_seconds = expert_seconds(1) / (1 + READ_COST_TOKENS) as f64;
    let visit_cost = layer.row_bytes as f64 / hardware.link_bytes_per_second / token_seconds;
    let (mut random, mut seconds, mut rows) = (SmallRng::seed_from_u64(0), 0.0, 0);
    for _ in 0..TRIALS {
        let (mut demands, mut numbers, mut pairs) =
            (Vec::new(), vec![None; layer.experts], Vec::new());
        for row in 0..tokens {
            for expert in sample(&mut random, layer.experts, layer.top_k) {
                let demand = *numbers[expert].get_or_insert_with(|| {
                    demands.push(Demand { tokens: 0, holders: holders[expert].clone() });
                    demands.len() - 1
                });
                demands[demand].tokens += 1;
                pairs.push(Pair { row, demand });
            }
        }
        let parts = choose(&pairs, &demands, &vec![1.0; nodes], visit_cost);
        let times = parts.iter().map(|share| {
            let mut tokens = vec![0; demands.len()];
            share.pairs.iter().for_each(|&pair| tokens[pairs[pair].demand] += 1);
            tokens.into_iter().map(expert_seconds).sum()
        });
        seconds += times.fold(0.0, f64::max);
        rows += parts.iter().skip(shares.len().min(1)).map(|share| share.rows).sum::<usize>();
    }
    (seconds / TRIALS as f64, rows as f64 / TRIALS as f64)
}

pub fn predict(outline: &Outline, hardware: &Hardware, workload: Workload) -> Prediction {
    predict_on(outline, hardware, &[], workload)
}

/// Predicts for expert nodes with so many bytes for shards, of which the first is on the track's
/// machine. Without `rooms`, the nodes are alike and on machines of their own.
pub fn predict_on(
    outline: &Outline,
    hardware: &Hardware,
    rooms: &[u64],
    workload: Workload,
) -> Prediction {
    let shares: Vec<_> =
        rooms.iter().map(|&it| it as f64 / outline.expert_bytes() as f64).collect();
    let Workload { sequences, new_tokens, context_tokens } = workload;
    let (tokens, group) = (sequences * new_tokens, hardware.track_nodes as f64);
    let products = outline.track_weights * tokens as u64 + outline.logit_weights * sequences as u64;
    let weights = hardware.track.seconds(outline.track_read_bytes as f64, 2.0 * products as f64);
    let attention = hardware.track.seconds(
        outline.kv_read_bytes as f64 * (sequences * (context_tokens + new_tokens)) as f64,
        outline.attention_operations as f64 * (tokens * (context_tokens + new_tokens / 2)) as f64,
    );
    let mut step =
        Prediction { track_seconds: (weights + attention) / group, ..Default::default() };

    let (mut link_bytes, mut round_trips) = (0.0, 0.0);
    let members = hardware.track_nodes.min(outline.expert_tracks).max(1) as f64;
    for layers in outline.layers.chunk_by(PartialEq::eq) {
        let ((seconds, rows), count) =
            (dispatch(&layers[0], tokens, hardware, &shares), layers.len() as f64);
        if hardware.expert_nodes == 0 {
            step.expert_seconds += count * seconds / members;
            continue;
        }
        // A group's members dispatch at once, and queue only where they meet on a node.
        let nodes_used = rows.min(hardware.expert_nodes as f64);
        let queued = (members * nodes_used / hardware.expert_nodes as f64).max(1.0);
        step.expert_seconds += count / members * seconds * queued;
        link_bytes += count * rows * layers[0].row_bytes as f64 / members;
        round_trips += count / members;
    }
    if hardware.track_nodes > 1 {
        link_bytes += (outline.syncs * tokens) as f64 * outline.state_bytes as f64 * (group - 1.0);
        round_trips += outline.syncs as f64 / 2.0;
    }
    step.round_trip_seconds = round_trips * hardware.round_trip_seconds;
    step.network_seconds = step.round_trip_seconds + link_bytes / hardware.link_bytes_per_second;
    step.link_bytes_per_token = link_bytes / tokens as f64;
    let parts = [step.track_seconds, step.network_seconds, step.expert_seconds];
    let (longest, all) = (parts.into_iter().fold(0.0, f64::max), parts.iter().sum::<f64>());
    let overlap = if hardware.expert_nodes > 0 { Overlap::Experts } else { Overlap::Nothing };
    let micro_batches = overlap.micro_batches(tokens);
    step.tokens_per_second = tokens as f64 / (longest + (all - longest) / micro_batches as f64);
    step
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYER: LayerOutline =
        LayerOutline { experts: 4, top_k: 4, shard_bytes: 100, shard_weights: 0, row_bytes: 10 };

    fn outline() -> Outline {
        Outline {
            track_bytes: 500,
            track_read_bytes: 300,
            track_weights: 0,
            logit_weights: 0,
            table_weights: 0,
            kv_bytes_per_token: 0,
            kv_read_bytes: 0,
            attention_operations: 0,
            syncs: 0,
            expert_tracks: 1,
            state_bytes: 0,
            layers: vec![LAYER; 3],
        }
    }

    #[test]
    fn a_step_is_the_sum_of_its_parts() {
        let machine = Machine { bytes_per_second: 100.0, operations_per_second: 1.0 };
        let hardware = Hardware {
            track: machine,
            track_nodes: 1,
            expert: machine,
            expert_nodes: 2,
            replicas: 1,
            link_bytes_per_second: 20.0,
            round_trip_seconds: 1.0,
        };
        let one = Workload { sequences: 1, new_tokens: 1, context_tokens: 0 };
        let step = predict(&outline(), &hardware, one);
        // Each layer has two experts on each node, and sends a row to each node.
        assert_eq!(
            (step.track_seconds, step.expert_seconds, step.network_seconds),
            (3.0, 6.0, 6.0)
        );
        assert_eq!((step.link_bytes_per_token, step.tokens_per_second), (60.0, 1.0 / 15.0));
        let alone = predict(&outline(), &Hardware { expert_nodes: 0, ..hardware }, one);
        assert_eq!((alone.expert_seconds, alone.network_seconds), (12.0, 0.0));
    }

    #[test]
    fn unequal_nodes_hold_what_they_have_room_for_and_every_expert_has_a_holder() {
        let counts = |shares: &[f64]| {
            let holders = deal_within(8, shares, 2);
            assert!(holders.iter().all(|it| !it.is_empty()));
            Vec::from_iter(
                (0..shares.len()).map(|it| holders.concat().iter().filter(|n| **n == it).count()),
            )
        };
        assert_eq!(counts(&[0.75, 0.25, 0.25]), [6, 2, 2]);
        assert_eq!(counts(&[0.0, 9.0, 9.0]), [0, 8, 8]);
    }

    #[test]
    fn nodes_hold_whole_shards() {
        let needed = [(99, 1), (100, 1), (599, 1), (600, 1), (9999, 2)];
        let needed = needed.map(|(memory, replicas)| outline().nodes_needed(memory, replicas));
        assert_eq!(needed, [None, Some(12), Some(3), Some(2), Some(2)]);
    }
}
