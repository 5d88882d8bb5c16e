//! A track node's settings.

use std::sync::Arc;
use std::time::Duration;

use trackyard_model::Manifest;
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
        }
    }

    pub(crate) fn manifest(&self) -> Option<Arc<Manifest>> {
        self.private.as_ref().map(|private| private.manifest.clone())
    }
}
