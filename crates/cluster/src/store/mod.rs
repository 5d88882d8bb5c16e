//! The little that the cluster needs of etcd.

mod etcd;
mod memory;

use anyhow::Result;
pub(crate) use etcd::Etcd;
pub use etcd::EtcdOptions;
pub(crate) use memory::Memory;

/// That a key was created, or last changed, at a revision. With 0, that it is absent.
#[derive(Clone, Copy)]
pub(crate) enum Guard {
    Created(&'static str, i64),
    Modified(&'static str, i64),
}

pub(crate) struct Put<'a> {
    pub key: &'a str,
    /// `None` removes the key.
    pub value: Option<String>,
    /// Whether the key goes when this process does.
    pub leased: bool,
    pub guards: &'a [Guard],
}

/// A store also keeps a [`crate::View`] of its entries up to date.
#[async_trait::async_trait]
pub(crate) trait Store: Send + Sync {
    /// False if a guard did not hold.
    async fn put(&self, put: Put<'_>) -> Result<bool>;
    /// Removes the leased keys now.
    async fn leave(&self);
}
