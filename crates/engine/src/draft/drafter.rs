//! The interface between the scheduler and a source of draft tokens.

use std::ops::Range;

use trackyard_kernels::Sampler;

/// A draft token is run if it promises this many times the step's tokens per second.
const MARGIN: f64 = 1.25;
/// No draft token is run below this chance, since a row's predicted time may be far too low.
const LEAST_CHANCE: f64 = 0.4;

/// What drafting needs to know of a request.
pub trait Drafted {
    /// Returns the length at which the sequence ends.
    fn final_length(&self) -> usize;

    /// Returns the settings and the random draw with which the model will sample the token at
    /// `position`, if it accepts `draft`.
    fn sampler(&self, position: usize, draft: &[u32]) -> Sampler;
}

/// A decoding sequence whose draft may grow by one token.
pub struct Draft<'a> {
    /// Identifies the sequence until [`Drafter::forget`].
    pub sequence: u64,
    pub request: &'a dyn Drafted,
    /// The prompt and the accepted tokens. From step to step, they only grow.
    pub tokens: &'a [u32],
    /// The draft tokens that this step has taken so far.
    pub draft: &'a [u32],
    /// The chance that all of `draft` is accepted.
    pub chance: f64,
    /// The predicted time that one more draft token adds to the step.
    pub row_seconds: f64,
}

/// What a step is expected to take and to yield, as it is planned so far.
#[derive(Clone, Copy)]
pub struct Forecast {
    pub seconds: f64,
    pub tokens: f64,
}

impl Forecast {
    pub(crate) fn token_seconds(self) -> f64 {
        self.seconds / self.tokens
    }

    /// Returns whether a draft token that counts with this chance is worth its row.
    pub(crate) fn pays(self, chance: f64, row_seconds: f64) -> bool {
        chance >= LEAST_CHANCE && chance * self.token_seconds() >= MARGIN * row_seconds
    }
}

pub struct Proposal {
    pub token: u32,
    /// The chance that the model samples this token, if it accepts the draft so far.
    pub chance: f64,
}

pub trait Drafter: Send {
    /// Proposes the next token of each draft, or `None` to end that draft. A drafter adds the time
    /// that it takes to `forecast`.
    ///
    /// A step calls this once for each position of its longest draft, with all sequences together,
    /// so that a draft model can run them as one batch.
    fn propose(&mut self, drafts: &[Draft], forecast: &mut Forecast) -> Vec<Option<Proposal>>;

    /// Returns how many of the last `positions` the drafter wants the model's last states of. They
    /// are about to run, in a sequence of `length` tokens.
    fn wanted_states(&mut self, _sequence: u64, _length: usize, _positions: Range<usize>) -> usize {
        0
    }

    /// Takes the wanted states from position `first` on, without those of rejected draft tokens.
    fn take_states(&mut self, _sequence: u64, _first: usize, _states: &[f32]) {}

    /// Drops all that is known of a sequence that has ended or has been preempted.
    fn forget(&mut self, sequence: u64);
}
