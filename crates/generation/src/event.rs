//! What a generation reports while it runs.

use serde::{Deserialize, Serialize};

/// A token with the model's own log-probabilities, before penalties, bias and temperature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScoredToken {
    pub id: u32,
    pub logprob: f32,
    /// The likeliest tokens at this position, likeliest first.
    pub top: Vec<(u32, f32)>,
}

/// A generation's progress: `Scheduled`, any `Prompt`s, any `Token`s, and at any point one
/// `Finished` or `Failed`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The generation has left the queue, and the prefix cache had `cached_tokens` of its prompt.
    Scheduled {
        cached_tokens: u32,
    },
    /// A scored prompt token. With `score_prompt`, each but the first is reported, in order.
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
    /// The track group was lost. Another group can go on from the tokens so far.
    #[error("{0}")]
    Interrupted(String),
}
