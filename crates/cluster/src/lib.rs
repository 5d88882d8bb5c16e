//! Membership, leases, election and records: in etcd, or in the memory of `serve`.
//!
//! Everything is level-triggered. A node looks at the latest [`View`] and repairs what differs, so
//! it needs no history and survives an etcd that lost its own.
//!
//! - [`Node`] is what every role starts from: its id, endpoint, metrics and own [`Member`] record.
//! - [`Cluster`] reads and writes the records, and hands out each new [`View`] of them.
//! - [`Peers`] keeps links to other nodes, and says which of them answer.
//! - [`WeightsCheck`] compares loaded weights with the copy that the cluster loaded first.
//! - [`Coordinator`] shares the records of `serve` with machines that [`join`] it with a [`Token`].
//!
//! Start reading at `records.rs` for what is stored, and then at [`Node::run`].

mod adapters;
mod backoff;
mod changes;
mod cluster;
mod control;
mod digests;
mod entries;
mod joining;
mod node;
mod peers;
mod records;
mod starts;
mod store;
mod updates;
mod view;
mod vitals;

pub use adapters::{AdapterWatch, WantedAdapter};
pub use backoff::Backoff;
pub use cluster::Cluster;
pub use digests::{DigestMismatch, WeightsCheck};
pub use joining::{Coordinator, Invitation, Joined, Machine, Roster, Token, join};
pub use node::{Node, NodeOptions, Seeder, Site};
pub use peers::{Peer, PeerTable, Peers};
pub use records::{AdapterRecord, Adapters, Member, ModelRecord, PartSizes, Role, State};
pub use store::{EtcdOptions, EtcdSpace};
pub use view::{Leadership, View};
pub use vitals::SURVEY_LIMIT;

/// How long a silent node stays a member.
pub const LEASE: std::time::Duration = std::time::Duration::from_secs(5);
