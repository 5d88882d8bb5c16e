//! Which node should hold which shard.
//!
//! A token waits at each layer for the slowest node, so every layer is balanced by itself. A plan
//! starts from the last one, and makes repairs first and then the moves that pay for themselves.

mod balance;
mod input;
mod layout;
mod repair;
#[cfg(test)]
mod tests;

pub use self::input::{Node, Policy, Shard};
use self::layout::Layout;
use crate::ShardSet;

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
