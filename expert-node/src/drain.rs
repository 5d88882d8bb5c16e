//! When a node that was told to stop may go, and what it takes along.

use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};
use trackyard_cluster::{Member, Node, Peers, Role, State, View};
use trackyard_placement::ShardId;

use crate::activity::Activity;

const LOOK_PAUSE: Duration = Duration::from_millis(50);
/// How long the node stays once no other node's loading advances.
const STALL_LIMIT: Duration = Duration::from_secs(25);
/// Lost shards beyond these are only counted.
const NAMED_SHARDS: usize = 8;

/// Returns the other expert nodes that stay. A link has a node's latest record even while etcd is
/// away.
fn successors(node: &Node, view: &View, peers: &Peers) -> Vec<Member> {
    let table = peers.peek();
    let unlinked = view.members.iter().filter(|member| {
        !table.live.contains_key(&member.id) && !table.unreachable.contains_key(&member.id)
    });
    let all = table.live.values().map(|peer| &peer.member).chain(unlinked);
    let stays =
        |m: &&Member| m.role == Role::Expert && m.state != State::Draining && m.id != node.id;
    all.filter(stays).cloned().collect()
}

fn last_copies(own: &Member, others: &[Member]) -> Vec<ShardId> {
    let is_last = |id: &ShardId| others.iter().all(|other| !other.shards.contains(id));
    own.shards.iter().copied().filter(is_last).collect()
}

/// Returns whether the cluster outlives this node. Without another expert node or a router, the
/// whole cluster is stopping or has nothing to lose.
fn cluster_goes_on(view: &View, others: &[Member]) -> bool {
    !others.is_empty() && view.members.iter().any(|member| member.role == Role::Router)
}

/// Returns whether this node's shards are, or are about to be, on their way to other nodes.
fn is_awaited(own: &Member, view: &View, others: &[Member]) -> bool {
    if !cluster_goes_on(view, others) {
        return false;
    }
    let has_last_copies = || !last_copies(own, others).is_empty();
    // Nothing moves without etcd, so only last copies are worth waiting for its return.
    let Some(assignment) = view.placement.nodes.get(&own.id).filter(|_| view.outage.is_none())
    else {
        return has_last_copies();
    };
    if others.iter().any(|other| !view.placement.nodes.contains_key(&other.id)) && has_last_copies()
    {
        return true;
    }
    let mut plans = others.iter().filter_map(|other| view.placement.nodes.get(&other.id));
    !assignment.planned.is_empty()
        || plans.any(|other| !other.planned.is_disjoint(&assignment.kept))
}

/// Waits for other nodes to take the shards. Returns false if the hand-over has stalled. Last
/// copies that have nowhere to go are served for as long as tracks use them, within the same limit.
async fn hand_over(node: &Node, activity: &Activity, peers: &Peers) -> bool {
    let start = Instant::now();
    loop {
        let (own, view) = (node.member.borrow().clone(), node.cluster.peek());
        if activity.is_idle() && !is_awaited(&own, &view, &successors(node, &view, peers)) {
            return true;
        }
        if node.loading.has_stalled(start, STALL_LIMIT) {
            tracing::warn!(
                "{} stops, since no node has loaded anything for {STALL_LIMIT:?}",
                node.id
            );
            return false;
        }
        sleep(LOOK_PAUSE).await;
    }
}

fn named(shards: &[ShardId]) -> String {
    let mut names: Vec<_> = shards.iter().take(NAMED_SHARDS).map(ShardId::to_string).collect();
    let rest = shards.len().saturating_sub(NAMED_SHARDS);
    names.extend((rest > 0).then(|| format!("and {rest} more")));
    names.join(", ")
}

/// Completes once the node has been told to stop and may go. Fails if last copies go with it.
pub(crate) async fn run(node: &Node, activity: &Activity) -> Result<()> {
    node.shutdown.cancelled().await;
    let peers = Peers::new(node, &[Role::Expert]);
    let ended =
        node.drain("other nodes to take its shards", hand_over(node, activity, &peers)).await;
    let view = node.cluster.peek();
    let others = successors(node, &view, &peers);
    let lost = last_copies(&node.member.borrow(), &others);
    let cause = match ended {
        _ if lost.is_empty() => return Ok(()),
        Ok(true) if !cluster_goes_on(&view, &others) => return Ok(()),
        Ok(true) => "no other node has room for them".into(),
        Ok(false) => format!("no other node has loaded anything for {STALL_LIMIT:?}"),
        Err(limit) => format!("--drain-limit has run out after {limit:?}"),
    };
    bail!(
        "{} stops with the last copies of {} shards, since {cause}: {}",
        node.id,
        lost.len(),
        named(&lost)
    )
}
