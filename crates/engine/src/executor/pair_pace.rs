//! The time that the host's cores take for a pair in a prompt.

use std::sync::Arc;

use parking_lot::Mutex;

/// Smaller calls are bound by reading their experts, and say nothing of a prompt.
const LEAST_PAIRS: usize = 1024;
/// Once busy experts are streamed, the rest take longer for each pair. So the pace follows a faster
/// call at once, and slower ones only by this factor each.
const SLOWING: f64 = 1.002;

#[derive(Clone, Default)]
pub struct PairPace(Arc<Mutex<Option<f64>>>);

impl PairPace {
    pub(super) fn observe(&self, pairs: usize, seconds: f64) {
        if pairs >= LEAST_PAIRS {
            let (mut pace, each) = (self.0.lock(), seconds / pairs as f64);
            *pace = Some(pace.map_or(each, |pace| each.min(pace * SLOWING)));
        }
    }

    /// Returns the seconds for one pair, once a prompt has been timed.
    pub(super) fn seconds(&self) -> Option<f64> {
        *self.0.lock()
    }
}
