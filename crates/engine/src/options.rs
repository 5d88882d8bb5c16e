//! An engine's settings.

use std::time::Duration;

use trackyard_privacy::Privacy;

use crate::memory::Shares;

#[derive(Clone)]
pub struct Options {
    /// The memory for the weights, the caches, adapters and grammars together.
    pub memory_bytes: u64,
    /// The size of the KV cache. By default, it gets all that the rest leaves.
    pub kv_cache_bytes: Option<u64>,
    pub shares: Shares,
    /// The host memory for prefixes that no sequence uses. Private mode keeps none.
    pub prefix_cache_bytes: u64,
    /// The most prompt tokens in one step.
    pub chunk_tokens: usize,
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

impl Options {
    /// Returns options for checks: a few sequences, with no prefix cache and no drafts.
    pub fn small(memory_bytes: u64) -> Self {
        Self {
            memory_bytes,
            kv_cache_bytes: None,
            shares: Shares::default(),
            prefix_cache_bytes: 0,
            chunk_tokens: 64,
            pause_limit: Duration::MAX,
            draft_tokens: 0,
            micro_batches: None,
            max_running: 4,
            privacy: Privacy::Plain,
        }
    }
}
