//! `qwen3` and `qwen3moe`, whose tensors the converter only renames and stacks.

use serde_json::{Value, json};

use super::decoder;
use super::keys::Keys;
use crate::config::merged;

pub(super) fn dense(keys: &Keys) -> Result<Value, String> {
    decoder::config(keys, "qwen3")
}

pub(super) fn sparse(keys: &Keys) -> Result<Value, String> {
    Ok(merged([decoder::config(keys, "qwen3_moe")?, experts(keys)?]))
}

/// Returns the settings of the routed experts, which the later Qwen models have too.
pub(super) fn experts(keys: &Keys) -> Result<Value, String> {
    let size = match keys.optional_size("expert_feed_forward_length")? {
        Some(size) => size,
        None => keys.size("feed_forward_length")? / keys.size("expert_used_count")?,
    };
    let own = json!({
        "moe_intermediate_size": size,
        "norm_topk_prob": keys.flag("expert_weights_norm")?.unwrap_or(true),
    });
    Ok(merged([decoder::softmax_experts(keys)?, own]))
}
