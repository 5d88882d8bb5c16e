//! Which expert nodes this track reaches, and what they hold.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use trackyard_cluster::{Cluster, Member, Node, Peer, PeerTable, Peers, Role, State};
use trackyard_placement::{Holder, Placement, Replicas};

pub(crate) struct Directory {
    /// In the order of `replicas`.
    pub peers: Vec<Arc<Peer>>,
    pub replicas: Replicas,
    /// Whether they all run on the CPUs that this track runs on.
    pub shares_processors: bool,
    cpu_host: Option<String>,
    sources: (Peers, Cluster),
    /// What the two above were made from.
    seen: (Arc<PeerTable>, Arc<Placement>),
    member: watch::Sender<Member>,
    _publisher: AbortOnDropHandle<()>,
}

/// The controller drops no old copy until every track reaches the new one.
async fn publish_links(node: Node, mut peers: Peers) {
    loop {
        let links = Some(peers.table().live.keys().cloned().collect());
        node.member
            .send_if_modified(|member| std::mem::replace(&mut member.links, links) != member.links);
        peers.changed().await;
    }
}

fn cpu_host(member: &Member) -> Option<String> {
    member.device.starts_with("cpu").then(|| member.host.clone())
}

impl Directory {
    pub fn new(node: &Node) -> Self {
        let table = Peers::new(node, &[Role::Expert]);
        let _publisher =
            AbortOnDropHandle::new(tokio::spawn(publish_links(node.clone(), table.clone())));
        let (peers, replicas, seen) = Default::default();
        let (cpu_host, sources) = (cpu_host(&node.member.borrow()), (table, node.cluster.clone()));
        let shares_processors = cpu_host.is_some();
        Self {
            peers,
            replicas,
            shares_processors,
            cpu_host,
            sources,
            seen,
            member: node.member.clone(),
            _publisher,
        }
    }

    /// Tells the controller, which gives their shards further copies.
    pub fn report_late(&self, nodes: BTreeSet<String>) {
        self.member.send_modify(|member| member.late_nodes = nodes);
    }

    /// Whether anything has changed.
    pub fn refresh(&mut self) -> bool {
        let (table, placement) = (self.sources.0.peek(), self.sources.1.peek().placement.clone());
        if Arc::ptr_eq(&table, &self.seen.0) && Arc::ptr_eq(&placement, &self.seen.1) {
            return false;
        }
        self.peers = table.live.values().cloned().collect();
        self.shares_processors = self.cpu_host.is_some()
            && self.peers.iter().all(|peer| cpu_host(&peer.member) == self.cpu_host);
        let holders = self.peers.iter().map(|peer| Holder {
            id: peer.member.id.as_str().into(),
            speed: placement.speed(&peer.member.id),
            draining: peer.member.state == State::Draining,
            held: peer.member.shards.clone(),
            adapters: peer.member.adapters.clone(),
        });
        (self.replicas, self.seen) = (Replicas::new(holders.collect()), (table, placement));
        true
    }
}
