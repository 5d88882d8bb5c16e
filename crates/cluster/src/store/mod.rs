//! The little that the cluster needs of etcd.

mod etcd;
mod memory;

use std::collections::BTreeMap;

use anyhow::Result;
pub(crate) use etcd::Etcd;
pub(crate) use memory::Memory;

pub(crate) struct Entry {
    pub value: Vec<u8>,
    /// The revision at which the key came to be.
    pub created: i64,
}

/// A cluster's keys, without their common prefix.
pub(crate) type Entries = BTreeMap<String, Entry>;

pub(crate) struct Put<'a> {
    pub key: &'a str,
    pub value: Vec<u8>,
    /// Whether the key goes when this process does.
    pub leased: bool,
    /// Put only if this key was created at this revision, where 0 means that it is absent.
    pub guard: Option<(&'a str, i64)>,
}

/// A store also keeps a [`crate::View`] of its entries up to date.
#[async_trait::async_trait]
pub(crate) trait Store: Send + Sync {
    /// False if the guard did not hold.
    async fn put(&self, put: Put<'_>) -> Result<bool>;
    /// Removes the leased keys now.
    async fn leave(&self);
}
