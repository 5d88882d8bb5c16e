//! The model that a router serves, as far as the router needs to know it.

use std::collections::BTreeMap;

use axum::body::Bytes;
use trackyard_cluster::{Member, ModelRecord};
use trackyard_placement::ShardId;

/// The config, the tokenizer and the rest that a front end reads, by name.
pub type TextFiles = BTreeMap<String, Bytes>;

/// What the router needs to know of the model.
pub struct Served {
    pub record: ModelRecord,
    /// Every shard, with its bytes.
    pub shards: BTreeMap<ShardId, u64>,
    pub context_tokens: usize,
    /// The files that proxies fetch from a private router.
    pub text_files: Option<TextFiles>,
}

impl Served {
    /// Counts the copies that `holders` have of every shard.
    pub(crate) fn copies<'a>(
        &self,
        holders: impl Iterator<Item = &'a Member>,
    ) -> BTreeMap<ShardId, usize> {
        let mut copies: BTreeMap<_, _> = self.shards.keys().map(|&id| (id, 0)).collect();
        for id in holders.flat_map(|member| member.shards.iter()) {
            copies.entry(*id).and_modify(|count| *count += 1);
        }
        copies
    }
}
