//! The planner at DeepSeek-V3's size, with a skewed load: `cargo bench -p trackyard-placement`.

use std::time::Instant;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use trackyard_placement::{Node, Policy, Shard, ShardId, plan};

const LAYERS: usize = 58;
const EXPERTS: usize = 256;
const NODES: usize = 256;

fn node(index: usize) -> Node {
    let (host, zone) = (format!("host-{}", index / 2), format!("zone-{}", index / 2 % 3));
    Node { host, zone, ..Node::with_memory(16 << 30) }
}

/// Returns the seconds that the slowest plan took, and the copies made until nothing moves.
fn settle(shards: &[Shard], nodes: &mut [Node], replicas: usize) -> (f64, usize) {
    let (mut seconds, mut copied) = (0.0, 0);
    loop {
        let (start, before) = (Instant::now(), copied);
        let result = plan(shards, nodes, Policy { replicas, move_share: 0.1 });
        seconds = start.elapsed().as_secs_f64().max(seconds);
        for (node, shards) in nodes.iter_mut().zip(result) {
            copied += shards.difference(&node.held).count();
            (node.planned, node.held) = (shards.clone(), shards);
        }
        if copied == before {
            return (seconds, copied);
        }
    }
}

fn main() {
    let mut random = SmallRng::seed_from_u64(0);
    // The hottest expert has about three times the mean.
    let shard = |index| Shard {
        id: ShardId::new(index / EXPERTS, index % EXPERTS),
        bytes: 46_792_704,
        tokens_per_second: 30.0 + 270.0 * random.random::<f64>().powi(3),
    };
    let shards: Vec<_> = (0..LAYERS * EXPERTS).map(shard).collect();
    println!(
        "| Replicas | Slowest plan, s | Node {}: of a fair share of bytes | Of work | Bytes moved |",
        NODES + 1
    );
    println!("| --- | --- | --- | --- | --- |");
    for replicas in [1, 2, 3] {
        let mut nodes: Vec<_> = (0..NODES).map(node).collect();
        let (first, _) = settle(&shards, &mut nodes, replicas);
        nodes.push(node(NODES));
        let (second, copied) = settle(&shards, &mut nodes, replicas);
        let copies = nodes.iter().map(|node| node.held.len()).sum::<usize>() as f64;
        let share = 100.0 * nodes[NODES].held.len() as f64 * nodes.len() as f64 / copies;
        let work = |shard: &Shard| {
            let copies = nodes.iter().filter(|node| node.held.contains(&shard.id)).count();
            shard.tokens_per_second / copies as f64
        };
        let own: f64 = shards.iter().filter(|s| nodes[NODES].held.contains(&s.id)).map(work).sum();
        let all: f64 = shards.iter().map(|shard| shard.tokens_per_second).sum();
        let work = 100.0 * own * nodes.len() as f64 / all;
        let moved = 100.0 * copied as f64 / copies;
        println!(
            "| {replicas} | {:.2} | {share:.0}% | {work:.0}% | {moved:.2}% |",
            first.max(second)
        );
    }
}
