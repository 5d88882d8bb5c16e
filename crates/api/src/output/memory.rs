//! The memory that an answer holds on its way to the client.

use std::time::Duration;

use trackyard_generation::{Failure, ScoredToken};
use trackyard_service::{Charge, NoRoom};

use super::{Delta, ShownToken};
use crate::error::no_room_for_answer;

/// What each generated token adds for the rest of its sequence: its id for a resumption, and its
/// text for the guard and for the events that repeat an answer.
pub const KEPT_BYTES_PER_TOKEN: usize = 16;
/// The number of attempts that an answer makes to get memory, which gives stalled clients time to
/// be evicted.
const ATTEMPTS: usize = 20;
pub const MEMORY_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Returns the memory of a token with its logprobs, in a list that grows by doubling.
pub fn token_bytes(score: Option<&ScoredToken>) -> usize {
    2 * size_of::<ShownToken>() + score.map_or(0, |score| size_of_val(&score.top[..]))
}

/// Returns the memory of what a delta points to.
pub fn content_bytes(delta: &Delta) -> usize {
    let calls = delta.calls.iter().map(|call| size_of_val(call) + call.arguments.len());
    let tokens = delta.tokens.iter().map(|token| token_bytes(token.score.as_ref()));
    2 * (delta.text.len() + delta.reasoning.len()) + calls.chain(tokens).sum::<usize>()
}

/// Grows the charge of an answer that has begun.
pub async fn grow(charge: &mut Charge, bytes: usize) -> Result<(), Failure> {
    for _ in 1..ATTEMPTS {
        match charge.grow(bytes) {
            Err(NoRoom::Busy) => tokio::time::sleep(MEMORY_RETRY_PAUSE).await,
            result => return result.map_err(no_room_for_answer),
        }
    }
    charge.grow(bytes).map_err(no_room_for_answer)
}
