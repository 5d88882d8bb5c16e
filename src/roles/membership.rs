//! How a node joins a cluster through etcd, and when it retires and ends.

use std::time::Duration;

use anyhow::Result;
use trackyard_cluster::{Cluster, EtcdOptions, Node, NodeOptions, Role, Site};
use trackyard_privacy::Privacy;
use trackyard_service::{HttpListener, host_name, shutdown_signal};
use trackyard_track_node::PrivateKeys;
use trackyard_wire::{Credentials, EndpointOptions};

use super::process::serve_health;
use crate::flags::{Addresses, Compute, Membership};
use crate::private::{Attested, attest};

/// The time that running requests get to finish. An expert node has no limit by default.
pub(super) const DEFAULT_DRAIN_LIMIT: Duration = Duration::from_secs(25);
/// A node retires within this multiple of `--retire-after`.
const RETIREMENT_SPREAD: f64 = 1.25;

impl Membership {
    pub(super) async fn connect(&self) -> Result<Cluster> {
        let etcd = EtcdOptions {
            urls: self.etcd.clone(),
            ca: self.etcd_ca.clone(),
            server_name: self.etcd_server_name.clone(),
            identity: self.etcd_cert.clone().zip(self.etcd_key.clone()),
            user: self.etcd_user.clone().zip(self.etcd_password.clone()),
        };
        Cluster::etcd(etcd, &self.cluster).await
    }

    /// Returns the options that all roles share, and starts the timer of `--retire-after`.
    pub(super) fn node_options(&self, role: Role, credentials: Credentials) -> Result<NodeOptions> {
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

    /// Returns the most seconds that the node runs before it begins to retire.
    fn latest_retirement(&self) -> Option<u64> {
        Some((f64::from(self.retire_after?.get()) * RETIREMENT_SPREAD).ceil() as u64)
    }

    /// Returns the most seconds that the node runs, which is also the lifetime of its keys.
    pub(super) fn key_seconds(&self, role: Role) -> Option<u64> {
        Some(self.latest_retirement()? + self.drain_limit(role)?.as_secs())
    }

    /// Sets a missing drain limit to the time that the policy's limit on the age of keys leaves.
    /// That bounds an expert node's hand-over of its shards.
    pub(super) fn limit_drain_to_key_age(&mut self, key_seconds: Option<u64>) {
        let left = key_seconds
            .zip(self.latest_retirement())
            .map(|(limit, retirement)| limit.saturating_sub(retirement));
        self.drain_limit = self.drain_limit.or(left.map(|left| left.min(u32::MAX.into()) as u32));
    }

    /// Joins as a track or expert node, and serves health and metrics from the start. In private
    /// mode, it also returns the keys and checksums that a track needs.
    pub(super) async fn join(
        &self,
        role: Role,
        addresses: Addresses,
        compute: &Compute,
        privacy: Privacy,
        attested: Option<&Attested>,
    ) -> Result<(Node, Option<PrivateKeys>)> {
        let credentials = Credentials::read(&self.tls_dir)?;
        let Addresses { listen, advertise, metrics_port, machine, zone, preemptible } = addresses;
        let listener = HttpListener::bind((listen.ip(), metrics_port).into()).await?;
        let site = Site {
            host: machine.unwrap_or_else(host_name),
            zone: zone.unwrap_or_default(),
            preemptible,
        };
        let mut options = self.node_options(role, credentials)?;
        let private = attest(attested, &mut options)?;
        let options = NodeOptions {
            listen,
            advertise,
            http_port: listener.address.port(),
            site,
            shard_series: compute.shard_series,
            privacy,
            ..options
        };
        let node = Node::new(self.connect().await?, options)?;
        serve_health(&node, listener);
        Ok((node, private))
    }
}
