//! A generation that the engine has taken, and what it has produced so far.

use std::ops::Range;
use std::time::Instant;

use trackyard_generation::{Event, FinishReason, Generation, ScoredToken};
use trackyard_kernels::{Draw, Pick, Sampler, Scored};

use super::constraint::Constraint;
use super::sampling::SamplingState;
use crate::draft::Drafted;
use crate::scheduler::Prompt;
use crate::tiles::Tiles;

/// Takes a generation's events to its client. It must never block.
pub trait EventSink: Send {
    fn send(&self, event: Event);
    /// Returns whether the client has left, upon which the engine cancels the generation.
    fn is_closed(&self) -> bool;
}

/// A generation that is ready for [`crate::Engine::add`]. Any thread can make one.
pub struct Arrival {
    pub(crate) prompt: Prompt,
    pub(crate) request: Request,
}

pub(crate) struct Request {
    prompt_tokens: usize,
    /// The length at which the sequence ends.
    final_length: usize,
    end_tokens: Vec<u32>,
    sampling: SamplingState,
    alternatives: usize,
    pub adapter: Option<u32>,
    _guard: Box<dyn Send>,
    /// The constraint has followed all tokens so far.
    constraint: Option<Box<dyn Constraint>>,
    /// The first position whose logits are still needed.
    pub next_scored: usize,
    was_scheduled: bool,
    /// The sink is dropped once the last event is sent.
    events: Option<Box<dyn EventSink>>,
}

/// What to do with the logits of one sequence's rows in a step.
pub(crate) struct Draws {
    pub draws: Vec<Draw>,
    /// How many draft tokens can be accepted. A constraint may have ruled out the rest.
    pub usable_drafts: usize,
}

impl Arrival {
    /// The generation must have passed [`crate::Limits::check`]. Its tiles and its grammar are
    /// given as `tiles` and `constraint`. The engine drops `guard` along with the request.
    pub fn new(
        generation: Generation,
        tiles: Tiles,
        constraint: Option<Box<dyn Constraint>>,
        events: Box<dyn EventSink>,
        guard: Box<dyn Send>,
    ) -> Self {
        let Generation { prompt, generated, cache_scope, tenant, .. } = generation;
        let sampling = SamplingState::new(generation.sampling, &prompt, &generated);
        let (prompt_tokens, is_started) = (prompt.len(), !generated.is_empty());
        let tokens = [prompt, generated].concat();
        let is_scored = generation.score_prompt && !is_started;
        let mut request = Request {
            prompt_tokens,
            final_length: prompt_tokens + generation.max_tokens as usize,
            end_tokens: generation.end_tokens,
            sampling,
            alternatives: generation.top_logprobs.into(),
            adapter: generation.adapter,
            _guard: guard,
            constraint,
            next_scored: if is_scored { 0 } else { tokens.len() - 1 },
            was_scheduled: false,
            events: Some(events),
        };
        request.finish_if_complete();
        Self {
            prompt: Prompt { tokens, tiles, cache_scope, tenant, is_scored, is_started },
            request,
        }
    }
}

impl Drafted for Request {
    fn final_length(&self) -> usize {
        self.final_length
    }

    fn sampler(&self, position: usize, draft: &[u32]) -> Sampler {
        self.sampling.sampler(position, draft)
    }
}

impl Request {
    /// Returns whether the request has finished, has failed, or has been left by its client.
    pub fn is_over(&self) -> bool {
        self.events.as_ref().is_none_or(|events| events.is_closed())
    }

    /// Tells the client when the request is first scheduled. Then it also returns the number of
    /// prompt tokens, and how many of them were cached.
    pub fn note_scheduled(&mut self, computed: usize) -> Option<(usize, usize)> {
        (!std::mem::replace(&mut self.was_scheduled, true)).then(|| {
            let cached = computed.min(self.prompt_tokens);
            self.send(Event::Scheduled { cached_tokens: cached as u32 });
            (self.prompt_tokens, cached)
        })
    }

    /// Returns when the next token's mask is due, if the request waits for one.
    pub fn mask_due(&self) -> Option<Instant> {
        self.constraint.as_ref()?.due()
    }

    pub fn prepare_mask(&mut self) {
        if let Some(Err(failure)) = self.constraint.as_mut().map(|it| it.prepare()) {
            self.end(Event::Failed(failure));
        }
    }

    /// Returns what [`Constraint::masks`] does. A request without a constraint has no masks.
    fn masks(&mut self, draft: &[u32], deadline: Instant) -> Vec<Vec<u32>> {
        let Some(constraint) = &mut self.constraint else { return Vec::new() };
        constraint.masks(draft, deadline).unwrap_or_else(|failure| {
            self.end(Event::Failed(failure));
            Vec::new()
        })
    }

    /// Plans the draws for the logits at `positions`, each of which predicts the token after it.
    /// A position within `draft` gets the draw that it would get had the draft been generated.
    pub fn draws(
        &mut self,
        tokens: &[u32],
        draft: &[u32],
        positions: Range<usize>,
        mask_deadline: Instant,
    ) -> Draws {
        let samples = !positions.is_empty() && positions.end >= tokens.len();
        let mut masks =
            if samples { self.masks(draft, mask_deadline) } else { Vec::new() }.into_iter();
        let usable_drafts =
            if self.constraint.is_some() { masks.len().saturating_sub(1) } else { draft.len() };
        let pick = |position: usize| match tokens.get(position + 1) {
            Some(&next) => Pick::Given(next),
            None => Pick::Sampled(Sampler {
                allowed: masks.next().unwrap_or_default(),
                ..self.sampling.sampler(position + 1, &draft[..position + 1 - tokens.len()])
            }),
        };
        let draws = positions.map(pick).map(|pick| Draw { pick, alternatives: self.alternatives });
        Draws { draws: draws.collect(), usable_drafts }
    }

    /// Takes the result of the draw at `next_scored`.
    pub fn accept(&mut self, tokens: &mut Vec<u32>, scored: Scored) {
        let Scored { token: id, logprob, alternatives: top } = scored;
        self.next_scored += 1;
        if self.next_scored < self.prompt_tokens {
            self.send(Event::Prompt(ScoredToken { id, logprob, top }));
        } else {
            tokens.push(id);
            self.sampling.note_generated(id);
            self.send(Event::Token(ScoredToken { id, logprob, top }));
            if self.end_tokens.contains(&id) {
                self.end(Event::Finished(FinishReason::EndToken));
            } else if let Some(Err(failure)) = self.constraint.as_mut().map(|it| it.advance(&[id]))
            {
                self.end(Event::Failed(failure));
            }
        }
        self.finish_if_complete();
    }

    fn finish_if_complete(&mut self) {
        let is_past_prompt = self.next_scored + 1 >= self.prompt_tokens;
        if is_past_prompt && self.constraint.as_ref().is_some_and(|it| it.is_complete()) {
            self.end(Event::Finished(FinishReason::EndToken));
        } else if self.next_scored + 1 >= self.final_length {
            self.end(Event::Finished(FinishReason::Length));
        }
    }

    fn send(&self, event: Event) {
        if let Some(events) = &self.events {
            events.send(event);
        }
    }

    /// Sends the last event. Only the first call has an effect.
    pub fn end(&mut self, last: Event) {
        self.send(last);
        self.events = None;
    }
}
