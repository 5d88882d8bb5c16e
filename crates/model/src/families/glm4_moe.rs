//! GLM-4 MoE, which has ordinary attention and DeepSeek V3's gating.

use serde::Deserialize;
use serde_json::json;

use super::decoder::Decoder;
use super::deepseek_v3::Routing;
use super::input::FamilyInput;
use crate::ModelSpec;

#[derive(Deserialize)]
struct Options {
    #[serde(default)]
    use_qk_norm: bool,
}

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    let defaults = json!({
        "vocab_size": 151552, "intermediate_size": 10944, "num_hidden_layers": 46,
        "num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "moe_intermediate_size": 1408,
        "num_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1,
        "routed_scaling_factor": 1, "first_k_dense_replace": 1, "norm_topk_prob": true,
    });
    let decoder = Decoder::new(input, defaults)?;
    let (Options { use_qk_norm }, routing) = (decoder.options()?, Routing::read(&decoder)?);
    decoder.spec_with_prediction(|layer| {
        let mut attention = layer.attention(false)?;
        attention.output.parts[0].bias = None;
        let attention = if use_qk_norm { layer.with_head_norms(attention) } else { attention };
        Ok((attention.into(), routing.feed_forward(layer)?))
    })
}
