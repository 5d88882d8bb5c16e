//! Which node should hold which shard.
//!
//! A token waits at each layer for the slowest node, so every layer is balanced by itself. A plan
//! starts from the last one, and makes repairs first and then the moves that pay for themselves.

mod balance;
mod layout;
mod repair;
#[cfg(test)]
mod tests;

use self::layout::Layout;
use crate::{ShardId, ShardSet};

#[derive(Clone, Copy, Debug)]
pub struct Shard {
    pub id: ShardId,
    pub bytes: u64,
    pub tokens_per_second: f64,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub host: String,
    pub zone: String,
    pub preemptible: bool,
    pub memory_bytes: u64,
    /// The node's speed, relative to the other nodes.
    pub speed: f64,
    /// Whether the node fails to load what it is given. It then gets only shards that have no other
    /// place.
    pub is_stuck: bool,
    /// The shards that the last plan gave the node.
    pub planned: ShardSet,
    /// The shards that the node has loaded.
    pub held: ShardSet,
}

impl Node {
    pub fn with_memory(memory_bytes: u64) -> Self {
        let (host, zone, planned, held) = Default::default();
        Self {
            host,
            zone,
            preemptible: false,
            memory_bytes,
            speed: 1.0,
            is_stuck: false,
            planned,
            held,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// The number of copies of every shard. Hot shards get more.
    pub replicas: usize,
    /// The share of the planned bytes that may be copied only to follow the traffic.
    pub move_share: f64,
}

/// Returns each node's shards, which fit its memory. `shards` are in order of id.
pub fn plan(shards: &[Shard], nodes: &[Node], policy: Policy) -> Vec<ShardSet> {
    if nodes.is_empty() {
        return Vec::new();
    }
    // A mixed cluster needs two replicas. The first copy avoids preemptible nodes, so they would
    // otherwise hold nothing.
    let mixed = nodes.iter().any(|node| node.preemptible != nodes[0].preemptible);
    let replicas = policy.replicas.max(1 + usize::from(mixed)).min(nodes.len());

    let mut layout = Layout::of_last_plan(shards, nodes, replicas);
    let copies = layout.copies_deserved();
    layout.repair(&copies);
    layout.give_shares();
    layout.follow_traffic(&copies, policy.move_share);
    layout.into_sets()
}
