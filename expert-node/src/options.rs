//! An expert node's settings.

use std::path::PathBuf;
use std::sync::Arc;

use trackyard_model::Manifest;

#[derive(Clone)]
pub struct Options {
    /// The memory for shards, and for adapters' parts of them.
    pub memory_bytes: u64,
    /// The part of `memory_bytes` that shards always leave free for adapters.
    pub adapter_bytes: u64,
    /// Where packed shards are kept for the next start.
    pub cache_dir: Option<PathBuf>,
    /// The folder that stands in for `cache_dir` on a machine that does not have the model's files.
    pub default_cache_dir: Option<PathBuf>,
    /// The most that the cache's folder may hold. The default follows its disk's free space.
    pub cache_bytes: Option<u64>,
    /// The fastest that the node sends shards to other expert nodes while it answers dispatches.
    pub transfer_bytes_per_second: u64,
    /// Whether the node may read the model's source. A joined machine takes only what it is sent.
    pub reads_checkpoint: bool,
    /// The weights that a private node may load. Nothing vouches for a disk cache, so such a node
    /// must have none.
    pub manifest: Option<Arc<Manifest>>,
}

impl Options {
    /// Returns options without a disk cache, for a node beside its peers and the model's files.
    pub fn uncached(memory_bytes: u64) -> Self {
        Self {
            memory_bytes,
            adapter_bytes: 0,
            cache_dir: None,
            default_cache_dir: None,
            cache_bytes: None,
            transfer_bytes_per_second: u64::MAX,
            reads_checkpoint: true,
            manifest: None,
        }
    }
}
