//! Turns flags into running nodes.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tokio_util::sync::CancellationToken;
use trackyard_cluster::{Cluster, EtcdOptions, LEASE, Node, NodeOptions, Role, Site, View};
use trackyard_engine::{ExpertsAt, Shares};
use trackyard_model::Fetch;
use trackyard_privacy::Privacy;
use trackyard_service::{Memory, host_name, shutdown_signal};
use trackyard_track_node::{Private, Surplus};
use trackyard_wire::{Credentials, EndpointOptions};

use crate::devices::{AnyDevice, on_device};
use crate::flags::{self, Addresses, Compute, Membership, ReplicaChoice, Scheduling, SyncKind};
use crate::front::{Front, bind_http};
use crate::memory::{ADAPTER_PART, AdapterSizes};
use crate::private::{Attested, attest};

/// For requests to finish. An expert node has no such limit unless it is given one.
const DEFAULT_DRAIN_LIMIT: Duration = Duration::from_secs(25);
/// For a router's first sight of etcd. It starts without one too.
const FIRST_VIEW_LIMIT: Duration = Duration::from_secs(1);
/// A node retires within this multiple of `--retire-after`.
const RETIREMENT_SPREAD: f64 = 1.25;

fn seconds(count: u16) -> Duration {
    Duration::from_secs(count.into())
}

impl Scheduling {
    pub fn engine_options(
        &self,
        compute: &Compute,
        memory_bytes: u64,
    ) -> trackyard_engine::Options {
        trackyard_engine::Options {
            memory_bytes,
            kv_cache_bytes: self.kv_cache.map(|size| size.0),
            shares: Shares {
                adapter_bytes: compute.adapter_memory.map(|size| size.0),
                grammar_bytes: self.grammar_memory.map(|size| size.0),
                ..Shares::default()
            },
            prefix_cache_bytes: self
                .prefix_cache
                .map_or_else(|| Memory::detect().available_bytes / 4, |size| size.0),
            pause_limit: Duration::from_millis(self.pause_limit_ms.get().into()),
            draft_tokens: self.draft_tokens.into(),
            micro_batches: self.lanes,
            chunk_tokens: self.chunk_tokens.get().into(),
            max_running: self.max_running.get().into(),
            privacy: Privacy::Plain,
        }
    }

    fn track_options(&self, compute: &Compute, memory_bytes: u64) -> trackyard_track_node::Options {
        trackyard_track_node::Options {
            engine: self.engine_options(compute, memory_bytes),
            ignores_link: self.replica_choice == ReplicaChoice::Load,
            max_waiting: self.max_waiting.into(),
            expert_wait: seconds(self.expert_wait),
            nccl: false,
            private: None,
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
        let shutdown = shutdown_signal()?;
        if let Some(least) = self.retire_after {
            let time = f64::from(least.get()) * rand::random_range(1.0..RETIREMENT_SPREAD);
            let shutdown = shutdown.clone();
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_secs_f64(time)).await;
                tracing::info!("retiring after {time:.0} s");
                shutdown.cancel();
            });
        }
        Ok(NodeOptions {
            drain_limit: self.drain_limit(role),
            endpoint: EndpointOptions { buffer_bytes: self.udp_buffer, ..Default::default() },
            ..NodeOptions::new(role, credentials, shutdown)
        })
    }

    fn drain_limit(&self, role: Role) -> Option<Duration> {
        let given = self.drain_limit.map(|limit| Duration::from_secs(limit.into()));
        given.or((role != Role::Expert).then_some(DEFAULT_DRAIN_LIMIT))
    }

    /// The seconds by which the node has begun to retire.
    fn latest_retirement(&self) -> Option<u64> {
        Some((f64::from(self.retire_after?.get()) * RETIREMENT_SPREAD).ceil() as u64)
    }

    /// By when the node has ended.
    fn key_seconds(&self, role: Role) -> Option<u64> {
        Some(self.latest_retirement()? + self.drain_limit(role)?.as_secs())
    }

    /// A policy's limit on the age of keys bounds an expert node's hand-over too.
    fn keep_within(&mut self, key_seconds: Option<u64>) {
        let left =
            key_seconds.zip(self.latest_retirement()).map(|(all, gone)| all.saturating_sub(gone));
        self.drain_limit = self.drain_limit.or(left.map(|left| left.min(u32::MAX.into()) as u32));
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
    privacy: Privacy,
    attested: Option<&Attested>,
) -> Result<(Node, Option<Private>)> {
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
    let mut options = membership.options(role, credentials)?;
    let private = attest(attested, &mut options)?;
    let options =
        NodeOptions { listen, advertise, http_port, site, shard_series, privacy, ..options };
    let node = Node::new(membership.cluster().await?, options)?;
    let routes = trackyard_service::routes(node.readiness.clone(), node.metrics.registry().clone());
    // It answers while the node drains.
    tokio::spawn(trackyard_service::serve_http(listener, routes, CancellationToken::new()));
    let quic = node.endpoint.address();
    tracing::info!("{} takes QUIC at {quic}, and has health and metrics at http://{http}", node.id);
    Ok((node, private))
}

async fn run_track(
    node: Node,
    device: AnyDevice,
    experts: ExpertsAt,
    mut options: trackyard_track_node::Options,
    private: Option<Private>,
) -> Result<()> {
    options.private = private;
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
    let attested = flags
        .attestation
        .enter(Some(&flags.scheduling), flags.membership.key_seconds(Role::Track))?;
    let (nccl, privacy) = (flags.sync == SyncKind::Nccl, flags.attestation.mode.privacy());
    ensure!(
        !nccl || privacy.trusts_unverified_sources(),
        "NCCL is not encrypted, so --private takes no --sync nccl"
    );
    let (device, memory_bytes) = flags.compute.open()?;
    if nccl {
        device.check_collective()?;
    }
    let options = trackyard_track_node::Options {
        nccl,
        ..flags.scheduling.track_options(&flags.compute, memory_bytes)
    };
    let (node, private) = join_compute(
        Role::Track,
        flags.membership,
        flags.addresses,
        &flags.compute,
        privacy,
        attested.as_ref(),
    )
    .await?;
    match run_track(node, device, ExpertsAt::Nodes, options, private).await {
        Err(error) if error.is::<Surplus>() => {
            tracing::info!("starting again: {error}");
            // A new process image is the one sure way to give back all memory, a GPU's too.
            let mut again = Command::new(std::env::current_exe()?);
            Err(again.args(std::env::args_os().skip(1)).exec()).context("cannot start again")
        }
        result => result,
    }
}

pub async fn expert(mut flags: flags::Expert) -> Result<()> {
    flags.membership.keep_within(flags.attestation.mode.key_seconds()?);
    let attested = flags.attestation.enter(None, flags.membership.key_seconds(Role::Expert))?;
    let privacy = flags.attestation.mode.privacy();
    let is_cache_allowed = privacy.trusts_unverified_sources();
    let cause = "nothing vouches for cached shards, so --private takes no --cache-dir";
    ensure!(is_cache_allowed || flags.cache_dir.is_none(), cause);
    let (device, memory_bytes) = flags.compute.open()?;
    // An operator who gives --memory may have sized it to the shards, which must then still fit.
    let default_bytes =
        if flags.compute.memory.is_some() { 0 } else { memory_bytes / ADAPTER_PART };
    let adapter_bytes = flags.compute.adapter_memory.map_or(default_bytes, |size| size.0);
    ensure!(adapter_bytes <= memory_bytes, "too little memory: --adapter-memory is over --memory");
    let (node, _) = join_compute(
        Role::Expert,
        flags.membership,
        flags.addresses,
        &flags.compute,
        privacy,
        attested.as_ref(),
    )
    .await?;
    let default_cache_dir = dirs::cache_dir().filter(|_| is_cache_allowed);
    let options = trackyard_expert_node::Options {
        adapter_bytes,
        manifest: attested.map(|attested| attested.manifest),
        cache_dir: flags.cache_dir,
        cache_bytes: flags.cache_size.map(|size| size.0),
        default_cache_dir: default_cache_dir.map(|folder| folder.join("trackyard/shards")),
        transfer_bytes_per_second: flags.transfer_rate.0,
        ..trackyard_expert_node::Options::uncached(memory_bytes)
    };
    run_expert(node, device, options).await
}

pub async fn router(flags: flags::Router) -> Result<()> {
    let policy = flags.mode.enter()?.map(|(policy, _)| policy);
    let privacy = flags.mode.privacy();
    let credentials = Credentials::read(&flags.membership.tls_dir)?;
    let (cluster, vllm_metrics) = (flags.membership.cluster().await?, flags.api.vllm_metrics);
    let (mut api, start_wait) = (flags.api, seconds(flags.start_wait));
    let front = async {
        if api.revision.is_none() && !flags.replace_model && !Path::new(&api.model).is_dir() {
            api.revision = served_commit(cluster.clone(), &api.model, start_wait).await;
        }
        Front::new(api, privacy, policy.as_ref()).await
    };
    // As a container's first process, it would not end on a signal that it does not handle.
    let mut options = flags.membership.options(Role::Router, credentials)?;
    options.endpoint.attestor = policy.clone().map(|policy| Arc::new(policy) as _);
    let Some(front) = options.shutdown.run_until_cancelled(front).await else { return Ok(()) };
    let (mut front, _) = front?;
    front.served.record.allow_mixed_numerics = flags.allow_mixed_numerics;
    front.served.record.weights_version = flags.weights_version;
    let routing = trackyard_router::Options {
        replicas: flags.replicas.get(),
        // The counts of private nodes are too coarse to follow.
        rebalance: (flags.rebalance > 0 && privacy.shows_exact_counts())
            .then(|| seconds(flags.rebalance)),
        repair_wait: seconds(flags.repair_wait),
        start_wait,
        vllm_metrics,
        replace_model: flags.replace_model,
    };
    // The router only makes links, to nodes anywhere, and over IPv6 where the host has it.
    let ipv6 = SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0));
    let listen =
        if UdpSocket::bind(ipv6).is_ok() { ipv6 } else { (Ipv4Addr::UNSPECIFIED, 0).into() };
    front.run(Node::new(cluster, NodeOptions { listen, privacy, ..options })?, routing).await
}

pub async fn serve(flags: flags::Serve) -> Result<()> {
    serve_until(flags, |_| Ok(shutdown_signal()?)).await
}

/// `starting` gets the API's address once the files are there, and returns what ends the serving.
pub async fn serve_until(
    flags: flags::Serve,
    starting: impl FnOnce(SocketAddr) -> Result<CancellationToken>,
) -> Result<()> {
    let attested = flags.attestation.enter(Some(&flags.scheduling), None)?;
    let privacy = flags.attestation.mode.privacy();
    let machine = flags.compute.open_machine(flags.expert_device)?;
    let vllm_metrics = flags.api.vllm_metrics;
    let adapters = flags.api.adapter.clone();
    let (front, checkpoint) =
        Front::new(flags.api, privacy, attested.as_ref().map(|it| &it.policy)).await?;
    let (compute, spec) = (flags.compute, &checkpoint.spec);
    machine.check_room(spec)?;
    let (track_nodes, expert_nodes) = (front.served.record.tracks, usize::from(flags.expert_nodes));
    let adapters = AdapterSizes::read(&adapters, &checkpoint.source, spec, track_nodes).await?;
    let mut options = flags.scheduling.track_options(&compute, machine.memory_bytes);
    let expert_options =
        machine.divide(spec, &adapters, track_nodes, expert_nodes, &mut options.engine)?;
    // Downloads once, and finds a damaged file before any node starts.
    checkpoint.weights(Fetch::WholeFiles).await?;

    // The router drains first, while the others still serve its requests.
    let address = front.listener.local_addr()?;
    let (signal, rest) = (starting(address)?, CancellationToken::new());
    let (cluster, credentials, registry) =
        (Cluster::in_memory(), Credentials::generate()?, Default::default());
    let http_port = address.port();
    let node = |role, shutdown: &CancellationToken| {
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
    // Nodes of one role work at the same time, and while those of the other wait.
    let open = |name, count: usize| {
        compute.open_named(name, compute.threads().div_ceil(count.try_into()?))
    };
    let (mut experts, mut tracks) = (Vec::new(), Vec::new());
    for _ in 0..expert_nodes {
        let ((node, _), device) = (node(Role::Expert, &rest)?, open(expert_device, expert_nodes)?);
        let options = trackyard_expert_node::Options {
            manifest: attested.as_ref().map(|attested| attested.manifest.clone()),
            ..expert_options.clone()
        };
        experts.push(run_expert(node, device, options));
    }
    for _ in 0..track_nodes {
        let experts = match expert_nodes {
            0 if machine.experts.is_some() => open(expert_device, track_nodes)?.into_experts(),
            0 => ExpertsAt::Track,
            _ => ExpertsAt::Nodes,
        };
        let ((node, private), device) =
            (node(Role::Track, &rest)?, open(compute.device, track_nodes)?);
        tracks.push(run_track(node, device, experts, options.clone(), private));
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
        front.run(node(Role::Router, &signal)?.0, options).await
    };
    tokio::try_join!(router, try_join_all(tracks), try_join_all(experts)).map(drop)
}
