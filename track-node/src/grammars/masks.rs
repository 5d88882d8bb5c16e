//! One sequence's masks, and the time that the engine gives to those of all sequences.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use trackyard_generation::Failure;
use trackyard_grammar::Guide;

use super::budget::Lease;
use super::{Compiled, unfollowable};

/// A step's masks may take this long, and those of its draft tokens as long again. llguidance's
/// fuel bounds one mask, but a whole batch of costly ones would hold up every stream.
pub(crate) const MASK_TIME: Duration = Duration::from_millis(100);
/// A sequence's next mask is due after this multiple of the time that its last token took. So
/// cheap masks come first, and costly ones still get their turn.
const DUE_FACTOR: u32 = 100;

/// Follows a grammar for one sequence.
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

    /// Whether nothing but the end can follow.
    pub fn is_complete(&self) -> bool {
        self.guide.is_complete()
    }

    /// When the next mask should be made, or `None` if it has been.
    pub fn due(&self) -> Option<Instant> {
        self.next.is_none().then_some(self.due)
    }

    /// Most of a guide's memory is tables that only save time. A sequence that is resumed starts
    /// without them, so one that outgrows the budget is interrupted, and not failed.
    fn charge(&mut self) -> Result<(), Failure> {
        let fits = self.lease.resize(self.guide.bytes().map_err(unfollowable)?);
        let cause = "the request's constraint has outgrown the track's memory for grammars";
        fits.then_some(()).ok_or_else(|| Failure::Interrupted(cause.into()))
    }

    pub fn advance(&mut self, tokens: &[u32]) -> Result<(), Failure> {
        self.guide.advance(tokens).map_err(unfollowable)?;
        (self.next, self.due) = (None, Instant::now() + DUE_FACTOR * self.last_time);
        self.charge()
    }

    /// Makes the next token's mask, unless it has been made or the text is complete.
    pub fn prepare(&mut self) -> Result<(), Failure> {
        if self.next.is_some() || self.is_complete() {
            return Ok(());
        }
        let start = Instant::now();
        self.next = Some(self.guide.allowed(&self.end_tokens).map_err(unfollowable)?);
        self.last_time = start.elapsed().min(MASK_TIME);
        self.charge()
    }

    /// The next token's mask. Then the mask after each token of `draft`, for as long as the grammar
    /// allows them and `deadline` has not passed.
    pub fn through(&mut self, draft: &[u32], deadline: Instant) -> Result<Vec<Vec<u32>>, Failure> {
        self.prepare()?;
        let mut ahead = Cow::Borrowed(&self.guide);
        let drafted = draft.iter().take_while(|_| Instant::now() < deadline).map_while(|&token| {
            let ahead = ahead.to_mut();
            ahead.advance(&[token]).and_then(|()| ahead.allowed(&self.end_tokens)).ok()
        });
        Ok(self.next.iter().cloned().chain(drafted).collect())
    }
}

/// Prepares masks in the order in which they are due, for [`MASK_TIME`] and at least one. The
/// sequences that it does not reach sit the step out.
pub(crate) fn prepare_in_turn<T>(
    requests: impl Iterator<Item = (Instant, T)>,
    mut prepare: impl FnMut(T),
) {
    let (mut requests, start) = (requests.collect::<Vec<_>>(), Instant::now());
    requests.sort_by_key(|(due, _)| *due);
    for (_, request) in requests {
        prepare(request);
        if start.elapsed() >= MASK_TIME {
            break;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_costly_mask_ends_the_turn_after_those_that_were_due_earlier() {
        let now = Instant::now();
        let requests = [3, 1, 2].map(|number| (now + number * MASK_TIME, number));
        let mut prepared = Vec::new();
        prepare_in_turn(requests.into_iter(), |number| {
            prepared.push(number);
            std::thread::sleep(MASK_TIME);
        });
        assert_eq!(prepared, [1]);
    }
}
