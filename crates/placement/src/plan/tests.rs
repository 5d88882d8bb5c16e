//! Tests the planner's balance, safety and cost of moving.

use proptest::{prop_assert, prop_assert_eq, proptest};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::ShardId;

const BYTES: u64 = 10;

fn model(layers: usize, experts: usize, rate: impl Fn(usize) -> f64) -> Vec<Shard> {
    let id = |index| ShardId::new(index / experts, index % experts);
    (0..layers * experts)
        .map(|i| Shard { id: id(i), bytes: BYTES, tokens_per_second: rate(i) })
        .collect()
}

fn idle(layers: usize, experts: usize) -> Vec<Shard> {
    model(layers, experts, |_| 1e-3)
}

/// Returns a model in which the hottest expert of a layer has three times the mean.
fn busy(order: usize, scale: f64) -> Vec<Shard> {
    model(6, 32, |i| scale * (0.3 + 2.7 * ((i * order + i / 32) % 32) as f64 / 31.0).powi(2) / 3.0)
}

fn roomy(count: usize) -> Vec<Node> {
    vec![Node::with_memory(1 << 40); count]
}

/// Plans, and lets the nodes load the plan. Returns the copies made.
fn step(shards: &[Shard], nodes: &mut [Node], replicas: usize, move_share: f64) -> usize {
    let result = plan(shards, nodes, Policy { replicas, move_share });
    let copied = nodes.iter_mut().zip(result).map(|(node, shards)| {
        let copied = shards.difference(&node.held).count();
        (node.planned, node.held) = (shards.clone(), shards);
        copied
    });
    copied.sum()
}

fn settle(shards: &[Shard], nodes: &mut [Node], replicas: usize) -> usize {
    let steps = (0..50).map(|_| step(shards, nodes, replicas, 0.1));
    let copied = steps.take_while(|&copied| copied > 0).sum();
    assert_eq!(step(shards, nodes, replicas, 0.1), 0);
    copied
}

fn copies(nodes: &[Node], shard: &Shard) -> usize {
    nodes.iter().filter(|node| node.held.contains(&shard.id)).count()
}

fn counts(nodes: &[Node]) -> Vec<usize> {
    nodes.iter().map(|node| node.held.len()).collect()
}

/// Returns the mean node's tokens over the busiest node's, in the worst layer.
fn balance(shards: &[Shard], nodes: &[Node]) -> f64 {
    let of_layer = |layer: &[Shard]| {
        let tokens = nodes.iter().map(|node| {
            let held = layer.iter().filter(|shard| node.held.contains(&shard.id));
            held.map(|shard| shard.tokens_per_second / copies(nodes, shard) as f64).sum::<f64>()
        });
        tokens.clone().sum::<f64>() / nodes.len() as f64 / tokens.fold(0.0, f64::max)
    };
    shards.chunk_by(|a, b| a.id.same_layer(&b.id)).map(of_layer).fold(1.0, f64::min)
}

#[test]
fn without_traffic_layers_are_even_as_nodes_come_and_go() {
    let mut random = SmallRng::seed_from_u64(0);
    for _ in 0..2000 {
        let [layers, experts, replicas] = [6, 20, 4].map(|end| random.random_range(1..end));
        let (shards, mut nodes) = (idle(layers, experts), Vec::new());
        for count in [(); 3].map(|()| random.random_range(1..9)) {
            nodes.resize(count, roomy(1).remove(0));
            settle(&shards, &mut nodes, replicas);
            let replicas = replicas.min(count);
            assert!(shards.iter().all(|shard| copies(&nodes, shard) == replicas));
            let (case, fair) =
                ((layers, experts, replicas, counts(&nodes)), (experts * replicas).div_ceil(count));
            for node in &nodes {
                let held = Vec::from_iter(node.held.iter());
                assert!(
                    held.chunk_by(|a, b| a.same_layer(b))
                        .all(|layer| layer.len() <= fair + 1 + fair / 10),
                    "{case:?}"
                );
                assert!(held.len() + 1 >= 9 * shards.len() * replicas / count / 10, "{case:?}");
            }
        }
    }
}

proptest! {
    #[test]
    fn memory_is_respected_and_first_copies_come_first(
        rooms in proptest::collection::vec(0..240_u64, 1..6), replicas in 1..4_usize, lost in 0..2_usize,
    ) {
        let shards = busy(5, 100.0);
        let mut nodes: Vec<_> = rooms.iter().map(|room| Node::with_memory(room * BYTES + 3)).collect();
        settle(&shards, &mut nodes, replicas);
        nodes.drain(..lost);
        settle(&shards, &mut nodes, replicas);
        prop_assert!(nodes.iter().all(|node| node.held.len() as u64 * BYTES <= node.memory_bytes));
        let covered = shards.iter().filter(|shard| copies(&nodes, shard) > 0).count();
        prop_assert_eq!(covered as u64, rooms[lost..].iter().sum::<u64>().min(192));
    }
}

#[test]
fn a_new_node_moves_only_its_own_share() {
    let (shards, mut nodes) = (idle(24, 32), roomy(3));
    settle(&shards, &mut nodes, 2);
    nodes.extend(roomy(1));
    assert_eq!(settle(&shards, &mut nodes, 2), 384);
    assert_eq!(counts(&nodes), [384; 4]);
}

#[test]
fn placement_follows_the_traffic_within_its_budget() {
    let mut nodes = roomy(8);
    settle(&idle(6, 32), &mut nodes, 1);
    for order in [5, 13] {
        let shards = busy(order, 100.0);
        assert!(balance(&shards, &nodes) < 0.8);
        let allowed = counts(&nodes).iter().sum::<usize>() / 20;
        assert!((1..=allowed + 2).contains(&step(&shards, &mut nodes, 1, 0.05)));
        settle(&shards, &mut nodes, 1);
        assert!(balance(&shards, &nodes) > 0.92, "{}", balance(&shards, &nodes));
        let is_hot = |shard: &&Shard| shard.tokens_per_second > 250.0;
        assert!(shards.iter().filter(is_hot).all(|shard| copies(&nodes, shard) > 1));
        assert!(counts(&nodes).iter().sum::<usize>() <= 6 * 40);
    }
}

#[test]
fn a_trickle_of_traffic_or_a_slight_change_pays_for_no_move() {
    let mut nodes = roomy(4);
    settle(&idle(6, 32), &mut nodes, 1);
    assert_eq!(settle(&busy(5, 0.5), &mut nodes, 1), 0);
    let mut shards = busy(5, 100.0);
    assert!(settle(&shards, &mut nodes, 1) > 20);
    shards.iter_mut().step_by(3).for_each(|shard| shard.tokens_per_second *= 1.002);
    assert!(settle(&shards, &mut nodes, 1) <= 2);
}

#[test]
fn shares_follow_speed_as_far_as_memory_allows() {
    let (shards, mut nodes) = (idle(10, 12), roomy(3));
    settle(&shards, &mut nodes, 1);
    nodes[0].speed = 4.0;
    settle(&shards, &mut nodes, 1);
    assert_eq!(counts(&nodes), [80, 20, 20]);
    nodes[0].memory_bytes = 20 * BYTES;
    settle(&shards, &mut nodes, 1);
    assert_eq!(counts(&nodes), [20, 50, 50]);
}

#[test]
fn replicas_avoid_a_shared_host_or_zone() {
    let places = [
        [("a", ""), ("a", ""), ("b", ""), ("b", "")],
        [("a", "x"), ("b", "x"), ("c", "y"), ("d", "y")],
    ];
    for places in places {
        let node = |(host, zone): (&str, &str)| Node {
            host: host.into(),
            zone: zone.into(),
            ..roomy(1).remove(0)
        };
        let (shards, mut nodes) = (idle(3, 8), places.map(node));
        settle(&shards, &mut nodes[..2], 2);
        settle(&shards, &mut nodes, 2);
        assert!(shards.iter().all(|shard| copies(&nodes[..2], shard) == 1));
        assert_eq!(counts(&nodes), [12; 4]);
    }
}

#[test]
fn one_copy_stays_off_preemptible_nodes_where_memory_allows() {
    for replicas in [1, 2] {
        let shards = busy(5, 100.0);
        let mut nodes = [
            vec![Node { preemptible: true, ..roomy(1).remove(0) }; 3],
            vec![Node::with_memory(96 * BYTES); 4],
        ]
        .concat();
        let anchored =
            |nodes: &[Node]| shards.iter().filter(|s| copies(&nodes[3..], s) > 0).count();
        for (count, expected) in [(3, 0), (4, 96), (7, 192), (5, 192)] {
            settle(&shards, &mut nodes[..count], replicas);
            assert_eq!(anchored(&nodes[..count]), expected);
            assert!(nodes[..count].iter().all(|node| !node.held.is_empty()));
        }
    }
}

#[test]
fn shards_of_unequal_size_are_evened_by_bytes() {
    let (mut shards, mut nodes) = (idle(1, 5), roomy(2));
    shards[2].bytes = 4 * BYTES;
    settle(&shards, &mut nodes, 1);
    assert_eq!(counts(&nodes), [1, 4]);
}

#[test]
fn a_set_is_stored_by_layer() {
    let set: ShardSet =
        [(0, 1), (0, 5), (2, 0)].map(|(l, e)| ShardId::new(l, e)).into_iter().collect();
    let stored = r#"[{"track":0,"layer":0,"experts":[1,5]},{"track":0,"layer":2,"experts":[0]}]"#;
    assert_eq!(serde_json::to_string(&set).unwrap(), stored);
    assert_eq!(serde_json::from_str::<ShardSet>(stored).unwrap(), set);
}
