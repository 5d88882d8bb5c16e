//! Whether a thread that waits may stay awake, or has to share its core with other work.
//!
//! A thread that yields to a busy one is away for a whole time slice, while one that sleeps is
//! woken at once. And a core that has other work does not go idle, so there sleeping costs little.

use std::time::Duration;

/// A wait with a long yield adds this much to the score, and any other takes one away. Peers on the
/// same cores cause one now and then.
const LONG_YIELD_SCORE: u32 = 4;
const CONTENDED_SCORE: u32 = 4 * LONG_YIELD_SCORE;
/// The number of waits that a thread sleeps through. It then tries to stay awake again, which costs
/// four time slices.
const WAITS_ASLEEP: u32 = 400;

#[derive(Default)]
pub(crate) struct CoreContention {
    score: u32,
    waits_asleep: u32,
}

impl CoreContention {
    /// Returns whether the thread must sleep through this wait. Call this once for each wait.
    pub fn must_sleep(&mut self) -> bool {
        (self.score, self.waits_asleep) =
            (self.score.saturating_sub(1), self.waits_asleep.saturating_sub(1));
        self.waits_asleep > 0
    }

    /// Records a yield. A yield is long from a third of the time `awake`: for one row, the shortest
    /// time slice.
    pub fn yielded_for(&mut self, time: Duration, awake: Duration) {
        self.score += if 3 * time > awake { LONG_YIELD_SCORE + 1 } else { 0 };
        if self.score >= CONTENDED_SCORE {
            *self = Self { score: 0, waits_asleep: WAITS_ASLEEP };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts how many of 10,000 waits stay awake, if every n-th one that does loses a time slice.
    fn waits_awake(every: usize) -> usize {
        let (mut contention, slice) = (CoreContention::default(), Duration::from_millis(3));
        let is_awake = |wait: &usize| {
            let is_awake = !contention.must_sleep();
            contention
                .yielded_for(slice * u32::from(is_awake && wait.is_multiple_of(every)), slice);
            is_awake
        };
        (0..10_000).filter(is_awake).count()
    }

    #[test]
    fn only_frequent_long_yields_put_a_thread_to_sleep_and_not_for_ever() {
        assert_eq!(waits_awake(8), 10_000);
        assert!((50..200).contains(&waits_awake(1)) && waits_awake(2) < 400);
    }
}
