//! A track node's settings.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use trackyard_engine::ShardSource;
use trackyard_model::{Checkpoint, Manifest};
use trackyard_seal::Mailbox;

#[derive(Clone)]
pub struct Options {
    /// The engine's settings. Their `privacy` is replaced by the node's.
    pub engine: trackyard_engine::Options,
    /// The most sequences that may wait, beyond those that run.
    pub max_waiting: usize,
    /// How long a step waits for a shard that has no live copy, while no node's loading advances.
    pub expert_wait: Duration,
    /// Whether to choose replicas without regard to the bytes that this sends.
    pub ignores_link: bool,
    /// Whether to offer NCCL to the group.
    pub nccl: bool,
    pub private: Option<PrivateKeys>,
    pub contexts: ContextOptions,
    pub draft: DraftOptions,
    /// Fetches shards from expert nodes, for the expert cache.
    pub shard_source: Option<Arc<dyn ShardSource>>,
}

#[derive(Clone, Default)]
pub struct DraftOptions {
    /// A small model that drafts, in place of the checkpoint's own prediction layer.
    pub model: Option<Arc<Checkpoint>>,
    /// Whether the prediction layer gets its memory before the context does.
    pub requires_layer: bool,
    /// The longest context that is served, if it is known. A prediction layer may take the memory
    /// of a longer one.
    pub context_tokens: Option<usize>,
}

impl DraftOptions {
    /// Returns whether the operator has asked for a model that drafts.
    pub fn is_required(&self) -> bool {
        self.model.is_some() || self.requires_layer
    }
}

/// When the pages of a prefix travel between tracks.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum PrefixSharing {
    /// Pages are also copied as soon as they are computed, so that they survive a crash.
    #[default]
    Ahead,
    /// Pages travel when a request arrives for them, and in a drain.
    OnDemand,
    Never,
}

/// Where a track's pages may go.
#[derive(Clone, Default)]
pub struct ContextOptions {
    pub sharing: PrefixSharing,
    /// The folder that keeps pages across restarts, and its size limit.
    pub folder: Option<PathBuf>,
    pub folder_bytes: Option<u64>,
}

/// The keys and checksums of a private track.
#[derive(Clone)]
pub struct PrivateKeys {
    /// Opens the requests that are sealed to this track.
    pub mailbox: Arc<Mailbox>,
    /// Lists the weights that the track may load.
    pub manifest: Arc<Manifest>,
}

impl Options {
    /// Returns options for checks: a few sequences, with no prefix cache and no drafts.
    pub fn small(memory_bytes: u64) -> Self {
        Self {
            engine: trackyard_engine::Options::small(memory_bytes),
            max_waiting: 4,
            expert_wait: Duration::from_secs(30),
            ignores_link: false,
            nccl: false,
            private: None,
            contexts: ContextOptions::default(),
            draft: DraftOptions::default(),
            shard_source: None,
        }
    }

    pub(crate) fn manifest(&self) -> Option<Arc<Manifest>> {
        self.private.as_ref().map(|private| private.manifest.clone())
    }
}
