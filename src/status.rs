//! `trackyard status`

use std::io::Write;

use anyhow::Result;
use bytesize::ByteSize;
use trackyard_cluster::Role;
use trackyard_router::Status;

use crate::client::{Client, printable};
use crate::flags;
use crate::table::table;

pub async fn show(flags: flags::Status) -> Result<()> {
    let status = Client::new(flags.server)?.get("/v1/cluster").await?;
    let text = match flags.json {
        true => serde_json::to_string_pretty(&status)?,
        false => printable(&describe(&serde_json::from_value(status)?)),
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

fn describe(status: &Status) -> String {
    let state =
        status.waiting_for.as_ref().map_or("ready".into(), |what| format!("waiting for {what}"));
    let mut lines = vec![format!("{} ({}): {state}", status.model, status.weights)];
    if status.total_shards > 0 {
        let (shards, copies) = (status.total_shards, status.min_replicas);
        lines.push(format!("{shards} shards; fewest live copies: {copies}"));
    }
    lines.extend(status.etcd_outage.iter().map(|outage| format!("no answer from {outage}")));
    if status.allow_mixed_numerics {
        lines.push("mixed numerics are allowed: answers may depend on the node".into());
    }

    let header = ["NODE", "STATE", "HTTP", "DEVICE", "SHARDS", "MEMORY", "TOKENS", "SEQUENCES"];
    let rows = status.nodes.iter().map(|node| {
        let state = match node.problem {
            Some(_) => "not in use".into(),
            None if status.controller.as_ref() == Some(&node.id) => "controller".into(),
            None => format!("{:?}", node.state).to_lowercase(),
        };
        let shown = |applies: bool, value: &dyn ToString| {
            if applies { value.to_string() } else { "-".into() }
        };
        let computes = node.role != Role::Router;
        [
            node.id.clone(),
            state,
            node.http_address.clone(),
            shown(computes, &node.device),
            shown(computes, &node.shards),
            shown(node.shards > 0, &ByteSize(node.shard_bytes)),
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
