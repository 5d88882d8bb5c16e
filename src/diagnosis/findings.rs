//! Turns a cluster's measurements into problems, each with its fix.

use std::net::SocketAddr;

use serde::Serialize;
use trackyard_cluster::EtcdSpace;
use trackyard_router::{NodeStatus, Status, THIS_ROUTER};

use super::measurements::{Host, Link, Measurements, Unmeasured};

/// A slow round trip takes several times what one switch and two network threads take.
const SLOW_ROUND_TRIP_SECONDS: f64 = 1e-3;
/// A slow link carries less than gigabit Ethernet does.
const SLOW_BYTES_PER_SECOND: f64 = 0.8e9 / 8.0;
/// Overlay networks leave an MTU of 1,450 or 1,420, and MTU discovery may find 20 bytes less.
const SMALL_MTU: u16 = 1380;
/// The share of lost packets above which a link is reported.
const LOSSY: f64 = 0.005;
/// The share of throttled scheduler periods above which a host is reported.
const THROTTLED: f64 = 0.05;

#[derive(Serialize)]
pub(super) struct Finding {
    pub problem: String,
    /// The nodes or links that have the problem.
    pub places: Vec<String>,
    pub fix: &'static str,
}

/// Returns what to do about a node's problem.
fn remedy(node: &NodeStatus, problem: &str) -> &'static str {
    let is_on_loopback = node.address.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_loopback());
    match problem.strip_prefix("unreachable") {
        None => "see its log",
        Some(cause) if cause.contains("certificate") => {
            "the node and the router do not trust each other's CA; give both the same --tls-dir"
        }
        Some(cause) if cause.contains("wire version") => {
            "install the router's release on that node"
        }
        Some(_) if is_on_loopback => {
            "the node is on a loopback address, which no other machine reaches; if it still runs, \
             restart it with --listen 0.0.0.0:PORT and --advertise HOST"
        }
        Some(_) => "see its log, and that UDP reaches its --advertise address",
    }
}

pub(super) fn find(status: &Status, measurements: &Measurements) -> Vec<Finding> {
    let Measurements { hosts, links, unmeasured } = measurements;
    let on_hosts = |problem: &str, applies: fn(&Host) -> bool, fix| Finding {
        problem: problem.into(),
        places: hosts.iter().filter(|host| applies(host)).map(|host| host.node.clone()).collect(),
        fix,
    };
    let on_links = |problem: &str, applies: fn(&Link) -> bool, fix| {
        let found = links.iter().filter(|link| applies(link));
        let places = found.map(|link| format!("{} → {}", link.from, link.to)).collect();
        Finding { problem: problem.into(), places, fix }
    };
    let found = [
        on_hosts(
            "A CPU limit stops the node in over 5% of the scheduler's periods, and every token \
             waits",
            |host| host.report.cpu_throttled > THROTTLED,
            "remove the CPU limit and keep the request, or make it one core more than --threads",
        ),
        on_hosts(
            "Packets have been dropped at a small UDP buffer",
            |Host { report, .. }| {
                report.socket.dropped_packets > 0 && report.socket.receive_buffer_bytes < 4 << 20
            },
            "`sysctl -w net.core.rmem_max=4194304 net.core.wmem_max=4194304` on the host (a pod \
             cannot), then restart the node with --udp-buffer at its default",
        ),
        on_links(
            "Over 0.5% of packets are lost on a quiet link, and each loss stalls a layer",
            |link| link.report.loss > LOSSY,
            "look for errors and drops with `ip -s link` on both hosts, and for a limit on UDP \
             between them",
        ),
        on_links(
            "A round trip takes over 1 ms, which every token pays at every layer",
            |link| link.report.round_trip_seconds > SLOW_ROUND_TRIP_SECONDS,
            "move the nodes into one zone, out of any service mesh, and leave each a core beyond \
             --threads",
        ),
        on_links(
            "Under 0.8 Gbit/s gets through, which slows prompts",
            |Link { report, .. }| {
                report.send_bytes_per_second.min(report.receive_bytes_per_second)
                    < SLOW_BYTES_PER_SECOND
            },
            "mend loss, distance and throttling first; then remove any bandwidth limit, or use a \
             faster link",
        ),
        on_links(
            "The MTU is under 1,380, so a frame takes more packets",
            |link| link.report.mtu < SMALL_MTU,
            "raise the MTU of the overlay or tunnel between the hosts",
        ),
    ];
    let troubled = status.nodes.iter().filter_map(|node| Some((node, node.problem.as_ref()?)));
    let troubled = troubled.map(|(node, problem)| Finding {
        problem: format!("A node is {problem}"),
        places: vec![node.id.clone()],
        fix: remedy(node, problem),
    });
    let unready = status.waiting_for.iter().map(|what| Finding {
        problem: format!("The cluster is waiting for {what}"),
        places: vec![THIS_ROUTER.into()],
        fix: "start or mend what is missing",
    });
    let etcd = status.etcd_space.and_then(|space| space.warning()).map(|problem| Finding {
        problem,
        places: vec!["etcd".into()],
        fix: EtcdSpace::REMEDY,
    });
    let unmeasured = unmeasured.iter().map(|Unmeasured { place, cause }| Finding {
        problem: format!("Not measured ({cause})"),
        places: vec![place.clone()],
        fix: "see that node's log, and that firewalls and NetworkPolicies pass UDP to its port",
    });
    let all = unmeasured.chain(unready).chain(etcd).chain(troubled).chain(found);
    all.filter(|finding| !finding.places.is_empty()).collect()
}
