//! Turns a request's sampling parameters and its tokens so far into the sampler for one position.

use std::borrow::Cow;
use std::collections::BTreeMap;

use trackyard_generation::Sampling;
use trackyard_kernels::{Adjustment, Sampler};

/// Returns the random draw for one position, from SplitMix64's mixing function. It keeps no state,
/// so a preempted or resumed sequence draws what it would have drawn.
fn uniform(seed: u64, choice: u32, position: usize) -> f64 {
    let mix = |state: u64, word: u64| {
        let x = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    };
    let bits = [seed, choice.into(), position as u64].into_iter().fold(0, mix);
    (bits >> 11) as f64 / (1_u64 << 53) as f64
}

/// What the penalties and the bias know of one token.
#[derive(Clone, Copy, Default)]
struct History {
    in_prompt: bool,
    generated: u32,
    bias: f32,
}

pub(super) struct SamplingState {
    sampling: Sampling,
    history: BTreeMap<u32, History>,
}

impl SamplingState {
    pub fn new(sampling: Sampling, prompt: &[u32], generated: &[u32]) -> Self {
        let mut history: BTreeMap<u32, History> = BTreeMap::new();
        if sampling.repetition_penalty != 1.0 {
            prompt.iter().for_each(|&token| history.entry(token).or_default().in_prompt = true);
        }
        generated.iter().for_each(|&token| history.entry(token).or_default().generated += 1);
        for &(token, bias) in &sampling.logit_bias {
            history.entry(token).or_default().bias = bias;
        }
        Self { sampling, history }
    }

    pub fn note_generated(&mut self, token: u32) {
        self.history.entry(token).or_default().generated += 1;
    }

    /// Returns the sampler for the token at `position`, as if `draft` had been generated too.
    pub fn sampler(&self, position: usize, draft: &[u32]) -> Sampler {
        let mut history = Cow::Borrowed(&self.history);
        draft.iter().for_each(|&token| history.to_mut().entry(token).or_default().generated += 1);
        let sampling = &self.sampling;
        let adjustments = history.iter().map(|(&token, history)| {
            let repeated = history.in_prompt || history.generated > 0;
            let presence = if history.generated > 0 { sampling.presence_penalty } else { 0.0 };
            let frequency = history.generated as f32 * sampling.frequency_penalty;
            let penalty = if repeated { sampling.repetition_penalty } else { 1.0 };
            Adjustment { token, penalty, bias: history.bias - frequency - presence }
        });
        Sampler {
            adjustments: adjustments.filter(|a| a.penalty != 1.0 || a.bias != 0.0).collect(),
            allowed: Vec::new(),
            temperature: sampling.temperature,
            top_k: sampling.top_k as usize,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            uniform: uniform(sampling.seed, sampling.choice, position),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_are_uniform_and_differ_by_every_part_of_the_key() {
        let keys: [fn(u32) -> f64; 3] =
            [|i| uniform(i.into(), 0, 0), |i| uniform(0, i, 0), |i| uniform(0, 0, i as usize)];
        for key in keys {
            let mut tenths = [0; 10];
            (0..10_000).for_each(|i| tenths[(key(i) * 10.0) as usize] += 1);
            assert!(tenths.iter().all(|count| (900..1100).contains(count)), "{tenths:?}");
        }
        assert_ne!(uniform(1, 0, 5), uniform(0, 1, 5));
    }

    #[test]
    fn penalties_tell_the_prompt_from_what_was_generated() {
        let sampling = Sampling {
            repetition_penalty: 2.0,
            frequency_penalty: 0.5,
            presence_penalty: 0.25,
            logit_bias: vec![(2, 10.0), (3, -1.0)],
            ..Sampling::default()
        };
        let adjustments =
            SamplingState::new(sampling, &[1, 1], &[2, 2, 2]).sampler(5, &[]).adjustments;
        let got: Vec<_> = adjustments.iter().map(|a| (a.token, a.penalty, a.bias)).collect();
        assert_eq!(got, [(1, 2.0, 0.0), (2, 2.0, 8.25), (3, 1.0, -1.0)]);
    }
}
