//! Granite MoE, which has fused experts and four constant multipliers.

use serde::Deserialize;
use serde_json::json;

use super::decoder::Decoder;
use super::input::FamilyInput;
use crate::ModelSpec;
use crate::config::positive;

/// The names of the gate's module and of the two fused tensors: first as checkpoints on the hub
/// have them, and then as transformers holds them in memory.
const SPELLINGS: [[&str; 3]; 2] = [
    ["router.layer", "input_linear.weight", "output_linear.weight"],
    ["router", "experts.gate_up_proj", "experts.down_proj"],
];

#[derive(Deserialize)]
struct Multipliers {
    embedding_multiplier: Option<f32>,
    attention_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

fn multiplier(name: &str, value: Option<f32>) -> Result<f32, String> {
    positive(name, value.unwrap_or(1.0))
}

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    let decoder = Decoder::new(input, json!({"num_experts": 8, "num_experts_per_tok": 2}))?;
    let given: Multipliers = decoder.options()?;
    let spec = decoder.spec(|layer| {
        let mut attention = layer.attention(false)?;
        attention.shape.scale = multiplier("attention_multiplier", given.attention_multiplier)?;
        let names = SPELLINGS[usize::from(layer.has("block_sparse_moe.experts.down_proj"))];
        let [gate, gate_up, down] = names.map(|name| format!("block_sparse_moe.{name}"));
        let experts =
            layer.experts_of(&gate, |index| layer.fused_expert(&gate_up, &down, index))?;
        Ok((attention.into(), experts.into()))
    })?;
    Ok(ModelSpec {
        embedding_scale: multiplier("embedding_multiplier", given.embedding_multiplier)?,
        residual_scale: multiplier("residual_multiplier", given.residual_multiplier)?,
        logit_scale: 1.0 / multiplier("logits_scaling", given.logits_scaling)?,
        ..spec
    })
}
