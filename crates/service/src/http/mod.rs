//! An HTTP server whose clients share one budget of memory and connections.

mod budget;
mod connection;
mod read_ahead;

use std::sync::OnceLock;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::SockRef;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::budget::Budget;
pub use self::budget::{Account, Charge, NoRoom};
use self::connection::CONNECTION_BYTES;
pub use self::read_ahead::ReadAhead;

/// The listen backlog. With tokio's 128, a burst of connections makes other clients wait a second
/// to try again.
const BACKLOG: i32 = 4096;
/// How long a new connection waits before it looks for room again.
const FULL_PAUSE: Duration = Duration::from_millis(10);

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
pub async fn serve_http(mut listener: TcpListener, routes: Router, shutdown: CancellationToken) {
    let budget = Budget::new(most_connections().unwrap_or(usize::MAX));
    let _ = SockRef::from(&listener).listen(BACKLOG);
    let connections = TaskTracker::new();
    let accept = async {
        loop {
            let (stream, _) = Listener::accept(&mut listener).await;
            let charge = loop {
                match budget.open(CONNECTION_BYTES) {
                    Ok(charge) => break charge,
                    Err(_) => tokio::time::sleep(FULL_PAUSE).await,
                }
            };
            connections.spawn(connection::serve(stream, charge, routes.clone(), shutdown.clone()));
            // An evicted connection closes, and the new one is read, before the next is accepted.
            tokio::task::yield_now().await;
        }
    };
    shutdown.run_until_cancelled(futures::future::join(accept, keep_trimming(&budget))).await;
    drop(listener);
    connections.close();
    connections.wait().await;
}
