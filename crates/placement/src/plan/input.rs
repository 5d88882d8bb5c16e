//! What the planner is told of the shards and the nodes.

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
    /// The shards that the node can load from its own disk.
    pub cached: ShardSet,
}

impl Node {
    pub fn with_memory(memory_bytes: u64) -> Self {
        Self {
            host: String::new(),
            zone: String::new(),
            preemptible: false,
            memory_bytes,
            speed: 1.0,
            is_stuck: false,
            planned: ShardSet::default(),
            held: ShardSet::default(),
            cached: ShardSet::default(),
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
