//! Serves one connection, and tells its account whenever it is waiting for the client.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use bytes::Bytes;
use hyper::Request;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::ClientAddress;
use super::budget::{Account, Charge, Wait};
use super::tls::expect_handshake;

/// The time limit on a request's headers, and so on an idle connection.
const HEADER_LIMIT: Duration = Duration::from_secs(20);
/// The size of hyper's buffers, which is also the limit on a request's headers.
const BUFFER_BYTES: usize = 32 << 10;
/// What a connection is charged for its buffers and its task.
pub const CONNECTION_BYTES: usize = 2 * BUFFER_BYTES;
/// Without this limit, the kernel would hold megabytes for each client that does not read.
const UNSENT_BYTES: u32 = 64 << 10;
/// A body that arrives more slowly than this counts as waiting, so a trickle does not hide a stall.
const SLOWEST_BYTES_PER_SECOND: f64 = 16_000.0;

/// What a connection is served with.
pub struct Connection {
    pub address: ClientAddress,
    pub routes: Router,
    pub shutdown: CancellationToken,
}

impl Connection {
    pub async fn serve(self, stream: TcpStream, tls: Option<Arc<ServerConfig>>, charge: Charge) {
        let account = charge.account();
        // With Nagle's algorithm, a token's event would wait for the acknowledgement of the one
        // before.
        let _ = stream.set_nodelay(true);
        let _ = SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES);
        let mut socket = Socket { stream, account: account.clone(), is_blocked: false };
        let served = async {
            let Some(tls) = tls else { return self.serve_requests(socket, account).await };
            let handshake = timeout(HEADER_LIMIT, async {
                expect_handshake(&mut socket.stream).await?;
                anyhow::Ok(TlsAcceptor::from(tls).accept(socket).await?)
            });
            match self.shutdown.run_until_cancelled(handshake).await {
                Some(Ok(Ok(stream))) => self.serve_requests(stream, account).await,
                Some(Ok(Err(cause))) => {
                    tracing::debug!("no HTTPS with {}: {cause}", self.address.0)
                }
                _ => {}
            }
        };
        account.set_wait(Wait::Send, Some(Instant::now()));
        tokio::select! {
            () = served => {}
            () = account.evicted() => tracing::debug!("closed a stalled connection to make room"),
        }
        // A worker thread may still hold charges, which an eviction would not free.
        [Wait::Send, Wait::Read].into_iter().for_each(|wait| account.set_wait(wait, None));
    }

    async fn serve_requests(&self, socket: impl AsyncRead + AsyncWrite + Unpin, account: &Account) {
        let routes = TowerToHyperService::new(self.routes.clone());
        let service = service_fn(|mut request: Request<Incoming>| {
            let account = account.clone();
            account.set_wait(Wait::Send, None);
            request.extensions_mut().insert(account.clone());
            request.extensions_mut().insert(self.address);
            let watched =
                |body| RequestBody { body, account: account.clone(), due: Instant::now() };
            let response = routes.call(request.map(watched));
            async move {
                Ok::<_, Infallible>(response.await?.map(|body| ResponseBody { body, account }))
            }
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_LIMIT)
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(TokioIo::new(socket), service);
        let mut connection = pin!(connection);
        if self.shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            // A client that breaks off concerns nobody else.
            let _ = connection.await;
        }
    }
}

struct RequestBody {
    body: Incoming,
    account: Account,
    /// When the next bytes were due, at the slowest rate that counts as progress.
    due: Instant,
}

impl hyper::body::Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        if let Poll::Ready(Some(Ok(frame))) = &polled {
            let bytes = frame.data_ref().map_or(0, Bytes::len);
            let earned = Duration::from_secs_f64(bytes as f64 / SLOWEST_BYTES_PER_SECOND);
            self.due = Instant::now().min(self.due + earned);
        }
        self.account.set_wait(Wait::Send, polled.is_pending().then_some(self.due));
        polled
    }
}

/// A response body that charges each frame until hyper has written it.
struct ResponseBody {
    body: Body,
    account: Account,
}

impl hyper::body::Body for ResponseBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        Poll::Ready(frame.map(|frame| Ok(frame?.map_data(|bytes| self.account.hold(bytes)))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        // The connection now waits for the next request.
        self.account.set_wait(Wait::Send, Some(Instant::now()));
    }
}

struct Socket {
    stream: TcpStream,
    account: Account,
    is_blocked: bool,
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let polled = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        if polled.is_pending() != self.is_blocked {
            self.is_blocked = polled.is_pending();
            self.account.set_wait(Wait::Read, self.is_blocked.then(Instant::now));
        }
        polled
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
