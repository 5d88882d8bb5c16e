//! `GET /v1/cluster`, which describes the cluster and each of its nodes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::routing::get;
use axum::{Json, Router};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use trackyard_cluster::{EtcdSpace, Member, Node, PeerTable, Peers, Role, State, View};
use trackyard_service::resident_bytes;
use trackyard_wire::control::{Load, within};

use crate::coverage::Coverage;
use crate::{Served, Survives};

const LOAD_LIMIT: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub model: String,
    /// The hub commit, or the folder's fingerprint.
    pub revision: String,
    pub weights: String,
    pub ready: bool,
    pub waiting_for: Option<String>,
    /// Why etcd does not answer, while that is so.
    pub etcd_outage: Option<String>,
    /// How full etcd is, while it answers.
    pub etcd_space: Option<EtcdSpace>,
    /// A warning that etcd is full or nearly so, with what to do about it.
    pub etcd_warning: Option<String>,
    pub controller: Option<String>,
    /// Whether answers may depend on the node that computes them.
    pub allow_mixed_numerics: bool,
    /// The number of track nodes in a group.
    pub tracks: usize,
    pub total_shards: usize,
    /// The fewest live copies of any shard.
    pub min_replicas: usize,
    /// The memory that the expert nodes lack to hold one copy of the model.
    pub missing_memory_bytes: u64,
    /// The number of copies that are planned and not loaded yet.
    pub pending_copies: usize,
    pub survives: Survives,
    pub nodes: Vec<NodeStatus>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NodeStatus {
    pub id: String,
    pub role: Role,
    pub state: State,
    /// The node's host name, which in Kubernetes is the pod's name.
    pub name: String,
    pub release: String,
    /// The version of the protocol that this router speaks with the node.
    pub wire_version: Option<u16>,
    /// Why the node is not in use, or not in full.
    pub problem: Option<String>,
    pub address: String,
    pub http_address: String,
    pub host: String,
    pub zone: String,
    pub preemptible: bool,
    pub device: String,
    pub numerics: String,
    /// A track node's rank in its group.
    pub rank: Option<usize>,
    /// The lead of that group, while it is complete.
    pub lead: Option<String>,
    /// The number of shards that the node holds.
    pub shards: usize,
    pub shard_bytes: u64,
    /// The memory that an expert node may use for shards, or a track for all that it holds.
    pub memory_bytes: u64,
    /// The resident memory of the node's process, or 0 if it does not say.
    #[serde(default)]
    pub resident_bytes: u64,
    /// An expert node's speed, as a multiple of the median node's.
    pub speed: Option<f64>,
    /// Tokens that a track has run, or pairs of token and expert on an expert node.
    pub tokens: u64,
    pub sequences: u64,
}

async fn node_status(
    member: Member,
    own_id: &str,
    view: &View,
    peers: &PeerTable,
    served: &Served,
) -> NodeStatus {
    let load = match peers.live.get(&member.id) {
        Some(peer) => peer.control.load(within(LOAD_LIMIT)).await.map_err(|e| e.to_string()),
        None if member.id == own_id => {
            Ok(Load { resident_bytes: resident_bytes(), ..Load::default() })
        }
        None => peers.unreachable.get(&member.id).cloned().map_or(Ok(Load::default()), Err),
    };
    let silence = load.as_ref().err().map(|cause| format!("unreachable: {cause}"));
    let condition = if member.role == Role::Expert { "short of shards" } else { "out of use" };
    let trouble = member.trouble.as_ref().map(|cause| format!("{condition}: {cause}"));
    let is_late = peers.with_role(Role::Track).any(|it| it.member.late_nodes.contains(&member.id));
    let lateness = is_late.then(|| "slow: its replies are late, so tracks avoid it".into());
    let Load { tokens, sequences, resident_bytes, .. } = load.unwrap_or_default();
    NodeStatus {
        problem: view
            .refusal(&member)
            .map(|reason| format!("refused: {reason}"))
            .or(silence)
            .or(trouble)
            .or(lateness),
        speed: view.placement.nodes.get(&member.id).map(|assignment| assignment.speed),
        shards: member.shards.len(),
        shard_bytes: member.shards.iter().filter_map(|id| served.shards.get(id)).sum(),
        lead: peers
            .leads()
            .map(|p| &p.member)
            .find(|lead| lead.group.contains(&member.id))
            .map(|lead| lead.id.clone()),
        rank: member.rank,
        wire_version: peers.live.get(&member.id).and_then(|peer| peer.link.version()),
        name: member.name,
        release: member.release,
        memory_bytes: member.memory_bytes,
        resident_bytes,
        id: member.id,
        role: member.role,
        state: member.state,
        address: member.address,
        http_address: member.http_address,
        host: member.host,
        zone: member.zone,
        preemptible: member.preemptible,
        device: member.device,
        numerics: member.numerics,
        tokens,
        sequences,
    }
}

async fn status(node: Node, peers: Peers, served: Arc<Served>, model: String) -> Json<Status> {
    let (view, peers) = (node.cluster.peek(), peers.peek());
    let members = view.members.iter().chain(peers.live.values().map(|peer| &peer.member));
    let members: BTreeMap<_, _> = members.map(|m| ((m.role, &m.id), m.clone())).collect();
    let nodes: Vec<_> =
        members.into_values().map(|m| node_status(m, &node.id, &view, &peers, &served)).collect();
    let (waiting_for, coverage) = (node.readiness.waiting_for(), Coverage::of(&peers, &served));
    let pending = peers.live.iter().filter_map(|(id, peer)| {
        Some(view.placement.nodes.get(id)?.planned.difference(&peer.member.shards).count())
    });
    let etcd_space = node.cluster.etcd_space();
    let etcd_warning = etcd_space.and_then(|space| space.warning());
    Json(Status {
        model,
        revision: served.record.pin.clone(),
        weights: served.record.weights.clone(),
        ready: waiting_for.is_none(),
        waiting_for,
        etcd_outage: view.outage.clone(),
        etcd_space,
        etcd_warning: etcd_warning.map(|warning| format!("{warning}; {}", EtcdSpace::REMEDY)),
        controller: view.controller.clone().map(|(id, _)| id),
        allow_mixed_numerics: served.record.allow_mixed_numerics,
        tracks: served.record.tracks,
        total_shards: served.shards.len(),
        min_replicas: coverage.min_replicas,
        missing_memory_bytes: coverage.missing_memory_bytes,
        pending_copies: pending.sum(),
        survives: Survives::of(&view, &peers, &served),
        nodes: join_all(nodes).await,
    })
}

pub(crate) fn routes(node: &Node, peers: Peers, served: Arc<Served>, model: &str) -> Router {
    let (node, model) = (node.clone(), model.to_owned());
    Router::new().route("/v1/cluster", get(move || status(node, peers, served, model)))
}
