//! What the places that keep pages have in common.

use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use trackyard_generation::{PageName, PrefixKey};

/// A hash of all that a page's bits depend on, beside the scope and the tokens in its key.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Class(pub [u8; 32]);

/// A page whose bytes are known to match its digest.
pub(super) struct Page {
    pub name: PageName,
    pub digest: [u8; 32],
    pub bytes: Bytes,
}

impl Class {
    /// Returns a hash that names a page among those of all models.
    pub fn id(self, (group, key): PageName) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        hasher.update(&(group as u64).to_le_bytes()).update(key.as_bytes()).finalize().into()
    }

    /// Gives bytes their digest, which also covers the class and the name.
    pub fn page(self, name: PageName, bytes: Bytes) -> Page {
        Page { name, digest: blake3::keyed_hash(&self.id(name), &bytes).into(), bytes }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Memory,
    Disk,
    Peer,
}

#[async_trait]
pub(super) trait Source: Send {
    fn place(&self) -> Place;
    /// Returns for each key, and then for each cache group, whether the page is here.
    async fn held(&mut self, keys: &[PrefixKey]) -> Result<Vec<bool>>;
    /// Reads pages in order. One that is missing or damaged is `None`.
    fn read(&mut self, names: Vec<PageName>) -> BoxStream<'_, Result<Option<Page>>>;
}

#[async_trait]
pub(super) trait Target: Sync {
    fn has(&self, name: PageName) -> bool;
    /// Takes pages as they come, for as long as there is room.
    async fn write(&self, pages: BoxStream<'_, Page>) -> Result<()>;
    /// Makes these pages the last to be evicted, and the `outdated` ones the first.
    async fn keep(&self, names: Vec<PageName>, outdated: Vec<PageName>);
}

/// Answers [`Source::held`] for a place on this node.
pub(super) fn held(target: &dyn Target, keys: &[PrefixKey], groups: usize) -> Vec<bool> {
    let names = keys.iter().flat_map(|&key| (0..groups).map(move |group| (group, key)));
    names.map(|name| target.has(name)).collect()
}
