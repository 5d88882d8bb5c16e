//! Predicts how long a step takes, from the steps so far.

use std::ops::Range;

use trackyard_model::{ModelSpec, Reach};

/// The pace starts as that of a slow machine, which reads and multiplies so many bytes a second.
const READ_RATE: f64 = 20e9;
const MULTIPLY_RATE: f64 = 200e9;
/// How much of an error one step corrects.
const LEARNING_RATE: f64 = 0.6;
/// A step that waited for a lost node says little about the next.
const LARGEST_SURPRISE: f64 = 4.0;
const FEW_ROWS: usize = 4;
/// A lone prompt of a model with many experts spends at most this share on reading weights.
const READING_SHARE: f64 = 0.2;
const LARGEST_FIXED_SHARE: f64 = 0.9;

/// The cost of attention is sampled at this position, to predict the time of a long prompt.
const DEEP_POSITION: usize = 32_768;

/// What a step consists of.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    pub rows: usize,
    /// The cached positions that an average layer reads. A chunk's rows share their reads.
    decode_reads: f64,
    prompt_reads: f64,
}

/// A linear model of a step's time, which learns its five terms as steps run.
pub struct Pace {
    /// The seconds for one unit of each term.
    seconds: [f64; 5],
    /// The share of a layer's experts that one row chooses.
    chosen: f64,
    pub(super) has_many_experts: bool,
    /// The reach of each layer with attention.
    reaches: Vec<Reach>,
}

impl Pace {
    pub(crate) fn new(spec: &ModelSpec) -> Self {
        let (tracks, layer) = (0..spec.tracks(), spec.experts.values().next());
        let shapes = tracks.clone().flat_map(|track| spec.attentions(track)).map(|a| a.shape);
        let (queries, keys) = shapes
            .fold((0, 0), |(q, k), shape| (q + shape.query_width(), k + shape.cached_width()));
        let seconds = [
            (spec.track_bytes(tracks.clone()) - spec.encoder_bytes()) as f64 / READ_RATE,
            spec.expert_bytes(tracks) as f64 / READ_RATE,
            spec.bytes_per_token() as f64 / MULTIPLY_RATE,
            2.0 * keys as f64 / READ_RATE,
            // Floats multiply at a quarter of the rate, for keys and for values.
            8.0 * queries as f64 / MULTIPLY_RATE,
        ];
        let chosen =
            layer.map_or(1.0, |layer| layer.gating.top_k as f64 / layer.experts.len() as f64);
        Self {
            seconds,
            chosen,
            has_many_experts: spec.has_many_experts(),
            reaches: spec.attentions(0).map(|it| it.reach()).collect(),
        }
    }

    fn reads(&self, position: usize) -> f64 {
        let reads = self.reaches.iter().map(|reach| reach.at(position));
        reads.sum::<f64>() / self.reaches.len() as f64
    }

    pub(crate) fn with_decode(&self, work: Work, position: usize) -> Work {
        Work { rows: work.rows + 1, decode_reads: work.decode_reads + self.reads(position), ..work }
    }

    pub(crate) fn with_chunk(&self, work: Work, positions: Range<usize>) -> Work {
        let reads = positions.len() as f64 * self.reads(positions.start.midpoint(positions.end));
        Work { rows: work.rows + positions.len(), prompt_reads: work.prompt_reads + reads, ..work }
    }

    /// Returns how much a step has of each term: itself, experts read, rows, and cache reads in
    /// decode and in prefill.
    pub(crate) fn amounts(&self, work: Work) -> [f64; 5] {
        let experts_read = 1.0 - (1.0 - self.chosen).powi(work.rows as i32);
        [1.0, experts_read, work.rows as f64, work.decode_reads, work.prompt_reads]
    }

    pub(crate) fn predict(&self, work: Work) -> f64 {
        self.amounts(work).iter().zip(self.seconds).map(|(amount, seconds)| amount * seconds).sum()
    }

    /// Returns how long a prompt's step may take when nothing else runs or waits, whatever the pause
    /// limit is. With many experts, a step of that limit could be little more than reading them.
    pub(crate) fn least_lone_seconds(&self) -> f64 {
        if self.has_many_experts {
            (self.seconds[0] + self.seconds[1]) / READING_SHARE
        } else {
            0.0
        }
    }

    /// Returns the predicted seconds for one unit of each term.
    pub fn unit_seconds(&self) -> [f64; 5] {
        self.seconds
    }

    /// Returns `[a, b]` such that a prompt of `n` tokens takes `a·n + b·n²` seconds.
    pub fn prefill_seconds(&self, chunk_tokens: usize) -> [f64; 2] {
        let per_token = |first: usize| {
            let chunk = self.with_chunk(Work::default(), first..first + chunk_tokens);
            self.predict(chunk) / chunk_tokens as f64
        };
        [per_token(0), (per_token(DEEP_POSITION) - per_token(0)) / (2 * DEEP_POSITION) as f64]
    }

    /// Corrects each term by its share of the prediction. Factors keep them all positive.
    pub(crate) fn observe(&mut self, work: Work, seconds: f64) {
        let (predicted, amounts) = (self.predict(work), self.amounts(work));
        let shares: [f64; 5] = std::array::from_fn(|i| amounts[i] * self.seconds[i] / predicted);
        let surprise = (seconds / predicted).clamp(1.0 / LARGEST_SURPRISE, LARGEST_SURPRISE);
        let norm: f64 = shares.iter().map(|share| share * share).sum();
        for (seconds, share) in self.seconds.iter_mut().zip(shares) {
            *seconds *= surprise.powf(LEARNING_RATE * share / norm);
        }
    }

    /// Learns that a step has waited so long for the network. Steps of one size cannot show that
    /// more rows would wait no longer, and draft tokens would then seem too costly to try.
    pub(crate) fn observe_round_trips(&mut self, work: Work, seconds: f64) {
        // Only small calls measure the round trip, so after other steps it may be out of date.
        if work.rows > FEW_ROWS {
            return;
        }
        let (predicted, fixed) = (self.predict(work), self.seconds[0]);
        let least = seconds.min(LARGEST_FIXED_SHARE * predicted);
        if least > fixed {
            self.seconds.iter_mut().for_each(|it| *it *= (predicted - least) / (predicted - fixed));
            self.seconds[0] = least;
        }
    }

    #[cfg(test)]
    pub(super) fn with_seconds(seconds: [f64; 5], windows: Vec<Option<usize>>) -> Self {
        let reaches = windows.into_iter().map(|positions| Reach { positions, share: 0.0 });
        Self { seconds, chosen: 0.25, has_many_experts: false, reaches: reaches.collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn round_trips_make_further_rows_cheaper_and_the_step_no_longer() {
        let mut pace = Pace::with_seconds([0.01, 0.16, 0.0, 0.0, 0.0], vec![None]);
        let [one, two] = [1, 2].map(|rows| pace.with_chunk(Work::default(), 0..rows));
        pace.observe_round_trips(one, 0.04);
        assert!((pace.predict(one) - 0.05).abs() < 1e-9);
        assert!((pace.predict(two) - 0.0575).abs() < 1e-9);
    }

    #[test]
    fn it_learns_a_machine_that_is_unlike_the_one_that_it_assumes() {
        let real = Pace::with_seconds([0.03, 0.004, 1e-4, 2e-7, 1e-8], vec![None]);
        let mut pace = Pace::with_seconds([0.007, 0.06, 2e-3, 2e-6, 1e-6], vec![None]);
        let works = [
            real.with_decode(Work::default(), 100),
            real.with_chunk(Work::default(), 0..500),
            real.with_decode(Work::default(), 90_000),
            real.with_chunk(Work::default(), 90_000..90_200),
        ];
        works.iter().cycle().take(120).for_each(|&work| pace.observe(work, real.predict(work)));
        let unseen = real.with_chunk(works[2], 30_000..30_300);
        assert!((pace.predict(unseen) / real.predict(unseen) - 1.0).abs() < 0.25);
    }
}
