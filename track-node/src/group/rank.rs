//! Which rank a new track node takes.

use anyhow::{Result, bail};
use trackyard_cluster::{Member, Node, Role, State};

/// `ranks` are those of all track nodes, oldest first. Nodes choose in that order, and only where
/// there are enough of them to complete a group, so that a spare can replace a node of any rank.
fn choose(ranks: &[Option<usize>], own: usize, nodes: usize) -> Option<usize> {
    let is_next = ranks.iter().position(Option::is_none) == Some(own);
    let holders = |rank: usize| ranks.iter().filter(|held| **held == Some(rank)).count();
    let rarest = (0..nodes).min_by_key(|&rank| holders(rank))?;
    (is_next && holders(rarest) < ranks.len() / nodes).then_some(rarest)
}

/// A node keeps its rank for life, since it has loaded that rank's weights.
pub(crate) async fn take_rank(node: &Node, nodes: usize) -> Result<usize> {
    let (mut cluster, model) = (node.cluster.clone(), node.description().model);
    // One that has not read the model record yet will read the same.
    let is_peer = |m: &&Member| {
        m.role == Role::Track
            && m.state != State::Draining
            && (m.model == model || m.model.is_empty())
    };
    loop {
        let view = cluster.view();
        if let Some(other) = view.model.as_ref().filter(|record| record.identity() != model) {
            bail!("the cluster now serves {other}");
        }
        let peers: Vec<_> = view.members.iter().filter(is_peer).collect();
        let ranks: Vec<_> = peers.iter().map(|member| member.rank).collect();
        let chosen = match peers.iter().position(|member| member.id == node.id) {
            _ if nodes == 1 => Some(0),
            own => own.and_then(|own| choose(&ranks, own, nodes)),
        };
        if let Some(rank) = chosen {
            node.member.send_modify(|member| member.rank = Some(rank));
            return Ok(rank);
        }
        node.readiness.wait_for(format!("a place in a group of {nodes} track nodes"));
        cluster.changed().await;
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
