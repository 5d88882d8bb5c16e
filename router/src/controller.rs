//! The elected router plans the placement and writes it to the cluster.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use trackyard_cluster::{Assignment, LEASE, Member, Node, Peers, Placement, Role, View};
use trackyard_placement::{self as placement, ShardId};

/// Lets nodes that start together be planned together, and bounds the rate of plans.
const SETTLE: Duration = Duration::from_millis(100);

/// Decides, without I/O and with the time given to it.
struct Controller<'a> {
    shards: &'a BTreeMap<ShardId, u64>,
    replicas: usize,
    /// Placed nodes that do not answer, and since when.
    silent: BTreeMap<String, Instant>,
}

impl Controller<'_> {
    /// `None` while a placed node has been silent for less than a lease: it may only be etcd or
    /// this router that was away.
    fn decide(&mut self, current: &Placement, live: &[&Member], now: Instant) -> Option<Placement> {
        let absent = current.nodes.keys().filter(|id| live.iter().all(|member| member.id != **id));
        let since = |id: &String| (id.clone(), self.silent.get(id).copied().unwrap_or(now));
        self.silent = absent.map(since).collect();
        if self.silent.values().any(|&since| now < since + LEASE) {
            return None;
        }

        let nodes = live.iter().map(|member| placement::Node {
            host: member.host.clone(),
            zone: member.zone.clone(),
            memory_bytes: member.memory_bytes,
            planned: current.nodes.get(&member.id).map_or(&member.shards, |a| &a.planned).clone(),
            held: member.shards.clone(),
        });
        let nodes: Vec<_> = nodes.collect();
        let plan = placement::plan(self.shards, &nodes, self.replicas);
        let wanted = placement::wanted(self.shards, &nodes, &plan);
        let assignments =
            plan.into_iter().zip(wanted).map(|(planned, wanted)| Assignment { planned, wanted });
        Some(Placement {
            nodes: live.iter().map(|member| member.id.clone()).zip(assignments).collect(),
        })
    }
}

pub(crate) async fn run(
    node: &Node,
    mut peers: Peers,
    shards: &BTreeMap<ShardId, u64>,
    replicas: usize,
) -> Infallible {
    let mut cluster = node.cluster.clone();
    let mut controller = Controller { shards, replicas, silent: BTreeMap::new() };
    loop {
        let (view, table) = (cluster.view(), peers.table());
        let live: Vec<_> = table.with_role(Role::Expert).map(|peer| &peer.member).collect();
        let result = act(node, &mut controller, &view, &live).await;
        if let Err(cause) = &result {
            tracing::debug!("the controller cannot write: {cause}");
        }
        if result.is_ok() && controller.silent.is_empty() {
            tokio::select! { () = cluster.changed() => {}, () = peers.changed() => {} }
        }
        tokio::time::sleep(SETTLE).await;
    }
}

async fn act(
    node: &Node,
    controller: &mut Controller<'_>,
    view: &View,
    live: &[&Member],
) -> anyhow::Result<()> {
    let leadership = match view.outage {
        None => node.cluster.campaign(view, &node.id).await?,
        Some(_) => None,
    };
    let Some(leadership) = leadership else {
        controller.silent.clear();
        return Ok(());
    };
    match controller.decide(&view.placement, live, Instant::now()) {
        Some(next) if next != view.placement => {
            node.cluster.write_placement(&next, leadership).await
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use trackyard_cluster::State;

    use super::*;

    fn expert(id: &str) -> Member {
        let (address, http_address, host, zone, device, numerics, model, shards) =
            Default::default();
        let (id, role, state) = (id.into(), Role::Expert, State::Serving);
        let (memory_bytes, context_tokens, rank, group) = (100, 0, None, Vec::new());
        Member {
            id,
            role,
            state,
            address,
            http_address,
            host,
            zone,
            device,
            numerics,
            model,
            memory_bytes,
            rank,
            group,
            context_tokens,
            shards,
        }
    }

    fn planned(placement: &Placement) -> Vec<usize> {
        placement.nodes.values().map(|assignment| assignment.planned.len()).collect()
    }

    #[test]
    fn a_silent_node_keeps_its_shards_for_one_lease() {
        let shards = (0..4).map(|expert| (ShardId::new(0, expert), 1)).collect();
        let mut controller = Controller { shards: &shards, replicas: 1, silent: BTreeMap::new() };
        let (a, b, start) = (expert("a"), expert("b"), Instant::now());
        let both = controller.decide(&Placement::default(), &[&a, &b], start).unwrap();
        assert_eq!(planned(&both), [2, 2]);

        assert_eq!(controller.decide(&both, &[&a], start), None);
        assert_eq!(controller.decide(&both, &[&a, &b], start + LEASE / 2), Some(both.clone()));
        assert_eq!(controller.decide(&both, &[&a], start + LEASE), None);
        assert_eq!(planned(&controller.decide(&both, &[&a], start + 2 * LEASE).unwrap()), [4]);
    }

    #[test]
    fn a_lost_placement_is_rebuilt_from_what_nodes_hold() {
        let shards = (0..2).map(|expert| (ShardId::new(0, expert), 1)).collect();
        let mut controller = Controller { shards: &shards, replicas: 1, silent: BTreeMap::new() };
        let (mut a, mut b) = (expert("a"), expert("b"));
        a.shards.insert(ShardId::new(0, 1));
        b.shards.insert(ShardId::new(0, 0));
        let rebuilt = controller.decide(&Placement::default(), &[&a, &b], Instant::now()).unwrap();
        assert_eq!(
            (&rebuilt.nodes["a"].wanted, &rebuilt.nodes["b"].wanted),
            (&a.shards, &b.shards)
        );
    }
}
