//! Writes deltas in each API's shapes, whole or as server-sent events.

mod blocks;
mod chat;
mod choices;
mod completion;
mod messages;
mod responses;

use std::sync::Arc;
use std::time::Duration;

use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures::future::{BoxFuture, ready};
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout};
use trackyard_generation::Failure;
use trackyard_service::{Charge, ReadAhead};

pub use messages::Messages;
pub use responses::Responses;

use crate::error::ApiError;
use crate::output::memory::{content_bytes, grow};
use crate::output::{Delta, Deltas, Rules};
use crate::request::responses::Origins;
use crate::request::{Delivery, Object, ValidRequest};
use crate::text::TextModel;

pub type Chat = choices::Choices<chat::Chat>;
pub type Completion = choices::Choices<completion::Completion>;

/// The longest silence of a stream. It is well under the idle timeout of common proxies, which a
/// long prefill can outlast.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// A delta with the logprobs of more tokens is sent in several events, since writing one event
/// holds up all other connections.
const MAX_EVENT_TOKENS: usize = 1024;
/// While a choice is written, each of its logprobs takes this much more memory.
const WRITING_BYTES_PER_LOGPROB: usize = 48;

pub type Frame = Result<Event, axum::Error>;

/// How one route writes an answer. A stream is `opening`, deltas, and `closing` or `failure`.
pub trait Dialect: Send + Sized + 'static {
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
    id: String,
    created: i64,
    model: String,
    text: Arc<TextModel>,
    choices: usize,
    prompt_tokens: usize,
    rules: Arc<Rules>,
    delivery: Delivery,
    echoed: Vec<(&'static str, Value)>,
    origins: Origins,
    /// The charge for what the request holds until its response ends.
    held: Charge,
}

/// Creates an event that is named as its `type`, with these other members.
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

    /// Starts the request and sends its answer. A stream ends with the failure of `stopped`,
    /// whatever it is waiting for.
    pub async fn send<D: Dialect>(
        self,
        mut start: BoxFuture<'static, Result<Deltas, Failure>>,
        read_ahead: ReadAhead,
        stopped: BoxFuture<'static, Failure>,
    ) -> Result<Response, ApiError> {
        if matches!(self.delivery, Delivery::Whole) {
            return self.whole::<D>(start.await?).await;
        }
        // An early refusal keeps its status. A longer wait needs keep-alives, and so the headers.
        let deltas = match timeout(KEEP_ALIVE, &mut start).await {
            Ok(started) => started?,
            Err(_) => start.try_flatten_stream().boxed(),
        };
        let account = self.held.account().clone();
        let items = deltas.map_ok(in_pieces).try_flatten().map(move |item| match item {
            Ok((index, delta, charge)) => (Ok((index, delta)), charge),
            Err(failure) => (Err(failure), account.nothing()),
        });
        let deltas = read_ahead
            .run(items)
            .map(|(item, charge)| item.map(|(index, delta)| (index, delta, charge)));
        Ok(streamed(D::new(self), deltas.boxed(), stopped))
    }

    async fn whole<D: Dialect>(self, mut deltas: Deltas) -> Result<Response, ApiError> {
        let mut wholes: Vec<_> = (0..self.choices).map(|_| Delta::default()).collect();
        let mut charge = self.held.account().nothing();
        while let Some((index, delta, _own_charge)) = deltas.try_next().await? {
            grow(&mut charge, content_bytes(&delta)).await?;
            wholes[index].append(delta);
        }
        let logprobs = |whole: &Delta| -> usize {
            whole.tokens.iter().flat_map(|it| &it.score).map(|score| score.top.len() + 2).sum()
        };
        let most_logprobs = wholes.iter().map(logprobs).max().unwrap_or(0);
        grow(&mut charge, WRITING_BYTES_PER_LOGPROB * most_logprobs).await?;
        // The logprobs of a batch of long prompts come to many megabytes.
        let write = tokio::task::spawn_blocking(move || D::new(self).whole(wholes, charge));
        write.await.map_err(|_| ApiError::internal("the response could not be written"))
    }
}

/// Splits a delta with many logprobs. The first piece has the text, and the last one has the end.
fn in_pieces((index, mut delta, mut charge): (usize, Delta, Charge)) -> Deltas {
    if delta.tokens.len() <= MAX_EVENT_TOKENS {
        return stream::once(ready(Ok((index, delta, charge)))).boxed();
    }
    let (mut tokens, end) = (std::mem::take(&mut delta.tokens).into_iter(), delta.end.take());
    let pieces = (0..tokens.len().div_ceil(MAX_EVENT_TOKENS)).map(move |_| {
        let mut piece = std::mem::take(&mut delta);
        piece.tokens = tokens.by_ref().take(MAX_EVENT_TOKENS).collect();
        piece.end = end.filter(|_| tokens.len() == 0);
        let charge = charge.split(content_bytes(&piece));
        Ok((index, piece, charge))
    });
    stream::iter(pieces).boxed()
}

fn streamed(
    mut dialect: impl Dialect,
    deltas: Deltas,
    stopped: BoxFuture<'static, Failure>,
) -> Response {
    let opening = stream::iter(dialect.opening());
    let first = Some((dialect, deltas, stopped, Instant::now()));
    let rest = stream::unfold(first, |state| async {
        let (mut dialect, mut deltas, mut stopped, last_sent) = state?;
        let frames = tokio::select! {
            biased;
            failure = &mut stopped => return Some((vec![dialect.failure(failure.into())], None)),
            next = deltas.next() => match next {
                Some(Ok((index, delta, _charge))) => dialect.delta(index, delta),
                Some(Err(failure)) => return Some((vec![dialect.failure(failure.into())], None)),
                None => return Some((dialect.closing(), None)),
            },
            () = sleep_until(last_sent + KEEP_ALIVE) => vec![dialect.heartbeat()],
        };
        let last_sent = if frames.is_empty() { last_sent } else { Instant::now() };
        Some((frames, Some((dialect, deltas, stopped, last_sent))))
    });
    // Without this header, nginx collects the events into one buffer.
    ([("x-accel-buffering", "no")], Sse::new(opening.chain(rest.flat_map(stream::iter))))
        .into_response()
}
