use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Formats, check_size, decoder::Decoder, parse, positive};
use crate::{BodySpec, ExpertsSpec, MatrixSpec, MlpSpec, ModelSpec, Slice};

#[derive(Deserialize)]
struct Config {
    num_local_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    embedding_multiplier: Option<f32>,
    attention_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

fn multiplier(name: &str, value: Option<f32>) -> Result<f32, String> {
    positive(name, value.unwrap_or(1.0))
}

pub(super) fn spec(config: &Value, formats: Formats) -> Result<ModelSpec, String> {
    let (decoder, config) = (Decoder::parse(config)?, parse::<Config>(config)?);
    let (width, inner) = (decoder.hidden_size, decoder.intermediate_size);
    let count = config.num_local_experts.unwrap_or(8);
    let top_k = config.num_experts_per_tok.unwrap_or(2);
    check_size("num_local_experts", count, 1 << 11)?;
    check_size("num_experts_per_tok", top_k, count)?;

    let mut experts = BTreeMap::new();
    let mut spec = decoder.spec(formats, |id, layer| {
        let tensor = |name: &str, shape: &[usize]| {
            Slice::whole(format!("{layer}.block_sparse_moe.{name}.weight"), shape)
        };
        let gate_up = tensor("input_linear", &[count, 2 * inner, width]);
        let down = tensor("output_linear", &[count, width, inner]);
        let expert = |index: usize| MlpSpec {
            gate: gate_up.part(2 * index, inner),
            up: gate_up.part(2 * index + 1, inner),
            down: down.part(index, width),
            format: formats.feed_forward,
        };
        let spec = ExpertsSpec {
            gate: MatrixSpec::new(tensor("router.layer", &[count, width]), formats.gate),
            top_k,
            logit_cap: None,
            encoding: formats.feed_forward.encoding(),
            experts: (0..count).map(expert).collect(),
        };
        experts.insert(id, spec);
        BodySpec::Experts(id)
    })?;
    spec.experts = experts;
    spec.embedding_scale = multiplier("embedding_multiplier", config.embedding_multiplier)?;
    spec.residual_scale = multiplier("residual_multiplier", config.residual_multiplier)?;
    spec.logit_scale = 1.0 / multiplier("logits_scaling", config.logits_scaling)?;
    let attention_scale = multiplier("attention_multiplier", config.attention_multiplier)?;
    for part in &mut spec.blocks[0].tracks[0].parts {
        if let BodySpec::Attention(attention) = &mut part.body {
            attention.shape.scale = attention_scale;
        }
    }
    Ok(spec)
}
