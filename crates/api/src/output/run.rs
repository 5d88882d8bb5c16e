//! Runs a validated request on the backend, and measures it.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::time::Instant;
use trackyard_wire::generation::{Event, Failure};

use super::resume::Resumable;
use super::{Choice, Delta};
use crate::backend::Backend;
use crate::metrics::Metrics;
use crate::request::ValidRequest;
use crate::text::TextModel;

/// The deltas of all choices as they come, each with its choice's index. Dropping this cancels
/// whatever still runs.
pub type Deltas = BoxStream<'static, Result<(usize, Delta), Failure>>;

pub struct Runner {
    pub backend: Arc<dyn Backend>,
    pub text: Arc<TextModel>,
    pub metrics: Arc<Metrics>,
}

impl Runner {
    pub async fn start(&self, request: ValidRequest, arrival: Instant) -> Result<Deltas, Failure> {
        let prompt_tokens = request.prompt_tokens;
        let (generations, choices) = request.into_sequences();
        let streams = self.backend.generate(generations.clone()).await?;
        if streams.len() != choices.len() {
            let (started, asked) = (streams.len(), choices.len());
            let message = format!("the backend started {started} of {asked} generations");
            return Err(Failure::Internal(message));
        }
        self.metrics.prompt_tokens.inc_by(prompt_tokens as u64);

        let sequences = streams.into_iter().zip(generations).zip(choices).enumerate();
        let sequences = sequences.map(|(index, ((events, generation), choice))| {
            let resumptions = self.metrics.resumptions.clone();
            let events = Resumable::new(self.backend.clone(), generation, events, resumptions);
            let (text, metrics) = (self.text.clone(), self.metrics.clone());
            Sequence { index, events, choice, text, metrics, arrival, last_token: None }.deltas()
        });
        Ok(stream::select_all(sequences).boxed())
    }
}

struct Sequence {
    index: usize,
    events: Resumable,
    choice: Choice,
    text: Arc<TextModel>,
    metrics: Arc<Metrics>,
    arrival: Instant,
    last_token: Option<Instant>,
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
            if matches!(event, Event::Token(_)) {
                self.measure_token();
            }
            let delta = self.choice.handle(event, &self.text.vocabulary)?;
            if let Some(end) = delta.end {
                self.metrics.successes(end.reason).inc();
                self.metrics.request_latency.observe(self.arrival.elapsed().as_secs_f64());
            }
            if !delta.is_empty() {
                return Ok(delta);
            }
        }
    }

    fn measure_token(&mut self) {
        let now = Instant::now();
        let (histogram, since) = match self.last_token.replace(now) {
            Some(last_token) => (&self.metrics.inter_token_latency, last_token),
            None => (&self.metrics.time_to_first_token, self.arrival),
        };
        histogram.observe((now - since).as_secs_f64());
        self.metrics.generation_tokens.inc();
    }
}
