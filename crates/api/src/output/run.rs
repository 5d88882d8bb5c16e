//! Runs a validated request on the backend, and measures it.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::sync::watch;
use tokio::time::Instant;
use trackyard_generation::{Event, Failure};
use trackyard_service::{Account, Charge};

use super::check::{AnswerCheck, check_prompts};
use super::memory::{KEPT_BYTES_PER_TOKEN, content_bytes, grow, token_bytes};
use super::resume::{Resumable, next_part};
use super::stats::SequenceStats;
use super::{Choice, Delta, EndReason};
use crate::backend::Backend;
use crate::guard::Guard;
use crate::metrics::RequestMetrics;
use crate::request::{Delivery, ValidRequest};
use crate::request_log::RequestLog;
use crate::text::TextModel;

/// A delta of one of a request's choices.
pub struct ChoiceDelta {
    /// The index of the choice.
    pub index: usize,
    pub delta: Delta,
    /// The charge for the delta's memory.
    pub charge: Charge,
}

/// The deltas of all choices as they come. Dropping the stream cancels whatever still runs.
pub type Deltas = BoxStream<'static, Result<ChoiceDelta, Failure>>;

/// The receiver of an answer.
#[derive(Clone)]
pub struct Client {
    pub account: Account,
    pub log: RequestLog,
    /// While this is true, the answer's generations are taken off their tracks.
    pub is_behind: watch::Receiver<bool>,
}

/// Starts validated requests on the backend.
pub struct Runner {
    pub backend: Arc<dyn Backend>,
    pub text: Arc<TextModel>,
    pub metrics: Arc<RequestMetrics>,
    pub guard: Option<Arc<Guard>>,
}

impl Runner {
    pub async fn start(
        &self,
        mut request: ValidRequest,
        id: &str,
        arrival: Instant,
        client: Client,
    ) -> Result<Deltas, Failure> {
        let prompt_tokens = request.prompt_tokens;
        let (rules, has_logprobs) = (request.rules.clone(), request.rules.logprobs);
        let is_streamed = matches!(request.delivery, Delivery::Stream { .. });
        let previews = std::mem::take(&mut request.previews);
        let (mut generations, choices) = request.into_sequences();
        let tenant = client.log.tenant();
        generations.iter_mut().for_each(|it| (it.request_id, it.tenant) = (id.into(), tenant));
        let begin = |it| SequenceStats::new(self.metrics.clone(), client.log.clone(), it, arrival);
        let mut stats: Vec<_> = generations.iter().map(begin).collect();
        let started = async {
            let Self { metrics, text, .. } = self;
            let checks = match &self.guard {
                Some(guard) => {
                    check_prompts(
                        guard,
                        metrics,
                        &text.vocabulary,
                        &generations,
                        previews,
                        is_streamed,
                    )
                    .await?
                }
                None => Some(Vec::new()),
            };
            let Some(checks) = checks else { return Ok(None) };
            let parts = generations.iter().map(|it| next_part(it, &rules)).collect();
            self.backend.generate(parts).await.map(|streams| Some((streams, checks)))
        };
        let started = started
            .await
            .inspect_err(|failure| stats.iter_mut().for_each(|it| it.refuse(failure)))?;
        let Some((streams, checks)) = started else {
            stats.iter_mut().for_each(|stats| stats.end(EndReason::ContentFilter));
            let end = |(index, choice)| {
                Ok(ChoiceDelta { index, delta: blocked(choice), charge: client.account.nothing() })
            };
            let ends: Vec<_> = choices.iter().enumerate().map(end).collect();
            return Ok(stream::iter(ends).boxed());
        };
        if streams.len() != choices.len() {
            let (started, asked) = (streams.len(), choices.len());
            let message = format!("the backend started {started} of {asked} generations");
            return Err(Failure::Internal(message));
        }
        self.metrics.prompt_tokens.inc_by(prompt_tokens as u64);
        client.log.note_admitted(prompt_tokens, &self.metrics);

        let mut checks = checks.into_iter();
        let sequences = streams.into_iter().zip(generations).zip(choices).zip(stats).enumerate();
        let sequences = sequences.map(|(index, (((events, generation), choice), stats))| {
            let (backend, resumptions) = (self.backend.clone(), self.metrics.resumptions.clone());
            let Client { account, is_behind, .. } = client.clone();
            let (kept, unshown) = (account.nothing(), account.nothing());
            let events =
                Resumable::new(backend, generation, rules.clone(), events, account, resumptions);
            let (text, check) = (self.text.clone(), checks.next());
            Sequence {
                index,
                events,
                choice,
                check,
                text,
                stats,
                is_behind,
                has_logprobs,
                kept,
                unshown,
            }
            .deltas()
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
    check: Option<AnswerCheck>,
    text: Arc<TextModel>,
    stats: SequenceStats,
    is_behind: watch::Receiver<bool>,
    has_logprobs: bool,
    /// The charge for what grows with the sequence until it ends.
    kept: Charge,
    /// The charge for logprobs that are in no delta yet.
    unshown: Charge,
}

impl Sequence {
    fn deltas(self) -> Deltas {
        let deltas = stream::try_unfold(Some(self), |sequence| async move {
            let Some(mut sequence) = sequence else { return Ok(None) };
            let delta = sequence.next_delta().await?;
            let charge = sequence.charge_for(&delta).await?;
            // The backend's stream is dropped before the last delta goes out, not after.
            let (index, goes_on) = (sequence.index, delta.end.is_none());
            Ok(Some((ChoiceDelta { index, delta, charge }, goes_on.then_some(sequence))))
        });
        deltas.boxed()
    }

    async fn charge_for(&mut self, delta: &Delta) -> Result<Charge, Failure> {
        let bytes = size_of::<Delta>() + content_bytes(delta);
        let mut charge = self.unshown.split(bytes);
        let missing = bytes - charge.bytes();
        grow(&mut charge, missing).await.inspect_err(|failure| self.stats.fail(failure))?;
        Ok(charge)
    }

    async fn next_event(&mut self) -> Result<Event, Failure> {
        let event = loop {
            let falls_behind = async { self.is_behind.wait_for(|it| *it).await.is_ok() };
            tokio::select! {
                biased;
                true = falls_behind => {}
                event = self.events.next() => break event,
            }
            self.events.pause();
            self.stats.pause(async { drop(self.is_behind.wait_for(|it| !it).await) }).await;
        };
        let event = event.ok_or_else(|| {
            Failure::Internal("the backend dropped the generation before its end".into())
        })?;
        Ok(self.charge_event(&event).await.map_or_else(Event::Failed, |()| event))
    }

    async fn charge_event(&mut self, event: &Event) -> Result<(), Failure> {
        if let Event::Token(_) = event {
            grow(&mut self.kept, KEPT_BYTES_PER_TOKEN).await?;
        }
        match event {
            Event::Prompt(score) | Event::Token(score) if self.has_logprobs => {
                grow(&mut self.unshown, token_bytes(Some(score))).await
            }
            _ => Ok(()),
        }
    }

    async fn next_delta(&mut self) -> Result<Delta, Failure> {
        loop {
            let event = self.next_event().await?;
            self.stats.note(&event);
            let mut delta = self.choice.handle(event, &self.text.vocabulary)?;
            if let Some(check) = &mut self.check {
                if !check.hold(delta) {
                    continue;
                }
                let released = check
                    .release(&self.text.vocabulary)
                    .await
                    .inspect_err(|failure| self.stats.fail(failure))?;
                delta = released.unwrap_or_else(|| blocked(&self.choice));
            }
            if let Some(end) = delta.end {
                self.stats.end(end.reason);
            }
            if !delta.is_empty() {
                return Ok(delta);
            }
        }
    }
}
