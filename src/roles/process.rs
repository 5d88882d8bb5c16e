//! What the commands that run nodes do with their ports and their process.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Error, Result};
use tokio_util::sync::CancellationToken;
use trackyard_cluster::Node;
use trackyard_service::{HttpListener, serve_http};

/// The number of ports that a node tries. Fixed ports let one firewall rule cover a cluster.
const TRIED_PORTS: u16 = 20;

/// Returns the address that stands for all of this machine's, with IPv6 where it has that.
pub(super) fn any_address() -> IpAddr {
    let has_ipv6 = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
    if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
}

/// Makes a node at `first`, or else on the next port that is free.
pub(super) fn on_free_port<T>(
    first: SocketAddr,
    mut bind: impl FnMut(SocketAddr) -> Result<T>,
) -> Result<T> {
    let is_taken = |error: &Error| {
        matches!(error.downcast_ref(), Some(trackyard_wire::Error::Bind { cause, .. })
            if cause.kind() == ErrorKind::AddrInUse)
    };
    let mut bound = bind(first);
    for port in (first.port()..=u16::MAX).take(TRIED_PORTS.into()).skip(1) {
        if bound.as_ref().is_err_and(is_taken) {
            bound = bind((first.ip(), port).into());
        }
    }
    bound
}

/// Serves a node's health and metrics until the process ends, and so also while the node drains.
pub(super) fn serve_health(node: &Node, listener: HttpListener) {
    let (quic, http) = (node.endpoint.address(), listener.url());
    let routes = trackyard_service::routes(node.readiness.clone(), node.metrics.registry().clone());
    tokio::spawn(serve_http(listener, routes, CancellationToken::new()));
    tracing::info!("{} takes QUIC at {quic}, and has health and metrics at {http}", node.id);
}

/// The program's path, which the system no longer gives once an upgrade has replaced the file.
pub(super) static PROGRAM: LazyLock<io::Result<PathBuf>> = LazyLock::new(std::env::current_exe);

/// Runs this program anew, which is the one sure way to give back all memory, a GPU's too.
pub(super) fn start_again(
    arguments: impl Iterator<Item = OsString>,
    variables: &[(&str, &str)],
) -> Error {
    let failure = match &*PROGRAM {
        Ok(program) => Command::new(program).args(arguments).envs(variables.to_vec()).exec(),
        Err(cause) => cause.kind().into(),
    };
    Error::new(failure).context("cannot start again")
}
