//! `olmoe`, whose tensors the converter only renames and stacks.

use serde_json::{Value, json};

use super::decoder;
use super::keys::Keys;
use crate::config::merged;

pub(super) fn config(keys: &Keys) -> Result<Value, String> {
    let own = json!({"norm_topk_prob": keys.flag("expert_weights_norm")?.unwrap_or(false)});
    Ok(merged([decoder::config(keys, "olmoe")?, decoder::softmax_experts(keys)?, own]))
}
