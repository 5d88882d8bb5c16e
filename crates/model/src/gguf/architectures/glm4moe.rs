//! `glm4moe`, whose tensors the converter only renames and stacks.

use serde_json::{Value, json};

use super::decoder::{self, SIGMOID};
use super::keys::Keys;
use crate::config::merged;

pub(super) fn config(keys: &Keys) -> Result<Value, String> {
    Ok(merged([
        decoder::config(keys, "glm4_moe")?,
        decoder::sigmoid_experts(keys, Some(SIGMOID))?,
        json!({"use_qk_norm": keys.some_layer_has("attn_q_norm.weight")?}),
    ]))
}
