//! Which expert nodes this track reaches, and what they hold.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use trackyard_cluster::{Cluster, Member, Node, Peer, PeerTable, Peers, Role, State};
use trackyard_placement::{Holder, Placement, Replicas};

pub(crate) struct Directory {
    /// The live expert nodes, in the order of `replicas`.
    pub peers: Vec<Arc<Peer>>,
    pub replicas: Replicas,
    /// Whether all expert nodes run on the CPUs that this track runs on.
    pub shares_processors: bool,
    cpu_host: Option<String>,
    links: Peers,
    cluster: Cluster,
    /// `peers` and `replicas` were made from this table and this placement.
    table: Arc<PeerTable>,
    placement: Arc<Placement>,
    member: watch::Sender<Member>,
    _publisher: AbortOnDropHandle<()>,
}

/// Publishes the nodes that this track reaches. The controller drops no old copy of a shard until
/// every track reaches the new one.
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
        let links = Peers::new(node, &[Role::Expert]);
        let _publisher =
            AbortOnDropHandle::new(tokio::spawn(publish_links(node.clone(), links.clone())));
        let cpu_host = cpu_host(&node.member.borrow());
        let shares_processors = cpu_host.is_some();
        Self {
            peers: Vec::new(),
            replicas: Replicas::default(),
            shares_processors,
            cpu_host,
            links,
            cluster: node.cluster.clone(),
            table: Arc::default(),
            placement: Arc::default(),
            member: node.member.clone(),
            _publisher,
        }
    }

    /// Names the nodes that are always late to the controller, which gives their shards more
    /// copies.
    pub fn report_late(&self, nodes: BTreeSet<String>) {
        self.member.send_modify(|member| member.late_nodes = nodes);
    }

    /// Catches up with the cluster, and returns whether anything has changed.
    pub fn refresh(&mut self) -> bool {
        let (table, placement) = (self.links.peek(), self.cluster.peek().placement.clone());
        if Arc::ptr_eq(&table, &self.table) && Arc::ptr_eq(&placement, &self.placement) {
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
        self.replicas = Replicas::new(holders.collect());
        (self.table, self.placement) = (table, placement);
        true
    }
}
