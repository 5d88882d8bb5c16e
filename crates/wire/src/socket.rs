//! The UDP socket, and what the system has granted it.

use std::io::{self, ErrorKind::WouldBlock, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use futures::task::AtomicWaker;
use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use quinn::{AsyncUdpSocket, UdpPoller};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Type};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SocketReport {
    pub asked_buffer_bytes: usize,
    /// The granted receive buffer, in the terms of `net.core.rmem_max`.
    pub receive_buffer_bytes: usize,
    pub send_buffer_bytes: usize,
    /// The number of packets that found the receive buffer full.
    pub dropped_packets: u64,
}

pub(crate) fn bind(
    address: SocketAddr,
    buffer_bytes: usize,
) -> io::Result<(UdpSocket, SocketReport)> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_recv_buffer_size(buffer_bytes)?;
    socket.set_send_buffer_size(buffer_bytes)?;
    socket.bind(&address.into())?;
    // Linux doubles what it grants, to cover its own bookkeeping.
    let report = SocketReport {
        asked_buffer_bytes: buffer_bytes,
        receive_buffer_bytes: socket.recv_buffer_size()? / 2,
        send_buffer_bytes: socket.send_buffer_size()? / 2,
        dropped_packets: 0,
    };
    Ok((socket.into(), report))
}

/// Makes an endpoint that the network thread alone drives.
pub(crate) fn plain_endpoint(
    address: SocketAddr,
    server: Option<quinn::ServerConfig>,
) -> io::Result<quinn::Endpoint> {
    let (socket, _) = bind(address, crate::endpoint::BUFFER_BYTES)?;
    quinn::Endpoint::new(Default::default(), server, socket, Arc::new(quinn::TokioRuntime))
}

/// Reads the socket's dropped packets, which are the last column of its line in the kernel's table.
pub(crate) fn dropped_packets(address: SocketAddr) -> Option<u64> {
    let table = if address.is_ipv6() { "/proc/self/net/udp6" } else { "/proc/self/net/udp" };
    let port = format!(":{:04X}", address.port());
    std::fs::read_to_string(table).ok()?.lines().find_map(|line| {
        let mut columns = line.split_whitespace();
        columns.nth(1).filter(|local| local.ends_with(&port)).and(columns.last())?.parse().ok()
    })
}

/// A UDP socket for quinn that does not learn of arrivals by itself: whoever runs the pump wakes
/// `reader`.
#[derive(Debug)]
pub(crate) struct Socket {
    udp: UdpSocket,
    state: UdpSocketState,
    pub reader: AtomicWaker,
    is_full: AtomicBool,
}

impl Socket {
    pub fn new(udp: UdpSocket) -> io::Result<Self> {
        let state = UdpSocketState::new((&udp).into())?;
        Ok(Self { udp, state, reader: AtomicWaker::new(), is_full: false.into() })
    }

    /// Returns a second handle, whose events wake the network thread for as long as it exists.
    pub fn watch(&self) -> io::Result<tokio::net::UdpSocket> {
        tokio::net::UdpSocket::from_std(self.udp.try_clone()?)
    }
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Writer { socket: self, watched: None })
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let sent = self.state.send((&self.udp).into(), transmit);
        sent.inspect_err(|cause| self.is_full.store(cause.kind() == WouldBlock, Relaxed))
    }

    fn poll_recv(
        &self,
        context: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        found: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.reader.register(context.waker());
        loop {
            match self.state.recv((&self.udp).into(), buffers, found) {
                Ok(count) => return Poll::Ready(Ok(count)),
                Err(cause) if cause.kind() == WouldBlock => return Poll::Pending,
                // Such an error concerns one packet, and returning it would end the endpoint.
                Err(_) => {}
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.udp.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.state.max_gso_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.state.gro_segments()
    }

    fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }
}

/// One link's wait for room in the send buffer.
#[derive(Debug)]
struct Writer {
    socket: Arc<Socket>,
    /// A second handle on the socket, which exists only while the buffer is full.
    watched: Option<tokio::net::UdpSocket>,
}

impl UdpPoller for Writer {
    fn poll_writable(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let Self { socket, watched } = self.get_mut();
        if watched.is_none() && socket.is_full.load(Relaxed) {
            *watched = Some(socket.watch()?);
        }
        if let Some(waiting) = watched {
            ready!(waiting.poll_send_ready(context))?;
            socket.is_full.store(false, Relaxed);
            *watched = None;
        }
        Poll::Ready(Ok(()))
    }
}
