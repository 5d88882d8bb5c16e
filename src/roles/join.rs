//! `trackyard join`: runs an expert node in the cluster of a `serve --invite`.

use std::convert::Infallible;
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result};
use trackyard_cluster::{Joined, LEASE, Node, NodeOptions, Role, Site, State, Token, View};
use trackyard_expert_node::Options;
use trackyard_privacy::Privacy;
use trackyard_service::{HttpListener, Readiness, host_name, shutdown_signal};

use super::expert::run_node;
use super::invite::COORDINATOR_PORT;
use super::process::{PROGRAM, any_address, on_free_port, serve_health, start_again};
use crate::flags::Join;
use crate::link_limit;

const MAX_TOKEN_FILE_BYTES: u64 = 8 << 10;
const LOOK_PAUSE: Duration = Duration::from_millis(500);

/// No error quotes the argument, which may be a token with a slip at its start.
fn read_token(given: &str) -> Result<Token> {
    if Token::is_meant(given) {
        return Token::parse(given);
    }
    let mut bytes = Vec::new();
    std::fs::File::open(given)
        .and_then(|file| file.take(MAX_TOKEN_FILE_BYTES).read_to_end(&mut bytes))
        .context("the argument is neither a token nor a file that can be read")?;
    Token::parse(&encoding_rs::UTF_8.decode(&bytes).0).context("the file holds no good token")
}

/// Keeps the node's record at the address at which the first machine now sees this one.
async fn follow_address(node: &Node, joined: &Joined) -> Infallible {
    let mut sessions = joined.sessions();
    while sessions.changed().await.is_ok() {
        let address =
            SocketAddr::new(sessions.borrow().own_address, node.endpoint.address().port());
        node.member.send_modify(|member| member.address = address.to_string());
    }
    std::future::pending().await
}

/// Says so if the track cannot make its link to this node, since only the other direction has been
/// shown to work.
async fn report_if_unreached(node: &Node) -> Infallible {
    let is_unreached = |view: &View| {
        let serving = || view.members.iter().filter(|it| it.state == State::Serving);
        let is_open = view.outage.is_none() && serving().any(|it| it.id == node.id);
        is_open && serving().filter_map(|it| it.links.as_ref()).any(|it| !it.contains(&node.id))
    };
    let mut time = Duration::ZERO;
    loop {
        tokio::time::sleep(LOOK_PAUSE).await;
        time = if is_unreached(&node.cluster.peek()) { time + LOOK_PAUSE } else { Duration::ZERO };
        if time == LEASE {
            tracing::warn!(
                "UDP is blocked: the first machine cannot reach this one at {}; open that port in \
                 the firewall, or give another address with --advertise",
                node.member.borrow().address
            );
        }
    }
}

/// Completes once the node is told to stop while the first machine is away, and so nobody could
/// take or use its shards.
async fn until_stopped_alone(node: &Node) {
    node.shutdown.cancelled().await;
    let mut cluster = node.cluster.clone();
    while cluster.view().outage.is_none() {
        cluster.changed().await;
    }
}

fn has_other_model(node: &Node) -> bool {
    let own = node.member.borrow().model.clone();
    !own.is_empty() && node.cluster.peek().model.as_ref().is_some_and(|it| it.identity() != own)
}

pub async fn join(flags: Join) -> Result<()> {
    let Join { token: given, listen, advertise, metrics_port, machine, state, compute, shards } =
        flags;
    let token = read_token(&given)?;
    LazyLock::force(&PROGRAM);
    let (device, memory_bytes) = compute.open()?;
    let options = shards.options(&compute, memory_bytes, Privacy::Plain)?;
    let health = match metrics_port {
        Some(port) => (listen.map_or_else(any_address, |it| it.ip()), port).into(),
        None => SocketAddr::from((Ipv4Addr::LOCALHOST, 0)),
    };
    let health = HttpListener::bind(health).await?;
    let (shutdown, name) = (shutdown_signal()?, machine.unwrap_or_else(host_name));
    let (folder, readiness) = (state.folder()?, Readiness::new(&name));
    let joining = trackyard_cluster::join(token.clone(), &folder, &name, &readiness);
    let Some(joined) = shutdown.run_until_cancelled(joining).await.transpose()? else {
        return Ok(());
    };
    let session = joined.sessions().borrow().clone();
    tracing::info!("{name} has joined the cluster at {}", session.coordinator());
    // The link is measured before shards fill it.
    let link = session.survey().await.ok();

    let is_address_seen = advertise.is_none() && listen.is_none_or(|it| it.ip().is_unspecified());
    let advertise = advertise.or(is_address_seen.then(|| session.own_address.to_string()));
    let bind = |listen| {
        let options = NodeOptions {
            listen,
            advertise: advertise.clone(),
            http_port: health.address.port(),
            site: Site { host: name.clone(), ..Site::default() },
            shard_series: compute.shard_series,
            drain_limit: None,
            ..NodeOptions::new(Role::Expert, joined.credentials(), shutdown.clone())
        };
        Node::new(joined.cluster.clone(), options)
    };
    let first_free = || on_free_port((any_address(), COORDINATOR_PORT + 1).into(), bind);
    let node = listen.map_or_else(first_free, bind)?;
    if metrics_port.is_none() {
        node.member.send_modify(|member| member.http_address = health.address.to_string());
    }
    serve_health(&node, health);
    if let Some(link) = link {
        tokio::spawn(link_limit::report(node.cluster.clone(), link, compute.threads()));
    }
    let result = tokio::select! {
        result = run_node(node.clone(), device, Options { reads_checkpoint: false, ..options }) => result,
        removal = joined.until_removed() => Err(removal),
        () = until_stopped_alone(&node) => Ok(()),
        never = follow_address(&node, &joined), if is_address_seen => match never {},
        never = report_if_unreached(&node) => match never {},
    };
    if result.is_ok() || !has_other_model(&node) || shutdown.is_cancelled() {
        return result;
    }
    tracing::info!("starting again, since the first machine serves another model");
    // The token's file may be gone by now.
    let mut arguments: Vec<_> = std::env::args_os().skip(1).collect();
    if let Some(at) = arguments.iter().position(|it| *it == *given) {
        arguments.remove(at);
    }
    Err(start_again(arguments.into_iter(), &[("TRACKYARD_TOKEN", &token.reveal())]))
}
