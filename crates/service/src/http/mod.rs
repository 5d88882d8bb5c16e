//! An HTTP server whose clients share one budget of memory and connections.

mod budget;
mod connection;
mod read_ahead;
mod tls;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::serve::Listener;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::SockRef;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::budget::Budget;
pub use self::budget::{Account, Charge, NoRoom};
use self::connection::{CONNECTION_BYTES, Connection};
pub use self::read_ahead::ReadAhead;

/// The listen backlog. With tokio's 128, a burst of connections makes other clients wait a second
/// to try again.
const BACKLOG: i32 = 4096;
/// How long a new connection waits before it looks for room again.
const FULL_PAUSE: Duration = Duration::from_millis(10);

/// The address of a request's connection, which every request has among its extensions.
#[derive(Clone, Copy)]
pub struct ClientAddress(pub SocketAddr);

/// A port for HTTP or HTTPS.
pub struct HttpListener {
    tcp: TcpListener,
    tls: Option<tls::Tls>,
    pub address: SocketAddr,
}

impl HttpListener {
    pub async fn bind(address: SocketAddr) -> Result<Self> {
        let tcp = TcpListener::bind(address).await;
        let tcp = tcp.with_context(|| format!("cannot listen on {address}"))?;
        Ok(Self { address: tcp.local_addr()?, tcp, tls: None })
    }

    /// Serves HTTPS with these PEM files.
    pub fn with_tls(self, certificate: &Path, key: &Path) -> Result<Self> {
        Ok(Self { tls: Some(tls::open(certificate, key)?), ..self })
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.address)
    }
}

static TRIM: OnceLock<fn()> = OnceLock::new();

/// Names the function that makes the program's allocator return its free pages. Without one, what
/// earlier clients have freed can stay resident beside what later ones hold.
pub fn trim_memory_with(trim: fn()) {
    let _ = TRIM.set(trim);
}

async fn keep_trimming(budget: &Budget) {
    while let Some(trim) = TRIM.get() {
        budget.trim_is_due.notified().await;
        let _ = tokio::task::spawn_blocking(trim).await;
    }
}

/// Raises the limit on open files as far as allowed, and returns how many connections may use.
/// The other half is left for files, etcd, child processes and calls to the guard.
fn most_connections() -> nix::Result<usize> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    Ok((most / 2) as usize)
}

/// Returns after `shutdown`, once the requests in flight are answered.
pub async fn serve_http(listener: HttpListener, routes: Router, shutdown: CancellationToken) {
    let HttpListener { tcp: mut listener, tls, .. } = listener;
    // TLS has buffers of its own.
    let connection_bytes = CONNECTION_BYTES * if tls.is_some() { 2 } else { 1 };
    let budget = Budget::new(most_connections().unwrap_or(usize::MAX));
    let _ = SockRef::from(&listener).listen(BACKLOG);
    let connections = TaskTracker::new();
    let accept = async {
        loop {
            let (stream, address) = Listener::accept(&mut listener).await;
            let charge = loop {
                match budget.open(connection_bytes) {
                    Ok(charge) => break charge,
                    Err(_) => tokio::time::sleep(FULL_PAUSE).await,
                }
            };
            let (routes, shutdown) = (routes.clone(), shutdown.clone());
            let connection = Connection { address: ClientAddress(address), routes, shutdown };
            connections.spawn(connection.serve(stream, tls.as_ref().map(|it| it.get()), charge));
            // An evicted connection closes, and the new one is read, before the next is accepted.
            tokio::task::yield_now().await;
        }
    };
    shutdown.run_until_cancelled(futures::future::join(accept, keep_trimming(&budget))).await;
    drop(listener);
    connections.close();
    connections.wait().await;
}
