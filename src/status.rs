//! `trackyard status`: prints a cluster's nodes, and the losses that it would survive.

use std::io::Write;

use anyhow::Result;
use bytesize::ByteSize;
use trackyard_cluster::Role;
use trackyard_router::{Status, Survives};

use crate::client::{Client, printable};
use crate::flags;
use crate::table::table;

pub async fn run(flags: flags::Status) -> Result<()> {
    let status = Client::new(flags.server)?.get("/v1/cluster").await?;
    let text = match flags.json {
        true => serde_json::to_string_pretty(&status)?,
        false => printable(&describe(&serde_json::from_value(status)?)),
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

fn describe_losses(survives: &Survives) -> String {
    let any = |count: usize, what: &str| match count {
        0 => (false, format!("any {what}")),
        1 => (true, format!("any {what}")),
        _ => (true, format!("any {count} {what}s")),
    };
    let losses = [
        Some(any(survives.expert_nodes, "expert node")),
        Some(any(survives.track_groups, "track group")),
        Some(any(survives.routers, "router")),
        Some(any(survives.any_host.into(), "host")),
        survives.any_zone.map(|survived| any(survived.into(), "zone")),
        survives.all_preemptible_nodes.map(|survived| (survived, "all preemptible nodes".into())),
    ];
    let lines = [(true, "survives the loss of"), (false, "may not survive the loss of")].map(
        |(kind, lead)| {
            let names = losses.iter().flatten().filter(|(survived, _)| *survived == kind);
            let names: Vec<_> = names.map(|(_, name)| name.as_str()).collect();
            (!names.is_empty()).then(|| format!("{lead}: {}", names.join(", ")))
        },
    );
    lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

fn describe(status: &Status) -> String {
    let state =
        status.waiting_for.as_ref().map_or("ready".into(), |what| format!("waiting for {what}"));
    let mut lines = vec![format!("{} ({}): {state}", status.model, status.weights)];
    if status.total_shards > 0 {
        let (shards, copies) = (status.total_shards, status.min_replicas);
        let pending = Some(status.pending_copies).filter(|&count| count > 0);
        let pending = pending.map(|count| format!("; {count} being loaded")).unwrap_or_default();
        lines.push(format!("{shards} shards; fewest live copies: {copies}{pending}"));
    }
    lines.extend(status.ready.then(|| describe_losses(&status.survives)));
    lines.extend(status.etcd_outage.iter().map(|outage| format!("no answer from {outage}")));
    lines.extend(status.etcd_warning.clone());
    if status.allow_mixed_numerics {
        lines.push("mixed numerics are allowed: answers may depend on the node".into());
    }

    let header = [
        "NODE",
        "HOST",
        "STATE",
        "HTTP",
        "DEVICE",
        "SHARDS",
        "MEMORY",
        "RESIDENT",
        "SPEED",
        "TOKENS",
        "SEQUENCES",
    ];
    let rows = status.nodes.iter().map(|node| {
        let state = match node.problem {
            Some(_) => "in trouble".into(),
            None if status.controller.as_ref() == Some(&node.id) => "controller".into(),
            None => format!("{:?}", node.state).to_lowercase(),
        };
        let shown = |applies: bool, value: &dyn ToString| {
            if applies { value.to_string() } else { "-".into() }
        };
        let computes = node.role != Role::Router;
        let [held, limit] = [node.shard_bytes, node.memory_bytes].map(ByteSize);
        let memory = match node.role {
            Role::Expert => format!("{held} of {limit}"),
            _ => shown(node.memory_bytes > 0, &limit),
        };
        [
            node.id.clone(),
            node.host.replace(['\n', '\t'], " "),
            state,
            node.http_address.clone(),
            shown(computes, &node.device),
            shown(computes, &node.shards),
            memory,
            shown(node.resident_bytes > 0, &ByteSize(node.resident_bytes)),
            node.speed.map_or("-".into(), |speed| format!("{speed:.2}")),
            shown(computes, &node.tokens),
            shown(node.role == Role::Track, &node.sequences),
        ]
    });
    lines.push(format!("\n{}", table(header, rows)));
    for lead in
        status.nodes.iter().filter(|node| status.tracks > 1 && node.lead.as_ref() == Some(&node.id))
    {
        let mut members: Vec<_> =
            status.nodes.iter().filter(|node| node.lead == lead.lead).collect();
        members.sort_by_key(|node| node.rank);
        let ids: Vec<_> = members.iter().map(|node| node.id.as_str()).collect();
        lines.push(format!("track group, lead first: {}", ids.join(", ")));
    }
    for node in &status.nodes {
        lines.extend(node.problem.iter().map(|problem| format!("{} is {problem}", node.id)));
    }
    lines.join("\n")
}
