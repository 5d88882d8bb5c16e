use proptest::prelude::*;

use super::*;

const SHARD_BYTES: u64 = 10;

fn model(layers: usize, experts: usize) -> BTreeMap<ShardId, u64> {
    (0..layers * experts).map(|i| (ShardId::new(i / experts, i % experts), SHARD_BYTES)).collect()
}

fn roomy(count: usize) -> Vec<Node> {
    vec![Node { memory_bytes: u64::MAX, ..Node::default() }; count]
}

fn settle(nodes: &mut [Node], plan: Vec<ShardSet>) {
    for (node, shards) in nodes.iter_mut().zip(plan) {
        (node.planned, node.held) = (shards.clone(), shards);
    }
}

fn copies<'a>(sets: impl IntoIterator<Item = &'a ShardSet>, id: &ShardId) -> usize {
    sets.into_iter().filter(|set| set.contains(id)).count()
}

fn spread(counts: impl Iterator<Item = usize> + Clone) -> usize {
    counts.clone().max().unwrap() - counts.min().unwrap()
}

proptest! {
    #[test]
    fn every_layer_is_even_as_nodes_come_and_go(
        layers in 1..6_usize, experts in 1..20_usize, replicas in 1..4_usize,
        counts in prop::collection::vec(1..9_usize, 1..4),
    ) {
        let (shards, mut nodes) = (model(layers, experts), Vec::new());
        for count in counts {
            nodes.resize(count, roomy(1).remove(0));
            let result = plan(&shards, &nodes, replicas);
            prop_assert!(shards.keys().all(|id| copies(&result, id) == replicas.min(count)));
            for layer in 0..layers as u16 {
                let held = result.iter().map(|set| set.iter().filter(|id| id.layer == layer).count());
                prop_assert!(spread(held) <= 1);
            }
            prop_assert!(spread(result.iter().map(|set| set.len())) <= 1);
            settle(&mut nodes, result.clone());
            prop_assert_eq!(plan(&shards, &nodes, replicas), result);
        }
    }

    #[test]
    fn memory_is_respected_and_first_copies_come_first(
        rooms in prop::collection::vec(0..40_u64, 1..6), replicas in 1..4_usize, lost in 0..2_usize,
    ) {
        let shards = model(4, 8);
        let node = |room: &u64| Node { memory_bytes: room * SHARD_BYTES + 3, ..Node::default() };
        let mut nodes: Vec<_> = rooms.iter().map(node).collect();
        let first = plan(&shards, &nodes, replicas);
        settle(&mut nodes, first);
        nodes.drain(..lost);

        // Nodes follow `wanted` one shard at a time, as far as their memory allows.
        let covered = |nodes: &[Node]| shards.keys().filter(|id| copies(nodes.iter().map(|n| &n.held), id) > 0).count();
        for _ in 0..100 {
            let before = covered(&nodes);
            let result = plan(&shards, &nodes, replicas);
            let wanted = wanted(&shards, &nodes, &result);
            for ((node, planned), wanted) in nodes.iter_mut().zip(result).zip(wanted) {
                prop_assert!(planned.len() as u64 * SHARD_BYTES <= node.memory_bytes);
                node.planned = planned;
                node.held.retain(|id| wanted.contains(id));
                let next = wanted.difference(&node.held).next().copied();
                if (node.held.len() as u64 + 1) * SHARD_BYTES <= node.memory_bytes {
                    node.held.extend(next);
                }
            }
            prop_assert!(covered(&nodes) >= before, "a move lost a last copy");
        }
        prop_assert_eq!(covered(&nodes) as u64, rooms[lost..].iter().sum::<u64>().min(32));
    }
}

#[test]
fn a_new_node_moves_only_its_own_share() {
    let (shards, mut nodes) = (model(24, 32), roomy(3));
    let before = plan(&shards, &nodes, 2);
    settle(&mut nodes, before.clone());
    nodes.extend(roomy(1));
    let after = plan(&shards, &nodes, 2);
    assert_eq!(after[3].len(), 24 * 32 * 2 / 4);
    let loaded_by_others: usize =
        before.iter().zip(&after).map(|(b, a)| a.difference(b).count()).sum();
    assert_eq!(loaded_by_others, 0);
}

#[test]
fn an_old_copy_stays_until_its_replacement_is_loaded() {
    let (shards, mut nodes) = (model(1, 4), roomy(1));
    let alone = plan(&shards, &nodes, 1);
    settle(&mut nodes, alone);
    nodes.extend(roomy(1));
    let result = plan(&shards, &nodes, 1);
    assert_eq!(wanted(&shards, &nodes, &result)[0].len(), 4);
    nodes[1].held = result[1].clone();
    assert_eq!(wanted(&shards, &nodes, &result), result);
}

#[test]
fn replicas_avoid_a_shared_host_or_zone() {
    let places = [
        [("a", ""), ("a", ""), ("b", ""), ("b", "")],
        [("a", "x"), ("b", "x"), ("c", "y"), ("d", "y")],
    ];
    for places in places {
        let nodes = places.map(|(host, zone)| Node {
            host: host.into(),
            zone: zone.into(),
            ..roomy(1).remove(0)
        });
        let shards = model(3, 8);
        let result = plan(&shards, &nodes, 2);
        assert!(shards.keys().all(|id| copies(&result[..2], id) == 1));
        assert!(result.iter().all(|set| set.len() == 12));
    }
}

#[test]
fn shards_of_unequal_size_are_evened_by_bytes() {
    let mut shards = model(1, 5);
    shards.insert(ShardId::new(0, 2), 4 * SHARD_BYTES);
    let result = plan(&shards, &roomy(2), 1);
    assert_eq!(result.iter().map(|set| set.len()).collect::<Vec<_>>(), [1, 4]);
}

#[test]
fn a_set_is_stored_by_layer() {
    let set: ShardSet =
        [(0, 1), (0, 5), (2, 0)].map(|(l, e)| ShardId::new(l, e)).into_iter().collect();
    let stored = r#"[{"track":0,"layer":0,"experts":[1,5]},{"track":0,"layer":2,"experts":[0]}]"#;
    assert_eq!(serde_json::to_string(&set).unwrap(), stored);
    assert_eq!(serde_json::from_str::<ShardSet>(stored).unwrap(), set);
}
