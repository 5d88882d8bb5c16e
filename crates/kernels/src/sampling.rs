//! The requests and results of sampling.

use bytemuck::{Pod, Zeroable};

use crate::error::{Result, check_index, check_shape};
use crate::row_ops::RowsShape;

/// What to compute from one row of logits.
pub struct Draw {
    pub pick: Pick,
    /// How many of the likeliest tokens to report.
    pub alternatives: usize,
}

/// How a draw gets its token.
pub enum Pick {
    /// The token is given, and is only scored.
    Given(u32),
    Sampled(Sampler),
}

/// The settings of one random draw. They apply in the order of the fields.
pub struct Sampler {
    /// The penalties and biases, at most one entry for each token.
    pub adjustments: Vec<Adjustment>,
    /// A mask with a bit for each token, of which at least one is set. An empty mask allows all.
    pub allowed: Vec<u32>,
    /// A temperature of zero takes the likeliest token.
    pub temperature: f32,
    /// The number of likeliest tokens to keep. Zero keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// The random draw, in `0.0..1.0`.
    pub uniform: f64,
}

impl Default for Sampler {
    /// Returns the settings that leave the model's own distribution unchanged.
    fn default() -> Self {
        Self {
            adjustments: Vec::new(),
            allowed: Vec::new(),
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            uniform: 0.0,
        }
    }
}

/// A change to one token's logit.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Adjustment {
    pub token: u32,
    /// The repetition penalty, which divides a positive logit and multiplies a negative one.
    pub penalty: f32,
    /// The bias, which is added after the penalty.
    pub bias: f32,
}

/// The result of a draw. Its log-probabilities are the model's own, before any adjustment or
/// temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Scored {
    pub token: u32,
    pub logprob: f32,
    pub alternatives: Vec<(u32, f32)>,
}

pub(crate) fn check_draws(draws: &[Draw], logits: RowsShape) -> Result<()> {
    let vocabulary = logits.width;
    check_shape("sample", "rows", logits.count, draws.len())?;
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
