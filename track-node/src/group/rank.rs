//! Which rank a track node takes, and when it should take another.

use anyhow::{Result, bail};
use tokio::time::sleep;
use trackyard_cluster::{LEASE, Member, Node, PeerTable, Peers, Role, State, View};
use trackyard_engine::GroupRank;

/// Returns links to the other track nodes, if groups or their pages may need them.
pub(crate) fn track_peers(node: &Node, nodes: usize) -> Peers {
    Peers::new(node, if nodes > 1 || node.privacy.shares_caches() { &[Role::Track] } else { &[] })
}

/// Returns the track nodes that could be in a group with this one, oldest first.
fn candidates<'a>(node: &Node, view: &'a View, peers: &PeerTable) -> Vec<&'a Member> {
    let model = node.member.borrow().model.clone();
    let counts = |member: &&Member| {
        let usable = member.state != State::Draining && !peers.unreachable.contains_key(&member.id);
        // A node that has not read the model record yet will read the same.
        member.role == Role::Track && usable && (member.model == model || member.model.is_empty())
    };
    view.members.iter().filter(counts).collect()
}

fn holders(ranks: &[Option<usize>], rank: usize) -> usize {
    ranks.iter().filter(|held| **held == Some(rank)).count()
}

/// Returns a rank that the groups lack, if there are nodes enough to complete one more with it.
fn vacancy(ranks: &[Option<usize>], nodes: usize) -> Option<usize> {
    let rarest = (0..nodes).min_by_key(|&rank| holders(ranks, rank))?;
    (holders(ranks, rarest) < ranks.len() / nodes).then_some(rarest)
}

/// Nodes choose oldest first. The rest wait as spares, which can replace a node of any rank.
fn choose(ranks: &[Option<usize>], own: usize, nodes: usize) -> Option<usize> {
    vacancy(ranks, nodes).filter(|_| ranks.iter().position(Option::is_none) == Some(own))
}

pub(crate) async fn take_rank(node: &Node, nodes: usize) -> Result<usize> {
    let (mut cluster, mut peers) = (node.cluster.clone(), track_peers(node, nodes));
    loop {
        let view = cluster.view();
        let model = node.member.borrow().model.clone();
        if let Some(other) = view.model.as_ref().filter(|record| record.identity() != model) {
            bail!("the cluster now serves {other}");
        }
        let members = candidates(node, &view, &peers.table());
        let ranks: Vec<_> = members.iter().map(|member| member.rank).collect();
        let chosen = match members.iter().position(|member| member.id == node.id) {
            _ if nodes == 1 => Some(0),
            own => own.and_then(|own| choose(&ranks, own, nodes)),
        };
        // A spare has done all that it can, and a rolling update must not wait for more.
        node.readiness.set_started(chosen.is_none() && view.member(&node.id).is_some());
        if let Some(rank) = chosen {
            node.member.send_modify(|member| member.rank = Some(rank));
            return Ok(rank);
        }
        node.readiness.wait_for(format!("a place in a group of {nodes} track nodes"));
        tokio::select! { () = cluster.changed() => {}, () = peers.changed() => {} }
    }
}

/// Returns whether this is the youngest idle node of a rank with too many, while another rank has a
/// vacancy that no spare fills.
fn is_surplus(node: &Node, own: GroupRank, peers: &Peers) -> bool {
    let view = node.cluster.peek();
    let members = candidates(node, &view, &peers.peek());
    let ranks: Vec<_> = members.iter().map(|member| member.rank).collect();
    let is_idle = |member: &Member| members.iter().all(|lead| !lead.group.contains(&member.id));
    let youngest = members.iter().rfind(|member| member.rank == Some(own.rank) && is_idle(member));
    view.outage.is_none()
        && !ranks.contains(&None)
        && vacancy(&ranks, own.nodes).is_some()
        && holders(&ranks, own.rank) > ranks.len() / own.nodes
        && youngest.is_some_and(|member| member.id == node.id)
}

/// Completes once this node has been surplus for a lease. It waits that long, since a replacement
/// that is on its way spares this node a second loading.
pub(crate) async fn until_surplus(node: &Node, own: GroupRank, peers: &Peers) {
    const LOOKS: u32 = 5;
    let mut in_a_row = 0;
    while in_a_row < LOOKS {
        sleep(LEASE / LOOKS).await;
        in_a_row = if is_surplus(node, own, peers) { in_a_row + 1 } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled(mut ranks: Vec<Option<usize>>, nodes: usize) -> Vec<Option<usize>> {
        while let Some((own, rank)) =
            (0..ranks.len()).find_map(|own| Some((own, choose(&ranks, own, nodes)?)))
        {
            ranks[own] = Some(rank);
        }
        ranks
    }

    #[test]
    fn nodes_make_whole_groups_and_spares_fill_gaps() {
        assert_eq!(settled(vec![None; 2], 3), [None, None]);
        assert_eq!(settled(vec![None; 5], 2), [Some(0), Some(1), Some(0), Some(1), None]);
        assert_eq!(settled(vec![Some(0), Some(2), None], 3), [Some(0), Some(2), Some(1)]);
        assert_eq!(settled(vec![Some(1), Some(1), None], 2), [Some(1), Some(1), Some(0)]);
    }
}
