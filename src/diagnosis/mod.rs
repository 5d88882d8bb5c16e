//! `trackyard doctor --url`

mod findings;

use std::io::{Write, stdout};

use anyhow::Result;
use bytesize::ByteSize;
use futures::future::join_all;
use serde::Serialize;
use serde_json::{Value, json};
use trackyard_cluster::Role;
use trackyard_router::{NodeStatus, Status, THIS_ROUTER};
use trackyard_wire::LinkReport;
use trackyard_wire::control::HostReport;

use self::findings::Finding;
use crate::client::{Client, printable};
use crate::flags::Server;
use crate::table::table;

#[derive(Serialize)]
struct Host {
    node: String,
    name: String,
    #[serde(flatten)]
    report: HostReport,
}

#[derive(Serialize)]
struct Link {
    from: String,
    to: String,
    #[serde(flatten)]
    report: LinkReport,
}

/// Whether `from` makes a link to `to` on which tokens travel.
fn carries_tokens(from: &NodeStatus, to: &NodeStatus) -> bool {
    match (from.role, to.role) {
        (Role::Router, Role::Track) => to.rank == Some(0),
        (Role::Track, Role::Track) => {
            from.lead.is_some() && from.lead == to.lead && from.rank < to.rank
        }
        (Role::Track, Role::Expert) => true,
        _ => false,
    }
}

fn parse<T: serde::de::DeserializeOwned>(answer: Result<Value>) -> Result<T> {
    Ok(serde_json::from_value(answer?)?)
}

async fn examine(client: &Client, status: &Status) -> (Vec<Host>, Vec<Link>, Vec<Finding>) {
    let router = status.nodes.iter().find(|node| node.role == Role::Router);
    let router =
        router.map(|any| NodeStatus { id: THIS_ROUTER.into(), name: "-".into(), ..any.clone() });
    let linked = status.nodes.iter().filter(|node| node.wire_version.is_some());
    let nodes: Vec<_> = router.iter().chain(linked).collect();
    let (mut hosts, mut links, mut silent) = (Vec::new(), Vec::new(), Vec::new());
    // First, since the surveys fill buffers and use up CPU quotas.
    let paths: Vec<_> =
        nodes.iter().map(|node| format!("/v1/cluster/nodes/{}/host", node.id)).collect();
    for (node, answer) in
        nodes.iter().zip(join_all(paths.iter().map(|path| client.get(path))).await)
    {
        match parse(answer) {
            Ok(report) => {
                hosts.push(Host { node: node.id.clone(), name: node.name.clone(), report })
            }
            Err(cause) => silent.push(findings::silence(&node.id, &cause)),
        }
    }
    let pairs = nodes.iter().flat_map(|from| nodes.iter().map(move |to| (from, to)));
    let pairs: Vec<_> = pairs.filter(|(from, to)| carries_tokens(from, to)).collect();
    tracing::info!("measuring {} links, one at a time and for a second each", pairs.len());
    for (from, to) in pairs.into_iter().map(|(from, to)| (from.id.clone(), to.id.clone())) {
        let path = format!("/v1/cluster/nodes/{from}/links/{to}");
        let answer = async { Ok(client.post(&path, &Value::Null).await?.json().await?) };
        match parse(answer.await) {
            Ok(report) => links.push(Link { from, to, report }),
            Err(cause) => silent.push(findings::silence(&format!("{from} → {to}"), &cause)),
        }
    }
    (hosts, links, silent)
}

fn describe(hosts: &[Host], links: &[Link], findings: &[Finding]) -> String {
    let host_rows = hosts.iter().map(|Host { node, name, report }| {
        let size = |bytes: usize| ByteSize(bytes as u64).to_string();
        [
            node.clone(),
            name.clone(),
            size(report.socket.receive_buffer_bytes),
            size(report.socket.send_buffer_bytes),
            report.socket.dropped_packets.to_string(),
            report.cpu_limit.map_or("none".into(), |cores| format!("{cores:.2}")),
            format!("{:.0}%", 100.0 * report.cpu_throttled),
        ]
    });
    let link_rows = links.iter().map(|Link { from, to, report }| {
        let rate = |bytes: f64| format!("{:.2} Gbit/s", 8.0 * bytes / 1e9);
        [
            from.clone(),
            to.clone(),
            format!("{:.2} ms", 1e3 * report.round_trip_seconds),
            rate(report.send_bytes_per_second),
            rate(report.receive_bytes_per_second),
            report.mtu.to_string(),
            format!("{:.1}%", 100.0 * report.loss),
        ]
    });
    let mut parts = vec![
        table(
            ["NODE", "NAME", "UDP IN", "UDP OUT", "DROPPED", "CPU LIMIT", "THROTTLED"],
            host_rows,
        ),
        table(["FROM", "TO", "ROUND TRIP", "THERE", "BACK", "MTU", "LOSS"], link_rows),
    ];
    parts.extend(findings.iter().map(|Finding { problem, places, fix }| {
        format!("{problem}: {}\n  Fix: {fix}", places.join(", "))
    }));
    parts.extend(
        findings.is_empty().then(|| "Nothing in the links or hosts slows the cluster.".into()),
    );
    printable(&parts.join("\n\n"))
}

pub async fn run(server: Server, json: bool) -> Result<()> {
    let client = Client::new(server)?;
    let status = parse(client.get("/v1/cluster").await)?;
    let (hosts, links, silent) = examine(&client, &status).await;
    let findings: Vec<_> =
        silent.into_iter().chain(findings::find(&status, &hosts, &links)).collect();
    let text = match json {
        true => format!("{:#}", json!({"hosts": hosts, "links": links, "findings": findings})),
        false => describe(&hosts, &links, &findings),
    };
    Ok(writeln!(stdout(), "{text}")?)
}
