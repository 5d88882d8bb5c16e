//! How full etcd is. This only reads: compacting is for whoever runs that etcd.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use etcd_client::{AlarmAction, AlarmType, Client};
use futures::future::join_all;
use parking_lot::Mutex;
use reqwest::{Certificate, Identity, Url, redirect};
use serde::{Deserialize, Serialize};

use super::client::{CALL_LIMIT, EtcdOptions, call};

const LOOK_PAUSE: Duration = Duration::from_secs(5);
/// The share of its quota from which etcd counts as nearly full.
const NEARLY_FULL: f64 = 0.8;

/// The database of etcd's fullest member.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EtcdSpace {
    /// The database's size. It is absent if etcd does not serve `/metrics` on its client port.
    pub bytes: Option<u64>,
    /// The limit on that size. It is absent with `bytes`, or if etcd has no quota.
    pub quota_bytes: Option<u64>,
    /// Whether etcd has raised its NOSPACE alarm, and so refuses all writes.
    pub is_full: bool,
}

impl EtcdSpace {
    pub const REMEDY: &str = "run `etcdctl compact REVISION` with the revision that `etcdctl \
        endpoint status -w json` shows, then `etcdctl defrag --cluster` and `etcdctl alarm \
        disarm`; and start etcd with --auto-compaction-retention=10m or a larger \
        --quota-backend-bytes";

    fn share(&self) -> f64 {
        self.bytes.zip(self.quota_bytes).map_or(0.0, |(bytes, quota)| bytes as f64 / quota as f64)
    }

    /// Returns what an operator must know, if etcd is full or nearly so.
    pub fn warning(&self) -> Option<String> {
        if self.is_full {
            return Some(
                "etcd is full (NOSPACE), so no node can join and no shard can move".into(),
            );
        }
        let (bytes, quota) = (ByteSize(self.bytes?), ByteSize(self.quota_bytes?));
        let warning = format!("etcd is nearly full, with {bytes} of its quota of {quota}");
        (self.share() >= NEARLY_FULL).then_some(warning)
    }
}

/// Fetches etcd's `/metrics`, which before version 3.6 is the only place that has its quota.
async fn read_metrics(options: &EtcdOptions, url: &str) -> Result<String> {
    let is_tls = options.uses_tls(url);
    let scheme = if is_tls { "https" } else { "http" };
    let address = url.split_once("://").map_or(url, |(_, address)| address);
    let mut url = Url::parse(&format!("{scheme}://{address}"))?.join("/metrics")?;
    let mut client = reqwest::Client::builder()
        .no_proxy()
        .redirect(redirect::Policy::none())
        .timeout(CALL_LIMIT);
    if let Some(ca) = &options.ca {
        client = client.tls_certs_only(Certificate::from_pem_bundle(&std::fs::read(ca)?)?);
    } else if !is_tls {
        // Loading the system's authorities fails on a system that has none.
        client = client.tls_certs_only([]);
    }
    if let Some((certificate, key)) = &options.identity {
        let pem = [std::fs::read(certificate)?, std::fs::read(key)?].join(&b'\n');
        client = client.identity(Identity::from_pem(&pem)?);
    }
    if let Some(name) = options.server_name.as_ref().filter(|_| is_tls) {
        let (host, port) = url.host_str().zip(url.port_or_known_default()).context("no host")?;
        let addresses: Vec<_> = tokio::net::lookup_host(format!("{host}:{port}")).await?.collect();
        client = client.resolve_to_addrs(name, &addresses);
        url.set_host(Some(name))?;
    }
    let client = tokio::task::spawn_blocking(|| client.build()).await??;
    Ok(client.get(url).send().await?.error_for_status()?.text().await?)
}

fn positive_gauge(metrics: &str, name: &str) -> Option<u64> {
    let value = metrics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))?;
    value.parse::<f64>().ok().filter(|value| *value > 0.0).map(|value| value as u64)
}

/// Reads one member's size and alarms. This uses a connection of its own, since a full etcd grants
/// no lease and so allows no session.
async fn look(options: &EtcdOptions, url: &str, kept: &mut Option<Client>) -> Result<EtcdSpace> {
    let mut client = match kept.take() {
        Some(client) => client,
        None => call(Client::connect([url], Some(options.for_url(url)?))).await?,
    };
    let alarms = call(client.alarm(AlarmAction::Get, AlarmType::None, None)).await?;
    *kept = Some(client);
    let metrics = read_metrics(options, url).await;
    let metrics = metrics.inspect_err(|cause| tracing::debug!("no metrics from {url}: {cause:#}"));
    let metrics = metrics.unwrap_or_default();
    Ok(EtcdSpace {
        bytes: positive_gauge(&metrics, "etcd_mvcc_db_total_size_in_bytes"),
        quota_bytes: positive_gauge(&metrics, "etcd_server_quota_backend_bytes"),
        is_full: alarms.alarms().iter().any(|it| it.alarm() == AlarmType::Nospace),
    })
}

/// Keeps `latest` up to date. It is `None` while no member answers.
pub(super) async fn follow(options: &EtcdOptions, latest: &Mutex<Option<EtcdSpace>>) -> Infallible {
    let (mut clients, mut warned) = (vec![None; options.urls.len()], None);
    loop {
        let looks = options.urls.iter().zip(&mut clients).map(|(url, it)| look(options, url, it));
        let members = join_all(looks).await.into_iter().flatten();
        let fullest = members.max_by(|a, b| a.share().total_cmp(&b.share()));
        *latest.lock() = fullest;
        let warning = fullest.and_then(|space| Some((space.is_full, space.warning()?)));
        if let Some((_, text)) = warning.as_ref().filter(|(is_full, _)| warned != Some(*is_full)) {
            tracing::warn!("{text}; {}", EtcdSpace::REMEDY);
        }
        warned = warning.map(|(is_full, _)| is_full);
        tokio::time::sleep(LOOK_PAUSE).await;
    }
}
