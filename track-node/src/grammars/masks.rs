//! Follows a grammar for one sequence, as the engine's constraint.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use trackyard_engine::{Constraint, MASK_TIME};
use trackyard_generation::Failure;
use trackyard_grammar::Guide;

use super::budget::Lease;

/// A sequence's next mask is due after this multiple of the time that its last token took. So
/// cheap masks come first, and costly ones still get their turn.
const DUE_FACTOR: u32 = 100;

pub(super) struct Compiled {
    pub start: Guide,
    /// The size of a copy of `start`.
    pub guide_bytes: u64,
    pub lease: Lease,
}

pub(super) fn unfollowable(cause: impl std::fmt::Display) -> Failure {
    Failure::Invalid(format!("the constraint cannot be enforced: {cause}"))
}

pub(crate) struct Masks {
    guide: Guide,
    lease: Lease,
    /// Keeps the tables that all guides of a grammar share within the budget.
    _compiled: Arc<Compiled>,
    end_tokens: Vec<u32>,
    next: Option<Vec<u32>>,
    due: Instant,
    last_time: Duration,
}

impl Masks {
    pub(super) fn new(
        compiled: Arc<Compiled>,
        lease: Lease,
        end_tokens: Vec<u32>,
    ) -> Result<Self, Failure> {
        let mut guide = compiled.start.independent();
        // This finds a grammar that only the empty text fits complete.
        guide.advance(&[]).map_err(unfollowable)?;
        let (due, last_time) = (Instant::now(), Duration::ZERO);
        Ok(Self { guide, lease, _compiled: compiled, end_tokens, next: None, due, last_time })
    }

    /// Charges the guide to the budget. Most of its memory is tables that only save time. A
    /// sequence that is resumed starts without them, so one that outgrows the budget is
    /// interrupted, and not failed.
    fn charge(&mut self) -> Result<(), Failure> {
        let fits = self.lease.resize(self.guide.bytes().map_err(unfollowable)?);
        let cause = "the request's constraint has outgrown the track's memory for grammars";
        fits.then_some(()).ok_or_else(|| Failure::Interrupted(cause.into()))
    }
}

impl Constraint for Masks {
    fn is_complete(&self) -> bool {
        self.guide.is_complete()
    }

    fn due(&self) -> Option<Instant> {
        self.next.is_none().then_some(self.due)
    }

    fn advance(&mut self, tokens: &[u32]) -> Result<(), Failure> {
        self.guide.advance(tokens).map_err(unfollowable)?;
        (self.next, self.due) = (None, Instant::now() + DUE_FACTOR * self.last_time);
        self.charge()
    }

    fn prepare(&mut self) -> Result<(), Failure> {
        if self.next.is_some() || self.is_complete() {
            return Ok(());
        }
        let start = Instant::now();
        self.next = Some(self.guide.allowed(&self.end_tokens).map_err(unfollowable)?);
        self.last_time = start.elapsed().min(MASK_TIME);
        self.charge()
    }

    fn masks(&mut self, draft: &[u32], deadline: Instant) -> Result<Vec<Vec<u32>>, Failure> {
        self.prepare()?;
        let mut ahead = Cow::Borrowed(&self.guide);
        let drafted = draft.iter().take_while(|_| Instant::now() < deadline).map_while(|&token| {
            let ahead = ahead.to_mut();
            ahead.advance(&[token]).and_then(|()| ahead.allowed(&self.end_tokens)).ok()
        });
        Ok(self.next.iter().cloned().chain(drafted).collect())
    }
}
