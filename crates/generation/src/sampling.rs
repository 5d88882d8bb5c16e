//! A request's sampling parameters.

use serde::{Deserialize, Serialize};

/// How the next token is chosen. Steps apply in the order of the fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// Divides positive and multiplies negative logits of prompt and generated tokens; 1 is off.
    pub repetition_penalty: f32,
    /// The amount subtracted from a token's logit for each time that the token was generated.
    pub frequency_penalty: f32,
    /// The amount subtracted once from a token's logit if the token was generated at all.
    pub presence_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    /// A temperature of zero takes the likeliest token.
    pub temperature: f32,
    /// The number of likeliest tokens to keep. Zero keeps all.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// The random draw is a hash of the seed, the choice and the position.
    pub seed: u64,
    pub choice: u32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: Vec::new(),
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            choice: 0,
        }
    }
}
