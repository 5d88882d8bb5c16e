//! `trackyard doctor --url`: finds out what slows a cluster.

mod findings;
mod measurements;

use std::io::{Write, stdout};

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;

use self::findings::Finding;
use self::measurements::{Host, Link, Measurements, measure};
use crate::client::{Client, printable};
use crate::flags::Server;
use crate::table::table;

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
    let status = serde_json::from_value(client.get("/v1/cluster").await?)?;
    let measurements = measure(&client, &status).await;
    let findings = findings::find(&status, &measurements);
    let Measurements { hosts, links, .. } = measurements;
    let text = match json {
        true => format!("{:#}", json!({"hosts": hosts, "links": links, "findings": findings})),
        false => describe(&hosts, &links, &findings),
    };
    Ok(writeln!(stdout(), "{text}")?)
}
