//! A plan in the making. Shards, nodes and layers are known by their indices.

use std::collections::BTreeSet;
use std::ops::Range;

use super::input::{Node, Shard};
use crate::ShardSet;

/// The failure domains that a copy shares with the shard's other copies. Less is safer, and the
/// fields count in their order.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Exposure {
    /// Whether all copies are on preemptible nodes.
    preemptible: bool,
    /// The numbers of other copies on the same host, and in the same zone.
    hosts: usize,
    zones: usize,
}

pub(super) struct Layout<'a> {
    pub shards: &'a [Shard],
    pub nodes: &'a [Node],
    pub replicas: usize,
    /// Whether stuck nodes may be given shards.
    pub is_last_resort: bool,
    pub layers: Vec<Range<usize>>,
    layer_of: Vec<usize>,
    /// For each node, the first node on its host and the first in its zone.
    domains: Vec<(usize, usize)>,
    /// Whether all nodes are preemptible, on one host, and in one zone.
    all_alike: (bool, bool, bool),
    /// Each node's fair part of the work. Their mean is 1.
    pub weights: Vec<f64>,
    /// For each shard, the nodes that have it loaded.
    loaded: Vec<Vec<usize>>,
    pub holders: Vec<Vec<usize>>,
    pub placed: Vec<BTreeSet<usize>>,
    pub planned_bytes: Vec<u64>,
    /// For each node, the planned bytes and those that it still holds from earlier plans. A copy
    /// needs its room before the one that it replaces is dropped.
    occupied_bytes: Vec<u64>,
    /// For each shard, the work of one copy, in bytes of weights that meet a token each second.
    pub work: Vec<f64>,
    /// The work on each node, by layer and then by node.
    layer_work: Vec<Vec<f64>>,
    total_work: Vec<f64>,
}

/// Returns each node's fair part of the work: in proportion to speed, except for nodes too small
/// for their part of `bytes`.
fn weights(nodes: &[Node], mut bytes: f64) -> Vec<f64> {
    let ceiling = |node: &Node| node.memory_bytes as f64 / node.speed;
    let mut by_ceiling: Vec<&Node> = nodes.iter().collect();
    by_ceiling.sort_by(|a, b| ceiling(a).total_cmp(&ceiling(b)));
    let (mut speed, mut level) = (nodes.iter().map(|node| node.speed).sum::<f64>(), 0.0);
    for node in by_ceiling {
        level = bytes / speed;
        if level <= ceiling(node) {
            break;
        }
        (bytes, speed) = (bytes - node.memory_bytes as f64, speed - node.speed);
    }
    let share = |node: &Node| (level * node.speed).min(node.memory_bytes as f64).max(1.0);
    let mean = nodes.iter().map(share).sum::<f64>() / nodes.len() as f64;
    nodes.iter().map(|node| share(node) / mean).collect()
}

impl<'a> Layout<'a> {
    pub fn of_last_plan(shards: &'a [Shard], nodes: &'a [Node], replicas: usize) -> Self {
        let (mut layers, mut layer_of) = (Vec::new(), Vec::new());
        for layer in shards.chunk_by(|a, b| a.id.same_layer(&b.id)) {
            layers.push(layer_of.len()..layer_of.len() + layer.len());
            layer_of.resize(layer_of.len() + layer.len(), layers.len() - 1);
        }
        let first_with = |node: &Node, name: fn(&Node) -> &str| {
            nodes.iter().take_while(|other| name(other) != name(node)).count()
        };
        let domains = |node| (first_with(node, |n| &n.host), first_with(node, |n| &n.zone));
        let bytes: u64 = shards.iter().map(|shard| shard.bytes).sum();
        let mut layout = Self {
            domains: nodes.iter().map(domains).collect(),
            all_alike: (
                nodes.iter().all(|node| node.preemptible),
                nodes.iter().all(|node| node.host == nodes[0].host),
                nodes.iter().all(|node| node.zone == nodes[0].zone),
            ),
            weights: weights(nodes, bytes as f64 * replicas as f64),
            loaded: vec![Vec::new(); shards.len()],
            holders: vec![Vec::new(); shards.len()],
            placed: vec![BTreeSet::new(); nodes.len()],
            planned_bytes: vec![0; nodes.len()],
            occupied_bytes: vec![0; nodes.len()],
            work: vec![0.0; shards.len()],
            layer_work: vec![vec![0.0; nodes.len()]; layers.len()],
            total_work: vec![0.0; nodes.len()],
            shards,
            nodes,
            replicas,
            is_last_resort: false,
            layers,
            layer_of,
        };
        let index_of = |id| shards.binary_search_by_key(id, |shard| shard.id).ok();
        for (node, Node { planned, held, memory_bytes, .. }) in nodes.iter().enumerate() {
            for shard in held.iter().filter_map(index_of) {
                layout.loaded[shard].push(node);
                layout.occupied_bytes[node] += shards[shard].bytes;
            }
            for shard in planned.iter().filter_map(index_of) {
                let has_room = layout.planned_bytes[node] + shards[shard].bytes <= *memory_bytes;
                if has_room && layout.may_take(shard, node) {
                    layout.add(shard, node);
                }
            }
        }
        layout
    }

    pub fn into_sets(self) -> Vec<ShardSet> {
        let ids = |placed: &BTreeSet<usize>| placed.iter().map(|&s| self.shards[s].id).collect();
        self.placed.iter().map(ids).collect()
    }

    pub fn is_loaded(&self, shard: usize, node: usize) -> bool {
        self.loaded[shard].contains(&node)
    }

    /// Returns whether no node has loaded the shard, and this one has it on its disk. The copy then
    /// stays, since any other node would need the checkpoint.
    pub fn is_only_cached_on(&self, shard: usize, node: usize) -> bool {
        self.loaded[shard].is_empty() && self.nodes[node].cached.contains(&self.shards[shard].id)
    }

    fn count_work(&mut self, shard: usize, node: usize, work: f64) {
        self.layer_work[self.layer_of[shard]][node] += work;
        self.total_work[node] += work;
    }

    pub fn add(&mut self, shard: usize, node: usize) {
        self.holders[shard].push(node);
        self.placed[node].insert(shard);
        self.planned_bytes[node] += self.shards[shard].bytes;
        if !self.is_loaded(shard, node) {
            self.occupied_bytes[node] += self.shards[shard].bytes;
        }
        self.count_work(shard, node, self.work[shard]);
    }

    pub fn remove(&mut self, shard: usize, node: usize) {
        self.holders[shard].retain(|&holder| holder != node);
        self.placed[node].remove(&shard);
        self.planned_bytes[node] -= self.shards[shard].bytes;
        if !self.is_loaded(shard, node) {
            self.occupied_bytes[node] -= self.shards[shard].bytes;
        }
        self.count_work(shard, node, -self.work[shard]);
    }

    /// Removes a copy that the node can drop at once, so that its room counts as free.
    pub fn evict(&mut self, shard: usize, node: usize) {
        self.loaded[shard].retain(|&holder| holder != node);
        self.remove(shard, node);
    }

    pub fn relocate(&mut self, shard: usize, from: usize, to: usize) {
        self.remove(shard, from);
        self.add(shard, to);
    }

    /// Takes the shard's traffic to be shared equally by so many copies.
    pub fn share_among(&mut self, shard: usize, copies: usize) {
        let Shard { bytes, tokens_per_second, .. } = self.shards[shard];
        let work = bytes as f64 * tokens_per_second / copies.max(1) as f64;
        for node in self.holders[shard].clone() {
            self.count_work(shard, node, work - self.work[shard]);
        }
        self.work[shard] = work;
    }

    /// Returns the bytes that the node would have to free to take the shard.
    pub fn lacks_bytes(&self, shard: usize, node: usize) -> u64 {
        let used = match self.is_loaded(shard, node) {
            true => self.planned_bytes[node],
            false => self.occupied_bytes[node],
        };
        (used + self.shards[shard].bytes).saturating_sub(self.nodes[node].memory_bytes)
    }

    /// Returns whether the node may take the shard, if it has the memory.
    pub fn may_take(&self, shard: usize, node: usize) -> bool {
        let loads =
            !self.nodes[node].is_stuck || self.is_last_resort || self.is_loaded(shard, node);
        loads && !self.holders[shard].contains(&node)
    }

    pub fn fits(&self, shard: usize, node: usize) -> bool {
        self.may_take(shard, node) && self.lacks_bytes(shard, node) == 0
    }

    /// Returns the exposure of a copy on `node`, beside all the shard's copies but that on `moved`.
    pub fn exposure(&self, shard: usize, node: usize, moved: Option<usize>) -> Exposure {
        let (mut preemptible, mut hosts, mut zones) = (self.nodes[node].preemptible, 0, 0);
        for &other in self.holders[shard].iter().filter(|&&holder| Some(holder) != moved) {
            preemptible &= self.nodes[other].preemptible;
            hosts += usize::from(self.domains[other].0 == self.domains[node].0);
            zones += usize::from(self.domains[other].1 == self.domains[node].1);
        }
        Exposure { preemptible, hosts, zones }
    }

    /// Returns the least exposure that a copy of the shard can have, where all nodes are alike in
    /// some way.
    pub fn least_exposure(&self, shard: usize) -> Exposure {
        let others = self.holders[shard].len() - 1;
        let (preemptible, one_host, one_zone) = self.all_alike;
        Exposure {
            preemptible,
            hosts: others * usize::from(one_host),
            zones: others * usize::from(one_zone),
        }
    }

    pub fn may_move(&self, shard: usize, from: usize, to: usize) -> bool {
        self.fits(shard, to)
            && !self.is_only_cached_on(shard, from)
            && self.exposure(shard, to, Some(from)) <= self.exposure(shard, from, Some(from))
    }

    /// Returns the node's time for the layer if it had `more` work.
    pub fn time(&self, layer: usize, node: usize, more: f64) -> f64 {
        (self.layer_work[layer][node] + more) / self.weights[node]
    }

    pub fn total_time(&self, node: usize, more: f64) -> f64 {
        (self.total_work[node] + more) / self.weights[node]
    }

    /// Returns a node's time for the layer, were it perfectly balanced.
    pub fn ideal_time(&self, layer: usize) -> f64 {
        self.layer_work[layer].iter().sum::<f64>() / self.nodes.len() as f64
    }

    /// Orders the places of a copy, best first: the safest, then by the rise in the sum of squared
    /// times, in its layer and in all.
    pub fn cost(&self, shard: usize, node: usize, moved: Option<usize>) -> (Exposure, f32, f32) {
        let half = self.work[shard] / if moved == Some(node) { -2.0 } else { 2.0 };
        // The times are rounded, so that the errors of sums do not break ties.
        let times = [self.time(self.layer_of[shard], node, half), self.total_time(node, half)];
        (self.exposure(shard, node, moved), times[0] as f32, times[1] as f32)
    }

    /// Returns the best node for a new copy of the shard, or for the copy that is on `moved`.
    pub fn best_node(&self, shard: usize, moved: Option<usize>) -> Option<usize> {
        let candidates = (0..self.nodes.len()).filter(|&node| self.fits(shard, node));
        least(candidates.map(|node| (self.cost(shard, node, moved), node)))
    }

    /// Returns the layer's copies, as pairs of shard and node.
    pub fn copies_in(&self, layer: usize) -> impl Iterator<Item = (usize, usize)> {
        let copies = |shard: usize| self.holders[shard].iter().map(move |&node| (shard, node));
        self.layers[layer].clone().flat_map(copies)
    }
}

/// Returns the first item with the least key.
pub(super) fn least<K: PartialOrd, T>(items: impl Iterator<Item = (K, T)>) -> Option<T> {
    items.reduce(|best, next| if next.0 < best.0 { next } else { best }).map(|(_, item)| item)
}
