//! A generation that has been checked, and what it has produced so far.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc;
use trackyard_generation::{
    Event, Failure, FinishReason, Generation, MAX_TOP_LOGPROBS, Sampling, ScoredToken,
};
use trackyard_kernels::{Adjustment, Draw, Pick, Sampler, Scored};

use crate::adapters::Hold;
use crate::grammars::Masks;
use crate::scheduler::Prompt;
use crate::tiles::{TileShape, Tiles};

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub vocab_size: usize,
    pub context_tokens: usize,
    /// `None` for a model without an encoder.
    pub tile: Option<TileShape>,
}

impl Limits {
    /// The router has checked all this with better words. A track does not rely on it.
    pub fn check(self, generation: &Generation) -> Result<(), Failure> {
        check(generation, self).map_err(Failure::Invalid)
    }

    /// None may have the prompt's last position, which always runs, and runs as decoding does.
    fn fits_tiles(self, Generation { prompt, tiles, .. }: &Generation) -> bool {
        let Some(shape) = self.tile else { return tiles.is_empty() };
        let starts = tiles.iter().map(|(position, _)| *position as usize);
        let ends = starts.clone().skip(1).chain([prompt.len().saturating_sub(1)]);
        starts.zip(ends).all(|(start, end)| start + shape.tokens <= end)
            && tiles.iter().all(|(_, tile)| tile.pixels.len() == shape.bytes)
    }
}

fn check(generation: &Generation, limits: Limits) -> Result<(), String> {
    let Generation { prompt, generated, sampling, .. } = generation;
    let total = prompt.len() + (generation.max_tokens as usize).max(generated.len());
    if total > limits.context_tokens {
        let most = limits.context_tokens;
        return Err(format!("the request needs {total} tokens, but the limit is {most}"));
    }
    let biased = sampling.logit_bias.iter().map(|(token, _)| token);
    let known =
        prompt.iter().chain(generated).chain(biased).all(|&t| (t as usize) < limits.vocab_size);
    let mut offsets = sampling.logit_bias.iter().map(|(_, bias)| bias);
    let finite = offsets.all(|bias| bias.abs() <= 1e6)
        && sampling.frequency_penalty.abs() <= 1e6
        && sampling.presence_penalty.abs() <= 1e6;
    let rules = [
        (!prompt.is_empty(), "the prompt is empty"),
        (known, "a token is outside the vocabulary"),
        (limits.fits_tiles(generation), "an image does not fit the model or the prompt"),
        (generation.top_logprobs <= MAX_TOP_LOGPROBS, "top_logprobs is out of range"),
        (finite, "a penalty or bias is out of range"),
        (sampling.repetition_penalty > 0.0, "repetition_penalty is out of range"),
        (sampling.repetition_penalty.is_finite(), "repetition_penalty is out of range"),
        ((0.0..=f32::MAX).contains(&sampling.temperature), "temperature is out of range"),
        ((0.0..=1.0).contains(&sampling.top_p), "top_p is out of range"),
        ((0.0..=1.0).contains(&sampling.min_p), "min_p is out of range"),
    ];
    rules.iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, broken)| Err((*broken).into()))
}

/// The draw for one position, from SplitMix64's mixing function. It keeps no state, so a preempted
/// or resumed sequence draws what it would have drawn.
fn uniform(seed: u64, choice: u32, position: usize) -> f64 {
    let mix = |state: u64, word: u64| {
        let x = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    };
    let bits = [seed, choice.into(), position as u64].into_iter().fold(0, mix);
    (bits >> 11) as f64 / (1_u64 << 53) as f64
}

/// What the penalties and the bias know of one token.
#[derive(Clone, Copy, Default)]
struct History {
    in_prompt: bool,
    generated: u32,
    bias: f32,
}

pub(crate) struct Request {
    prompt_tokens: usize,
    /// The length at which the sequence ends.
    pub final_length: usize,
    end_tokens: Vec<u32>,
    sampling: Sampling,
    alternatives: usize,
    pub adapter: Option<u32>,
    _hold: Option<Hold>,
    /// Lets the watchdog count the requests that the engine has yet to drop.
    pub in_engine: Option<Arc<()>>,
    /// After the tokens so far.
    masks: Option<Masks>,
    history: BTreeMap<u32, History>,
    /// The first position whose logits are still needed.
    pub next_scored: usize,
    was_scheduled: bool,
    /// Bounded by what the cache holds. `None` once the last event is sent.
    events: Option<mpsc::UnboundedSender<Event>>,
}

impl Request {
    /// Of a generation that is within the limits. Also returns the tokens so far.
    pub fn new(
        generation: Generation,
        (masks, hold, tiles): (Option<Masks>, Option<Hold>, Tiles),
        events: mpsc::UnboundedSender<Event>,
    ) -> (Prompt, Self) {
        let Generation { prompt, generated, sampling, .. } = generation;
        let mut history: BTreeMap<u32, History> = BTreeMap::new();
        if sampling.repetition_penalty != 1.0 {
            prompt.iter().for_each(|&token| history.entry(token).or_default().in_prompt = true);
        }
        generated.iter().for_each(|&token| history.entry(token).or_default().generated += 1);
        for &(token, bias) in &sampling.logit_bias {
            history.entry(token).or_default().bias = bias;
        }
        let prompt_tokens = prompt.len();
        let (is_started, tokens) = (!generated.is_empty(), [prompt, generated].concat());
        let scores_prompt = generation.score_prompt && tokens.len() == prompt_tokens;
        let mut request = Self {
            prompt_tokens,
            final_length: prompt_tokens + generation.max_tokens as usize,
            end_tokens: generation.end_tokens,
            sampling,
            alternatives: generation.top_logprobs.into(),
            adapter: generation.adapter,
            _hold: hold,
            in_engine: None,
            masks,
            history,
            next_scored: if scores_prompt { 0 } else { tokens.len() - 1 },
            was_scheduled: false,
            events: Some(events),
        };
        request.finish_if_complete();
        let cache_scope = generation.cache_scope;
        (Prompt { tokens, tiles, cache_scope, is_scored: scores_prompt, is_started }, request)
    }

    /// Finished, failed, or left by its client.
    pub fn is_over(&self) -> bool {
        self.events.as_ref().is_none_or(mpsc::UnboundedSender::is_closed)
    }

    /// The first time, returns its prompt's tokens and how many of them were cached.
    pub fn note_scheduled(&mut self, computed: usize) -> Option<(usize, usize)> {
        (!std::mem::replace(&mut self.was_scheduled, true)).then(|| {
            let cached = computed.min(self.prompt_tokens);
            self.send(Event::Scheduled { cached_tokens: cached as u32 });
            (self.prompt_tokens, cached)
        })
    }

    /// When the mask that the next token waits for is due. `None` if it waits for none.
    pub fn mask_due(&self) -> Option<Instant> {
        self.masks.as_ref()?.due()
    }

    pub fn prepare_mask(&mut self) {
        if let Some(Err(failure)) = self.masks.as_mut().map(Masks::prepare) {
            self.end(Event::Failed(failure));
        }
    }

    /// See [`Masks::through`]. There are none without a grammar.
    fn masks(&mut self, draft: &[u32], deadline: Instant) -> Vec<Vec<u32>> {
        let Some(masks) = &mut self.masks else { return Vec::new() };
        masks.through(draft, deadline).unwrap_or_else(|failure| {
            self.end(Event::Failed(failure));
            Vec::new()
        })
    }

    /// What to do with the logits at `positions`, each of which predicts the token after it. Within
    /// `draft`, that is the draw which it would get if the guesses up to there had been generated.
    /// Also returns how many guesses can count.
    pub fn draws(
        &mut self,
        tokens: &[u32],
        draft: &[u32],
        positions: Range<usize>,
        mask_deadline: Instant,
    ) -> (Vec<Draw>, usize) {
        let samples = !positions.is_empty() && positions.end >= tokens.len();
        let mut masks =
            if samples { self.masks(draft, mask_deadline) } else { Vec::new() }.into_iter();
        let usable = if self.masks.is_some() { masks.len().saturating_sub(1) } else { draft.len() };
        let pick = |position: usize| match tokens.get(position + 1) {
            Some(&next) => Pick::Given(next),
            None => Pick::Sampled(Sampler {
                allowed: masks.next().unwrap_or_default(),
                ..self.sampler(position + 1, &draft[..position + 1 - tokens.len()])
            }),
        };
        let draws = positions.map(pick).map(|pick| Draw { pick, alternatives: self.alternatives });
        (draws.collect(), usable)
    }

    fn sampler(&self, position: usize, guessed: &[u32]) -> Sampler {
        let mut history = Cow::Borrowed(&self.history);
        guessed.iter().for_each(|&token| history.to_mut().entry(token).or_default().generated += 1);
        let sampling = &self.sampling;
        let adjustments = history.iter().map(|(&token, history)| {
            let repeated = history.in_prompt || history.generated > 0;
            let presence = if history.generated > 0 { sampling.presence_penalty } else { 0.0 };
            let frequency = history.generated as f32 * sampling.frequency_penalty;
            let penalty = if repeated { sampling.repetition_penalty } else { 1.0 };
            Adjustment { token, penalty, bias: history.bias - frequency - presence }
        });
        Sampler {
            adjustments: adjustments.filter(|a| a.penalty != 1.0 || a.bias != 0.0).collect(),
            allowed: Vec::new(),
            temperature: sampling.temperature,
            top_k: sampling.top_k as usize,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            uniform: uniform(sampling.seed, sampling.choice, position),
        }
    }

    /// Takes the result of the draw at `next_scored`.
    pub fn accept(&mut self, tokens: &mut Vec<u32>, scored: Scored) {
        let Scored { token: id, logprob, alternatives: top } = scored;
        self.next_scored += 1;
        if self.next_scored < self.prompt_tokens {
            self.send(Event::Prompt(ScoredToken { id, logprob, top }));
        } else {
            tokens.push(id);
            self.history.entry(id).or_default().generated += 1;
            self.send(Event::Token(ScoredToken { id, logprob, top }));
            if self.end_tokens.contains(&id) {
                self.end(Event::Finished(FinishReason::EndToken));
            } else if let Some(Err(failure)) = self.masks.as_mut().map(|masks| masks.advance(&[id]))
            {
                self.end(Event::Failed(failure));
            }
        }
        self.finish_if_complete();
    }

    fn finish_if_complete(&mut self) {
        let is_past_prompt = self.next_scored + 1 >= self.prompt_tokens;
        if is_past_prompt && self.masks.as_ref().is_some_and(Masks::is_complete) {
            self.end(Event::Finished(FinishReason::EndToken));
        } else if self.next_scored + 1 >= self.final_length {
            self.end(Event::Finished(FinishReason::Length));
        }
    }

    fn send(&self, event: Event) {
        // A client that has left shows in `is_over`.
        let _ = self.events.as_ref().map(|events| events.send(event));
    }

    /// Only the first call has an effect.
    pub fn end(&mut self, last: Event) {
        self.send(last);
        self.events = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_are_uniform_and_differ_by_every_part_of_the_key() {
        let keys: [fn(u32) -> f64; 3] =
            [|i| uniform(i.into(), 0, 0), |i| uniform(0, i, 0), |i| uniform(0, 0, i as usize)];
        for key in keys {
            let mut tenths = [0; 10];
            (0..10_000).for_each(|i| tenths[(key(i) * 10.0) as usize] += 1);
            assert!(tenths.iter().all(|count| (900..1100).contains(count)), "{tenths:?}");
        }
        assert_ne!(uniform(1, 0, 5), uniform(0, 1, 5));
    }

    #[test]
    fn penalties_tell_the_prompt_from_what_was_generated() {
        let sampling = Sampling {
            repetition_penalty: 2.0,
            frequency_penalty: 0.5,
            presence_penalty: 0.25,
            logit_bias: vec![(2, 10.0), (3, -1.0)],
            ..Sampling::default()
        };
        let generation = Generation {
            prompt: vec![1, 1],
            generated: vec![2, 2, 2],
            max_tokens: 9,
            sampling,
            ..Generation::default()
        };
        let (_, request) =
            Request::new(generation, Default::default(), mpsc::unbounded_channel().0);
        let adjustments = request.sampler(5, &[]).adjustments;
        let got: Vec<_> = adjustments.iter().map(|a| (a.token, a.penalty, a.bias)).collect();
        assert_eq!(got, [(1, 2.0, 0.0), (2, 2.0, 8.25), (3, 1.0, -1.0)]);
    }
}
