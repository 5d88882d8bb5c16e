//! The request's sampling parameters.

use std::collections::BTreeMap;

use serde_json::Value;
use trackyard_generation::Sampling;

use super::fields::{Field, Object};
use crate::error::ApiError;

const MAX_LOGIT_BIASES: usize = 1024;

/// The lowest temperature that samples. A lower one is greedy in effect, and dividing by it could
/// overflow.
const MIN_TEMPERATURE: f32 = 1e-5;

/// A checkpoint's defaults for the fields that a request leaves out.
pub struct RequestDefaults {
    sampling: Sampling,
    pub max_tokens: Option<u32>,
}

impl RequestDefaults {
    /// Reads the defaults from fields that are named as a request's are.
    pub fn read(fields: &Value) -> Result<Self, ApiError> {
        let fields = Object::root(fields)?;
        let plain = Self { sampling: Sampling::default(), max_tokens: None };
        Ok(Self {
            sampling: read(&fields, &plain, 0)?,
            max_tokens: fields.integer("max_tokens", 1..=u32::MAX)?,
        })
    }
}

/// Reads the sampling parameters. `seed` and `choice` are set later, for each sequence.
pub fn read(
    body: &Object,
    defaults: &RequestDefaults,
    vocab_size: usize,
) -> Result<Sampling, ApiError> {
    let defaults = &defaults.sampling;
    let temperature = body.number("temperature", 0.0..=2.0)?.unwrap_or(defaults.temperature);
    let top_k = body.integer("top_k", -1..=i64::from(u32::MAX))?.unwrap_or(defaults.top_k.into());
    Ok(Sampling {
        repetition_penalty: body
            .number("repetition_penalty", 0.01..=10.0)?
            .unwrap_or(defaults.repetition_penalty),
        frequency_penalty: body.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        presence_penalty: body.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        logit_bias: logit_bias(body, vocab_size)?,
        temperature: if temperature < MIN_TEMPERATURE { 0.0 } else { temperature },
        top_k: u32::try_from(top_k).unwrap_or(0),
        // Clients send 0 to mean the likeliest token alone, not no token at all.
        top_p: body.number("top_p", 0.0..=1.0)?.unwrap_or(defaults.top_p).max(f32::MIN_POSITIVE),
        min_p: body.number("min_p", 0.0..=1.0)?.unwrap_or(defaults.min_p),
        ..Sampling::default()
    })
}

fn logit_bias(body: &Object, vocab_size: usize) -> Result<Vec<(u32, f32)>, ApiError> {
    let Some(object) = body.object("logit_bias")? else { return Ok(Vec::new()) };
    let mut biases = BTreeMap::new();
    for (key, bias) in object.members(MAX_LOGIT_BIASES)? {
        let id =
            Field::new("logit_bias", &Value::from(key)).token_id(key.parse().ok(), vocab_size)?;
        biases.insert(id, bias.number(-100.0..=100.0)?);
    }
    Ok(biases.into_iter().collect())
}
