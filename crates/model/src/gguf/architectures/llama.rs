//! `llama`, which is Llama's family, or Mixtral's if it has experts.

use serde_json::{Value, json};

use super::decoder;
use super::keys::Keys;
use super::names;
use super::place::{Place, Wanted};
use crate::config::merged;

pub(super) fn config(keys: &Keys) -> Result<Value, String> {
    if keys.optional_size("expert_count")?.is_some() {
        return Ok(merged([decoder::config(keys, "mixtral")?, decoder::softmax_experts(keys)?]));
    }
    let own = json!({"mlp_bias": keys.some_layer_has("ffn_up.bias")?});
    Ok(merged([decoder::config(keys, "llama")?, own]))
}

/// The converter interleaves the two halves of each head of the queries and the keys, since
/// llama.cpp rotates neighbouring columns in this architecture.
pub(super) fn place(wanted: &Wanted) -> Option<Place> {
    let place = names::place(wanted)?;
    if !matches!(wanted.module, "self_attn.q_proj" | "self_attn.k_proj") {
        return Some(place);
    }
    let width = wanted.size("head_dim");
    let half = width.div_ceil(2);
    // A fused tensor's keys start at a whole head, so this move may follow the shift to them.
    Some(place.with_outputs(move |output| {
        let column = output % width;
        output - column + 2 * (column % half) + column / half
    }))
}
