//! Turns flags into running nodes.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use trackyard_api::{ApiConfig, TextModel};
use trackyard_cluster::{Cluster, ModelRecord, Node, NodeOptions, Role};
use trackyard_model::{Checkpoint, dealt};
use trackyard_router::{Served, ShardId};
use trackyard_service::shutdown_signal;
use trackyard_track_node::{ExpertsAt, Surplus};
use trackyard_wire::Credentials;

use crate::devices::{AnyDevice, on_device};
use crate::flags::{self, Addresses, Api, Membership, Scheduling, SyncKind};

impl Scheduling {
    pub fn options(&self, memory_bytes: u64) -> trackyard_track_node::Options {
        trackyard_track_node::Options {
            memory_bytes,
            kv_cache_bytes: self.kv_cache.map(|size| size.0),
            chunk_tokens: self.chunk_tokens.get().into(),
            max_running: self.max_running.get().into(),
            max_waiting: self.max_waiting.into(),
            nccl: false,
            expert_wait: Duration::from_secs(self.expert_wait.into()),
        }
    }
}

/// All that a router needs before it joins a cluster.
struct Front {
    listener: TcpListener,
    served: Served,
    text: TextModel,
    options: trackyard_router::Options,
}

impl Front {
    async fn new(api: Api) -> Result<(Self, Checkpoint)> {
        let listener = bind_http((api.host, api.port).into()).await?;
        let mut checkpoint =
            Checkpoint::find(&api.model, api.revision.as_deref(), api.weights).await?;
        checkpoint.spec = checkpoint.spec.for_group(api.tracks.into())?;
        let spec = &checkpoint.spec;
        let context_tokens = api.max_model_len.map_or(spec.context_tokens, NonZeroUsize::get);
        ensure!(
            context_tokens <= spec.context_tokens,
            "--max-model-len is {context_tokens}, but the model's limit is {}",
            spec.context_tokens
        );
        let text = TextModel::load(checkpoint.text_files().await?, spec.vocab_size)?;
        let record = ModelRecord {
            source: checkpoint.source.clone(),
            pin: checkpoint.pin.clone(),
            weights: api.weights.name().into(),
            activations: api.weights.encoding().name().into(),
            tracks: api.tracks.into(),
            allow_mixed_numerics: false,
        };
        let shards = spec
            .shards()
            .map(|(id, expert, mlp)| (ShardId::on_track(id.track, id.layer, expert), mlp.bytes()));
        let served = Served { record, shards: shards.collect(), context_tokens };
        let model_name = api.served_model_name.unwrap_or(api.model);
        let api = ApiConfig { model_name, api_key: api.api_key };
        let options = trackyard_router::Options { api, replicas: 1, replace_model: false };
        Ok((Self { listener, served, text, options }, checkpoint))
    }

    async fn run(self, node: Node) -> Result<()> {
        let address = self.listener.local_addr()?;
        node.member.send_modify(|member| member.http_address = address.to_string());
        tracing::info!("{} serves the API at http://{address}", node.id);
        trackyard_router::run(node, self.listener, self.served, self.text, self.options).await
    }
}

async fn bind_http(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

fn node_options(role: Role, credentials: Credentials, shutdown: CancellationToken) -> NodeOptions {
    let listen = (Ipv4Addr::LOCALHOST, 0).into();
    let (advertise, http_port, zone, registry) = Default::default();
    NodeOptions { role, listen, advertise, http_port, zone, credentials, registry, shutdown }
}

async fn join(membership: Membership, options: NodeOptions) -> Result<Node> {
    Node::new(Cluster::etcd(&membership.etcd, &membership.cluster).await?, options)
}

/// Joins as a track or expert node, with health and metrics served from the start.
async fn join_compute(
    role: Role,
    membership: Membership,
    addresses: Addresses,
    zone: Option<String>,
) -> Result<Node> {
    let credentials = Credentials::read(&membership.tls_dir)?;
    let listener = bind_http((addresses.listen.ip(), addresses.metrics_port).into()).await?;
    let http = listener.local_addr()?;
    let options = NodeOptions {
        listen: addresses.listen,
        advertise: addresses.advertise,
        http_port: http.port(),
        zone: zone.unwrap_or_default(),
        ..node_options(role, credentials, shutdown_signal()?)
    };
    let node = join(membership, options).await?;
    let routes = trackyard_service::routes(node.readiness.clone(), node.metrics.registry().clone());
    // It answers while the node drains.
    tokio::spawn(trackyard_service::serve_http(listener, routes, CancellationToken::new()));
    let quic = node.endpoint.address();
    tracing::info!("{} takes QUIC at {quic}, and has health and metrics at http://{http}", node.id);
    Ok(node)
}

async fn run_track(
    node: Node,
    device: AnyDevice,
    experts: ExpertsAt,
    options: trackyard_track_node::Options,
) -> Result<()> {
    on_device!(device, |device| trackyard_track_node::run(node, device, experts, options).await)
}

async fn run_expert(node: Node, device: AnyDevice, memory_bytes: u64) -> Result<()> {
    on_device!(device, |device| trackyard_expert_node::run(node, device, memory_bytes).await)
}

pub async fn track(flags: flags::Track) -> Result<()> {
    let (device, memory_bytes) = flags.compute.open()?;
    let nccl = flags.sync == SyncKind::Nccl;
    if nccl {
        device.check_collective()?;
    }
    let options = trackyard_track_node::Options { nccl, ..flags.scheduling.options(memory_bytes) };
    let node = join_compute(Role::Track, flags.membership, flags.addresses, None).await?;
    match run_track(node, device, ExpertsAt::Nodes, options).await {
        Err(error) if error.is::<Surplus>() => {
            tracing::info!("starting again: {error}");
            // A new process image is the one sure way to give back all memory, a GPU's too.
            let mut again = Command::new(std::env::current_exe()?);
            Err(again.args(std::env::args_os().skip(1)).exec()).context("cannot start again")
        }
        result => result,
    }
}

pub async fn expert(flags: flags::Expert) -> Result<()> {
    let (device, memory_bytes) = flags.compute.open()?;
    let node = join_compute(Role::Expert, flags.membership, flags.addresses, flags.zone).await?;
    run_expert(node, device, memory_bytes).await
}

pub async fn router(flags: flags::Router) -> Result<()> {
    let credentials = Credentials::read(&flags.membership.tls_dir)?;
    let (mut front, _) = Front::new(flags.api).await?;
    front.served.record.allow_mixed_numerics = flags.allow_mixed_numerics;
    front.options.replicas = flags.replicas.get();
    front.options.replace_model = flags.replace_model;
    // The router only makes links, to nodes anywhere, and over IPv6 where the host has it.
    let ipv6 = SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0));
    let listen =
        if UdpSocket::bind(ipv6).is_ok() { ipv6 } else { (Ipv4Addr::UNSPECIFIED, 0).into() };
    let options =
        NodeOptions { listen, ..node_options(Role::Router, credentials, shutdown_signal()?) };
    front.run(join(flags.membership, options).await?).await
}

pub async fn serve(flags: flags::Serve) -> Result<()> {
    let machine = flags.compute.open_machine(flags.expert_device)?;
    let (front, checkpoint) = Front::new(flags.api).await?;
    let (compute, spec) = (flags.compute, &checkpoint.spec);
    machine.check_room(spec)?;
    let (memory_bytes, apart) = (machine.memory_bytes, machine.experts.is_some());
    // Downloads once, and finds a damaged file before any node starts.
    checkpoint.weights().await?;

    // The router drains first, while the others still serve its requests.
    let (signal, rest) = (shutdown_signal()?, CancellationToken::new());
    let (cluster, credentials, registry) =
        (Cluster::in_memory(), Credentials::generate()?, Default::default());
    let http_port = front.listener.local_addr()?.port();
    let node = |role, shutdown: &CancellationToken| {
        let options = node_options(role, credentials.clone(), shutdown.clone());
        Node::new(
            cluster.clone(),
            NodeOptions { registry: Clone::clone(&registry), http_port, ..options },
        )
    };
    let (all, expert_device) = (0..spec.tracks(), flags.expert_device.unwrap_or(compute.device));
    // Nodes of one role work at the same time, and while those of the other wait.
    let open = |name, count: usize| {
        compute.open_named(name, compute.threads().div_ceil(count.try_into()?))
    };
    let (mut experts, expert_nodes) = (Vec::new(), usize::from(flags.expert_nodes));
    for _ in 0..expert_nodes {
        let (node, device) = (node(Role::Expert, &rest)?, open(expert_device, expert_nodes)?);
        experts.push(run_expert(node, device, spec.expert_bytes(all.clone())));
    }
    // A track node learns its rank only later, so each gets room for the largest share.
    let (mut tracks, track_nodes) = (Vec::new(), front.served.record.tracks);
    let weights = |tracks: Range<usize>, experts: bool| {
        spec.track_bytes(tracks.clone()) + if experts { spec.expert_bytes(tracks) } else { 0 }
    };
    let largest = weights(dealt(all.len(), track_nodes, 0), !apart && expert_nodes == 0);
    let spare = (memory_bytes - weights(all.clone(), !apart)) / track_nodes as u64;
    let mut options = flags.scheduling.options(largest + spare);
    options.kv_cache_bytes.get_or_insert(spare);
    for _ in 0..track_nodes {
        let experts = match expert_nodes {
            0 if apart => open(expert_device, track_nodes)?.into_experts(),
            0 => ExpertsAt::Track,
            _ => ExpertsAt::Nodes,
        };
        let (node, device) = (node(Role::Track, &rest)?, open(compute.device, track_nodes)?);
        tracks.push(run_track(node, device, experts, options.clone()));
    }
    // It has kept the GPU's context alive until now.
    drop(machine);
    let router = async {
        let _stop_the_rest = rest.clone().drop_guard();
        front.run(node(Role::Router, &signal)?).await
    };
    tokio::try_join!(router, try_join_all(tracks), try_join_all(experts)).map(drop)
}
