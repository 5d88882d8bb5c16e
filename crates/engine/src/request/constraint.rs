//! Constrained decoding: the masks of allowed tokens, and the time that a step gives to them.

use std::time::{Duration, Instant};

use trackyard_generation::Failure;

/// A step's masks may take this long, and those of its draft tokens as long again. llguidance's
/// fuel bounds one mask, but a whole batch of costly ones would hold up every stream.
pub const MASK_TIME: Duration = Duration::from_millis(100);

/// Follows one sequence through a grammar. A mask has a bit for each token that may come next.
pub trait Constraint: Send {
    /// Returns whether nothing but the end can follow.
    fn is_complete(&self) -> bool;
    /// Returns when the next mask should be made, unless it has been made.
    fn due(&self) -> Option<Instant>;
    /// Makes the next token's mask, unless it has been made or the text is complete.
    fn prepare(&mut self) -> Result<(), Failure>;
    /// Returns the next token's mask, and then the mask after each token of `draft`, for as long
    /// as the grammar allows them and `deadline` has not passed.
    fn masks(&mut self, draft: &[u32], deadline: Instant) -> Result<Vec<Vec<u32>>, Failure>;
    fn advance(&mut self, tokens: &[u32]) -> Result<(), Failure>;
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
