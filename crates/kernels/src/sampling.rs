//! What to make of a row of logits.

use bytemuck::{Pod, Zeroable};

use crate::error::{Result, check_index, check_shape};

pub struct Draw {
    pub pick: Pick,
    /// How many of the likeliest tokens to report.
    pub alternatives: usize,
}

pub enum Pick {
    /// Only score this token.
    Given(u32),
    Sampled(Sampler),
}

/// Steps apply in the order of the fields.
pub struct Sampler {
    /// At most one for each token.
    pub adjustments: Vec<Adjustment>,
    /// A bit for each token, of which at least one is set. Empty allows all.
    pub allowed: Vec<u32>,
    /// Zero takes the likeliest token.
    pub temperature: f32,
    /// Zero is off.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// The random draw, in `0.0..1.0`.
    pub uniform: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Adjustment {
    pub token: u32,
    /// Divides a positive logit and multiplies a negative one.
    pub penalty: f32,
    /// Added afterwards.
    pub bias: f32,
}

/// Log-probabilities are the model's own, before any adjustment or temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Scored {
    pub token: u32,
    pub logprob: f32,
    pub alternatives: Vec<(u32, f32)>,
}

pub(crate) fn check_draws(draws: &[Draw], (rows, vocabulary): (usize, usize)) -> Result<()> {
    check_shape("sample", "rows", rows, draws.len())?;
    draws.iter().try_for_each(|draw| {
        let highest = match &draw.pick {
            Pick::Given(token) => *token,
            Pick::Sampled(Sampler { adjustments, allowed, .. }) => {
                if !allowed.is_empty() {
                    check_shape("sample", "mask words", vocabulary.div_ceil(32), allowed.len())?;
                }
                adjustments.iter().fold(0, |a, b| a.max(b.token))
            }
        };
        check_index("sample", "token", highest as usize, vocabulary)
    })
}
