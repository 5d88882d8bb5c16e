//! The stored form of the digests.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(crate) const PREFIX: &str = "digests/";

/// When a digest was first recorded, in milliseconds since 1970, and the digest in hex. Two can
/// disagree only after etcd has lost its data, and then the older one holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Recorded(pub u64, pub String);

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Batch {
    /// The [`crate::ModelRecord::identity`] of the model that the digests belong to.
    pub(super) model: String,
    pub(super) digests: BTreeMap<String, Recorded>,
}

/// The stored batches, by number.
pub(crate) type Log = Arc<BTreeMap<u64, Arc<Batch>>>;

/// Returns the key of the batch that comes next.
pub(crate) fn next_key(log: &Log) -> String {
    format!("{PREFIX}{}", log.last_key_value().map_or(0, |(last, _)| last.saturating_add(1)))
}
