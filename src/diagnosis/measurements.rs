//! Has a cluster's nodes measure their hosts and the links between them.

use anyhow::{Error, Result};
use futures::future::join_all;
use serde::Serialize;
use serde_json::Value;
use trackyard_cluster::Role;
use trackyard_router::{NodeStatus, Status, THIS_ROUTER};
use trackyard_wire::LinkReport;
use trackyard_wire::control::HostReport;

use crate::client::Client;

#[derive(Serialize)]
pub(super) struct Host {
    pub node: String,
    pub name: String,
    #[serde(flatten)]
    pub report: HostReport,
}

#[derive(Serialize)]
pub(super) struct Link {
    pub from: String,
    pub to: String,
    #[serde(flatten)]
    pub report: LinkReport,
}

/// A node or link that could not be measured.
pub(super) struct Unmeasured {
    pub place: String,
    pub cause: Error,
}

#[derive(Default)]
pub(super) struct Measurements {
    pub hosts: Vec<Host>,
    pub links: Vec<Link>,
    pub unmeasured: Vec<Unmeasured>,
}

/// Returns whether `from` makes a link to `to` on which tokens travel.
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

pub(super) async fn measure(client: &Client, status: &Status) -> Measurements {
    let router = status.nodes.iter().find(|node| node.role == Role::Router);
    let router =
        router.map(|any| NodeStatus { id: THIS_ROUTER.into(), name: "-".into(), ..any.clone() });
    let linked = status.nodes.iter().filter(|node| node.wire_version.is_some());
    let nodes: Vec<_> = router.iter().chain(linked).collect();
    let mut all = Measurements::default();
    // The hosts report first, since measuring the links fills buffers and uses up CPU quotas.
    let paths: Vec<_> =
        nodes.iter().map(|node| format!("/v1/cluster/nodes/{}/host", node.id)).collect();
    for (node, answer) in
        nodes.iter().zip(join_all(paths.iter().map(|path| client.get(path))).await)
    {
        match parse(answer) {
            Ok(report) => {
                all.hosts.push(Host { node: node.id.clone(), name: node.name.clone(), report })
            }
            Err(cause) => all.unmeasured.push(Unmeasured { place: node.id.clone(), cause }),
        }
    }
    let pairs = nodes.iter().flat_map(|from| nodes.iter().map(move |to| (from, to)));
    let pairs: Vec<_> = pairs.filter(|(from, to)| carries_tokens(from, to)).collect();
    tracing::info!("measuring {} links, one at a time and for a second each", pairs.len());
    for (from, to) in pairs.into_iter().map(|(from, to)| (from.id.clone(), to.id.clone())) {
        let path = format!("/v1/cluster/nodes/{from}/links/{to}");
        let answer = async { Ok(client.post(&path, &Value::Null).await?.json().await?) };
        match parse(answer.await) {
            Ok(report) => all.links.push(Link { from, to, report }),
            Err(cause) => {
                all.unmeasured.push(Unmeasured { place: format!("{from} → {to}"), cause })
            }
        }
    }
    all
}
