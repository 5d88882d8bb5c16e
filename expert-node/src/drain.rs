//! When a node that was told to stop may go.

use std::time::Duration;

use trackyard_cluster::{Member, Node, Role, State, View};

use crate::activity::Activity;

const LOOK_PAUSE: Duration = Duration::from_millis(50);

/// Whether its shards are, or are about to be, on their way to other nodes.
fn is_awaited(own: &Member, view: &View) -> bool {
    let stays =
        |m: &&Member| m.role == Role::Expert && m.state != State::Draining && m.id != own.id;
    let others: Vec<_> = view.members.iter().filter(stays).collect();
    if others.is_empty() || view.members.iter().all(|member| member.role != Role::Router) {
        return false;
    }
    // Nothing moves without etcd, so only last copies are worth waiting for its return.
    let is_last = |id| others.iter().all(|other| !other.shards.contains(id));
    let Some(assignment) = view.placement.nodes.get(&own.id).filter(|_| view.outage.is_none())
    else {
        return own.shards.iter().any(is_last);
    };
    let mut plans = others.iter().filter_map(|other| view.placement.nodes.get(&other.id));
    !assignment.planned.is_empty()
        || plans.any(|other| !other.planned.is_disjoint(&assignment.kept))
}

/// Last copies that have nowhere to go are served for as long as tracks use them.
pub(crate) async fn hand_over(node: &Node, activity: &Activity) {
    while !activity.is_idle() || is_awaited(&node.member.borrow(), &node.cluster.peek()) {
        tokio::time::sleep(LOOK_PAUSE).await;
    }
}
