//! The token counts of private mode, which show a cluster's traffic but no single request.
//!
//! Only a random sample of the token-expert pairs is counted. Rounding would not do: whoever can
//! send requests could walk a count up to its next step, and so read off another request's count.

use std::collections::HashMap;

/// One pair in so many is sampled, and counts for all of them.
const STRIDE: u64 = 4096;
/// Samples are held back until there are this many, which stand for four million pairs.
const BATCH: usize = 1024;

/// A shard's track, layer and expert.
type Shard = [usize; 3];

#[derive(Default)]
pub(crate) struct SampledCounts {
    /// The exact counts at the last reading.
    seen: HashMap<Shard, u64>,
    held_back: Vec<Shard>,
    shown: HashMap<Shard, u64>,
}

/// Draws the number of pairs up to the next sample. The distribution is memoryless, so the gap may
/// be drawn anew at any time.
fn gap() -> u64 {
    let uniform = 1.0 - rand::random::<f64>();
    let miss = 1.0 - 1.0 / STRIDE as f64;
    (uniform.ln() / miss.ln()) as u64 + 1
}

impl SampledCounts {
    /// Replaces exact counts by those that may be shown.
    pub fn blur(&mut self, counts: &mut [(Shard, u64)]) {
        for &(shard, exact) in &*counts {
            let mut new = exact.saturating_sub(self.seen.insert(shard, exact).unwrap_or(0));
            while let Some(rest) = new.checked_sub(gap()) {
                self.held_back.push(shard);
                new = rest;
            }
        }
        if self.held_back.len() >= BATCH {
            self.held_back.drain(..).for_each(|it| *self.shown.entry(it).or_default() += STRIDE);
        }
        counts.iter_mut().for_each(|(it, count)| *count = *self.shown.get(it).unwrap_or(&0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_shows_of_few_pairs_and_the_proportions_of_many() {
        let mut sampled = SampledCounts::default();
        let mut shown = |exact: [u64; 2]| {
            let mut counts = [([0, 0, 0], exact[0]), ([0, 0, 1], exact[1])];
            sampled.blur(&mut counts);
            counts.map(|(_, count)| count)
        };
        assert_eq!(shown([1_000_000, 2_000_000]), [0, 0]);
        let many = (1..=10_000).map(|step| shown([100_000, 200_000].map(|it| it * (10 + step))));
        let [first, second] = many.last().unwrap().map(|count| count as f64 / 1e9);
        assert!((first - 1.0).abs() < 0.02 && (second - 2.0).abs() < 0.04, "{first} {second}");
    }
}
