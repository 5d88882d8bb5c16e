//! Deltas in each API's shapes, whole or as server-sent events.

mod blocks;
mod chat;
mod choices;
mod completion;
mod messages;
mod responses;

use std::sync::Arc;
use std::time::Duration;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

pub use messages::Messages;
pub use responses::Responses;

use crate::error::ApiError;
use crate::output::{Delta, Deltas, Rules};
use crate::request::{Delivery, Object, ValidRequest};
use crate::text::TextModel;

pub type Chat = choices::Choices<chat::Chat>;
pub type Completion = choices::Choices<completion::Completion>;

/// Well under the idle timeout of common proxies, which a long prefill can outlast.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

pub type Frame = Result<Event, axum::Error>;

/// How one route writes an answer. A stream is `opening`, deltas, and `closing` or `failure`.
pub trait Dialect: Send + Sized + 'static {
    /// The request's fields that the answer repeats.
    const ECHOED: &[&str] = &[];

    fn new(reply: Reply) -> Self;
    fn opening(&mut self) -> Vec<Frame>;
    fn delta(&mut self, index: usize, delta: Delta) -> Vec<Frame>;
    fn closing(self) -> Vec<Frame>;
    fn failure(self, error: ApiError) -> Frame;
    /// With all deltas of each choice joined.
    fn whole(self, wholes: Vec<Delta>) -> Response;
}

/// What stays the same throughout one response.
pub struct Reply {
    id: String,
    created: i64,
    model: String,
    text: Arc<TextModel>,
    choices: usize,
    prompt_tokens: usize,
    rules: Arc<Rules>,
    delivery: Delivery,
    echoed: Vec<(&'static str, Value)>,
}

/// An event that is named as its `type`, with these other members.
fn typed_frame(kind: &str, members: Value) -> Frame {
    let mut data = json!({"type": kind});
    members.as_object().into_iter().flatten().for_each(|(name, value)| data[name] = value.clone());
    Event::default().event(kind).json_data(data)
}

impl Reply {
    pub fn new<D: Dialect>(
        (request, body): (&ValidRequest, &Object),
        id: &str,
        model: &str,
        text: Arc<TextModel>,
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
        }
    }

    pub async fn send<D: Dialect>(self, mut deltas: Deltas) -> Result<Response, ApiError> {
        if matches!(self.delivery, Delivery::Stream { .. }) {
            return Ok(streamed(D::new(self), deltas));
        }
        let mut wholes: Vec<_> = (0..self.choices).map(|_| Delta::default()).collect();
        while let Some((index, delta)) = deltas.try_next().await? {
            wholes[index].append(delta);
        }
        // The logprobs of a batch of long prompts come to many megabytes.
        let write = tokio::task::spawn_blocking(move || D::new(self).whole(wholes));
        write.await.map_err(|_| ApiError::internal("the response could not be written"))
    }
}

fn streamed(mut dialect: impl Dialect, deltas: Deltas) -> Response {
    let opening = stream::iter(dialect.opening());
    let rest = stream::unfold(Some((dialect, deltas)), |state| async {
        let (mut dialect, mut deltas) = state?;
        Some(match deltas.next().await {
            Some(Ok((index, delta))) => (dialect.delta(index, delta), Some((dialect, deltas))),
            Some(Err(failure)) => (vec![dialect.failure(failure.into())], None),
            None => (dialect.closing(), None),
        })
    });
    let events = Sse::new(opening.chain(rest.flat_map(stream::iter)));
    // Without this header, nginx collects the events into one buffer.
    ([("x-accel-buffering", "no")], events.keep_alive(KeepAlive::new().interval(KEEP_ALIVE)))
        .into_response()
}
