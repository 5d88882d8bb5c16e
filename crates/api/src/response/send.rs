//! Sends an answer whole, or as a stream with keep-alives.

use std::time::Duration;

use axum::response::sse::Sse;
use axum::response::{IntoResponse, Response};
use futures::future::{BoxFuture, ready};
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep_until, timeout};
use trackyard_generation::Failure;
use trackyard_service::ReadAhead;

use super::writer::{AnswerWriter, Reply};
use crate::error::ApiError;
use crate::output::memory::{content_bytes, grow};
use crate::output::{ChoiceDelta, Delta, Deltas};
use crate::request::Delivery;

/// The longest silence of a stream. It is well under the idle timeout of common proxies, which a
/// long prefill can outlast.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// A delta with the logprobs of more tokens is sent in several events, since writing one event
/// holds up all other connections.
const MAX_EVENT_TOKENS: usize = 1024;
/// While a choice is written, each of its logprobs takes this much more memory.
const WRITING_BYTES_PER_LOGPROB: usize = 48;

impl Reply {
    /// Starts the request and sends its answer. A stream ends with the failure of `stopped`,
    /// whatever it is waiting for.
    pub async fn send<D: AnswerWriter>(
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
            Ok(ChoiceDelta { index, delta, charge }) => (Ok((index, delta)), charge),
            Err(failure) => (Err(failure), account.nothing()),
        });
        let deltas = read_ahead
            .run(items)
            .map(|(item, charge)| item.map(|(index, delta)| ChoiceDelta { index, delta, charge }));
        Ok(streamed(D::new(self), deltas.boxed(), stopped))
    }

    async fn whole<D: AnswerWriter>(self, mut deltas: Deltas) -> Result<Response, ApiError> {
        let mut wholes: Vec<_> = (0..self.choices).map(|_| Delta::default()).collect();
        let mut charge = self.held.account().nothing();
        while let Some(ChoiceDelta { index, delta, charge: _own_charge }) =
            deltas.try_next().await?
        {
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
fn in_pieces(whole: ChoiceDelta) -> Deltas {
    if whole.delta.tokens.len() <= MAX_EVENT_TOKENS {
        return stream::once(ready(Ok(whole))).boxed();
    }
    let ChoiceDelta { index, mut delta, mut charge } = whole;
    let (mut tokens, end) = (std::mem::take(&mut delta.tokens).into_iter(), delta.end.take());
    let pieces = (0..tokens.len().div_ceil(MAX_EVENT_TOKENS)).map(move |_| {
        let mut piece = std::mem::take(&mut delta);
        piece.tokens = tokens.by_ref().take(MAX_EVENT_TOKENS).collect();
        piece.end = end.filter(|_| tokens.len() == 0);
        let charge = charge.split(content_bytes(&piece));
        Ok(ChoiceDelta { index, delta: piece, charge })
    });
    stream::iter(pieces).boxed()
}

fn streamed(
    mut writer: impl AnswerWriter,
    deltas: Deltas,
    stopped: BoxFuture<'static, Failure>,
) -> Response {
    let opening = stream::iter(writer.opening());
    let first = Some((writer, deltas, stopped, Instant::now()));
    let rest = stream::unfold(first, |state| async {
        let (mut writer, mut deltas, mut stopped, last_sent) = state?;
        let frames = tokio::select! {
            biased;
            failure = &mut stopped => return Some((vec![writer.failure(failure.into())], None)),
            next = deltas.next() => match next {
                Some(Ok(ChoiceDelta { index, delta, charge: _charge })) => writer.delta(index, delta),
                Some(Err(failure)) => return Some((vec![writer.failure(failure.into())], None)),
                None => return Some((writer.closing(), None)),
            },
            () = sleep_until(last_sent + KEEP_ALIVE) => vec![writer.heartbeat()],
        };
        let last_sent = if frames.is_empty() { last_sent } else { Instant::now() };
        Some((frames, Some((writer, deltas, stopped, last_sent))))
    });
    // Without this header, nginx collects the events into one buffer.
    ([("x-accel-buffering", "no")], Sse::new(opening.chain(rest.flat_map(stream::iter))))
        .into_response()
}
