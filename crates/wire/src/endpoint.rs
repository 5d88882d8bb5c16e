//! QUIC, tuned for a data centre.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use quinn::{AckFrequencyConfig, Connection, MtuDiscoveryConfig, RecvStream, SendStream, VarInt};
use socket2::{Domain, Socket, Type};
use tokio::io::AsyncReadExt;

use crate::control::{self, ControlClient};
use crate::dispatch::{Call, Reply};
use crate::generation::{Generation, Report};
use crate::group::Message;
use crate::tls::NODE_NAME;
use crate::transfer::{Piece, Request};
use crate::{Channel, Credentials, Error, Result};

/// A killed process sends no reset. A peer that acknowledges nothing for this long is gone.
/// The two together bound how long a lost track goes unnoticed.
const IDLE_LIMIT_MS: u32 = 1250;
const KEEP_ALIVE: Duration = Duration::from_millis(250);
/// Lets a prefill frame leave in one go. The system may grant less.
const BUFFER_BYTES: usize = 4 << 20;
/// Loopback and jumbo frames allow this. Larger packets break segmentation offload.
const MAX_MTU: u16 = 6000;
/// Each generation is a stream.
const MAX_STREAMS: u32 = 8192;
const PROBE_BUFFER_BYTES: usize = 256;

const CONTROL: u8 = 0;
const DISPATCH: u8 = 1;
const GENERATION: u8 = 2;
const GROUP: u8 = 3;
const TRANSFER: u8 = 4;

fn transport() -> Arc<quinn::TransportConfig> {
    let mut congestion = quinn::congestion::CubicConfig::default();
    congestion.initial_window(BUFFER_BYTES as u64);
    let mut mtu = MtuDiscoveryConfig::default();
    mtu.upper_bound(MAX_MTU);
    // A lost last packet is resent only after this delay has passed. Replies carry most
    // acknowledgements, so few need a packet of their own.
    let mut acknowledgements = AckFrequencyConfig::default();
    acknowledgements
        .max_ack_delay(Some(Duration::from_millis(5)))
        .ack_eliciting_threshold(9_u8.into());

    let mut transport = quinn::TransportConfig::default();
    transport
        .initial_rtt(Duration::from_millis(5))
        .max_idle_timeout(Some(VarInt::from_u32(IDLE_LIMIT_MS).into()))
        .keep_alive_interval(Some(KEEP_ALIVE))
        .congestion_controller_factory(Arc::new(congestion))
        .mtu_discovery_config(Some(mtu))
        .ack_frequency_config(Some(acknowledgements))
        .stream_receive_window(VarInt::from_u32(2 * BUFFER_BYTES as u32))
        .send_window(8 * BUFFER_BYTES as u64)
        .max_concurrent_bidi_streams(MAX_STREAMS.into())
        .max_concurrent_uni_streams(0_u8.into())
        // Probes are datagrams that nobody reads, and each pushes the oldest out.
        .datagram_receive_buffer_size(Some(PROBE_BUFFER_BYTES))
        .datagram_send_buffer_size(PROBE_BUFFER_BYTES);
    Arc::new(transport)
}

/// A node's one UDP socket, for links in both directions.
#[derive(Clone)]
pub struct Endpoint {
    quic: quinn::Endpoint,
    address: SocketAddr,
}

impl Endpoint {
    pub fn bind(address: SocketAddr, credentials: &Credentials) -> Result<Self> {
        let (server, client) = credentials.configs()?;
        let mut server = quinn::ServerConfig::with_crypto(Arc::new(server));
        let mut client = quinn::ClientConfig::new(Arc::new(client));
        server.transport_config(transport());
        client.transport_config(transport());
        let bind = || {
            let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
            socket.set_recv_buffer_size(BUFFER_BYTES)?;
            socket.set_send_buffer_size(BUFFER_BYTES)?;
            socket.bind(&address.into())?;
            let mut config = quinn::EndpointConfig::default();
            config.max_udp_payload_size(MAX_MTU).map_err(std::io::Error::other)?;
            let runtime = Arc::new(quinn::TokioRuntime);
            let mut quic = quinn::Endpoint::new(config, Some(server), socket.into(), runtime)?;
            quic.set_default_client_config(client);
            Ok(Self { address: quic.local_addr()?, quic })
        };
        bind().map_err(|cause| Error::Bind { address, cause })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// `address` is a host and a port.
    pub async fn connect(&self, address: &str) -> Result<Link> {
        let mut found = tokio::net::lookup_host(address).await?;
        let found = found.find(|found| found.is_ipv4() || self.address.is_ipv6());
        let address =
            found.ok_or_else(|| Error::Link("it is IPv6, and this node is not".into()))?;
        let connecting = self.quic.connect(address, NODE_NAME).map_err(Error::link)?;
        Ok(Link(connecting.await.map_err(Error::link)?))
    }

    /// Runs `serve` in a task of its own for every stream that a trusted peer opens.
    pub async fn serve<F>(&self, serve: impl Fn(Stream) -> F + Clone + Send + 'static)
    where
        F: Future<Output = Result<()>> + Send,
    {
        while let Some(incoming) = self.quic.accept().await {
            let (serve, peer) = (serve.clone(), incoming.remote_address());
            tokio::spawn(async move {
                let connection = match incoming.await {
                    Ok(connection) => connection,
                    Err(error) => return tracing::warn!("no link with {peer}: {error}"),
                };
                while let Ok((send, receive)) = connection.accept_bi().await {
                    let serve = serve.clone();
                    tokio::spawn(async move {
                        let served = async move {
                            let stream = Stream::accept(send, receive).await?;
                            serve(stream).await
                        };
                        match served.await {
                            Ok(()) => {}
                            Err(Error::Link(error)) => tracing::debug!("lost {peer}: {error}"),
                            Err(error) => tracing::warn!("dropped a stream from {peer}: {error}"),
                        }
                    });
                }
            });
        }
    }

    /// Tells all peers, so that they need not wait for the idle limit.
    pub async fn close(&self) {
        self.quic.close(0_u8.into(), b"the node stopped");
        let _ = tokio::time::timeout(Duration::from_millis(200), self.quic.wait_idle()).await;
    }
}

/// A stream that a peer opened.
pub enum Stream {
    Control(control::Server),
    Dispatch(Channel<Reply, Call>),
    Generation(Channel<Report, Generation>),
    Group(Channel<Message, Message>),
    Transfer(Channel<Piece, Request>),
}

impl Stream {
    async fn accept(send: SendStream, mut receive: RecvStream) -> Result<Self> {
        match receive.read_u8().await? {
            CONTROL => Ok(Self::Control(control::Server { send, receive })),
            DISPATCH => Ok(Self::Dispatch(Channel::new(send, receive))),
            GENERATION => Ok(Self::Generation(Channel::new(send, receive))),
            GROUP => Ok(Self::Group(Channel::new(send, receive))),
            TRANSFER => Ok(Self::Transfer(Channel::new(send, receive))),
            kind => Err(Error::Malformed(format!("unknown kind of stream {kind}"))),
        }
    }
}

/// A connection that this node made.
#[derive(Clone)]
pub struct Link(Connection);

impl Link {
    async fn open(&self, kind: u8) -> Result<(SendStream, RecvStream)> {
        let (mut send, receive) = self.0.open_bi().await.map_err(Error::link)?;
        send.write_all(&[kind]).await.map_err(Error::link)?;
        Ok((send, receive))
    }

    pub async fn control(&self) -> Result<ControlClient> {
        let (send, receive) = self.open(CONTROL).await?;
        Ok(control::client(send, receive))
    }

    pub async fn dispatch(&self) -> Result<Channel<Call, Reply>> {
        self.open(DISPATCH).await.map(|(send, receive)| Channel::new(send, receive))
    }

    pub async fn generation(&self) -> Result<Channel<Generation, Report>> {
        self.open(GENERATION).await.map(|(send, receive)| Channel::new(send, receive))
    }

    pub async fn group(&self) -> Result<Channel<Message, Message>> {
        self.open(GROUP).await.map(|(send, receive)| Channel::new(send, receive))
    }

    pub async fn transfer(&self) -> Result<Channel<Request, Piece>> {
        self.open(TRANSFER).await.map(|(send, receive)| Channel::new(send, receive))
    }

    /// Sends a packet that the peer's network thread acknowledges, however busy the peer is.
    pub fn probe(&self) {
        // A link that is gone shows in its streams.
        let _ = self.0.send_datagram(Bytes::from_static(&[0]));
    }

    /// Grows as long as packets get through both ways.
    pub fn acknowledgements(&self) -> u64 {
        self.0.stats().frame_rx.acks
    }

    /// Completes with the reason once the link is gone.
    pub async fn closed(&self) -> Error {
        Error::link(self.0.closed().await)
    }

    /// Tells this link from an earlier one to the same node.
    pub fn id(&self) -> usize {
        self.0.stable_id()
    }
}

#[cfg(test)]
mod tests;
