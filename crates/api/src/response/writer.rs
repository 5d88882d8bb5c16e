//! The trait with which each API writes its answers, and what a writer knows of its request.

use std::sync::Arc;

use axum::response::Response;
use axum::response::sse::Event;
use serde_json::{Value, json};
use trackyard_service::Charge;

use crate::error::ApiError;
use crate::output::{ChoiceRules, Delta};
use crate::request::{Delivery, Object, Origins, ValidRequest};
use crate::text::TextModel;

/// One server-sent event.
pub type Frame = Result<Event, axum::Error>;

/// How one route writes an answer. A stream is `opening`, deltas, and `closing` or `failure`.
pub trait AnswerWriter: Send + Sized + 'static {
    /// The request's fields that the answer repeats.
    const ECHOED: &[&str] = &[];

    fn new(reply: Reply) -> Self;
    fn opening(&mut self) -> Vec<Frame>;
    fn delta(&mut self, index: usize, delta: Delta) -> Vec<Frame>;
    /// Returns what a stream sends after a silence. Agents ignore a comment, and hang up in the
    /// end.
    fn heartbeat(&mut self) -> Frame {
        Ok(Event::DEFAULT_KEEP_ALIVE)
    }
    fn closing(self) -> Vec<Frame>;
    fn failure(self, error: ApiError) -> Frame;
    /// Writes an unstreamed answer from each choice's joined deltas. The response adds its own
    /// memory to their `charge`.
    fn whole(self, wholes: Vec<Delta>, charge: Charge) -> Response;
}

/// What stays the same throughout one response.
pub struct Reply {
    pub(super) id: String,
    pub(super) created: i64,
    pub(super) model: String,
    pub(super) text: Arc<TextModel>,
    pub(super) choices: usize,
    pub(super) prompt_tokens: usize,
    pub(super) rules: Arc<ChoiceRules>,
    pub(super) delivery: Delivery,
    pub(super) echoed: Vec<(&'static str, Value)>,
    pub(super) origins: Origins,
    /// The charge for what the request holds until its response ends.
    pub(super) held: Charge,
}

/// Creates an event that is named as its `type`, with these other members.
pub fn typed_frame(kind: &str, members: Value) -> Frame {
    let mut data = json!({"type": kind});
    members.as_object().into_iter().flatten().for_each(|(name, value)| data[name] = value.clone());
    Event::default().event(kind).json_data(data)
}

impl Reply {
    pub fn new<D: AnswerWriter>(
        request: &ValidRequest,
        body: &Object,
        id: &str,
        model: &str,
        text: Arc<TextModel>,
        held: Charge,
    ) -> Self {
        let given = |&name: &&'static str| Some((name, body.get(name)?.value.clone()));
        Self {
            id: id.into(),
            created: chrono::Utc::now().timestamp(),
            model: model.to_owned(),
            text,
            choices: request.sequence_count(),
            prompt_tokens: request.prompt_tokens,
            rules: request.rules.clone(),
            delivery: request.delivery,
            echoed: D::ECHOED.iter().filter_map(given).collect(),
            origins: request.origins.clone(),
            held,
        }
    }
}
