//! Tests that large records are written as small changes, and read back whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use trackyard_placement::ShardId;

use super::*;
use crate::entries::Entries;
use crate::records::tests::MEMBER;
use crate::store::{Put, Store};
use crate::{Cluster, Leadership, View, records};

struct Counting(Arc<dyn Store>, Arc<AtomicUsize>);

#[async_trait::async_trait]
impl Store for Counting {
    async fn put(&self, put: Put<'_>) -> Result<bool> {
        self.1.fetch_add(put.key.len() + put.value.as_ref().map_or(0, String::len), Relaxed);
        self.0.put(put).await
    }

    async fn leave(&self) {}
}

/// Returns a cluster with a controller, and the count of the bytes written to it.
async fn counted() -> (Cluster, Leadership, Arc<AtomicUsize>) {
    let (mut cluster, bytes) = (Cluster::in_memory(), Arc::<AtomicUsize>::default());
    cluster.campaign(&cluster.peek(), "r").await.unwrap();
    cluster.store = Arc::new(Counting(cluster.store.clone(), bytes.clone()));
    let leadership = cluster.peek().leadership_of("r").unwrap();
    (cluster, leadership, bytes)
}

fn shard(number: usize) -> ShardId {
    ShardId::new(number / 384, number % 384)
}

fn assignment(planned: ShardSet) -> Assignment {
    Assignment { planned, kept: ShardSet::default(), keeps_all: false, stamp: 1, speed: 1.0 }
}

/// Returns a placement of 25,000 shards with two replicas on 32 nodes.
fn large_placement() -> Placement {
    let node = |node: usize| assignment((node % 16..25_000).step_by(16).map(shard).collect());
    Placement { nodes: (0..32).map(|n| (format!("expert-{n:08}"), node(n))).collect() }
}

fn member() -> Member {
    records::decode(MEMBER.as_bytes()).unwrap()
}

#[tokio::test]
async fn moves_write_a_small_part_of_the_placement() {
    let ((cluster, by, bytes), mut random) = (counted().await, StdRng::seed_from_u64(1));
    let (mut placement, mut whole_bytes) = (large_placement(), 0);
    for stamp in 0..100 {
        let id = format!("expert-{:08}", random.random_range(0..34));
        let node = placement.nodes.entry(id.clone()).or_insert(assignment(ShardSet::default()));
        node.kept = node.planned.pop_first().into_iter().collect();
        node.planned.insert(shard(random.random_range(0..25_000)));
        (node.stamp, node.speed, node.keeps_all) = (stamp, 0.5, random.random());
        placement.nodes.retain(|other, _| *other != id || stamp % 10 != 9);
        let view = cluster.peek();
        assert!(cluster.write_placement(&placement, &view, by).await.unwrap());
        assert_eq!(*cluster.peek().placement, placement);
        whole_bytes += records::encode(&placement).unwrap().len();
    }
    println!("{bytes:?} bytes, against {whole_bytes}");
    assert!(bytes.load(Relaxed) < whole_bytes / 50);
}

#[tokio::test]
async fn a_node_that_loads_writes_bytes_in_proportion_to_its_shards() {
    let ((cluster, _, bytes), mut member, mut whole_bytes) = (counted().await, member(), 0);
    for number in 0..1500 {
        member.shards.insert(shard(16 * number));
        cluster.register(member.clone(), &cluster.peek()).await.unwrap();
        assert_eq!(cluster.peek().members, [member.clone()]);
        whole_bytes += records::encode(&member).unwrap().len();
    }
    println!("{bytes:?} bytes, against {whole_bytes}");
    assert!(
        bytes.swap(0, Relaxed) < 1500 * 200 && cluster.peek().position("nodes/e").changes < 400
    );
    cluster.register(member, &cluster.peek()).await.unwrap();
    assert_eq!(bytes.load(Relaxed), 0);
}

#[tokio::test]
async fn records_are_whole_while_a_member_of_the_first_release_is_there() {
    let ((cluster, by, _), mut member) = (counted().await, member());
    let mut placement = large_placement();
    let changes = || ["placement", "nodes/e"].map(|key| cluster.peek().position(key).changes);
    let mut step = async || {
        member.stamp += 1;
        cluster.register(member.clone(), &cluster.peek()).await.unwrap();
        placement.nodes.pop_first();
        assert!(cluster.write_placement(&placement, &cluster.peek(), by).await.unwrap());
        (member.clone(), placement.clone())
    };
    step().await;
    let (latest, latest_placement) = step().await;
    assert_eq!(changes(), [1, 1]);

    let old = Member { id: "old".into(), ..latest.clone() };
    cluster.put("nodes/old", &old, true, &[]).await.unwrap();
    cluster.register(latest, &cluster.peek()).await.unwrap();
    assert!(changes() == [0, 0] && *cluster.peek().placement == latest_placement);
    step().await;
    assert_eq!(changes(), [0, 0]);
}

#[test]
fn a_stored_change_applies_only_to_its_revision_and_in_its_turn() {
    // This is a change as version 1 stores it. Every later release must read this.
    const CHANGE: &str = r#"{"version":1,"shards":{"added":[{"track":0,"layer":1,"experts":[5]}],"removed":[{"track":0,"layer":1,"experts":[2]}]},"stamp":8}"#;
    let after = |key: &str| {
        let mut entries = Entries::default();
        entries.put("nodes/e", MEMBER.as_bytes(), 3, 4);
        entries.put(key, CHANGE.as_bytes(), 5, 5);
        View::read(&entries).members.pop()
    };
    let changed =
        Member { shards: [ShardId::new(1, 5)].into_iter().collect(), stamp: 8, ..member() };
    assert_eq!(after("changes/nodes/e/4-0"), Some(changed));
    assert_eq!(after("changes/nodes/e/3-0"), Some(member()));
    assert_eq!(after("changes/nodes/e/4-1"), None);
}
