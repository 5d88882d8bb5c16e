//! Mixtral, with separate or fused experts.

use serde_json::json;

use super::decoder::Decoder;
use super::input::FamilyInput;
use super::layer::Layer;
use crate::{ExpertsSpec, ModelSpec};

pub(super) fn experts(layer: &Layer) -> Result<ExpertsSpec, String> {
    let expert = |index| {
        let module = format!("block_sparse_moe.experts.{index}");
        layer.mlp(&module, ["w1", "w3", "w2"], layer.expert_size())
    };
    let mut experts = match layer.has("mlp.gate.weight") {
        true => layer.experts()?,
        false => layer.experts_of("block_sparse_moe.gate", expert)?,
    };
    experts.gating.renormalizes = true;
    Ok(experts)
}

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    let defaults = json!({
        "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2,
    });
    Decoder::new(input, defaults)?
        .spec(|layer| Ok((layer.attention(true)?.into(), experts(layer)?.into())))
}
