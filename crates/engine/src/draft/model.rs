//! Drafts with a small model or a prediction layer, for as long as that saves time.
//!
//! The drafter keeps an account in seconds. Accepted tokens pay into it, and so does a small share
//! of every step. The draft model runs only while the account is positive, so a drafter that does
//! not help costs no more than that share.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use prometheus::Counter;
use trackyard_kernels::{Device, MAX_REPLAYED};
use trackyard_model::Model;

use super::context::{Context, Rows, starting_tokens};
use super::drafter::{Draft, Drafter, Forecast, Proposal};
use super::ngram::NgramDrafter;
use super::odds::Odds;
use super::runner::{DraftMemory, Predicted, Runner};
use crate::forward::Forward;
use crate::memory::MemoryPlan;
use crate::scheduler::Work;
use crate::step::MAX_STEP_ROWS;

/// The share of each step's time that may go into finding out whether drafts would help.
const TRIAL_SHARE: f64 = 0.01;
/// The account starts with so many seconds, and holds no more. They pay for reading a prompt.
const FULL_ACCOUNT: f64 = 5.0;
/// In one step, reading prompts may take as long as the step, up to this part of the pause limit.
const CATCH_UP_PART: f64 = 8.0;
/// Reading a prompt may take this share of the time that the longest answer to it would.
const READING_SHARE: f64 = 0.2;
/// Below these odds, a prediction layer does not read prompts.
const LEAST_ODDS: f64 = 0.5;
/// A run takes this many rows of each context however slow it is, so that it gains on a sequence.
const LEAST_ROWS: usize = 16;

struct Guess {
    token: u32,
    logprob: f32,
}

struct Sequence {
    context: Context,
    odds: Odds,
    /// The last step's proposals, the position of the first, and the time that each would save.
    guesses: Vec<Guess>,
    first_guess: usize,
    token_seconds: f64,
    /// A prediction layer's state after the row that gave the last guess.
    state: Vec<f32>,
}

impl Sequence {
    /// Learns from the guesses that `tokens` have decided, whether or not they were run. Returns
    /// the time that they saved.
    fn judge(&mut self, tokens: &[u32]) -> f64 {
        let mut saved = 0.0;
        for (position, guess) in (self.first_guess..tokens.len()).zip(self.guesses.drain(..)) {
            let was_right = tokens[position] == guess.token;
            self.odds.learn(guess.logprob, was_right);
            if !was_right {
                break;
            }
            // A token saves a step only if it was run, and then another has followed it.
            saved += f64::from(position + 1 < tokens.len()) * self.token_seconds;
        }
        saved
    }
}

pub struct ModelDrafter<D: Device> {
    runner: Runner<D>,
    /// Where a text repeats, lookup drafts as well as a model, and takes no time.
    lookup: NgramDrafter,
    sequences: BTreeMap<u64, Sequence>,
    /// A new sequence starts with the odds that were learned last.
    odds: Odds,
    account_seconds: f64,
    catch_up_seconds: f64,
    chunk_tokens: usize,
    target_vocabulary: usize,
    seconds_metric: Counter,
}

impl<D: Device> ModelDrafter<D> {
    /// Loads `model` beside `target`, whose `plan` must have left it `memory`.
    pub fn load(
        target: &Forward<D>,
        plan: &MemoryPlan,
        model: Model,
        memory: DraftMemory,
    ) -> Result<Self> {
        Ok(Self {
            runner: Runner::load(target, plan, model, memory)?,
            lookup: NgramDrafter::default(),
            sequences: BTreeMap::new(),
            odds: Odds::default(),
            account_seconds: FULL_ACCOUNT,
            catch_up_seconds: plan.options.pause_limit.as_secs_f64() / CATCH_UP_PART,
            // The other half of a step's rows leaves room for each context's least.
            chunk_tokens: plan.chunk_tokens().min(MAX_STEP_ROWS / 2),
            target_vocabulary: plan.limits.vocab_size,
            seconds_metric: target.metrics.draft_seconds.clone(),
        })
    }

    /// Returns a sequence, which gets a context if it has none and one is free.
    fn enter(&mut self, number: u64) -> Option<&mut Sequence> {
        if !self.sequences.contains_key(&number) {
            let is_free = |slot: &usize| self.sequences.values().all(|it| it.context.slot != *slot);
            let context = self.runner.new_context((0..self.runner.memory.contexts).find(is_free)?);
            let (odds, guesses, state) = (self.odds, Vec::new(), Vec::new());
            let new =
                Sequence { context, odds, guesses, first_guess: 0, token_seconds: 0.0, state };
            self.sequences.insert(number, new);
        }
        self.sequences.get_mut(&number)
    }

    /// Settles the last step's guesses. Returns the indices of the drafts that the model may begin.
    fn begin(
        &mut self,
        drafts: &[Draft],
        found: &[Option<Proposal>],
        step: Forecast,
    ) -> Vec<usize> {
        let (mut earned, mut open) = (TRIAL_SHARE * step.seconds, Vec::new());
        for (index, (draft, found)) in drafts.iter().zip(found).enumerate() {
            let Some(sequence) = self.enter(draft.sequence) else { continue };
            let has_guessed = !sequence.guesses.is_empty();
            earned += sequence.judge(draft.tokens);
            sequence.context.follow(draft.tokens);
            sequence.first_guess = draft.tokens.len();
            sequence.token_seconds = step.token_seconds();
            let odds = sequence.odds;
            let is_better = found.as_ref().is_none_or(|it| it.chance < odds.overall);
            if is_better && sequence.context.pending(draft.tokens) > 0 {
                open.push(index);
            }
            if has_guessed {
                self.odds = odds;
            }
        }
        self.account_seconds = FULL_ACCOUNT.min(self.account_seconds + earned);
        open
    }

    /// Returns whether one more token for each of these drafts promises to save more than its time.
    fn pays(&self, drafts: &[&Draft], step: Forecast) -> bool {
        let (mut work, mut gain) = (Work::default(), 0.0);
        for draft in drafts {
            let Sequence { context, odds, .. } = &self.sequences[&draft.sequence];
            work = self.runner.pace.with_chunk(work, context.position()..context.position() + 1);
            let chance = draft.chance * odds.overall;
            if step.pays(chance, draft.row_seconds) {
                gain += chance * step.token_seconds() - draft.row_seconds;
            }
        }
        gain > self.runner.pace.predict(work)
    }

    /// Takes each draft's next rows. Each says whether it ends with the last token that is known.
    fn next_rows(&mut self, drafts: &[&Draft], step: Forecast) -> Vec<(Rows, bool)> {
        let (pace, mut work) = (&self.runner.pace, Work::default());
        let seconds = self.catch_up_seconds.min(step.seconds);
        let mut all = Vec::new();
        for draft in drafts {
            let Some(Sequence { context, state, .. }) = self.sequences.get_mut(&draft.sequence)
            else {
                continue;
            };
            if let Some(&token) = draft.draft.last() {
                all.push((context.speculate(token, std::mem::take(state)), true));
                continue;
            }
            // A prompt that would cost too much is read only from near its end, with time to spare.
            let left = draft.request.final_length() - draft.tokens.len();
            let most = self.account_seconds.min(READING_SHARE * left as f64 * step.token_seconds());
            let alone = |count: usize| pace.predict(pace.with_chunk(Work::default(), 0..count));
            let pending = context.pending(draft.tokens);
            if pending > 2 * LEAST_ROWS && alone(pending) > most {
                let counts = (LEAST_ROWS..pending).take_while(|&count| alone(count) <= most / 2.0);
                context.skip_to_last(draft.tokens, counts.last().unwrap_or(LEAST_ROWS));
            }
            let (first, pending) = (context.position(), context.pending(draft.tokens));
            let with = |count: usize| pace.with_chunk(work, first..first + count);
            let fits = |&count: &usize| {
                let more = with(count);
                count <= LEAST_ROWS
                    || more.rows <= self.chunk_tokens && pace.predict(more) <= seconds
            };
            let count = (1..=pending).take_while(fits).count();
            work = with(count);
            all.push((context.catch_up(draft.tokens, count), count == pending));
        }
        all
    }

    /// Runs the model for these drafts, and returns its proposals.
    fn guess(&mut self, drafts: &[&Draft], step: &mut Forecast) -> Result<Vec<Option<Proposal>>> {
        let rows = self.next_rows(drafts, *step).into_iter().zip(drafts).map(
            |((rows, is_last), draft)| {
                let position = draft.tokens.len() + draft.draft.len();
                (rows, is_last.then(|| draft.request.sampler(position, draft.draft)))
            },
        );
        let (predicted, seconds) = self.runner.run(rows.collect())?;
        self.seconds_metric.inc_by(seconds);
        self.account_seconds -= seconds;
        step.seconds += seconds;
        let proposals = drafts.iter().zip(predicted).map(|(draft, predicted)| {
            let is_known = |it: &Predicted| (it.scored.token as usize) < self.target_vocabulary;
            let Predicted { scored, state } = predicted.filter(is_known)?;
            let sequence = self.sequences.get_mut(&draft.sequence)?;
            sequence.state = state;
            sequence.guesses.push(Guess { token: scored.token, logprob: scored.logprob });
            let chance = sequence.odds.chance(scored.logprob);
            if step.pays(draft.chance * chance, draft.row_seconds) {
                self.account_seconds -= draft.row_seconds;
            }
            Some(Proposal { token: scored.token, chance })
        });
        Ok(proposals.collect())
    }
}

impl<D: Device> Drafter for ModelDrafter<D> {
    fn propose(&mut self, drafts: &[Draft], step: &mut Forecast) -> Vec<Option<Proposal>> {
        let mut proposals = self.lookup.propose(drafts, step);
        let length = drafts.first().map_or(0, |draft| draft.draft.len());
        let mut open = Vec::new();
        if length == 0 {
            open = self.begin(drafts, &proposals, *step);
        }
        // Lookup cannot go on with a draft that the model has begun.
        for (index, draft) in drafts.iter().enumerate() {
            let Some(sequence) = self.sequences.get(&draft.sequence) else { continue };
            if !sequence.guesses.is_empty() {
                proposals[index] = None;
                open.extend(
                    (length < MAX_REPLAYED && !sequence.context.is_full()).then_some(index),
                );
            }
        }
        let chosen: Vec<_> = open.iter().map(|&index| &drafts[index]).collect();
        if chosen.is_empty() || self.account_seconds <= 0.0 {
            return proposals;
        }
        if !self.pays(&chosen, *step) {
            if length > 0 || self.account_seconds < FULL_ACCOUNT {
                return proposals;
            }
            // The odds and the pace may be out of date, and a full account pays for a new trial.
            self.sequences.values_mut().for_each(|sequence| sequence.odds = Odds::default());
        }
        match self.guess(&chosen, step) {
            Ok(guesses) => {
                let made = open.into_iter().zip(guesses).filter(|(_, guess)| guess.is_some());
                made.for_each(|(index, guess)| proposals[index] = guess);
            }
            Err(error) => {
                tracing::warn!("the draft model has failed, and drafts no more: {error:#}");
                self.account_seconds = f64::NEG_INFINITY;
            }
        }
        proposals
    }

    fn wanted_states(&mut self, sequence: u64, length: usize, positions: Range<usize>) -> usize {
        let helps = self.account_seconds > 0.0 && self.odds.overall >= LEAST_ODDS;
        let most = starting_tokens(self.runner.memory.context_tokens);
        let first = length.saturating_sub(if helps { most } else { LEAST_ROWS.min(most) });
        let wanted = positions.end.saturating_sub(first.max(positions.start));
        let takes = wanted > 0 && self.runner.reads_states() && self.enter(sequence).is_some();
        if takes { wanted } else { 0 }
    }

    fn take_states(&mut self, sequence: u64, first: usize, states: &[f32]) {
        if let Some(sequence) = self.sequences.get_mut(&sequence) {
            sequence.context.take_states(first, states.chunks(self.runner.spec().state_width()));
        }
    }

    fn forget(&mut self, sequence: u64) {
        self.lookup.forget(sequence);
        self.sequences.remove(&sequence);
    }
}
