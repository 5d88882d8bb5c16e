//! Messages between nodes, and their transport.
//!
//! Nodes talk over QUIC with mutual TLS. The first byte of a stream says what it carries: tarpc for
//! control, or length-prefixed frames for dispatches, one generation, a track group, shards on
//! their way to another node, a survey of the link, a question about cached prefixes, or evidence.
//!
//! - An [`Endpoint`] is a node's socket, bound with the cluster's [`Credentials`].
//! - A [`Link`] is an outgoing connection, which opens a typed [`Channel`] for each kind of stream.
//! - A [`Stream`] is such a channel as the other end accepts it.
//! - The modules [`dispatch`], [`generation`], [`group`], [`transfer`] and [`control`] hold the
//!   messages. The order of fields and variants in a frame is the protocol: see `version.rs`.
//!
//! Start reading at `link.rs`, and then at [`dispatch`] for the token path.

mod attestation;
pub mod control;
mod crowding;
mod delegation;
pub mod dispatch;
mod endpoint;
mod frame;
pub mod generation;
pub mod group;
mod link;
mod pump;
mod socket;
mod survey;
mod tls;
pub mod transfer;
mod version;

pub use attestation::Attestor;
pub use endpoint::{Endpoint, EndpointOptions};
pub use frame::{Channel, MAX_FRAME_BYTES, parse_frames};
pub use link::{Link, LinkCounts, Stream};
pub use socket::SocketReport;
pub use survey::LinkReport;
pub use tls::Credentials;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Tls(String),
    #[error("cannot listen on UDP {address}: {cause}")]
    Bind { address: std::net::SocketAddr, cause: std::io::Error },
    #[error("{0}")]
    Link(String),
    #[error("a frame of {0} bytes is over the limit of {MAX_FRAME_BYTES}")]
    Oversized(usize),
    #[error("the stream ended inside a frame, after {0} of its bytes")]
    Truncated(usize),
    #[error("malformed frame: {0}")]
    Malformed(String),
    #[error("{0}")]
    Unattested(String),
}

impl Error {
    /// Makes an [`Error::Link`] with all of an error's sources, where libraries put the useful
    /// part.
    fn link(error: impl std::error::Error) -> Self {
        let mut message = error.to_string();
        for source in std::iter::successors(error.source(), |error| error.source()) {
            message = format!("{message}: {source}");
        }
        Self::Link(message)
    }
}
