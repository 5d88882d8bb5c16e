//! `granitemoe`, which has Llama's tensors and four multipliers.

use serde_json::{Value, json};

use super::decoder;
use super::keys::Keys;
use super::llama;
use super::names::{self, Projection};
use super::place::{Place, Wanted};
use crate::config::merged;

pub(super) fn config(keys: &Keys) -> Result<Value, String> {
    let common = decoder::config(keys, "granitemoe")?;
    keys.only("expert_shared_feed_forward_length", &[0.0])?;
    let usual_scale = 1.0 / (decoder::head_width(keys)? as f32).sqrt();
    let own = json!({
        "attention_multiplier": keys.optional_number("attention.scale")?.unwrap_or(usual_scale),
        "embedding_multiplier": keys.optional_number("embedding_scale")?.unwrap_or(1.0),
        "residual_multiplier": keys.optional_number("residual_scale")?.unwrap_or(1.0),
        "logits_scaling": keys.number("logit_scale")?,
    });
    Ok(merged([common, decoder::softmax_experts(keys)?, own]))
}

/// The original's `input_linear` has each expert's gate projection and then its up projection.
pub(super) fn place(wanted: &Wanted) -> Option<Place> {
    match (wanted.module, &wanted.slice.shape[..]) {
        ("block_sparse_moe.router.layer", _) => Some(wanted.renamed("ffn_gate_inp")),
        ("block_sparse_moe.output_linear", _) => Some(wanted.renamed("ffn_down_exps")),
        ("block_sparse_moe.input_linear", &[_, both, width]) => {
            let inner = both.div_ceil(2);
            let half = wanted.first_row() / inner;
            let projection = [Projection::Gate, Projection::Up][half % 2];
            let place = names::expert(wanted, half / 2, projection, [inner, width]);
            Some(place.after_moving_rows(move |row| row % inner))
        }
        _ => llama::place(wanted),
    }
}
