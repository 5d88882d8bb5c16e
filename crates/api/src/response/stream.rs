//! A response sent as server-sent events.

use std::time::Duration;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use serde::Serialize;

use super::{Reply, Shape};
use crate::error::ApiError;
use crate::output::{Deltas, TokenCounts};

/// Well under the idle timeout of common proxies, which a long prefill can outlast.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

type Written = Result<Event, axum::Error>;

pub fn respond<S: Shape>(reply: Reply, deltas: Deltas, include_usage: bool) -> Response {
    let writer = Writer { reply, deltas, include_usage, counts: TokenCounts::default() };
    let openings = (0..writer.reply.choices).filter_map(S::opening_chunk);
    let openings: Vec<_> = openings.map(|it| writer.event::<S>(vec![it], None)).collect();
    let rest = stream::unfold(Some(writer), |writer| async { Some(writer?.next::<S>().await) });
    let events = stream::iter(openings).chain(rest.flat_map(stream::iter));
    let events = Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE));
    // Without this header, nginx collects the events into one buffer.
    ([("x-accel-buffering", "no")], events).into_response()
}

struct Writer {
    reply: Reply,
    deltas: Deltas,
    include_usage: bool,
    counts: TokenCounts,
}

impl Writer {
    /// The next events, and the writer if more will follow.
    async fn next<S: Shape>(mut self) -> (Vec<Written>, Option<Self>) {
        match self.deltas.next().await {
            Some(Ok((index, delta))) => {
                self.counts = self.counts.with(&delta);
                let chunk = S::chunk(index, &delta, self.reply.logprobs());
                let event = self.event::<S>(vec![chunk], None);
                (vec![event], Some(self))
            }
            // No `[DONE]` follows, so even a client that skips this event sees a cut stream.
            Some(Err(failure)) => {
                (vec![Event::default().json_data(ApiError::from(failure).body())], None)
            }
            None => {
                let usage = self
                    .include_usage
                    .then(|| self.event::<S>(Vec::<()>::new(), Some(self.counts)));
                (usage.into_iter().chain([Ok(Event::default().data("[DONE]"))]).collect(), None)
            }
        }
    }

    fn event<S: Shape>(
        &self,
        choices: Vec<impl Serialize>,
        counts: Option<TokenCounts>,
    ) -> Written {
        Event::default().json_data(self.reply.envelope(S::CHUNK_OBJECT, choices, counts))
    }
}
