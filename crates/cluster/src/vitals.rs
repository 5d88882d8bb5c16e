//! What every node can tell of itself and its links, to Prometheus and to `doctor`.

use std::time::Duration;

use anyhow::{Context, Result};
use trackyard_service::CpuQuota;
use trackyard_wire::control::HostReport;
use trackyard_wire::{LinkCounts, LinkReport};

use crate::{EtcdSpace, Node, Peer};

/// The time limit on a survey, which is ten times what a survey takes on a good link.
pub const SURVEY_LIMIT: Duration = Duration::from_secs(10);

/// A metric whose value is read from a `T` at each scrape.
struct Scraped<T, V> {
    name: &'static str,
    help: &'static str,
    value: fn(T) -> V,
}

const LINK_METRICS: [Scraped<LinkCounts, f64>; 5] = [
    Scraped {
        name: "link_sent_bytes_total",
        help: "UDP payload sent to a peer",
        value: |c| c.sent_bytes as f64,
    },
    Scraped {
        name: "link_received_bytes_total",
        help: "UDP payload from a peer",
        value: |c| c.received_bytes as f64,
    },
    Scraped {
        name: "link_sent_packets_total",
        help: "Packets sent to a peer",
        value: |c| c.sent_packets as f64,
    },
    Scraped {
        name: "link_lost_packets_total",
        help: "Packets sent to a peer and lost",
        value: |c| c.lost_packets as f64,
    },
    Scraped {
        name: "link_round_trip_seconds",
        help: "QUIC's smoothed round trip",
        value: |c| c.round_trip.as_secs_f64(),
    },
];

const ETCD_METRICS: [Scraped<EtcdSpace, Option<u64>>; 3] = [
    Scraped {
        name: "etcd_bytes",
        help: "The database of etcd's fullest member",
        value: |space| space.bytes,
    },
    Scraped {
        name: "etcd_quota_bytes",
        help: "The size at which that database is full",
        value: |space| space.quota_bytes,
    },
    Scraped {
        name: "etcd_full",
        help: "Whether etcd has raised NOSPACE",
        value: |space| Some(space.is_full.into()),
    },
];

impl Node {
    pub(crate) fn export_vitals(&self) -> prometheus::Result<()> {
        let (metrics, member) = (&self.metrics, self.member.borrow());
        let described = metrics.clone().labelled("role", &member.role.to_string());
        described.labelled("release", &member.release).gauge("node_info", "Always 1")?.set(1);
        let readiness = self.readiness.clone();
        let is_ready = move || Some(readiness.waiting_for().is_none().into());
        metrics.scraped_value("ready", "Whether /readyz is 200", is_ready)?;
        let cluster = self.cluster.clone();
        let has_etcd = move || Some(cluster.peek().outage.is_none().into());
        metrics.scraped_value("etcd_up", "Whether etcd answers this node", has_etcd)?;

        for Scraped { name, help, value } in ETCD_METRICS {
            let cluster = self.cluster.clone();
            metrics.scraped_value(
                name,
                help,
                move || Some(value(cluster.etcd_space()?)? as f64),
            )?;
        }

        let endpoint = self.endpoint.clone();
        let dropped = move || Some(endpoint.socket().dropped_packets as f64);
        metrics.scraped_value("udp_dropped_packets_total", "Arrivals at a full buffer", dropped)?;
        let periods =
            |count: fn(CpuQuota) -> u64| move || Some(CpuQuota::detect().map_or(0, count) as f64);
        let help = "Scheduler periods under a CPU limit";
        metrics.scraped_value("cpu_periods_total", help, periods(|quota| quota.periods))?;
        let (help, throttled) =
            ("Periods in which the CPU limit stopped the node", periods(|q| q.throttled_periods));
        metrics.scraped_value("cpu_throttled_periods_total", help, throttled)?;

        for Scraped { name, help, value } in LINK_METRICS {
            let links = self.token_links.clone();
            metrics.exact().scraped(name, help, ["peer"], move || {
                links.lock().iter().map(|(id, link)| ([id.clone()], value(link.counts()))).collect()
            })?;
        }
        Ok(())
    }

    pub fn host(&self) -> HostReport {
        let quota = CpuQuota::detect();
        let throttled = |q: &CpuQuota| q.throttled_periods as f64 / q.periods.max(1) as f64;
        HostReport {
            socket: self.endpoint.socket(),
            cpu_throttled: quota.as_ref().map_or(0.0, throttled),
            cpu_limit: quota.map(|quota| quota.cores),
        }
    }

    /// Measures the link to a member. This opens a new link, so that the links that carry tokens
    /// keep their congestion windows.
    pub async fn survey(&self, id: &str) -> Result<LinkReport> {
        let _only = self.surveying.try_lock().ok().context("it is measuring another link")?;
        let view = self.cluster.peek();
        let member = view.member(id).with_context(|| format!("{} knows no {id}", self.id))?;
        let survey =
            async { Ok(Peer::connect(&self.endpoint, member).await?.link.survey().await?) };
        let surveyed = tokio::time::timeout(SURVEY_LIMIT, survey).await;
        surveyed.ok().with_context(|| format!("2 MiB took over {SURVEY_LIMIT:?}"))?
    }
}
