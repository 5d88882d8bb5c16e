//! Every router follows where the tokens go, for its metrics and for `GET /v1/cluster/activity`.

mod events;
mod rates;
mod reading;
mod routing;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, MissedTickBehavior, interval};
use trackyard_api::RequestMetrics;
use trackyard_cluster::{Node, Peers, Role};
use trackyard_metrics::Metrics;
use trackyard_placement::ShardId;
use trackyard_wire::control::{Load, within};

use self::events::Events;
use self::rates::{Rates, Totals};
use self::reading::Reading;
use self::routing::{Layer, Routing};
use crate::Served;

const PERIOD: Duration = Duration::from_secs(1);

/// What the monitor knows. It is replaced whole at each look, so that readers never wait for one.
#[derive(Clone)]
struct Snapshot {
    routing: Routing,
    rates: Rates,
    events: Events,
}

#[derive(Clone)]
pub(crate) struct Monitor {
    node: Node,
    peers: Peers,
    requests: Arc<RequestMetrics>,
    snapshot: Arc<Mutex<Arc<Snapshot>>>,
}

impl Monitor {
    pub fn new(
        node: &Node,
        peers: Peers,
        served: Arc<Served>,
        requests: Arc<RequestMetrics>,
    ) -> Result<Self> {
        let routing = Routing::new(served.shards.keys().copied());
        let snapshot = Snapshot { routing, rates: Rates::default(), events: Events::default() };
        let snapshot = Arc::new(Mutex::new(snapshot.into()));
        let monitor = Self { node: node.clone(), peers, requests, snapshot };
        monitor.export(&node.metrics)?;
        Ok(monitor)
    }

    fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.lock().clone()
    }

    fn export(&self, metrics: &Metrics) -> prometheus::Result<()> {
        let by_layer = |name, help, value: fn(&Layer) -> Option<f64>| {
            let snapshot = self.snapshot.clone();
            metrics.scraped(name, help, ["track", "layer"], move || {
                let labels = |layer: &Layer| [layer.track, layer.layer].map(|n| n.to_string());
                let layers = &snapshot.lock().routing.layers;
                layers.iter().filter_map(|layer| Some((labels(layer), value(layer)?))).collect()
            })
        };
        by_layer("layer_tokens_total", "Tokens over all its experts", |layer| {
            Some(layer.total as f64)
        })?;
        by_layer("layer_balance", "The mean node's recent tokens over the busiest one's", |l| {
            l.balance
        })?;
        by_layer("gate_entropy", "How evenly recent tokens chose experts, from 0 to 1", |l| {
            l.entropy
        })?;
        let (snapshot, help) =
            (self.snapshot.clone(), "Recent tokens, as a multiple of the layer's mean");
        metrics.scraped("hot_expert_load", help, ["track", "layer", "expert"], move || {
            let hottest = &snapshot.lock().routing.hottest;
            let labels = |id: ShardId| [id.track, id.layer, id.expert].map(|n| n.to_string());
            hottest.iter().map(|&(id, load)| (labels(id), load)).collect()
        })
    }

    pub fn routes(&self) -> Router {
        let monitor = self.clone();
        let activity = async move || {
            let (snapshot, peers) = (monitor.snapshot(), monitor.peers.peek());
            // With 15,000 shards this takes long enough to hold up tokens.
            let body = spawn_blocking(move || {
                let Snapshot { routing, rates, events } = &*snapshot;
                let holders = peers.live.values().map(|peer| &peer.member);
                json!({
                    "holders": Vec::from_iter(peers.live.keys()),
                    "layers": routing.describe(holders),
                    "nodes": rates.nodes,
                    "history": rates.history,
                    "events": events.recent,
                })
                .to_string()
            });
            body.await.map(|body| ([(CONTENT_TYPE, "application/json")], body)).map_err(drop)
        };
        Router::new().route("/v1/cluster/activity", get(activity))
    }

    pub async fn run(&self) -> Result<Infallible> {
        let (start, mut ticks) = (Instant::now(), interval(PERIOD));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut last: BTreeMap<String, Load> = BTreeMap::new();
        loop {
            ticks.tick().await;
            let (view, table) = (self.node.cluster.peek(), self.peers.peek());
            last.retain(|id, _| table.live.contains_key(id) || view.member(id).is_some());
            let loads = table.live.values().map(|peer| peer.control.load(within(PERIOD)));
            let answers = table.live.values().zip(join_all(loads).await);
            let readings = answers.filter_map(|(peer, load)| {
                // A node that misses a look keeps its recent tokens.
                let now = load.ok().or_else(|| last.get(&peer.member.id).cloned())?;
                let member = peer.member.clone();
                // What a node did before this router began is not recent.
                let is_new = now.age_seconds < (start.elapsed() + PERIOD).as_secs_f64();
                let first = || if is_new { Load::default() } else { now.clone() };
                let before = last.insert(member.id.clone(), now.clone()).unwrap_or_else(first);
                Some(Reading { member, before, now })
            });
            let (readings, totals): (Vec<_>, _) = (readings.collect(), Totals::of(&self.requests));
            let leads = || readings.iter().filter(|r| !r.member.group.is_empty()).map(|r| &r.now);
            let (used, pages) = leads().fold((0.0, 0.0), |(used, pages), load| {
                (used + load.kv_pages_used as f64, pages + load.kv_pages as f64)
            });
            self.requests.kv_cache_usage.set(used / f64::max(pages, 1.0));

            let (old, time) = (self.snapshot(), SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64());
            let next = spawn_blocking(move || {
                let mut snapshot = Snapshot::clone(&old);
                snapshot.routing.observe(&readings, PERIOD);
                snapshot.rates.observe(&readings, totals, time);
                let routers = view.members.iter().filter(|member| member.role == Role::Router);
                let members = routers.chain(table.live.values().map(|peer| &peer.member));
                snapshot.events.observe(members, &view, time);
                snapshot
            });
            let next = next.await?.into();
            *self.snapshot.lock() = next;
        }
    }
}

#[cfg(test)]
fn member(id: &str, shards: impl IntoIterator<Item = ShardId>) -> trackyard_cluster::Member {
    let record = json!({
        "id": id, "role": "expert", "state": "serving", "name": "", "release": "", "address": "",
        "http_address": "", "host": "", "zone": "", "preemptible": false, "device": "",
        "numerics": "", "model": "", "memory_bytes": 0, "group": [], "context_tokens": 0,
        "shards": [], "stamp": 0, "cached": [], "adapters": [], "adapter_troubles": [],
    });
    let member = serde_json::from_value(record).unwrap();
    trackyard_cluster::Member { shards: shards.into_iter().collect(), ..member }
}
