//! MiniMax M2: Mixtral with a biased sigmoid gate, and one norm over all heads' queries or keys.

use serde_json::json;
use trackyard_kernels::Scores;

use super::decoder::Decoder;
use super::input::FamilyInput;
use super::mixtral;
use crate::ModelSpec;

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    let size = |name: &str| input.config[name].as_f64();
    let rotated = size("rotary_dim").map(|width| width / size("head_dim").unwrap_or(128.0));
    let defaults = json!({
        "vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536,
        "num_hidden_layers": 62, "num_attention_heads": 48, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 196608, "rope_theta": 5e6,
        "partial_rotary_factor": rotated.unwrap_or(1.0), "num_experts": 256,
        "num_experts_per_tok": 8,
    });
    let decoder = Decoder::new(input, defaults)?;
    decoder.only("use_qk_norm", &[json!(true)])?;
    decoder.only("qk_norm_type", &[json!("per_layer")])?;
    decoder.only("scoring_func", &[json!("sigmoid")])?;
    decoder.only("use_routing_bias", &[json!(true)])?;
    decoder.only("shared_intermediate_size", &[json!(0)])?;
    decoder.spec(|layer| {
        let attention = layer.attention(false)?;
        let (queries, keys) = (attention.shape.query_width(), attention.shape.kv_width());
        let mut experts = mixtral::experts(layer)?;
        let block = if layer.has("mlp.gate.weight") { "mlp" } else { "block_sparse_moe" };
        let bias = format!("{block}.e_score_correction_bias");
        experts.choice_bias = Some(layer.tensor(&bias, &[layer.config.num_experts]));
        experts.gating.scores = Scores::Sigmoid;
        Ok((layer.with_norms(attention, queries, keys).into(), experts.into()))
    })
}
