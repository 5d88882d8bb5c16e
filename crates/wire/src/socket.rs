//! The UDP socket, and what the system has granted it.

use std::io;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SocketReport {
    pub asked_buffer_bytes: usize,
    /// In the terms of `net.core.rmem_max`.
    pub receive_buffer_bytes: usize,
    pub send_buffer_bytes: usize,
    /// Arrivals that found the receive buffer full.
    pub dropped_packets: u64,
}

pub(crate) fn bind(address: SocketAddr, buffer_bytes: usize) -> io::Result<(Socket, SocketReport)> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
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
    Ok((socket, report))
}

/// The last column of the socket's line in the kernel's table.
pub(crate) fn dropped_packets(address: SocketAddr) -> Option<u64> {
    let table = if address.is_ipv6() { "/proc/self/net/udp6" } else { "/proc/self/net/udp" };
    let port = format!(":{:04X}", address.port());
    std::fs::read_to_string(table).ok()?.lines().find_map(|line| {
        let mut columns = line.split_whitespace();
        columns.nth(1).filter(|local| local.ends_with(&port)).and(columns.last())?.parse().ok()
    })
}
