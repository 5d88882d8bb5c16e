//! `minimax-m2`, whose tensors the converter only renames and stacks.

use serde_json::{Value, json};

use super::decoder::{self, SIGMOID};
use super::keys::Keys;
use crate::config::merged;

pub(super) fn config(keys: &Keys) -> Result<Value, String> {
    keys.only("expert_gating_func", &[0.0, SIGMOID as f64])?;
    let experts = json!({
        "num_experts": keys.size("expert_count")?,
        "num_experts_per_tok": keys.size("expert_used_count")?,
    });
    Ok(merged([decoder::config(keys, "minimax_m2")?, experts]))
}
