//! `deepseek32` and `glm-dsa`, which are `deepseek2` with an indexer.

use serde_json::{Value, json};

use super::decoder::{self, SIGMOID};
use super::keys::Keys;
use super::place::{Place, Wanted};
use super::{deepseek2, names};
use crate::config::merged;

/// The context of GLM-5.2, which is the first GLM whose layers share their indexers.
const SHARING_CONTEXT: usize = 1 << 20;
const RENAMED: [(&str, &str); 7] = [
    ("self_attn.indexer", "indexer"),
    ("self_attn.indexer.wk", "indexer.attn_k"),
    ("self_attn.indexer.wq_b", "indexer.attn_q_b"),
    ("self_attn.indexer.k_norm", "indexer.k_norm"),
    ("self_attn.indexer.weights_proj", "indexer.proj"),
    ("self_attn.indexer.index_kpool_compress_gate", "indexer_compressor_gate"),
    ("self_attn.indexer.index_kpool_compress_ape", "indexer_compressor_ape"),
];

/// Returns the settings of the indexers, which DeepSeek V4 and GLM-5.3 have too.
pub(super) fn indexer(keys: &Keys) -> Result<Value, String> {
    let kind = |has_own| if has_own { "full" } else { "shared" };
    let flags = keys.layer_flags("attention.indexer.types")?;
    Ok(json!({
        "index_n_heads": keys.size("attention.indexer.head_count")?,
        "index_head_dim": keys.size("attention.indexer.key_length")?,
        "index_topk": keys.size("attention.indexer.top_k")?,
        "indexer_types": flags.map(|flags| flags.into_iter().map(kind).collect::<Vec<_>>()),
    }))
}

fn sparse(keys: &Keys, model_type: &str) -> Result<Value, String> {
    let stack = decoder::stack(keys, model_type, &[])?;
    let experts = decoder::sigmoid_experts(keys, Some(SIGMOID))?;
    Ok(merged([stack, deepseek2::latent(keys)?, experts, indexer(keys)?]))
}

pub(super) fn config(keys: &Keys) -> Result<Value, String> {
    sparse(keys, "deepseek_v32")
}

/// The first files of GLM-5.2 do not list the indexers' types, which then follow from this period.
pub(super) fn glm(keys: &Keys) -> Result<Value, String> {
    let period = if keys.size("context_length")? < SHARING_CONTEXT { 1 } else { 4 };
    let sharing = json!({"index_topk_freq": period, "index_skip_topk_offset": 3});
    Ok(merged([sparse(keys, "glm_moe_dsa")?, sharing]))
}

pub(super) fn place(wanted: &Wanted) -> Option<Place> {
    names::renamed(wanted, &RENAMED).or_else(|| deepseek2::place(wanted))
}
