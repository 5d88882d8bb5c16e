//! A sealed answer, as events.

use std::sync::Arc;

use bytes::BytesMut;
use futures::{StreamExt, stream};
use reqwest::Response;
use trackyard_api::EventStream;
use trackyard_seal::{AnswerReader, CHUNK_BYTES};
use trackyard_wire::generation::{Event, Failure, Report};

pub(crate) struct Answer {
    response: Response,
    reader: AnswerReader,
    buffer: BytesMut,
    /// Counts it among this proxy's sequences on its track.
    _ticket: Arc<dyn Send + Sync>,
}

impl Answer {
    pub fn new(response: Response, reader: AnswerReader, ticket: Arc<dyn Send + Sync>) -> Self {
        Self { response, reader, buffer: BytesMut::new(), _ticket: ticket }
    }

    pub async fn next(&mut self) -> Result<Report, Failure> {
        while self.buffer.len() < CHUNK_BYTES {
            // A lost node looks the same. Either way, the rest is asked for again.
            let Ok(Some(bytes)) = self.response.chunk().await else {
                let cause = "the end check failed: the answer was cut off";
                tracing::warn!("{cause}");
                return Err(Failure::Interrupted(cause.into()));
            };
            self.buffer.extend_from_slice(&bytes);
        }
        self.reader.open(&mut self.buffer.split_to(CHUNK_BYTES)).map_err(|cause| {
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
