//! The router: the API's way into the cluster, the elected placement controller, and the live page.
//!
//! [`run`] starts the role for a [`Served`] model. It gives `trackyard-api` a backend, and adds the
//! routes for the cluster's [`Status`], its adapters and private mode.
//!
//! - `admission.rs` holds requests while `coverage.rs` finds the model incomplete.
//! - `tracks.rs` starts each generation on a track group. `choice.rs` decides which, with the
//!   cached prefixes from `affinity.rs` and the speeds from `speeds.rs`.
//! - `running.rs` reads a generation's events, and takes it off a lost or slow group.
//! - `controller.rs` runs the controller of `trackyard-placement` on the elected router.
//!
//! Start reading at [`run`], and then at `tracks.rs` for a request's path.

mod adapters;
mod admission;
mod affinity;
mod balancer;
mod choice;
mod controller;
mod coverage;
mod diagnosis;
mod monitor;
mod options;
mod page;
mod probing;
mod relay;
mod running;
mod served;
mod speeds;
mod status;
mod survival;
mod tracks;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use trackyard_api::{ApiConfig, RequestMetrics, TextModel};
use trackyard_cluster::{ModelRecord, Node, Peers, Role, State};
pub use trackyard_placement::ShardId;
use trackyard_service::{HttpListener, serve_http};

use self::adapters::AdapterCatalog;
pub use self::adapters::{AdapterOptions, check_adapter_name};
use self::admission::Admission;
use self::balancer::Balancer;
use self::coverage::Coverage;
pub use self::diagnosis::THIS_ROUTER;
use self::monitor::Monitor;
pub use self::options::Options;
pub use self::served::{Served, TextFiles};
pub use self::status::{NodeStatus, Status};
pub use self::survival::Survives;

/// How long clients get to read their errors, after the drain limit.
const LAST_ERRORS_LIMIT: Duration = Duration::from_secs(1);

/// Runs until the node is told to stop and has drained.
pub async fn run(
    node: Node,
    listener: HttpListener,
    served: Served,
    api: ApiConfig,
    text: TextModel,
    mut adapters: AdapterOptions,
    options: Options,
) -> Result<()> {
    node.member.send_modify(|member| member.model = served.record.identity());
    let (served, peers) = (Arc::new(served), Peers::new(&node, &[Role::Track, Role::Expert]));
    let admission = Arc::new(Admission::new(&node, &options));
    let catalog =
        Arc::new(AdapterCatalog::new(node.cluster.clone(), peers.clone(), served.clone()));
    let backend = Arc::new(tracks::Tracks::new(
        catalog.clone(),
        &served,
        text.spellings(),
        admission.clone(),
        Balancer::new(&node.metrics)?,
    ));
    let initial = std::mem::take(&mut adapters.initial);
    let admin = adapters::admin::routes(catalog.clone(), adapters, &api.names);
    let requests =
        Arc::new(RequestMetrics::new(&node.metrics, &api.names.own, options.vllm_metrics)?);
    let monitor = Monitor::new(&node, peers.clone(), served.clone(), requests.clone())?;
    let protected = status::routes(&node, peers.clone(), served.clone(), &api.names.own)
        .merge(monitor.routes())
        .merge(diagnosis::routes(&node, peers.clone()))
        .merge(relay::routes(backend.clone(), &served, &api.names, node.privacy));
    let routes = trackyard_api::routes(api, text, backend.clone(), requests, protected, admin)
        .merge(trackyard_service::routes(node.readiness.clone(), node.metrics.registry().clone()))
        .merge(page::routes());
    let http = serve_http(listener, routes, node.shutdown.clone());

    let coordinate = async {
        node.cluster
            .clone()
            .publish_model(&served.record, options.replace_model, &node.readiness)
            .await?;
        catalog.add_all(&initial).await?;
        node.member.send_modify(|member| member.state = State::Serving);
        node.readiness.set_started(true);
        let coverage = report_coverage(&node, peers.clone(), &served, &admission, options.replicas);
        tokio::select! {
            result = keep_published(&node, &served.record, &catalog) => result,
            result = coverage => result,
            never = probing::keep_rating(backend.clone(), node.privacy) => match never {},
            Err(error) = monitor.run() => Err(error),
            Err(error) = controller::run(&node, peers.clone(), &served, &options) => Err(error),
        }
    };
    let drain = async {
        let _ = node.drain("its requests to finish", std::future::pending::<()>()).await;
        backend.stop.cancel();
        tokio::time::sleep(LAST_ERRORS_LIMIT).await;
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

/// Puts the records back if etcd loses them.
async fn keep_published(node: &Node, record: &ModelRecord, catalog: &AdapterCatalog) -> Result<()> {
    let mut cluster = node.cluster.clone();
    // The router's readiness does not depend on etcd once it serves.
    let aside = trackyard_service::Readiness::new("the model record");
    loop {
        cluster.publish_model(record, false, &aside).await?;
        catalog.keep_published().await;
        cluster.changed().await;
    }
}

async fn report_coverage(
    node: &Node,
    mut peers: Peers,
    served: &Served,
    admission: &Admission,
    wanted: usize,
) -> Result<()> {
    let replicas = node.metrics.gauge("min_replicas", "The fewest live copies of any shard")?;
    let tracks = node.metrics.gauge("tracks", "Track groups that take requests")?;
    let missing = node.metrics.gauge("shards_missing", "Shards without a live copy")?;
    let few = node.metrics.gauge("shards_under_replicated", "Shards with fewer than --replicas")?;
    node.metrics.gauge("shards", "Shards in the model")?.set(served.shards.len() as i64);
    let bytes = node.metrics.gauge("wanted_shard_bytes", "Memory for --replicas copies of each")?;
    bytes.set(served.shards.values().sum::<u64>().saturating_mul(wanted as u64) as i64);
    loop {
        let coverage = Coverage::of(&peers.table(), served);
        replicas.set(coverage.min_replicas as i64);
        tracks.set(coverage.tracks as i64);
        missing.set(coverage.shards_below(1) as i64);
        few.set(coverage.shards_below(wanted) as i64);
        admission.note(&coverage);
        if !node.shutdown.is_cancelled() {
            node.readiness.set(coverage.missing);
        }
        peers.changed().await;
    }
}
