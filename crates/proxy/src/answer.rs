//! Opens a track's sealed answer, and turns it into events.

use std::sync::Arc;

use bytes::BytesMut;
use futures::{StreamExt, stream};
use reqwest::Response;
use tokio::time::timeout;
use trackyard_api::EventStream;
use trackyard_generation::{Event, Failure};
use trackyard_seal::relay::{FILLER, FILLER_AFTER};
use trackyard_seal::{AnswerReader, CHUNK_BYTES};
use trackyard_wire::generation::Report;

pub(crate) struct Answer {
    response: Response,
    reader: AnswerReader,
    buffer: BytesMut,
    /// Keeps the answer counted among this proxy's sequences on its track.
    _ticket: Arc<dyn Send + Sync>,
}

impl Answer {
    pub fn new(response: Response, reader: AnswerReader, ticket: Arc<dyn Send + Sync>) -> Self {
        Self { response, reader, buffer: BytesMut::new(), _ticket: ticket }
    }

    async fn next_chunk(&mut self) -> Option<BytesMut> {
        loop {
            while self.buffer.len() < CHUNK_BYTES {
                let bytes = timeout(5 * FILLER_AFTER, self.response.chunk()).await.ok()?.ok()??;
                self.buffer.extend_from_slice(&bytes);
            }
            let chunk = self.buffer.split_to(CHUNK_BYTES);
            if chunk[..] != FILLER {
                return Some(chunk);
            }
        }
    }

    pub async fn next(&mut self) -> Result<Report, Failure> {
        // A lost node looks the same. Either way, the rest is asked for again.
        let Some(mut chunk) = self.next_chunk().await else {
            let cause = "the end check failed: the answer was cut off";
            tracing::warn!("{cause}");
            return Err(Failure::Interrupted(cause.into()));
        };
        self.reader.open(&mut chunk).map_err(|cause| {
            tracing::warn!("{cause}");
            Failure::Unavailable(cause.to_string())
        })
    }

    pub fn events(self) -> EventStream {
        let next = |answer: Option<Self>| async {
            let mut answer = answer?;
            let event = match answer.next().await {
                Ok(Report::Event(event)) => event,
                Ok(_) => Event::Failed(out_of_turn()),
                Err(failure) => Event::Failed(failure),
            };
            let goes_on = !matches!(event, Event::Finished(_) | Event::Failed(_));
            Some((event, goes_on.then_some(answer)))
        };
        stream::unfold(Some(self), next).boxed()
    }
}

pub(crate) fn out_of_turn() -> Failure {
    Failure::Internal("the track answered out of turn".into())
}
