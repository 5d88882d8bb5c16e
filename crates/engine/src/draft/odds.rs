//! Learns how often a draft model is right, by how sure it is.

/// The weight of each new outcome.
const LEARNING_RATE: f64 = 1.0 / 16.0;
/// The draft model's own probabilities at which one band ends and the next begins.
const BANDS: [f32; 3] = [0.3, 0.6, 0.9];

#[derive(Clone, Copy)]
pub(super) struct Odds {
    /// The share of all proposals that are right.
    pub overall: f64,
    by_band: [f64; BANDS.len() + 1],
}

impl Default for Odds {
    /// Returns the odds of a good drafter, so that a new one gets tried.
    fn default() -> Self {
        Self { overall: 0.85, by_band: [0.6, 0.75, 0.9, 0.97] }
    }
}

fn band(logprob: f32) -> usize {
    BANDS.partition_point(|&edge| edge < logprob.exp())
}

impl Odds {
    pub fn chance(&self, logprob: f32) -> f64 {
        self.by_band[band(logprob)]
    }

    pub fn learn(&mut self, logprob: f32, was_right: bool) {
        for share in [&mut self.overall, &mut self.by_band[band(logprob)]] {
            *share += LEARNING_RATE * (f64::from(was_right) - *share);
        }
    }
}
