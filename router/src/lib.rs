//! The router: the API's way into the cluster, and the elected placement controller.

mod controller;
mod coverage;
mod status;
mod tracks;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use tokio::net::TcpListener;
use trackyard_api::{ApiConfig, TextModel};
use trackyard_cluster::{ModelRecord, Node, Peers, Role, State};
pub use trackyard_placement::ShardId;
use trackyard_service::{DRAIN_LIMIT, serve_http};

use self::coverage::Coverage;
pub use self::status::{NodeStatus, Status};

/// What the router needs to know of the model.
pub struct Served {
    pub record: ModelRecord,
    /// Every shard, with its bytes.
    pub shards: BTreeMap<ShardId, u64>,
    pub context_tokens: usize,
}

pub struct Options {
    pub api: ApiConfig,
    pub replicas: usize,
    /// Publishes the model even where the cluster serves another.
    pub replace_model: bool,
}

/// Runs until the node is told to stop and has drained.
pub async fn run(
    node: Node,
    listener: TcpListener,
    served: Served,
    text: TextModel,
    options: Options,
) -> Result<()> {
    node.member.send_modify(|member| member.model = served.record.identity());
    let (served, peers) = (Arc::new(served), Peers::new(&node, &[Role::Track, Role::Expert]));
    let backend = Arc::new(tracks::Tracks::new(&node, peers.clone(), &served));
    let status = status::routes(&node, peers.clone(), served.clone(), &options.api.model_name);
    let registry = node.metrics.registry();
    let routes = trackyard_api::routes(options.api, text, backend, registry, status)?
        .merge(trackyard_service::routes(node.readiness.clone(), registry.clone()));
    let http = serve_http(listener, routes, node.shutdown.clone());

    let coordinate = async {
        node.cluster
            .clone()
            .publish_model(&served.record, options.replace_model, &node.readiness)
            .await?;
        node.member.send_modify(|member| member.state = State::Serving);
        tokio::select! {
            result = keep_model_published(&node, &served.record) => result,
            result = report_coverage(&node, peers.clone(), &served) => result,
            never = controller::run(&node, peers.clone(), &served.shards, options.replicas) => match never {},
        }
    };
    let drain = async {
        node.draining().await;
        tokio::time::sleep(DRAIN_LIMIT).await;
    };
    node.run(async {
        tokio::select! {
            () = http => Ok(()),
            result = coordinate => result,
            () = drain => Ok(()),
        }
    })
    .await
}

/// Puts the record back if etcd loses it.
async fn keep_model_published(node: &Node, record: &ModelRecord) -> Result<()> {
    let mut cluster = node.cluster.clone();
    // The router's readiness does not depend on etcd once it serves.
    let aside = trackyard_service::Readiness::new("the model record");
    loop {
        cluster.publish_model(record, false, &aside).await?;
        cluster.changed().await;
    }
}

async fn report_coverage(node: &Node, mut peers: Peers, served: &Served) -> Result<()> {
    let replicas = node.metrics.gauge("min_replicas", "The fewest live copies of any shard")?;
    let tracks = node.metrics.gauge("tracks", "Track groups that take requests")?;
    loop {
        let coverage = Coverage::of(&peers.table(), served);
        replicas.set(coverage.min_replicas as i64);
        tracks.set(coverage.tracks as i64);
        if !node.shutdown.is_cancelled() {
            node.readiness.set(coverage.missing);
        }
        peers.changed().await;
    }
}
