//! The text models of Qwen3.5, which store Qwen3-Next's layers in other tensors.

use serde_json::{Value, json};

use super::decoder::Decoder;
use super::input::FamilyInput;
use super::qwen3_next;
use crate::ModelSpec;
use crate::config::merged;

fn spec(input: FamilyInput, defaults: Value) -> Result<ModelSpec, String> {
    let defaults = merged([qwen3_next::defaults(), json!({"vocab_size": 248320}), defaults]);
    let decoder = Decoder::new(input, defaults)?;
    decoder.only("norm_topk_prob", &[json!(true)])?;
    qwen3_next::stack(decoder, qwen3_next::separate)
}

pub(super) fn dense(input: FamilyInput) -> Result<ModelSpec, String> {
    let defaults = json!({
        "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
        "num_key_value_heads": 4, "num_experts": 0,
    });
    spec(input, defaults)
}

pub(super) fn sparse(input: FamilyInput) -> Result<ModelSpec, String> {
    spec(input, json!({"num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8}))
}
