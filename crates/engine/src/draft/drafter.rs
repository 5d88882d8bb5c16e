//! The interface between the scheduler and a source of draft tokens.

/// A decoding sequence whose draft may grow by one token.
pub struct Draft<'a> {
    /// Identifies the sequence until [`Drafter::forget`].
    pub sequence: u64,
    /// The prompt and the accepted tokens. From step to step, they only grow.
    pub tokens: &'a [u32],
    /// The draft tokens that this step has taken so far.
    pub draft: &'a [u32],
}

pub struct Proposal {
    pub token: u32,
    /// The chance that the model samples this token, if it accepts the draft so far.
    pub chance: f64,
}

pub trait Drafter: Send {
    /// Proposes the next token of each draft, or `None` to end that draft.
    ///
    /// A step calls this once for each position of its longest draft, with all sequences together,
    /// so that a draft model can run them as one batch.
    fn propose(&mut self, drafts: &[Draft]) -> Vec<Option<Proposal>>;

    /// Drops all that is known of a sequence that has ended.
    fn forget(&mut self, sequence: u64);
}
