//! QUIC, tuned for a data centre.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use quinn::{AckFrequencyConfig, ClientConfig, MtuDiscoveryConfig, Runtime, ServerConfig, VarInt};

use crate::attestation::{Attestor, InboundLink};
use crate::delegation::NODE_NAME;
use crate::pump::Pump;
use crate::rights::{REMOVED, RemovedKeys, close_when_removed};
use crate::version::{self, VERSIONS, Versions};
use crate::{Credentials, Error, Link, Result, SocketReport, Stream, socket};

/// A killed process sends no reset. A peer that acknowledges nothing for this long is gone. This
/// and `KEEP_ALIVE` together bound how long a lost track goes unnoticed.
const IDLE_LIMIT_MS: u32 = 1250;
const KEEP_ALIVE: Duration = Duration::from_millis(250);
/// The socket's buffer size, which lets a prefill frame leave in one go. The system may grant less.
pub(crate) const BUFFER_BYTES: usize = 4 << 20;
/// The largest packet, which loopback and jumbo frames allow. Larger packets break segmentation
/// offload.
const MAX_MTU: u16 = 6000;
/// The most streams on one link. Each generation is a stream.
const MAX_STREAMS: u32 = 8192;
const PROBE_BUFFER_BYTES: usize = 256;
/// The pause between looks at the certificates' folder.
const RENEWAL_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct EndpointOptions {
    /// The socket buffer to ask the system for, in each direction.
    pub buffer_bytes: usize,
    pub versions: Versions,
    /// If there is an attestor, links are made only to nodes that it accepts.
    pub attestor: Option<Arc<dyn Attestor>>,
    /// No link is made or kept with these keys.
    pub removed: RemovedKeys,
}

impl Default for EndpointOptions {
    fn default() -> Self {
        let (_, removed) = tokio::sync::watch::channel(Default::default());
        Self { buffer_bytes: BUFFER_BYTES, versions: VERSIONS, attestor: None, removed }
    }
}

pub(crate) fn transport() -> quinn::TransportConfig {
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
        // Frames leave one after the other, so that work on the first overlaps with the next.
        .send_fairness(false)
        .max_concurrent_bidi_streams(MAX_STREAMS.into())
        .max_concurrent_uni_streams(0_u8.into())
        // Probes are datagrams that nobody reads, and each pushes the oldest out.
        .datagram_receive_buffer_size(Some(PROBE_BUFFER_BYTES))
        .datagram_send_buffer_size(PROBE_BUFFER_BYTES);
    transport
}

pub(crate) async fn close(quic: &quinn::Endpoint) {
    quic.close(0_u8.into(), b"the node stopped");
    let _ = tokio::time::timeout(Duration::from_millis(200), quic.wait_idle()).await;
}

fn configs(credentials: &Credentials, versions: &Versions) -> Result<(ServerConfig, ClientConfig)> {
    let (server, client) = credentials.configs(versions)?;
    let mut server = ServerConfig::with_crypto(Arc::new(server));
    let mut client = ClientConfig::new(Arc::new(client));
    server.transport_config(transport().into());
    client.transport_config(transport().into());
    Ok((server, client))
}

/// A node's one UDP socket, for links in both directions.
#[derive(Clone)]
pub struct Endpoint {
    quic: quinn::Endpoint,
    pump: Arc<Pump>,
    address: SocketAddr,
    granted: SocketReport,
    versions: Versions,
    attestor: Option<Arc<dyn Attestor>>,
    removed: RemovedKeys,
    /// The credentials that new links are made with.
    identity: Arc<Mutex<(Credentials, ClientConfig)>>,
}

impl Endpoint {
    pub fn bind(
        address: SocketAddr,
        credentials: &Credentials,
        options: EndpointOptions,
    ) -> Result<Self> {
        let EndpointOptions { buffer_bytes, versions, attestor, removed } = options;
        let (server, client) = configs(credentials, &versions)?;
        let identity = Arc::new(Mutex::new((credentials.clone(), client)));
        let bind = || {
            let (socket, granted) = socket::bind(address, buffer_bytes)?;
            let mut config = quinn::EndpointConfig::default();
            config.max_udp_payload_size(MAX_MTU).map_err(std::io::Error::other)?;
            let pump = Pump::new(socket)?;
            let (socket, runtime) = (pump.socket.clone(), pump.clone());
            let quic =
                quinn::Endpoint::new_with_abstract_socket(config, Some(server), socket, runtime)?;
            pump.start();
            Ok(Self {
                address: quic.local_addr()?,
                quic,
                pump,
                granted,
                versions,
                attestor,
                removed,
                identity,
            })
        };
        bind().map_err(|cause| Error::Bind { address, cause })
    }

    /// Reads the certificates' folder again. Returns whether it had others, which new links now
    /// use.
    fn renew(&self) -> Result<bool> {
        let current = self.identity.lock().0.clone();
        let Some(renewed) = current.renewed()? else { return Ok(false) };
        let (server, client) = configs(&renewed, &self.versions)?;
        self.quic.set_server_config(Some(server));
        *self.identity.lock() = (renewed, client);
        Ok(true)
    }

    pub async fn follow_renewals(&self) -> Infallible {
        let mut trouble = None;
        loop {
            tokio::time::sleep(RENEWAL_PAUSE).await;
            // The folder may be on a network drive.
            let endpoint = self.clone();
            let Ok(renewal) = tokio::task::spawn_blocking(move || endpoint.renew()).await else {
                continue;
            };
            let before =
                std::mem::replace(&mut trouble, renewal.as_ref().err().map(Error::to_string));
            match renewal {
                Ok(true) => tracing::info!("new links use the renewed certificates"),
                Err(cause) if before != trouble => {
                    tracing::warn!("keeping the old certificates: {cause}")
                }
                _ => {}
            }
        }
    }

    pub fn socket(&self) -> SocketReport {
        let dropped_packets = socket::dropped_packets(self.address).unwrap_or(0);
        SocketReport { dropped_packets, ..self.granted }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Makes a link to `address`, which is a host and a port.
    pub async fn connect(&self, address: &str) -> Result<Link> {
        let mut found = tokio::net::lookup_host(address).await?;
        let found = found.find(|found| found.is_ipv4() || self.address.is_ipv6());
        let address =
            found.ok_or_else(|| Error::Link("it is IPv6, and this node is not".into()))?;
        let config = self.identity.lock().1.clone();
        let connecting = self.quic.connect_with(config, address, NODE_NAME).map_err(Error::link)?;
        let link = Link(connecting.await.map_err(|cause| version::explain(cause, &self.versions))?);
        tokio::task::unconstrained(self.until_removed(&link)).now_or_never().map_or(Ok(()), Err)?;
        if let Some(attestor) = &self.attestor {
            link.attest(&**attestor).await?;
        }
        Ok(link)
    }

    /// Closes a link once its peer has been removed from the cluster, and then completes.
    pub async fn until_removed(&self, link: &Link) -> Error {
        close_when_removed(&link.0, self.removed.clone()).await;
        Error::Link(REMOVED.into())
    }

    /// Runs `serve` in a task of its own for every stream that a trusted peer opens.
    pub async fn serve<F>(&self, serve: impl Fn(Stream) -> F + Clone + Send + 'static)
    where
        F: Future<Output = Result<()>> + Send,
    {
        while let Some(incoming) = self.quic.accept().await {
            let (serve, peer) = (serve.clone(), incoming.remote_address());
            let (attestor, removed) = (self.attestor.clone(), self.removed.clone());
            tokio::spawn(async move {
                let inbound = match incoming.await.map_err(Error::link) {
                    Ok(connection) => Arc::new(InboundLink::new(connection, attestor)),
                    Err(error) => return tracing::warn!("no link with {peer}: {error}"),
                };
                let mut removal = std::pin::pin!(close_when_removed(&inbound.connection, removed));
                loop {
                    let accepted = tokio::select! {
                        biased;
                        () = &mut removal => None,
                        stream = inbound.connection.accept_bi() => stream.ok(),
                    };
                    let Some((send, receive)) = accepted else { break };
                    let (serve, inbound) = (serve.clone(), inbound.clone());
                    tokio::spawn(async move {
                        let served = async move {
                            let stream = Stream::accept(&inbound, send, receive).await?;
                            let Some(stream) = stream else { return Ok(()) };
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

    /// Waits for `future` on a compute thread. For the time `awake`, that thread moves the packets
    /// itself; then it sleeps.
    pub fn block_on<F: Future>(&self, future: F, awake: Duration) -> F::Output {
        self.pump.block_on(future, awake)
    }

    /// Has the network thread move the packets at once, while the caller does other things.
    pub fn give_back(&self) {
        self.pump.give_back();
    }

    /// Runs `task` on whichever thread moves the packets. Dropping the result cancels it.
    pub fn beside_packets<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        task: F,
    ) -> impl Future<Output = T> + use<T, F> {
        let (task, result) = task.remote_handle();
        self.pump.spawn(task.boxed());
        result
    }

    /// Closes all links and tells the peers, so that they need not wait for the idle limit.
    pub async fn close(&self) {
        close(&self.quic).await;
    }
}

#[cfg(test)]
mod tests;
