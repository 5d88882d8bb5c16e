//! Runs a validated request on the backend, and measures it.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::time::Instant;
use trackyard_wire::generation::Failure;

use super::progress::Progress;
use super::resume::Resumable;
use super::{Choice, Delta};
use crate::backend::Backend;
use crate::metrics::RequestMetrics;
use crate::request::ValidRequest;
use crate::text::TextModel;

/// The deltas of all choices as they come, each with its choice's index. Dropping this cancels
/// whatever still runs.
pub type Deltas = BoxStream<'static, Result<(usize, Delta), Failure>>;

pub struct Runner {
    pub backend: Arc<dyn Backend>,
    pub text: Arc<TextModel>,
    pub metrics: Arc<RequestMetrics>,
}

impl Runner {
    pub async fn start(
        &self,
        request: ValidRequest,
        id: &str,
        arrival: Instant,
    ) -> Result<Deltas, Failure> {
        let prompt_tokens = request.prompt_tokens;
        let (mut generations, choices) = request.into_sequences();
        generations.iter_mut().for_each(|generation| generation.request_id = id.into());
        let begin = |generation| Progress::new(self.metrics.clone(), generation, arrival);
        let mut progress: Vec<_> = generations.iter().map(begin).collect();
        let streams = self.backend.generate(generations.clone()).await;
        let streams =
            streams.inspect_err(|_| progress.iter_mut().for_each(|p| p.outcome = "refused"))?;
        if streams.len() != choices.len() {
            let (started, asked) = (streams.len(), choices.len());
            let message = format!("the backend started {started} of {asked} generations");
            return Err(Failure::Internal(message));
        }
        self.metrics.prompt_tokens.inc_by(prompt_tokens as u64);

        let sequences = streams.into_iter().zip(generations).zip(choices).zip(progress).enumerate();
        let sequences = sequences.map(|(index, (((events, generation), choice), progress))| {
            let resumptions = self.metrics.resumptions.clone();
            let events = Resumable::new(self.backend.clone(), generation, events, resumptions);
            Sequence { index, events, choice, text: self.text.clone(), progress }.deltas()
        });
        Ok(stream::select_all(sequences).boxed())
    }
}

struct Sequence {
    index: usize,
    events: Resumable,
    choice: Choice,
    text: Arc<TextModel>,
    progress: Progress,
}

impl Sequence {
    fn deltas(self) -> Deltas {
        let deltas = stream::try_unfold(Some(self), |sequence| async move {
            let Some(mut sequence) = sequence else { return Ok(None) };
            let delta = sequence.next_delta().await?;
            // The backend's stream is dropped before the last delta goes out, not after.
            let (index, goes_on) = (sequence.index, delta.end.is_none());
            Ok(Some(((index, delta), goes_on.then_some(sequence))))
        });
        deltas.boxed()
    }

    async fn next_delta(&mut self) -> Result<Delta, Failure> {
        loop {
            let event = self.events.next().await.ok_or_else(|| {
                Failure::Internal("the backend dropped the generation before its end".into())
            })?;
            self.progress.note(&event);
            let delta = self.choice.handle(event, &self.text.vocabulary)?;
            if let Some(end) = delta.end {
                self.progress.end(end.reason);
            }
            if !delta.is_empty() {
                return Ok(delta);
            }
        }
    }
}
