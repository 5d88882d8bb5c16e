//! How a machine joins a cluster that has no etcd, and then reads and writes its records.
//!
//! This is a protocol of its own, on the coordinator's port. A machine accepts only a coordinator
//! whose CA has the fingerprint in its token. Its first stream carries a [`Hello`]. Without a
//! certificate it then [`enrol`]s with the token's secret, and with one it opens a [`Session`].

mod authority;
mod client;
mod listener;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use quinn::VarInt;
use serde::{Deserialize, Serialize};

pub use self::authority::{Authority, Fingerprint, PublicKey};
pub use self::client::{Failure, Session, enrol};
pub use self::listener::{Caller, JoinedLink, Listener, Request};
use crate::KeyId;

const PROTOCOL: &[u8] = b"trackyard-join/1";
/// A machine that is silent for this long loses its records, as it would lose its lease in etcd.
const IDLE_LIMIT_MS: u32 = 5000;
const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// The limit on a [`Hello`] and on its answer.
const GREETING_BYTES: usize = 8 << 10;
/// The time limit on a handshake, a [`Hello`] and its answer.
const GREETING_LIMIT: Duration = Duration::from_secs(4);
const MAX_STREAMS: u8 = 4;

// A later stream's first byte is one of these.
const RECORDS: u8 = 0;
const WRITE: u8 = 1;
const SURVEY: u8 = 2;

pub type Secret = [u8; 16];

#[derive(Serialize, Deserialize)]
struct Hello {
    /// The oldest and the newest version of the nodes' protocol that the machine speaks.
    versions: (u16, u16),
    enrolment: Option<Enrolment>,
}

#[derive(Serialize, Deserialize)]
pub struct Enrolment {
    pub secret: Secret,
    /// The name by which an operator knows the machine.
    pub name: String,
    pub key: PublicKey,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    /// The CA's certificate and the machine's own, in PEM.
    Certified([String; 2]),
    /// The session is open. The coordinator sees the machine at this address.
    Welcome(IpAddr),
    Refused(Refusal),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the token is wrong, or has been replaced")]
    WrongToken,
    #[error("this machine has been removed from the cluster")]
    Removed,
    #[error("it runs another version of Trackyard, {0}; install that version here")]
    OtherVersion(String),
    #[error("it cannot admit this machine: {0}")]
    Failed(String),
}

/// What has changed in the store since the last update. The first one has everything.
#[derive(Default, Serialize, Deserialize)]
pub struct Update {
    /// The keys that are gone.
    pub deleted: Vec<String>,
    /// The keys that are new or have changed, in the order in which they were written.
    pub written: Vec<(String, Stored)>,
    /// The keys of all machines that have been removed from the cluster.
    pub removed_machines: BTreeSet<KeyId>,
}

/// A key's value, and the revisions at which it was created and last changed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stored {
    pub value: String,
    pub created: i64,
    pub modified: i64,
}

/// A write to the store. Its answer says whether the guards held, or why it is not allowed.
#[derive(Serialize, Deserialize)]
pub struct Write {
    pub key: String,
    pub value: String,
    /// Each key with the revision at which it must have been created. 0 means that it is absent.
    pub if_created: Vec<(String, i64)>,
    /// Each key with the revision at which it must have last changed.
    pub if_modified: Vec<(String, i64)>,
}

fn transport() -> Arc<quinn::TransportConfig> {
    let mut transport = crate::endpoint::transport();
    transport
        .max_idle_timeout(Some(VarInt::from_u32(IDLE_LIMIT_MS).into()))
        .keep_alive_interval(Some(KEEP_ALIVE))
        .max_concurrent_bidi_streams(MAX_STREAMS.into());
    Arc::new(transport)
}
