use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// For a request's headers, and so for an idle connection. `axum::serve` has no such limit.
const HEADER_LIMIT: Duration = Duration::from_secs(20);

/// Returns after `shutdown`, once the requests in flight are answered.
pub async fn serve_http(mut listener: TcpListener, routes: Router, shutdown: CancellationToken) {
    let (connections, mut builder) = (TaskTracker::new(), http1::Builder::new());
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_LIMIT);
    while let Some((socket, _)) =
        shutdown.run_until_cancelled(Listener::accept(&mut listener)).await
    {
        // Or a token's event would wait for the acknowledgement of the one before.
        let _ = socket.set_nodelay(true);
        let service = TowerToHyperService::new(routes.clone());
        let (connection, shutdown) =
            (builder.serve_connection(TokioIo::new(socket), service), shutdown.clone());
        connections.spawn(async move {
            let mut connection = pin!(connection);
            if shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
                connection.as_mut().graceful_shutdown();
                // A client that breaks off concerns nobody else.
                let _ = connection.await;
            }
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}
