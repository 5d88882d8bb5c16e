//! `gpt-oss`, whose experts the converter transposes and takes apart.

use serde_json::{Value, json};

use super::decoder;
use super::keys::Keys;
use super::names::{self, Projection};
use super::place::{Place, Wanted};
use crate::config::merged;

const RENAMED: [(&str, &str); 3] = [
    ("self_attn.sinks", "attn_sinks"),
    ("mlp.router", "ffn_gate_inp"),
    ("mlp.experts.down_proj_bias", "ffn_down_exps"),
];

pub(super) fn config(keys: &Keys) -> Result<Value, String> {
    let stack = decoder::stack(keys, "gpt_oss", &[])?;
    let mut attention = decoder::attention(keys)?;
    let rope = &mut attention["rope_parameters"];
    if let Some(theta) = keys.optional_number("rope.freq_base_swa")?
        && rope["rope_theta"] != theta
    {
        return Err(keys.unsupported("rope.freq_base_swa"));
    }
    // Every gpt-oss has this setting, but the converter did not always write it.
    if rope["rope_type"] == "yarn" && rope["truncate"].is_null() {
        rope["truncate"] = false.into();
    }
    let pattern = "attention.sliding_window_pattern";
    let flags = keys.layer_flags(pattern)?;
    let period = if flags.is_some() { None } else { keys.count(pattern)? };
    let own = json!({
        "intermediate_size": keys.size("expert_feed_forward_length")?,
        "sliding_window": keys.size("attention.sliding_window")?,
        "layer_types":
            decoder::layer_types(keys, "sliding_attention", flags, period.unwrap_or(2))?,
    });
    Ok(merged([stack, attention, decoder::softmax_experts(keys)?, own]))
}

/// The original's experts have a row for each input, and the outputs of their gate and up
/// projections alternate.
pub(super) fn place(wanted: &Wanted) -> Option<Place> {
    let [first_row, first_column] = wanted.slice.corner();
    match (wanted.module, &wanted.slice.shape[..]) {
        ("mlp.experts.gate_up_proj", &[_, inputs, both]) => {
            let projection = [Projection::Gate, Projection::Up][first_column % 2];
            let place = names::expert(wanted, first_row / inputs, projection, [both / 2, inputs]);
            Some(place.transposed().after_moving_rows(|output| output / 2))
        }
        ("mlp.experts.down_proj", &[_, inputs, outputs]) => {
            let index = first_row / inputs;
            Some(names::expert(wanted, index, Projection::Down, [outputs, inputs]).transposed())
        }
        ("mlp.experts.gate_up_proj_bias", &[count, both]) => {
            let stem = ["ffn_gate_exps", "ffn_up_exps"][first_column % 2];
            Some(wanted.reshaped(stem, &[count, both / 2]).with_columns(|output| output / 2))
        }
        _ => names::renamed(wanted, &RENAMED).or_else(|| names::place(wanted)),
    }
}
