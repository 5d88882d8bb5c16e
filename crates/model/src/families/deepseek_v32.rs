//! DeepSeek V3.2 and GLM-5: DeepSeek V3 with attention over the positions that an indexer picks.

use serde_json::{Value, json};
use trackyard_kernels::Rope;

use super::decoder::Decoder;
use super::deepseek_v3::{self, Routing};
use super::indexer::{self, Indexer};
use super::input::FamilyInput;
use super::latent::Latent;
use crate::config::check_size;
use crate::config::merged;
use crate::{CompressorSpec, ModelSpec};

/// `is_adjacent` says how the indexer's RoPE pairs its columns.
fn sparse(input: FamilyInput, defaults: Value, is_adjacent: bool) -> Result<ModelSpec, String> {
    let indexing = json!({"index_topk": 2048, "index_head_dim": 128});
    let decoder = Decoder::new(input, merged([deepseek_v3::defaults(), indexing, defaults]))?;
    decoder.only("rope_interleave", &[json!(true)])?;
    decoder.only("indexer_rope_interleave", &[json!(is_adjacent)])?;
    decoder.layer_types("indexed_attention", |_| true)?;
    let (latent, routing) = (Latent::read(&decoder)?, Routing::read(&decoder)?);
    let (indexer, has_own) = (Indexer::read(&decoder)?, indexer::has_own(&decoder)?);
    check_size("qk_rope_head_dim", latent.qk_rope_head_dim, indexer.index_head_dim)?;
    let rope = Rope { adjacent: is_adjacent, ..decoder.rope.rope(latent.qk_rope_head_dim)? };
    decoder.spec_with_prediction(|layer| {
        let keys = CompressorSpec { rope: Some(rope), ..indexer.keys(layer) };
        let has_own = layer.is_for_prediction() || has_own[layer.index];
        let attention = indexer.apply(layer, latent.attention(layer)?, keys, has_own);
        Ok((attention.into(), routing.feed_forward(layer)?))
    })
}

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    sparse(input, json!({"max_position_embeddings": 163840, "index_n_heads": 64}), false)
}

pub(super) fn glm(input: FamilyInput) -> Result<ModelSpec, String> {
    let defaults = json!({
        "vocab_size": 154880, "hidden_size": 6144, "intermediate_size": 12288,
        "num_hidden_layers": 78, "num_attention_heads": 64, "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256,
        "n_group": 1, "topk_group": 1, "index_n_heads": 32,
    });
    sparse(input, defaults, true)
}
