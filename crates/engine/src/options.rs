//! An engine's settings.

use std::time::Duration;

use trackyard_kernels::KvFormat;
use trackyard_model::ModelSpec;
use trackyard_privacy::Privacy;

use crate::memory::Shares;
use crate::step::MAX_STEP_ROWS;

/// The default chunk of a model whose experts each get many of its tokens.
pub const CHUNK_TOKENS: usize = 512;

/// When experts in host memory are copied to the track's device for one chunk.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Streaming {
    /// An expert is copied if that takes less time than the host would for its rows.
    #[default]
    Auto,
    Always,
    Never,
}

#[derive(Clone)]
pub struct Options {
    /// The memory for the weights, the caches, adapters and grammars together.
    pub memory_bytes: u64,
    /// The size of the KV cache. By default, it gets all that the rest leaves.
    pub kv_cache_bytes: Option<u64>,
    pub kv_format: KvFormat,
    pub shares: Shares,
    /// The host memory for prefixes that no sequence uses. Private mode keeps none.
    pub prefix_cache_bytes: u64,
    /// The most memory for hot experts. By default, a GPU gives them all that the KV cache leaves.
    pub expert_cache_bytes: Option<u64>,
    pub streaming: Streaming,
    /// The most prompt tokens in one step. The default depends on the model.
    pub chunk_tokens: Option<usize>,
    /// The longest that prefill may make a step take.
    pub pause_limit: Duration,
    /// The most draft tokens for one sequence in one step.
    pub draft_tokens: usize,
    /// A fixed number of micro-batches for every step. By default, the executors choose.
    pub micro_batches: Option<u8>,
    /// The most sequences in one step.
    pub max_running: usize,
    pub privacy: Privacy,
}

/// Returns the default chunk. Where each expert gets few of a chunk's tokens, it is as large as a
/// step allows, since every chunk reads all weights.
pub fn default_chunk_tokens(spec: &ModelSpec, max_running: usize) -> usize {
    let most = MAX_STEP_ROWS.saturating_sub(max_running).max(CHUNK_TOKENS);
    if spec.has_many_experts() { most } else { CHUNK_TOKENS }
}

impl Options {
    pub fn chunk_tokens(&self, spec: &ModelSpec) -> usize {
        self.chunk_tokens.unwrap_or_else(|| default_chunk_tokens(spec, self.max_running))
    }

    /// Returns whether a model may draft. In private mode none does, since what it learns from one
    /// request would show in the timing of the next.
    pub fn drafts_with_a_model(&self) -> bool {
        self.draft_tokens > 0 && self.privacy.shares_caches()
    }

    /// Returns these options with some of their memory set aside.
    pub fn without(&self, bytes: u64) -> Self {
        let spare_bytes = self.shares.spare_bytes.map(|spare| spare.saturating_sub(bytes));
        Self {
            memory_bytes: self.memory_bytes.saturating_sub(bytes),
            shares: Shares { spare_bytes, ..self.shares },
            ..self.clone()
        }
    }

    /// Returns options for checks: a few sequences, with no prefix cache and no drafts.
    pub fn small(memory_bytes: u64) -> Self {
        Self {
            memory_bytes,
            kv_cache_bytes: None,
            kv_format: KvFormat::F16,
            shares: Shares::default(),
            prefix_cache_bytes: 0,
            expert_cache_bytes: None,
            streaming: Streaming::Auto,
            chunk_tokens: Some(64),
            pause_limit: Duration::MAX,
            draft_tokens: 0,
            micro_batches: None,
            max_running: 4,
            privacy: Privacy::Plain,
        }
    }
}
