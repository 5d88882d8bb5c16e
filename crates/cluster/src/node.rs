//! The [`Node`] that every role starts from: its identity, endpoint, record, and way to stop.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use prometheus::Registry;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use trackyard_metrics::Metrics;
use trackyard_privacy::Privacy;
use trackyard_service::{Loading, Readiness, host_name};
use trackyard_wire::transfer::{Piece, Request};
use trackyard_wire::{Channel, Credentials, Endpoint, EndpointOptions, Link};

use crate::{Cluster, Member, Role, State};

const PROGRESS_PAUSE: Duration = Duration::from_secs(1);

/// A node's failure domains: the nodes that share one may be lost together.
#[derive(Clone, Default)]
pub struct Site {
    pub host: String,
    pub zone: String,
    pub preemptible: bool,
}

pub struct NodeOptions {
    pub role: Role,
    pub listen: SocketAddr,
    /// The host, or host and port, at which peers reach this node.
    pub advertise: Option<String>,
    pub http_port: u16,
    pub site: Site,
    pub credentials: Credentials,
    pub endpoint: EndpointOptions,
    pub privacy: Privacy,
    pub registry: Registry,
    /// The most shards that a model may have and still get a metric series for each.
    pub shard_series: usize,
    pub shutdown: CancellationToken,
    /// How long the node may go on once it is told to stop. `None` leaves that to its role.
    pub drain_limit: Option<Duration>,
}

impl NodeOptions {
    /// Returns options for a node on a free port of the loopback address.
    pub fn new(role: Role, credentials: Credentials, shutdown: CancellationToken) -> Self {
        Self {
            role,
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            advertise: None,
            http_port: 0,
            site: Site { host: host_name(), ..Site::default() },
            credentials,
            endpoint: EndpointOptions::default(),
            privacy: Privacy::Plain,
            registry: Registry::default(),
            shard_series: Metrics::SHARD_SERIES,
            shutdown,
            drain_limit: Some(Duration::ZERO),
        }
    }
}

/// Answers the requests of one stream for shards from the checkpoint.
pub type Seeder = Box<
    dyn Fn(Channel<Piece, Request>) -> BoxFuture<'static, trackyard_wire::Result<()>> + Send + Sync,
>;

#[derive(Clone)]
pub struct Node {
    pub id: String,
    pub cluster: Cluster,
    pub endpoint: Endpoint,
    /// This node's record. Changes to it are published.
    pub member: watch::Sender<Member>,
    pub readiness: Readiness,
    pub metrics: Metrics,
    pub shutdown: CancellationToken,
    /// When loading last advanced on any node to which this node's [`Peers`](crate::Peers) link.
    pub loading: Loading,
    pub privacy: Privacy,
    drain_limit: Option<Duration>,
    /// The outgoing links on which tokens travel, by peer.
    pub(crate) token_links: Arc<Mutex<BTreeMap<String, Link>>>,
    pub(crate) surveying: Arc<tokio::sync::Mutex<()>>,
    pub(crate) seeder: Arc<OnceLock<Seeder>>,
}

/// Splits an address into its host, with brackets if it is IPv6, and its port if it has one.
pub(crate) fn split_host(address: &str) -> (String, Option<u16>) {
    if address.parse::<std::net::Ipv6Addr>().is_ok() {
        return (format!("[{address}]"), None);
    }
    let split = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    split.map_or((address.into(), None), |(host, port)| (host.into(), Some(port)))
}

impl Node {
    pub fn new(cluster: Cluster, options: NodeOptions) -> Result<Self> {
        let NodeOptions { role, listen, advertise, .. } = options;
        // Routers only make links, so nobody needs their address.
        let reachable =
            advertise.is_some() || !listen.ip().is_unspecified() || role == Role::Router;
        ensure!(reachable, "peers cannot reach {listen}: name this node's host with --advertise");
        let endpoint = EndpointOptions { removed: cluster.removed.clone(), ..options.endpoint };
        let endpoint = Endpoint::bind(listen, &options.credentials, endpoint)?;
        let (host, port) = split_host(&advertise.unwrap_or_else(|| listen.ip().to_string()));
        ensure!(!host.contains(':') || host.ends_with(']'), "--advertise {host} has no valid port");
        let id = format!("{role}-{:08x}", rand::random::<u32>());
        let member = Member {
            id: id.clone(),
            role,
            state: State::Starting,
            name: host_name(),
            release: env!("CARGO_PKG_VERSION").into(),
            address: format!("{host}:{}", port.unwrap_or(endpoint.address().port())),
            http_address: format!("{host}:{}", options.http_port),
            host: options.site.host,
            zone: options.site.zone,
            preemptible: options.site.preemptible,
            device: String::new(),
            numerics: String::new(),
            model: String::new(),
            memory_bytes: 0,
            rank: None,
            group: Vec::new(),
            context_tokens: 0,
            shards: Default::default(),
            stamp: 0,
            cached: Default::default(),
            trouble: None,
            links: None,
            adapters: Default::default(),
            adapter_troubles: Vec::new(),
            late_nodes: Default::default(),
            progress: None,
            seeds: None,
        };
        let mut metrics = Metrics::new(&options.registry, &id).with_privacy(options.privacy);
        metrics.shard_series = options.shard_series;
        let node = Self {
            cluster,
            endpoint,
            member: watch::Sender::new(member),
            readiness: Readiness::new(&id),
            metrics,
            shutdown: options.shutdown,
            loading: Loading::default(),
            privacy: options.privacy,
            drain_limit: options.drain_limit,
            token_links: Arc::default(),
            surveying: Arc::default(),
            seeder: Arc::default(),
            id,
        };
        node.export_vitals()?;
        Ok(node)
    }

    /// Keeps this node a member while `role` runs, and ends it if the cluster refuses the node.
    pub async fn run(&self, role: impl Future<Output = Result<()>>) -> Result<()> {
        let result = tokio::select! {
            result = role => result,
            result = self.until_refused() => result,
            error = self.cluster.clone().until_overruled() => Err(error),
            never = self.endpoint.follow_renewals() => match never {},
            never = self.cluster.clone().announce(self.member.subscribe()) => match never {},
        };
        tokio::join!(self.cluster.leave(), self.endpoint.close());
        result
    }

    /// Offers the checkpoint's shards to the cluster, whatever this node's role is.
    pub fn seed_with(&self, numerics: String, seeder: Seeder) {
        self.seeder.get_or_init(|| seeder);
        self.member.send_modify(|member| member.seeds = Some(numerics));
    }

    /// Runs `starting`, unless the node is told to stop first.
    pub async fn start<T>(&self, starting: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        self.shutdown.run_until_cancelled(starting).await.transpose()
    }

    /// Once the node is told to stop, tells the cluster and runs `finishing`. Returns the drain
    /// limit if that has cut it short.
    pub async fn drain<T>(
        &self,
        what: &str,
        finishing: impl Future<Output = T>,
    ) -> Result<T, Duration> {
        self.shutdown.cancelled().await;
        self.member.send_modify(|member| member.state = State::Draining);
        self.readiness.wait_for(format!("{what}, to stop"));
        let limit = self.drain_limit.unwrap_or(Duration::MAX);
        tokio::time::timeout(limit, finishing).await.map_err(|_| {
            tracing::warn!("{} stops after waiting {limit:?} for {what}", self.id);
            limit
        })
    }

    /// Tells the cluster whenever `count` has changed, so that others keep waiting for this node.
    pub async fn report_progress(&self, mut count: impl FnMut() -> u64) -> Infallible {
        let mut last = count();
        loop {
            tokio::time::sleep(PROGRESS_PAUSE).await;
            if std::mem::replace(&mut last, count()) != last {
                self.member.send_modify(|member| *member.progress.get_or_insert(0) += 1);
            }
        }
    }

    async fn until_refused(&self) -> Result<()> {
        let mut cluster = self.cluster.clone();
        loop {
            let view = cluster.view();
            if let Some(reason) = view.member(&self.id).and_then(|member| view.refusal(member)) {
                bail!("{} is refused: {reason}", self.id);
            }
            cluster.changed().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_advertised_address_may_leave_out_the_port() {
        for (address, host, port) in [
            ("node-1.example", "node-1.example", None),
            ("node-1.example:7000", "node-1.example", Some(7000)),
            ("::1", "[::1]", None),
            ("[::1]", "[::1]", None),
            ("[::1]:7000", "[::1]", Some(7000)),
        ] {
            assert_eq!(split_host(address), (host.into(), port));
        }
    }
}
