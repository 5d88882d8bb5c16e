//! What a router asks of a track, and what comes back: token ids, tiles and grammars, never chat.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::prefix::PrefixKey;

/// The most alternatives that a position can report.
pub const MAX_TOP_LOGPROBS: u8 = 20;

/// Most answers end within so many tokens.
const HEADROOM_TOKENS: usize = 1024;

/// One sequence to generate. A request with `n` choices makes `n` of these.
///
/// It has no `Debug`, so that a prompt cannot reach a log by accident.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    /// For logs.
    pub request_id: String,
    pub prompt: Vec<u32>,
    /// Each with the position of the first token that it takes the place of, in order.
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
    /// It shares cached prefixes with the generations that have the same.
    pub cache_scope: PrefixKey,
}

impl Generation {
    /// What a track must hold now. The sequence goes on elsewhere if it outgrows its track.
    pub fn tokens_so_far(&self) -> usize {
        self.prompt.len() + self.generated.len()
    }

    /// Divides the tracks that can take it by their `context_tokens`: first those that it will not
    /// outgrow soon, then the others.
    pub fn fitting<T>(&self, tracks: Vec<T>, context_tokens: impl Fn(&T) -> usize) -> [Vec<T>; 2] {
        let final_length = self.prompt.len() + self.max_tokens as usize;
        let soon = final_length.min(self.tokens_so_far() + HEADROOM_TOKENS);
        let tracks = tracks.into_iter().filter(|it| self.tokens_so_far() <= context_tokens(it));
        let (roomy, tight) = tracks.partition(|it| soon <= context_tokens(it));
        [roomy, tight]
    }
}

/// A square of an image, as large as the model's encoder takes them.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Tile {
    /// Red, green and blue, row by row.
    pub pixels: Bytes,
    /// For each colour, the factor and the offset that make its byte the encoder's input.
    pub levels: [(f32, f32); 3],
    /// Of the pixels, since a model has only one set of levels.
    pub digest: [u8; 32],
}

impl Tile {
    pub fn new(pixels: Bytes, levels: [(f32, f32); 3]) -> Self {
        Self { digest: blake3::hash(&pixels).into(), pixels, levels }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Grammar {
    pub lark: String,
    /// The [`Spellings::digest`] that it is to be read with.
    pub spellings: [u8; 32],
}

/// For each token its bytes, and whether it is special: a grammar allows those only by id.
#[derive(Clone, Serialize, Deserialize)]
pub struct Spellings(pub Vec<(Vec<u8>, bool)>);

impl Spellings {
    pub fn digest(&self) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new();
        for (bytes, is_special) in &self.0 {
            hasher
                .update(&bytes.len().to_le_bytes())
                .update(bytes)
                .update(&[u8::from(*is_special)]);
        }
        hasher.finalize().into()
    }
}

/// What a router sends on a generation's stream: the generation, and its spellings if asked.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Generate(Box<Generation>),
    Spell(Spellings),
    /// A generation that only the track can read.
    Sealed(Bytes),
}

/// How the next token is chosen. Steps apply in the order of the fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// Divides positive and multiplies negative logits of prompt and generated tokens; 1 is off.
    pub repetition_penalty: f32,
    /// Subtracted once for each time that a token was generated.
    pub frequency_penalty: f32,
    /// Subtracted once if a token was generated at all.
    pub presence_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    /// Zero takes the likeliest token.
    pub temperature: f32,
    /// Zero is off.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// With `choice` and the position, the key of the random draw.
    pub seed: u64,
    pub choice: u32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: Vec::new(),
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            choice: 0,
        }
    }
}

/// A token with the model's own log-probabilities, before penalties, bias and temperature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScoredToken {
    pub id: u32,
    pub logprob: f32,
    /// The likeliest tokens at this position, likeliest first.
    pub top: Vec<(u32, f32)>,
}

/// What a track sends on it: perhaps `NeedsSpellings`; then `Admitted` and events, or one `Failed`.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Admitted,
    Event(Event),
    NeedsSpellings,
    /// An `Admitted` or an event, which only the sender of a sealed order can read.
    Sealed(Bytes),
}

/// A generation's progress: `Scheduled`, any `Prompt`s, any `Token`s, and at any point one
/// `Finished` or `Failed`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// It has left the queue, and so much of its prompt was in the cache.
    Scheduled {
        cached_tokens: u32,
    },
    /// With `score_prompt`, one for each prompt token but the first, in order.
    Prompt(ScoredToken),
    Token(ScoredToken),
    Finished(FinishReason),
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FinishReason {
    /// The last `Token` was one of `end_tokens`, or has completed the grammar.
    EndToken,
    Length,
}

/// Why a generation was refused or cut short. The text is fit to show to the client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// The request can never be served as it is.
    #[error("{0}")]
    Invalid(String),
    /// The queue is full.
    #[error("{0}")]
    Overloaded(String),
    /// A node or shard that the request needs is missing.
    #[error("{0}")]
    Unavailable(String),
    /// The computation itself failed.
    #[error("{0}")]
    Internal(String),
    /// The track group was lost. Another can go on from the tokens so far.
    #[error("{0}")]
    Interrupted(String),
}
