//! The stores that can hold a cluster's records: etcd, memory, or a coordinator's memory.

mod client;
mod etcd;
mod joined;
mod memory;
mod space;

use std::convert::Infallible;

use anyhow::Result;
pub use client::EtcdOptions;
pub(crate) use etcd::Etcd;
pub(crate) use joined::Remote;
pub(crate) use memory::{Contents, Memory};
pub use space::EtcdSpace;

/// A condition on a write: that a key was created, or last changed, at a revision. Revision 0 means
/// that the key is absent.
#[derive(Clone, Copy)]
pub(crate) enum Guard<'a> {
    Created(&'a str, i64),
    Modified(&'a str, i64),
}

#[derive(Default)]
pub(crate) struct Put<'a> {
    pub key: &'a str,
    /// The key's new value. `None` removes the key.
    pub value: Option<String>,
    /// Whether the key goes when this process does.
    pub leased: bool,
    pub guards: &'a [Guard<'a>],
    /// The keys with this prefix are removed in the same step.
    pub clears: Option<&'a str>,
}

/// The little that the cluster needs of etcd. A store also keeps a [`crate::View`] of its entries
/// up to date.
#[async_trait::async_trait]
pub(crate) trait Store: Send + Sync {
    /// Writes atomically. Returns false if a guard did not hold.
    async fn put(&self, put: Put<'_>) -> Result<bool>;
    /// Removes the leased keys now.
    async fn leave(&self);
    /// Keeps [`Store::space`] up to date.
    async fn follow_space(&self) -> Infallible {
        std::future::pending().await
    }
    fn space(&self) -> Option<EtcdSpace> {
        None
    }
}
