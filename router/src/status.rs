//! `GET /v1/cluster`

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::routing::get;
use axum::{Json, Router};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use trackyard_cluster::{Member, Node, PeerTable, Peers, Role, State, View};
use trackyard_wire::control::{Load, within};

use crate::Served;
use crate::coverage::Coverage;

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
    pub controller: Option<String>,
    /// Whether answers may depend on the node that computes them.
    pub allow_mixed_numerics: bool,
    /// Track nodes in a group.
    pub tracks: usize,
    pub total_shards: usize,
    /// The fewest live copies of any shard.
    pub min_replicas: usize,
    pub nodes: Vec<NodeStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct NodeStatus {
    pub id: String,
    pub role: Role,
    pub state: State,
    /// Why the node is not in use.
    pub problem: Option<String>,
    pub address: String,
    pub http_address: String,
    pub host: String,
    pub zone: String,
    pub device: String,
    pub numerics: String,
    /// A track node's place in its group.
    pub rank: Option<usize>,
    /// The lead of that group, while it is complete.
    pub lead: Option<String>,
    /// How many it holds.
    pub shards: usize,
    pub shard_bytes: u64,
    /// Tokens that a track has run, or pairs of token and expert on an expert node.
    pub tokens: u64,
    pub sequences: u64,
}

async fn node_status(
    member: Member,
    view: &View,
    peers: &PeerTable,
    served: &Served,
) -> NodeStatus {
    let load = match peers.live.get(&member.id) {
        Some(peer) => peer.control.load(within(LOAD_LIMIT)).await.map_err(|e| e.to_string()),
        None => peers.unreachable.get(&member.id).cloned().map_or(Ok(Load::default()), Err),
    };
    let silence = load.as_ref().err().map(|cause| format!("unreachable: {cause}"));
    let Load { tokens, sequences } = load.unwrap_or_default();
    NodeStatus {
        problem: view.refusal(&member).map(|reason| format!("refused: {reason}")).or(silence),
        shards: member.shards.len(),
        shard_bytes: member.shards.iter().filter_map(|id| served.shards.get(id)).sum(),
        lead: peers
            .leads()
            .map(|p| &p.member)
            .find(|lead| lead.group.contains(&member.id))
            .map(|lead| lead.id.clone()),
        rank: member.rank,
        id: member.id,
        role: member.role,
        state: member.state,
        address: member.address,
        http_address: member.http_address,
        host: member.host,
        zone: member.zone,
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
        members.into_values().map(|m| node_status(m, &view, &peers, &served)).collect();
    let waiting_for = node.readiness.waiting_for();
    Json(Status {
        model,
        revision: served.record.pin.clone(),
        weights: served.record.weights.clone(),
        ready: waiting_for.is_none(),
        waiting_for,
        etcd_outage: view.outage.clone(),
        controller: view.controller.clone().map(|(id, _)| id),
        allow_mixed_numerics: served.record.allow_mixed_numerics,
        tracks: served.record.tracks,
        total_shards: served.shards.len(),
        min_replicas: Coverage::of(&peers, &served).min_replicas,
        nodes: join_all(nodes).await,
    })
}

pub(crate) fn routes(node: &Node, peers: Peers, served: Arc<Served>, model: &str) -> Router {
    let (node, model) = (node.clone(), model.to_owned());
    Router::new().route("/v1/cluster", get(move || status(node, peers, served, model)))
}
