//! What every role starts from.

use std::net::SocketAddr;

use anyhow::{Result, bail, ensure};
use prometheus::Registry;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use trackyard_service::{Metrics, Readiness, host_name};
use trackyard_wire::control::Description;
use trackyard_wire::{Credentials, Endpoint};

use crate::{Cluster, Member, Role, State};

pub struct NodeOptions {
    pub role: Role,
    pub listen: SocketAddr,
    /// The host, or host and port, at which peers reach this node.
    pub advertise: Option<String>,
    pub http_port: u16,
    pub zone: String,
    pub credentials: Credentials,
    pub registry: Registry,
    pub shutdown: CancellationToken,
}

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
}

/// The host as it stands before a port, and the port if there is one.
fn split_host(address: &str) -> (String, Option<u16>) {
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
        let endpoint = Endpoint::bind(listen, &options.credentials)?;
        let (host, port) = split_host(&advertise.unwrap_or_else(|| listen.ip().to_string()));
        ensure!(!host.contains(':') || host.ends_with(']'), "--advertise {host} has no valid port");
        let id = format!("{role}-{:08x}", rand::random::<u32>());
        let member = Member {
            id: id.clone(),
            role,
            state: State::Starting,
            address: format!("{host}:{}", port.unwrap_or(endpoint.address().port())),
            http_address: format!("{host}:{}", options.http_port),
            host: host_name(),
            zone: options.zone,
            device: String::new(),
            numerics: String::new(),
            model: String::new(),
            memory_bytes: 0,
            rank: None,
            group: Vec::new(),
            context_tokens: 0,
            shards: Default::default(),
        };
        Ok(Self {
            cluster,
            endpoint,
            member: watch::Sender::new(member),
            readiness: Readiness::new(&id),
            metrics: Metrics::new(&options.registry, &id),
            shutdown: options.shutdown,
            id,
        })
    }

    pub fn description(&self) -> Description {
        let member = self.member.borrow();
        let (model, numerics) = (member.model.clone(), member.numerics.clone());
        Description { id: self.id.clone(), model, numerics }
    }

    /// Keeps this node a member while `role` runs, and ends it if the cluster refuses the node.
    pub async fn run(&self, role: impl Future<Output = Result<()>>) -> Result<()> {
        let result = tokio::select! {
            result = role => result,
            result = self.until_refused() => result,
            never = self.cluster.clone().announce(self.member.subscribe()) => match never {},
        };
        tokio::join!(self.cluster.leave(), self.endpoint.close());
        result
    }

    /// Runs `starting`, unless the node is told to stop first.
    pub async fn start<T>(&self, starting: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        self.shutdown.run_until_cancelled(starting).await.transpose()
    }

    /// Completes when the node is told to stop, and tells the cluster.
    pub async fn draining(&self) {
        self.shutdown.cancelled().await;
        self.member.send_modify(|member| member.state = State::Draining);
        self.readiness.wait_for("its requests to finish, to stop");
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
