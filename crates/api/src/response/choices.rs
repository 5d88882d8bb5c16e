//! The envelope that OpenAI's two completion routes put around their choices.

use std::marker::PhantomData;

use axum::response::Response;
use axum::response::sse::Event;
use serde::Serialize;
use trackyard_service::Charge;

use super::writer::{AnswerWriter, Frame, Reply};
use crate::buffer::{LazyList, json_response};
use crate::error::ApiError;
use crate::output::{Delta, TokenCounts};
use crate::request::Delivery;
use crate::text::Vocabulary;

/// How one route writes its choices. `logprobs` is given when the client asked for them.
pub trait ChoiceFormat: Send + 'static {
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

    /// Returns what a stream says of a choice before its first token.
    fn opening_chunk(index: usize) -> Option<serde_json::Value>;
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: C,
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

pub struct Choices<S> {
    reply: Reply,
    id: String,
    counts: TokenCounts,
    format: PhantomData<S>,
}

impl<S: ChoiceFormat> Choices<S> {
    fn logprobs(&self) -> Option<&Vocabulary> {
        self.reply.rules.logprobs.then_some(&self.reply.text.vocabulary)
    }

    /// Wraps choices in their envelope, which reports usage if `counts` are given.
    fn envelope<C>(
        &self,
        object: &'static str,
        choices: C,
        counts: Option<TokenCounts>,
    ) -> Envelope<'_, C> {
        let Reply { prompt_tokens, created, ref model, .. } = self.reply;
        let usage = counts.map(|counts| Usage {
            prompt_tokens,
            completion_tokens: counts.generated,
            total_tokens: prompt_tokens + counts.generated,
            prompt_tokens_details: PromptDetails { cached_tokens: counts.cached },
            completion_tokens_details: CompletionDetails { reasoning_tokens: counts.reasoning },
        });
        Envelope { id: &self.id, object, created, model, choices, usage }
    }

    fn frame(&self, choices: Vec<impl Serialize>, counts: Option<TokenCounts>) -> Frame {
        Event::default().json_data(self.envelope(S::CHUNK_OBJECT, choices, counts))
    }
}

impl<S: ChoiceFormat> AnswerWriter for Choices<S> {
    fn new(reply: Reply) -> Self {
        let id = format!("{}-{}", S::ID_PREFIX, reply.id);
        Self { reply, id, counts: TokenCounts::default(), format: PhantomData }
    }

    fn opening(&mut self) -> Vec<Frame> {
        let openings = (0..self.reply.choices).filter_map(S::opening_chunk);
        openings.map(|chunk| self.frame(vec![chunk], None)).collect()
    }

    fn delta(&mut self, index: usize, delta: Delta) -> Vec<Frame> {
        self.counts = self.counts.with(&delta);
        vec![self.frame(vec![S::chunk(index, &delta, self.logprobs())], None)]
    }

    fn closing(self) -> Vec<Frame> {
        let has_usage = matches!(self.reply.delivery, Delivery::Stream { include_usage: true });
        let usage = has_usage.then(|| self.frame(Vec::<()>::new(), Some(self.counts)));
        usage.into_iter().chain([Ok(Event::default().data("[DONE]"))]).collect()
    }

    /// Writes the error. No `[DONE]` follows, so even a client that skips this event sees a cut
    /// stream.
    fn failure(self, error: ApiError) -> Frame {
        Event::default().json_data(error.body())
    }

    fn whole(self, wholes: Vec<Delta>, charge: Charge) -> Response {
        let choices = wholes.iter().enumerate();
        let choices = choices.map(|(index, whole)| S::choice(index, whole, self.logprobs()));
        let counts = wholes.iter().fold(TokenCounts::default(), TokenCounts::with);
        json_response(&self.envelope(S::OBJECT, LazyList(choices), Some(counts)), charge)
    }
}

/// Widens a logprob, so that a reader gets the exact value whether it parses to 32 or 64 bits. JSON
/// has no infinity, and OpenAI writes -9999 in its place.
pub fn json_logprob(logprob: f32) -> f64 {
    if logprob.is_finite() { logprob.into() } else { -9999.0 }
}

pub fn finish_reason(delta: &Delta) -> Option<&'static str> {
    delta.end.map(|end| end.reason.name())
}
