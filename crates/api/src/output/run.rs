//! Runs a validated request on the backend, and measures it.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::time::Instant;
use trackyard_wire::generation::Failure;

use super::check::Check;
use super::progress::Progress;
use super::resume::Resumable;
use super::{Choice, Delta, EndReason};
use crate::backend::Backend;
use crate::guard::Guard;
use crate::metrics::RequestMetrics;
use crate::request::{Delivery, ValidRequest};
use crate::text::TextModel;

/// The deltas of all choices as they come, each with its choice's index. Dropping this cancels
/// whatever still runs.
pub type Deltas = BoxStream<'static, Result<(usize, Delta), Failure>>;

pub struct Runner {
    pub backend: Arc<dyn Backend>,
    pub text: Arc<TextModel>,
    pub metrics: Arc<RequestMetrics>,
    pub guard: Option<Arc<Guard>>,
}

impl Runner {
    pub async fn start(
        &self,
        request: ValidRequest,
        id: &str,
        arrival: Instant,
    ) -> Result<Deltas, Failure> {
        let prompt_tokens = request.prompt_tokens;
        let is_streamed = matches!(request.delivery, Delivery::Stream { .. });
        let (mut generations, choices) = request.into_sequences();
        generations.iter_mut().for_each(|generation| generation.request_id = id.into());
        let begin = |generation| Progress::new(self.metrics.clone(), generation, arrival);
        let mut progress: Vec<_> = generations.iter().map(begin).collect();
        let started = async {
            let Some(checks) = self.checks(&generations, is_streamed).await? else {
                return Ok(None);
            };
            self.backend.generate(generations.clone()).await.map(|streams| Some((streams, checks)))
        };
        let started = started
            .await
            .inspect_err(|_| progress.iter_mut().for_each(|p| p.outcome = "refused"))?;
        let Some((streams, checks)) = started else {
            progress.iter_mut().for_each(|progress| progress.end(EndReason::ContentFilter));
            let ends: Vec<_> = choices.iter().map(blocked).enumerate().map(Ok).collect();
            return Ok(stream::iter(ends).boxed());
        };
        if streams.len() != choices.len() {
            let (started, asked) = (streams.len(), choices.len());
            let message = format!("the backend started {started} of {asked} generations");
            return Err(Failure::Internal(message));
        }
        self.metrics.prompt_tokens.inc_by(prompt_tokens as u64);

        let mut checks = checks.into_iter();
        let sequences = streams.into_iter().zip(generations).zip(choices).zip(progress).enumerate();
        let sequences = sequences.map(|(index, (((events, generation), choice), progress))| {
            let resumptions = self.metrics.resumptions.clone();
            let events = Resumable::new(self.backend.clone(), generation, events, resumptions);
            let (text, check) = (self.text.clone(), checks.next());
            Sequence { index, events, choice, check, text, progress }.deltas()
        });
        Ok(stream::select_all(sequences).boxed())
    }
}

fn blocked(choice: &Choice) -> Delta {
    Delta { end: Some(choice.end(EndReason::ContentFilter)), ..Delta::default() }
}

struct Sequence {
    index: usize,
    events: Resumable,
    choice: Choice,
    check: Option<Check>,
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
            let mut delta = self.choice.handle(event, &self.text.vocabulary)?;
            if let Some(check) = &mut self.check {
                if !check.hold(delta) {
                    continue;
                }
                let released = check
                    .release(&self.text.vocabulary)
                    .await
                    .inspect_err(|_| self.progress.outcome = "failed")?;
                delta = released.unwrap_or_else(|| blocked(&self.choice));
            }
            if let Some(end) = delta.end {
                self.progress.end(end.reason);
            }
            if !delta.is_empty() {
                return Ok(delta);
            }
        }
    }
}
