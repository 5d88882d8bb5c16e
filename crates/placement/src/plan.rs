//! An even placement that moves little.
//!
//! A token waits at each layer for the slowest node, so every layer is spread evenly by itself.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{ShardId, ShardSet};

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub host: String,
    pub zone: String,
    pub memory_bytes: u64,
    /// What the last plan gave it.
    pub planned: ShardSet,
    /// What it has loaded.
    pub held: ShardSet,
}

struct Planner<'a> {
    shards: Vec<(ShardId, u64)>,
    /// For each shard, the index of its layer.
    layer_of: Vec<usize>,
    nodes: &'a [Node],
    /// The bytes that each node would hold in a perfect plan.
    shares: Vec<f64>,
    holders: Vec<Vec<usize>>,
    bytes: Vec<u64>,
    /// By layer, then node.
    layer_bytes: Vec<Vec<u64>>,
}

/// Equal shares of `total`, except for nodes too small for theirs.
fn fair_shares(nodes: &[Node], mut total: f64) -> Vec<f64> {
    let mut memories: Vec<u64> = nodes.iter().map(|node| node.memory_bytes).collect();
    memories.sort_unstable();
    // One level for all, since ties between equal nodes must be exact.
    let mut level = total;
    for (done, &memory) in memories.iter().enumerate() {
        level = total / (nodes.len() - done) as f64;
        if level <= memory as f64 {
            break;
        }
        total -= memory as f64;
    }
    nodes.iter().map(|node| level.min(node.memory_bytes as f64).max(1.0)).collect()
}

impl Planner<'_> {
    fn add(&mut self, shard: usize, node: usize) {
        self.holders[shard].push(node);
        self.bytes[node] += self.shards[shard].1;
        self.layer_bytes[self.layer_of[shard]][node] += self.shards[shard].1;
    }

    fn remove(&mut self, shard: usize, node: usize) {
        self.holders[shard].retain(|&holder| holder != node);
        self.bytes[node] -= self.shards[shard].1;
        self.layer_bytes[self.layer_of[shard]][node] -= self.shards[shard].1;
    }

    fn fits(&self, shard: usize, node: usize) -> bool {
        !self.holders[shard].contains(&node)
            && self.bytes[node] + self.shards[shard].1 <= self.nodes[node].memory_bytes
    }

    /// What a copy on `node` costs beside the shard's copies elsewhere, `moved` aside. Lower is
    /// better: another host and zone first, then an even layer, then an even total.
    fn cost(&self, shard: usize, node: usize, moved: Option<usize>) -> (usize, usize, f64, f64) {
        let others = self.holders[shard].iter().filter(|&&holder| Some(holder) != moved);
        let others = others.map(|&holder| &self.nodes[holder]);
        let size = self.shards[shard].1 as f64;
        // The rise in the sum of squared loads, up to a factor.
        let half = if moved == Some(node) { -size / 2.0 } else { size / 2.0 };
        let rise = |bytes: u64| (bytes as f64 + half) / self.shares[node];
        (
            others.clone().filter(|other| other.host == self.nodes[node].host).count(),
            others.filter(|other| other.zone == self.nodes[node].zone).count(),
            rise(self.layer_bytes[self.layer_of[shard]][node]),
            rise(self.bytes[node]),
        )
    }

    /// The cheapest node for a new copy, or for the copy on `moved`, which wins ties.
    fn best_node(&self, shard: usize, moved: Option<usize>) -> Option<usize> {
        let candidates = (0..self.nodes.len()).filter(|&node| self.fits(shard, node));
        let costs = moved.into_iter().chain(candidates).map(|n| (self.cost(shard, n, moved), n));
        costs.reduce(|best, next| if next.0 < best.0 { next } else { best }).map(|(_, node)| node)
    }

    fn keep(&mut self, copies: usize) {
        let nodes = self.nodes;
        for shard in 0..self.shards.len() {
            for (index, node) in nodes.iter().enumerate() {
                let id = &self.shards[shard].0;
                let planned = node.planned.contains(id);
                if planned && self.holders[shard].len() < copies && self.fits(shard, index) {
                    self.add(shard, index);
                }
            }
        }
    }

    /// Gives up spare copies on one node until `shard`, which has none, fits there.
    fn make_room(&mut self, shard: usize) -> Option<usize> {
        (0..self.nodes.len()).find(|&node| {
            let is_spare = |&other: &usize| {
                self.holders[other].len() > 1 && self.holders[other].contains(&node)
            };
            let spare: Vec<usize> = (0..self.shards.len()).filter(is_spare).collect();
            let freed: u64 = spare.iter().map(|&other| self.shards[other].1).sum();
            let needed = self.bytes[node] - freed + self.shards[shard].1;
            let possible = needed <= self.nodes[node].memory_bytes;
            for other in spare {
                if possible && !self.fits(shard, node) {
                    self.remove(other, node);
                }
            }
            possible
        })
    }

    /// Every shard gets a first copy before any gets a second.
    fn fill(&mut self, copies: usize) {
        let mut by_size: Vec<usize> = (0..self.shards.len()).collect();
        by_size.sort_by_key(|&shard| std::cmp::Reverse(self.shards[shard].1));
        for copy in 0..copies {
            for &shard in &by_size {
                if self.holders[shard].len() == copy {
                    let node = self.best_node(shard, None);
                    let node =
                        node.or_else(|| (copy == 0).then(|| self.make_room(shard)).flatten());
                    node.into_iter().for_each(|node| self.add(shard, node));
                }
            }
        }
    }

    /// Moves copies in one layer to cheaper nodes. Those not yet loaded go first, as they are free.
    fn even_out(&mut self, layer: Range<usize>) -> bool {
        let mut copies: Vec<_> = layer
            .flat_map(|shard| self.holders[shard].iter().map(move |&node| (shard, node)))
            .collect();
        copies.sort_by_key(|&(shard, node)| self.nodes[node].held.contains(&self.shards[shard].0));
        let mut moved = false;
        for (shard, from) in copies {
            if let Some(to) = self.best_node(shard, Some(from)).filter(|&to| to != from) {
                self.remove(shard, from);
                self.add(shard, to);
                moved = true;
            }
        }
        moved
    }
}

/// Gives each shard, listed with its bytes, up to `replicas` copies on distinct nodes, within each
/// node's memory. Returns each node's shards.
pub fn plan(shards: &BTreeMap<ShardId, u64>, nodes: &[Node], replicas: usize) -> Vec<ShardSet> {
    /// Each pass lowers the cost, and two or three reach a minimum. This is only a bound.
    const MAX_PASSES: usize = 16;

    let shards: Vec<_> = shards.iter().map(|(&id, &bytes)| (id, bytes)).collect();
    let (mut layers, mut layer_of) = (Vec::new(), Vec::new());
    for layer in shards.chunk_by(|a, b| a.0.same_layer(&b.0)) {
        layers.push(layer_of.len()..layer_of.len() + layer.len());
        layer_of.resize(layer_of.len() + layer.len(), layers.len() - 1);
    }
    let copies = replicas.min(nodes.len());
    let total: u64 = shards.iter().map(|(_, bytes)| bytes).sum();
    let mut planner = Planner {
        layer_of,
        nodes,
        shares: fair_shares(nodes, total as f64 * copies as f64),
        holders: vec![Vec::new(); shards.len()],
        bytes: vec![0; nodes.len()],
        layer_bytes: vec![vec![0; nodes.len()]; layers.len()],
        shards,
    };
    planner.keep(copies);
    for _ in 0..MAX_PASSES {
        planner.fill(copies);
        if layers.iter().filter(|&layer| planner.even_out(layer.clone())).count() == 0 {
            break;
        }
    }

    let mut result = vec![ShardSet::default(); nodes.len()];
    for ((id, _), holders) in planner.shards.iter().zip(&planner.holders) {
        holders.iter().for_each(|&node| _ = result[node].insert(*id));
    }
    result
}

/// What each node should hold on the way to `plan`: its part of it, and each old copy whose
/// replacements are not all loaded yet.
///
/// A node with no room for both lets go of the old copies that another node stays on holding.
pub fn wanted(shards: &BTreeMap<ShardId, u64>, nodes: &[Node], plan: &[ShardSet]) -> Vec<ShardSet> {
    let (mut arriving, mut staying) = (ShardSet::default(), ShardSet::default());
    for (node, planned) in nodes.iter().zip(plan) {
        arriving.extend(planned.difference(&node.held));
        staying.extend(planned.intersection(&node.held));
    }
    let for_node = |(node, planned): (&Node, &ShardSet)| {
        let kept = node.held.iter().filter(|id| arriving.contains(id));
        let mut wanted: ShardSet = planned.iter().chain(kept).copied().collect();
        if wanted.iter().filter_map(|id| shards.get(id)).sum::<u64>() > node.memory_bytes {
            wanted.retain(|id| planned.contains(id) || !staying.contains(id));
        }
        wanted
    };
    nodes.iter().zip(plan).map(for_node).collect()
}

#[cfg(test)]
mod tests;
