//! Turns the scheduling flags into the options of an engine and of a track node.

use std::time::Duration;

use trackyard_engine::{Shares, Streaming};
use trackyard_privacy::Privacy;
use trackyard_service::Memory;
use trackyard_track_node::{ContextOptions, PrefixSharing};

use crate::flags::{Compute, ReplicaChoice, Scheduling, SharePrefixes, StreamExperts};

/// By default, the prefix cache may take this part of the host's memory.
pub(super) const PREFIX_PART: u64 = 4;

pub(super) fn seconds(count: u16) -> Duration {
    Duration::from_secs(count.into())
}

impl Scheduling {
    pub fn engine_options(
        &self,
        compute: &Compute,
        memory_bytes: u64,
        privacy: Privacy,
    ) -> trackyard_engine::Options {
        trackyard_engine::Options {
            memory_bytes,
            kv_cache_bytes: self.kv_cache.map(|size| size.0),
            kv_format: self.kv_format,
            shares: Shares {
                adapter_bytes: compute.adapter_memory.map(|size| size.0),
                grammar_bytes: self.grammar_memory.map(|size| size.0),
                ..Shares::default()
            },
            prefix_cache_bytes: self
                .prefix_cache
                .map_or_else(|| Memory::detect().available_bytes / PREFIX_PART, |size| size.0),
            pause_limit: Duration::from_millis(self.pause_limit_ms.get().into()),
            draft_tokens: self.draft_tokens.into(),
            micro_batches: self.micro_batches,
            chunk_tokens: self.chunk_tokens.map(|tokens| tokens.get().into()),
            expert_cache_bytes: self.expert_cache.map(|size| size.0),
            streaming: match self.stream_experts {
                StreamExperts::Auto => Streaming::Auto,
                StreamExperts::Always => Streaming::Always,
                StreamExperts::Never => Streaming::Never,
            },
            max_running: self.max_running.get().into(),
            privacy,
        }
    }

    pub(super) fn track_options(
        &self,
        compute: &Compute,
        memory_bytes: u64,
        privacy: Privacy,
    ) -> trackyard_track_node::Options {
        trackyard_track_node::Options {
            engine: self.engine_options(compute, memory_bytes, privacy),
            ignores_link: self.replica_choice == ReplicaChoice::Load,
            max_waiting: self.max_waiting.into(),
            expert_wait: seconds(self.expert_wait),
            nccl: false,
            private: None,
            draft: Default::default(),
            shard_source: None,
            contexts: ContextOptions {
                sharing: match self.share_prefixes {
                    SharePrefixes::Ahead => PrefixSharing::Ahead,
                    SharePrefixes::OnDemand => PrefixSharing::OnDemand,
                    SharePrefixes::Never => PrefixSharing::Never,
                },
                folder: self.prefix_dir.clone(),
                folder_bytes: self.prefix_dir_size.map(|size| size.0),
            },
        }
    }
}
