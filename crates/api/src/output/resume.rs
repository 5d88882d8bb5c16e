//! Carries a generation over the loss of its track group, a pause of its client, and `min_tokens`.
//!
//! Draws are keyed by seed and position, and a track computes a prompt as it would have decoded
//! it. So a group that is given the tokens so far goes on with just the same ones.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use prometheus::IntCounter;
use trackyard_generation::{Event, Failure, FinishReason, Generation};
use trackyard_service::{Account, NoRoom};

use super::ChoiceRules;
use super::memory::MEMORY_RETRY_PAUSE;
use crate::backend::{Backend, EventStream};
use crate::request::{ADMISSION_COPIES, generation_bytes};

/// The most resumptions in a row that yield no token, since this very request may be what brings
/// tracks down.
const MAX_FRUITLESS_RESUMPTIONS: u32 = 3;
/// The pause after a resumption without a token. It lets the backend learn that a group which has
/// just admitted the request is broken.
const FRUITLESS_PAUSE: Duration = Duration::from_millis(200);

/// The largest bias that a track takes. It rules a token out.
const BANNING_BIAS: f32 = -1e6;

/// Returns the part of a generation that a track is asked for next. Within `min_tokens`, that is
/// only those tokens, with all that would end them ruled out. The rest is then a resumption like
/// any other.
pub fn next_part(generation: &Generation, rules: &ChoiceRules) -> Generation {
    let mut part = generation.clone();
    if generation.generated.len() < rules.min_tokens as usize {
        part.max_tokens = part.max_tokens.min(rules.min_tokens);
        let ends = || rules.end_tokens.iter().chain(&rules.stop_tokens);
        part.sampling.logit_bias.retain(|(id, _)| ends().all(|end| end != id));
        part.sampling.logit_bias.extend(ends().map(|&id| (id, BANNING_BIAS)));
    }
    part
}

/// A generation's events, which continue on another track when one is lost.
pub struct Resumable {
    backend: Arc<dyn Backend>,
    /// The generation, with the tokens that have been passed on.
    generation: Generation,
    rules: Arc<ChoiceRules>,
    /// The track's events, or `None` while the generation is on no track.
    events: Option<EventStream>,
    account: Account,
    /// The number of prompt logprobs that have been passed on.
    scores_passed: usize,
    /// The number of prompt logprobs that the current attempt has reported.
    scores_seen: usize,
    /// Whether the next resumption follows an interruption, and not just a pause.
    is_lost: bool,
    fruitless: u32,
    resumptions: IntCounter,
}

impl Resumable {
    pub fn new(
        backend: Arc<dyn Backend>,
        generation: Generation,
        rules: Arc<ChoiceRules>,
        events: EventStream,
        account: Account,
        resumptions: IntCounter,
    ) -> Self {
        Self {
            backend,
            generation,
            rules,
            events: Some(events),
            account,
            scores_passed: 0,
            scores_seen: 0,
            is_lost: false,
            fruitless: 0,
            resumptions,
        }
    }

    /// Gives up the generation's place on its track, until the next event is asked for.
    pub fn pause(&mut self) {
        self.events = None;
    }

    /// Returns the next event. No event is lost if this is cancelled.
    pub async fn next(&mut self) -> Option<Event> {
        loop {
            let Some(events) = &mut self.events else {
                match self.resume().await {
                    Some(last) => return Some(last),
                    None => continue,
                }
            };
            let event = events.next().await?;
            match &event {
                Event::Scheduled { .. } => return Some(event),
                Event::Prompt(_) => {
                    self.scores_seen += 1;
                    if self.scores_seen <= self.scores_passed {
                        continue;
                    }
                    self.scores_passed += 1;
                }
                Event::Token(token) => self.generation.generated.push(token.id),
                Event::Failed(Failure::Interrupted(_))
                    if self.fruitless < MAX_FRUITLESS_RESUMPTIONS =>
                {
                    (self.events, self.is_lost) = (None, true);
                    continue;
                }
                Event::Finished(FinishReason::Length) if self.is_between_parts() => {
                    self.events = None;
                    continue;
                }
                Event::Finished(_) | Event::Failed(_) => {}
            }
            self.fruitless = 0;
            return Some(event);
        }
    }

    fn is_between_parts(&self) -> bool {
        let (generated, least) = (self.generation.generated.len(), self.rules.min_tokens);
        generated > 0 && generated == least as usize && least < self.generation.max_tokens
    }

    /// Asks the backend to continue the generation. Returns the last event if it does not go on.
    async fn resume(&mut self) -> Option<Event> {
        let Generation { generated, end_tokens, max_tokens, grammar, .. } = &self.generation;
        if generated.last().is_some_and(|last| end_tokens.contains(last)) {
            return Some(Event::Finished(FinishReason::EndToken));
        }
        // Only a track knows whether the last token has completed a grammar.
        if grammar.is_none() && !generated.is_empty() && generated.len() >= *max_tokens as usize {
            return Some(Event::Finished(FinishReason::Length));
        }
        tokio::time::sleep(self.fruitless * FRUITLESS_PAUSE).await;
        let copies = ADMISSION_COPIES * generation_bytes(&self.generation);
        let _copies = loop {
            match self.account.charge(copies) {
                // Other resumptions return their charges as they are admitted.
                Err(NoRoom::Busy) => tokio::time::sleep(MEMORY_RETRY_PAUSE).await,
                charge => break charge,
            }
        };
        match self.backend.resume(next_part(&self.generation, &self.rules)).await {
            Ok(events) => (self.events, self.scores_seen) = (Some(events), 0),
            Err(failure) => return Some(Event::Failed(failure)),
        }
        if std::mem::take(&mut self.is_lost) {
            self.fruitless += 1;
            self.resumptions.inc();
        }
        None
    }
}
