//! OLMoE, whose query and key norms each span all heads.

use serde_json::json;

use super::decoder::Decoder;
use super::input::FamilyInput;
use crate::ModelSpec;

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    let defaults = json!({
        "vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048,
        "num_hidden_layers": 16, "num_attention_heads": 16, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5, "num_experts": 64, "num_experts_per_tok": 8,
    });
    let decoder = Decoder::new(input, defaults)?;
    decoder.only("clip_qkv", &[])?;
    decoder.spec(|layer| {
        let attention = layer.attention(false)?;
        let (query, key) = (attention.shape.query_width(), attention.shape.kv_width());
        Ok((layer.with_norms(attention, query, key).into(), layer.experts()?.into()))
    })
}
