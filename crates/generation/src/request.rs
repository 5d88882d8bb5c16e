//! One sequence to generate.

use serde::{Deserialize, Serialize};

use crate::grammar::Grammar;
use crate::prefix::PrefixKey;
use crate::sampling::Sampling;
use crate::tile::Tile;

/// The most alternatives that a position can report.
pub const MAX_TOP_LOGPROBS: u8 = 20;

/// The number of tokens within which most answers end.
const HEADROOM_TOKENS: usize = 1024;

/// One sequence to generate. A request with `n` choices makes `n` of these.
///
/// It has no `Debug`, so that a prompt cannot reach a log by accident.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    /// Identifies the request in logs.
    pub request_id: String,
    pub prompt: Vec<u32>,
    /// The image tiles in order, each with the position of the first token that it replaces.
    pub tiles: Vec<(u32, Tile)>,
    /// Tokens that an earlier attempt produced. Penalties treat them unlike the prompt.
    pub generated: Vec<u32>,
    /// The limit on generated tokens, `generated` included. Zero only scores the prompt.
    pub max_tokens: u32,
    /// Tokens that end the sequence. The one that does is still reported.
    pub end_tokens: Vec<u32>,
    pub sampling: Sampling,
    /// How many alternatives to report at each position.
    pub top_logprobs: u8,
    /// Whether to score the prompt as well.
    pub score_prompt: bool,
    /// The adapter to apply, by its id in the cluster.
    pub adapter: Option<u32>,
    /// What the generated tokens must spell, in llguidance's form of Lark.
    pub grammar: Option<Grammar>,
    /// Generations share cached prefixes only if they have the same scope.
    pub cache_scope: PrefixKey,
    /// Generations with the same number share one fair part of a track. It stands for an API key's
    /// name, and travels beside the generation.
    #[serde(skip)]
    pub tenant: u64,
}

impl Generation {
    /// Returns the number of tokens that a track must hold now. The sequence goes on elsewhere if
    /// it outgrows its track.
    pub fn tokens_so_far(&self) -> usize {
        self.prompt.len() + self.generated.len()
    }

    /// Returns the tracks whose `context_tokens` can hold the sequence, in two lists. The first has
    /// the tracks that the sequence will not outgrow soon, and the second has the others.
    pub fn tracks_that_fit<T>(
        &self,
        tracks: Vec<T>,
        context_tokens: impl Fn(&T) -> usize,
    ) -> [Vec<T>; 2] {
        let final_length = self.prompt.len() + self.max_tokens as usize;
        let soon = final_length.min(self.tokens_so_far() + HEADROOM_TOKENS);
        let tracks = tracks.into_iter().filter(|it| self.tokens_so_far() <= context_tokens(it));
        let (roomy, tight) = tracks.partition(|it| soon <= context_tokens(it));
        [roomy, tight]
    }
}
