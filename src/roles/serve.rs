//! `trackyard serve`: runs a whole cluster in one process, which other machines may join.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use tokio_util::sync::CancellationToken;
use trackyard_cluster::{Cluster, Node, NodeOptions, Role};
use trackyard_engine::ExpertsAt;
use trackyard_model::Fetch;
use trackyard_service::shutdown_signal;
use trackyard_track_node::DraftOptions;
use trackyard_wire::Credentials;

use super::invite::draft_bytes;
use super::membership::DEFAULT_DRAIN_LIMIT;
use super::options::{PREFIX_PART, seconds};
use super::process::on_free_port;
use super::{expert, track};
use crate::devices::AnyDevice;
use crate::flags;
use crate::front_end::FrontEnd;
use crate::memory::AdapterSizes;
use crate::private::attest;

/// The defaults of a router's `--replicas` and `--rebalance`.
const REPLICAS: usize = 2;
const REBALANCE: Duration = Duration::from_secs(5);

pub async fn serve(flags: flags::Serve) -> Result<()> {
    serve_until(flags, |_| Ok(shutdown_signal()?)).await
}

/// Serves until a token is cancelled. `on_start` is called with the API's address once the model's
/// files have been fetched, and returns that token.
pub async fn serve_until(
    flags: flags::Serve,
    on_start: impl FnOnce(SocketAddr) -> Result<CancellationToken>,
) -> Result<()> {
    flags.check_invite()?;
    let privacy = flags.attestation.mode.privacy();
    let attested = flags.attestation.enter(Some(&flags.scheduling), None)?;
    let mut machine = flags.compute.open_machine(flags.expert_device)?;
    let vllm_metrics = flags.api.vllm_metrics;
    let adapters = flags.api.adapter.clone();
    let (mut front_end, checkpoint) =
        FrontEnd::new(flags.api, privacy, attested.as_ref().map(|it| &it.policy)).await?;
    let compute = flags.compute;
    let spec = &checkpoint.spec;
    if flags.expert_device.is_none() {
        machine.place_experts(&compute, spec, flags.scheduling.kv_cache)?;
    }
    let invites = flags.invite.invite.is_some();
    let track_nodes = front_end.served.record.tracks;
    let adapters = AdapterSizes::read(&adapters, &checkpoint.source, spec, track_nodes).await?;
    let mut track_options = flags.scheduling.track_options(&compute, machine.memory_bytes, privacy);
    let context = front_end.served.context_tokens;
    let engine = &mut track_options.engine;
    if machine.experts.is_none() && !invites {
        // Expert nodes on the track's own device leave nothing for a cache to gain.
        engine.expert_cache_bytes.get_or_insert(0);
    }
    if let (Some(host @ AnyDevice::Cpu(_)), None) =
        (&machine.experts, flags.scheduling.prefix_cache)
    {
        // A GPU's evicted prefixes get their part of the host memory that the experts leave.
        let experts = spec.expert_bytes(0..spec.tracks()).min(host.memory_bytes(None)?);
        engine.prefix_cache_bytes = engine.prefix_cache_bytes.saturating_sub(experts / PREFIX_PART);
    }
    let draft =
        DraftOptions { context_tokens: Some(context), ..flags.drafting.options(engine).await? };
    let expert_options: Vec<_> = if invites {
        front_end.served.record.weights_version = flags.invite.weights_version;
        let drafter = draft_bytes(&checkpoint, &draft, engine).await?;
        Vec::from_iter(
            machine.divide_for_invite(spec, &adapters, drafter, context, &compute, engine)?,
        )
    } else {
        machine.check_weights_fit(spec)?;
        let count = flags.expert_nodes.into();
        vec![machine.divide(spec, &adapters, track_nodes, count, engine)?; count]
    };
    track_options.draft = draft;
    let expert_nodes = expert_options.len();
    // This downloads the weights once, and finds a damaged file before any node starts.
    checkpoint.weights(Fetch::WholeFiles).await?;

    let address = front_end.listener.address;
    // The router drains first, while the compute nodes still serve its requests.
    let stop_router = on_start(address)?;
    let stop_compute = CancellationToken::new();
    let coordinator = flags.invite.open().await?;
    let (cluster, credentials) = match &coordinator {
        Some(it) => (it.cluster.clone(), it.credentials.clone()),
        None => (Cluster::in_memory(), Credentials::generate()?),
    };
    let (first_address, advertise) = flags.invite.node_address();
    let registry = Default::default();
    let http_port = address.port();
    let node_at = |listen, role, shutdown: &CancellationToken| {
        let mut options = NodeOptions {
            listen,
            advertise: advertise.clone(),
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
    let new_node = |role, shutdown: &CancellationToken| {
        on_free_port(first_address, |listen| node_at(listen, role, shutdown))
    };
    let expert_device = machine.expert_device;
    // The nodes of one role work while those of the other role wait, so each role divides all
    // threads among its nodes.
    let open = |name, count: usize| {
        compute.open_named(name, compute.threads().div_ceil(count.try_into()?))
    };
    let (mut experts, mut tracks) = (Vec::new(), Vec::new());
    for options in expert_options {
        // Nobody could take these nodes' shards over, so they never drain.
        let (node, _) = new_node(Role::Expert, &CancellationToken::new())?;
        let device = open(expert_device, expert_nodes)?;
        let options = trackyard_expert_node::Options {
            manifest: attested.as_ref().map(|attested| attested.manifest.clone()),
            ..options
        };
        experts.push(expert::run_node(node, device, options));
    }
    for _ in 0..track_nodes {
        let experts = match expert_nodes {
            _ if invites => ExpertsAt::Nodes,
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
        // The other nodes register meanwhile, and so are the oldest, which set the numerics classes.
        if let Some(coordinator) = &coordinator {
            coordinator.wait_for_known_machines().await;
        }
        // Nodes that share a process and its memory gain nothing from replicas or rebalancing.
        let options = trackyard_router::Options {
            replicas: if invites {
                flags.invite.replicas.map_or(REPLICAS, NonZeroUsize::get)
            } else {
                1
            },
            rebalance: invites.then_some(REBALANCE),
            repair_wait: seconds(flags.scheduling.expert_wait),
            start_wait: Duration::ZERO,
            vllm_metrics,
            replace_model: false,
        };
        front_end.run(new_node(Role::Router, &stop_router)?.0, options).await
    };
    let nodes = async {
        tokio::select! {
            result = futures::future::try_join(router, try_join_all(tracks)) => result.map(drop),
            Err(error) = try_join_all(experts) => Err(error),
        }
    };
    let Some(coordinator) = &coordinator else { return nodes.await };
    coordinator.run(nodes).await
}
