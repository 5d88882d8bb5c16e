//! `trackyard serve`: runs a whole cluster in one process, without etcd.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use tokio_util::sync::CancellationToken;
use trackyard_cluster::{Cluster, Node, NodeOptions, Role};
use trackyard_engine::ExpertsAt;
use trackyard_model::Fetch;
use trackyard_service::shutdown_signal;
use trackyard_wire::Credentials;

use super::membership::DEFAULT_DRAIN_LIMIT;
use super::options::seconds;
use super::{expert, track};
use crate::flags;
use crate::front_end::FrontEnd;
use crate::memory::AdapterSizes;
use crate::private::attest;

pub async fn serve(flags: flags::Serve) -> Result<()> {
    serve_until(flags, |_| Ok(shutdown_signal()?)).await
}

/// Serves until a token is cancelled. `on_start` is called with the API's address once the model's
/// files have been fetched, and returns that token.
pub async fn serve_until(
    flags: flags::Serve,
    on_start: impl FnOnce(SocketAddr) -> Result<CancellationToken>,
) -> Result<()> {
    let privacy = flags.attestation.mode.privacy();
    let attested = flags.attestation.enter(Some(&flags.scheduling), None)?;
    let machine = flags.compute.open_machine(flags.expert_device)?;
    let vllm_metrics = flags.api.vllm_metrics;
    let adapters = flags.api.adapter.clone();
    let (front_end, checkpoint) =
        FrontEnd::new(flags.api, privacy, attested.as_ref().map(|it| &it.policy)).await?;
    let compute = flags.compute;
    let spec = &checkpoint.spec;
    machine.check_weights_fit(spec)?;
    let track_nodes = front_end.served.record.tracks;
    let expert_nodes = usize::from(flags.expert_nodes);
    let adapters = AdapterSizes::read(&adapters, &checkpoint.source, spec, track_nodes).await?;
    let mut track_options = flags.scheduling.track_options(&compute, machine.memory_bytes, privacy);
    let expert_options =
        machine.divide(spec, &adapters, track_nodes, expert_nodes, &mut track_options.engine)?;
    // This downloads the weights once, and finds a damaged file before any node starts.
    checkpoint.weights(Fetch::WholeFiles).await?;

    let address = front_end.listener.local_addr()?;
    // The router drains first, while the compute nodes still serve its requests.
    let stop_router = on_start(address)?;
    let stop_compute = CancellationToken::new();
    let cluster = Cluster::in_memory();
    let credentials = Credentials::generate()?;
    let registry = Default::default();
    let http_port = address.port();
    let new_node = |role, shutdown: &CancellationToken| {
        let mut options = NodeOptions {
            registry: Clone::clone(&registry),
            http_port,
            privacy,
            shard_series: compute.shard_series,
            drain_limit: Some(DEFAULT_DRAIN_LIMIT),
            ..NodeOptions::new(role, credentials.clone(), shutdown.clone())
        };
        let private = attest(attested.as_ref().filter(|_| role != Role::Router), &mut options)?;
        anyhow::Ok((Node::new(cluster.clone(), options)?, private))
    };
    let expert_device = flags.expert_device.unwrap_or(compute.device);
    // The nodes of one role work while those of the other role wait, so each role divides all
    // threads among its nodes.
    let open = |name, count: usize| {
        compute.open_named(name, compute.threads().div_ceil(count.try_into()?))
    };
    let (mut experts, mut tracks) = (Vec::new(), Vec::new());
    for _ in 0..expert_nodes {
        let (node, _) = new_node(Role::Expert, &stop_compute)?;
        let device = open(expert_device, expert_nodes)?;
        let options = trackyard_expert_node::Options {
            manifest: attested.as_ref().map(|attested| attested.manifest.clone()),
            ..expert_options.clone()
        };
        experts.push(expert::run_node(node, device, options));
    }
    for _ in 0..track_nodes {
        let experts = match expert_nodes {
            0 if machine.experts.is_some() => open(expert_device, track_nodes)?.into_experts(),
            0 => ExpertsAt::Track,
            _ => ExpertsAt::Nodes,
        };
        let (node, private) = new_node(Role::Track, &stop_compute)?;
        let device = open(compute.device, track_nodes)?;
        let options = trackyard_track_node::Options { private, ..track_options.clone() };
        tracks.push(track::run_node(node, device, experts, options));
    }
    // `machine` kept the GPU's context alive until the nodes had opened their own devices.
    drop(machine);
    let router = async {
        let _stop_on_exit = stop_compute.clone().drop_guard();
        // Nodes that share a process and its memory gain nothing from replicas or rebalancing.
        let options = trackyard_router::Options {
            replicas: 1,
            rebalance: None,
            repair_wait: seconds(flags.scheduling.expert_wait),
            start_wait: Duration::ZERO,
            vllm_metrics,
            replace_model: false,
        };
        front_end.run(new_node(Role::Router, &stop_router)?.0, options).await
    };
    tokio::try_join!(router, try_join_all(tracks), try_join_all(experts)).map(drop)
}
