//! Messages between nodes, and their transport.
//!
//! Nodes talk over QUIC with mutual TLS. The first byte of a stream says what it carries: tarpc for
//! control, or length-prefixed frames for dispatches, one generation, a track group, shards on
//! their way to another node, a survey of the link, a question about cached prefixes, evidence,
//! the pages of a prefix, or shards from a checkpoint.
//!
//! - An [`Endpoint`] is a node's socket, bound with the cluster's [`Credentials`].
//! - A [`Link`] is an outgoing connection, which opens a typed [`Channel`] for each kind of stream.
//! - A [`Stream`] is such a channel as the other end accepts it.
//! - The modules [`dispatch`], [`generation`], [`group`], [`pages`], [`transfer`] and [`control`] hold the
//!   messages. The order of fields and variants in a frame is the protocol: see `version.rs`.
//! - [`joining`] is the separate protocol by which a machine joins a cluster that has no etcd.
//!
//! Start reading at `link.rs`, and then at [`dispatch`] for the token path.

mod attestation;
mod contention;
pub mod control;
mod delegation;
pub mod dispatch;
mod endpoint;
mod error;
mod frame;
pub mod generation;
pub mod group;
pub mod joining;
mod limits;
mod link;
mod packed_row;
pub mod pages;
mod pump;
mod rights;
mod socket;
mod survey;
mod tls;
pub mod transfer;
mod version;

pub use attestation::Attestor;
pub use endpoint::{Endpoint, EndpointOptions};
pub use error::{Error, Result};
pub use frame::{Channel, parse_frames};
pub use limits::MAX_FRAME_BYTES;
pub use link::{Link, LinkCounts, Stream};
pub use rights::{KeyId, RemovedKeys};
pub use socket::SocketReport;
pub use survey::LinkReport;
pub use tls::Credentials;
pub use version::SECOND_VERSION;
