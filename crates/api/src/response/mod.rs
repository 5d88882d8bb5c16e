//! Deltas in OpenAI's shapes, whole or as server-sent events.

mod chat;
mod completion;
mod stream;
mod whole;

use std::sync::Arc;

use axum::response::Response;
use serde::Serialize;

pub use chat::Chat;
pub use completion::Completion;

use crate::error::ApiError;
use crate::output::{Delta, Deltas, TokenCounts};
use crate::request::{Delivery, ValidRequest};
use crate::text::{TextModel, Vocabulary};

/// How one route writes its choices. `logprobs` is given when the client asked for them.
pub trait Shape: 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    fn choice<'a>(
        index: usize,
        whole: &'a Delta,
        logprobs: Option<&'a Vocabulary>,
    ) -> impl Serialize;

    fn chunk<'a>(
        index: usize,
        delta: &'a Delta,
        logprobs: Option<&'a Vocabulary>,
    ) -> impl Serialize;

    /// What a stream says of a choice before its first token.
    fn opening_chunk(index: usize) -> Option<serde_json::Value>;
}

/// What stays the same throughout one response.
pub struct Reply {
    id: String,
    created: i64,
    model: String,
    text: Arc<TextModel>,
    choices: usize,
    prompt_tokens: usize,
    logprobs: bool,
    delivery: Delivery,
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: Vec<C>,
    usage: Option<Usage>,
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Serialize)]
struct CompletionDetails {
    reasoning_tokens: usize,
}

#[derive(Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

impl Reply {
    pub fn new<S: Shape>(
        request: &ValidRequest,
        id: &str,
        model: &str,
        text: Arc<TextModel>,
    ) -> Self {
        Self {
            id: format!("{}-{id}", S::ID_PREFIX),
            created: chrono::Utc::now().timestamp(),
            model: model.to_owned(),
            text,
            choices: request.sequence_count(),
            prompt_tokens: request.prompt_tokens,
            logprobs: request.logprobs,
            delivery: request.delivery,
        }
    }

    pub async fn send<S: Shape>(self, deltas: Deltas) -> Result<Response, ApiError> {
        match self.delivery {
            Delivery::Whole => whole::respond::<S>(self, deltas).await,
            Delivery::Stream { include_usage } => {
                Ok(stream::respond::<S>(self, deltas, include_usage))
            }
        }
    }

    fn logprobs(&self) -> Option<&Vocabulary> {
        self.logprobs.then_some(&self.text.vocabulary)
    }

    /// Reports usage if `counts` are given.
    fn envelope<C>(
        &self,
        object: &'static str,
        choices: Vec<C>,
        counts: Option<TokenCounts>,
    ) -> Envelope<'_, C> {
        let usage = counts.map(|counts| Usage {
            prompt_tokens: self.prompt_tokens,
            completion_tokens: counts.generated,
            total_tokens: self.prompt_tokens + counts.generated,
            prompt_tokens_details: PromptDetails { cached_tokens: counts.cached },
            completion_tokens_details: CompletionDetails { reasoning_tokens: counts.reasoning },
        });
        Envelope { id: &self.id, object, created: self.created, model: &self.model, choices, usage }
    }
}

/// Widened, so that a reader gets the exact value whether it parses to 32 or 64 bits. JSON has no
/// infinity, and OpenAI writes -9999 in its place.
fn json_logprob(logprob: f32) -> f64 {
    if logprob.is_finite() { logprob.into() } else { -9999.0 }
}

fn finish_reason(delta: &Delta) -> Option<&'static str> {
    delta.end.map(|end| end.reason.name())
}
