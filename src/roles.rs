//! Turns flags into running nodes.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use tokio_util::sync::CancellationToken;
use trackyard_cluster::{Cluster, EtcdOptions, LEASE, Node, NodeOptions, Role, Site, View};
use trackyard_model::{Fetch, dealt};
use trackyard_service::{Memory, host_name, shutdown_signal};
use trackyard_track_node::{ExpertsAt, Surplus};
use trackyard_wire::{Credentials, EndpointOptions};

use crate::devices::{AnyDevice, on_device};
use crate::flags::{self, Addresses, Compute, Membership, ReplicaChoice, Scheduling, SyncKind};

use crate::front::{Front, bind_http};

/// For the requests of `serve`, which has no flag for it.
const SERVE_DRAIN_LIMIT: Duration = Duration::from_secs(25);
/// For a router's first sight of etcd. It starts without one too.
const FIRST_VIEW_LIMIT: Duration = Duration::from_secs(1);

fn seconds(count: u16) -> Duration {
    Duration::from_secs(count.into())
}

impl Scheduling {
    pub fn options(&self, memory_bytes: u64) -> trackyard_track_node::Options {
        trackyard_track_node::Options {
            memory_bytes,
            kv_cache_bytes: self.kv_cache.map(|size| size.0),
            prefix_cache_bytes: self
                .prefix_cache
                .map_or_else(|| Memory::detect().available_bytes / 4, |size| size.0),
            pause_limit: Duration::from_millis(self.pause_limit_ms.get().into()),
            draft_tokens: self.draft_tokens.into(),
            lanes: self.lanes,
            ignores_link: self.replica_choice == ReplicaChoice::Load,
            chunk_tokens: self.chunk_tokens.get().into(),
            max_running: self.max_running.get().into(),
            max_waiting: self.max_waiting.into(),
            nccl: false,
            expert_wait: seconds(self.expert_wait),
        }
    }
}

impl Membership {
    async fn cluster(&self) -> Result<Cluster> {
        let etcd = EtcdOptions {
            urls: self.etcd.clone(),
            ca: self.etcd_ca.clone(),
            server_name: self.etcd_server_name.clone(),
            identity: self.etcd_cert.clone().zip(self.etcd_key.clone()),
            user: self.etcd_user.clone().zip(self.etcd_password.clone()),
        };
        Cluster::etcd(etcd, &self.cluster).await
    }

    fn options(&self, role: Role, credentials: Credentials) -> Result<NodeOptions> {
        Ok(NodeOptions {
            drain_limit: seconds(self.drain_limit),
            endpoint: EndpointOptions { buffer_bytes: self.udp_buffer, ..Default::default() },
            ..NodeOptions::new(role, credentials, shutdown_signal()?)
        })
    }
}

/// The commit at which the cluster serves a hub model. Without it, a router could not start again
/// once the model's branch has moved.
async fn served_commit(mut cluster: Cluster, model: &str, patience: Duration) -> Option<String> {
    let mut first = async |is_it: fn(&View) -> bool, limit| {
        let waiting = async {
            while !is_it(&cluster.view()) {
                cluster.changed().await;
            }
            cluster.view()
        };
        tokio::time::timeout(limit, waiting).await.ok()
    };
    first(|view| view.outage.is_none(), patience.max(FIRST_VIEW_LIMIT)).await?;
    // An etcd that was restarted along with this router is empty until the older routers find it.
    let view = first(|view| view.model.is_some(), patience.min(2 * LEASE)).await?;
    view.model.as_ref().filter(|record| record.source == model).map(|record| record.pin.clone())
}

/// Joins as a track or expert node, with health and metrics served from the start.
async fn join_compute(
    role: Role,
    membership: Membership,
    addresses: Addresses,
    compute: &Compute,
) -> Result<Node> {
    let credentials = Credentials::read(&membership.tls_dir)?;
    let Addresses { listen, advertise, metrics_port, machine, zone, preemptible } = addresses;
    let listener = bind_http((listen.ip(), metrics_port).into()).await?;
    let http = listener.local_addr()?;
    let site = Site {
        host: machine.unwrap_or_else(host_name),
        zone: zone.unwrap_or_default(),
        preemptible,
    };
    let (http_port, shard_series) = (http.port(), compute.shard_series);
    let options = membership.options(role, credentials)?;
    let options = NodeOptions { listen, advertise, http_port, site, shard_series, ..options };
    let node = Node::new(membership.cluster().await?, options)?;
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

async fn run_expert(
    node: Node,
    device: AnyDevice,
    options: trackyard_expert_node::Options,
) -> Result<()> {
    on_device!(device, |device| trackyard_expert_node::run(node, device, options).await)
}

pub async fn track(flags: flags::Track) -> Result<()> {
    let (device, memory_bytes) = flags.compute.open()?;
    let nccl = flags.sync == SyncKind::Nccl;
    if nccl {
        device.check_collective()?;
    }
    let options = trackyard_track_node::Options { nccl, ..flags.scheduling.options(memory_bytes) };
    let node = join_compute(Role::Track, flags.membership, flags.addresses, &flags.compute).await?;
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
    let node =
        join_compute(Role::Expert, flags.membership, flags.addresses, &flags.compute).await?;
    let options = trackyard_expert_node::Options {
        memory_bytes,
        cache_dir: flags.cache_dir,
        default_cache_dir: dirs::cache_dir().map(|folder| folder.join("trackyard/shards")),
        transfer_bytes_per_second: flags.transfer_rate.0,
    };
    run_expert(node, device, options).await
}

pub async fn router(flags: flags::Router) -> Result<()> {
    let credentials = Credentials::read(&flags.membership.tls_dir)?;
    let (cluster, vllm_metrics) = (flags.membership.cluster().await?, flags.api.vllm_metrics);
    let (mut api, start_wait) = (flags.api, seconds(flags.start_wait));
    let front = async {
        if api.revision.is_none() && !flags.replace_model && !Path::new(&api.model).is_dir() {
            api.revision = served_commit(cluster.clone(), &api.model, start_wait).await;
        }
        Front::new(api).await
    };
    // As a container's first process, it would not end on a signal that it does not handle.
    let options = flags.membership.options(Role::Router, credentials)?;
    let Some(front) = options.shutdown.run_until_cancelled(front).await else { return Ok(()) };
    let (mut front, _) = front?;
    front.served.record.allow_mixed_numerics = flags.allow_mixed_numerics;
    let routing = trackyard_router::Options {
        replicas: flags.replicas.get(),
        rebalance: (flags.rebalance > 0).then(|| seconds(flags.rebalance)),
        repair_wait: seconds(flags.repair_wait),
        start_wait,
        vllm_metrics,
        replace_model: flags.replace_model,
    };
    // The router only makes links, to nodes anywhere, and over IPv6 where the host has it.
    let ipv6 = SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0));
    let listen =
        if UdpSocket::bind(ipv6).is_ok() { ipv6 } else { (Ipv4Addr::UNSPECIFIED, 0).into() };
    front.run(Node::new(cluster, NodeOptions { listen, ..options })?, routing).await
}

pub async fn serve(flags: flags::Serve) -> Result<()> {
    serve_until(flags, |_| Ok(shutdown_signal()?)).await
}

/// `starting` gets the API's address once the files are there, and returns what ends the serving.
pub async fn serve_until(
    flags: flags::Serve,
    starting: impl FnOnce(SocketAddr) -> Result<CancellationToken>,
) -> Result<()> {
    let machine = flags.compute.open_machine(flags.expert_device)?;
    let vllm_metrics = flags.api.vllm_metrics;
    let (front, checkpoint) = Front::new(flags.api).await?;
    let (compute, spec) = (flags.compute, &checkpoint.spec);
    machine.check_room(spec)?;
    let (memory_bytes, apart) = (machine.memory_bytes, machine.experts.is_some());
    // Downloads once, and finds a damaged file before any node starts.
    checkpoint.weights(Fetch::WholeFiles).await?;

    // The router drains first, while the others still serve its requests.
    let address = front.listener.local_addr()?;
    let (signal, rest) = (starting(address)?, CancellationToken::new());
    let (cluster, credentials, registry) =
        (Cluster::in_memory(), Credentials::generate()?, Default::default());
    let http_port = address.port();
    let node = |role, shutdown: &CancellationToken| {
        let options = NodeOptions::new(role, credentials.clone(), shutdown.clone());
        Node::new(
            cluster.clone(),
            NodeOptions {
                registry: Clone::clone(&registry),
                http_port,
                shard_series: compute.shard_series,
                drain_limit: SERVE_DRAIN_LIMIT,
                ..options
            },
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
        experts.push(run_expert(
            node,
            device,
            trackyard_expert_node::Options::uncached(spec.expert_bytes(all.clone())),
        ));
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
    options.prefix_cache_bytes /= track_nodes as u64;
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
        // Nodes that share a process and its memory gain nothing from copies or moves.
        let (rebalance, repair_wait) = (None, seconds(flags.scheduling.expert_wait));
        let options = trackyard_router::Options {
            replicas: 1,
            rebalance,
            repair_wait,
            start_wait: Duration::ZERO,
            vllm_metrics,
            replace_model: false,
        };
        front.run(node(Role::Router, &signal)?, options).await
    };
    tokio::try_join!(router, try_join_all(tracks), try_join_all(experts)).map(drop)
}
