//! `qwen3next`, in which the converter folds constants into norms and rates, and sorts the rows of
//! the DeltaNet layers' fused projection.

use serde_json::{Value, json};

use super::decoder;
use super::keys::Keys;
use super::place::{Place, Wanted};
use super::{names, qwen3};
use crate::config::check_size;
use crate::config::merged;

/// A bound on the columns of all of a DeltaNet layer's heads, since a spec may list each of them.
const MAX_HEAD_COLUMNS: usize = 1 << 15;
const RENAMED: [(&str, &str); 5] = [
    ("linear_attn.in_proj_ba", "ssm_ba"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.dt_bias", "ssm_dt"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
];

pub(super) fn config(keys: &Keys) -> Result<Value, String> {
    Ok(merged([hybrid(keys, "qwen3_next")?, qwen3::experts(keys)?]))
}

/// Returns the settings of a model with DeltaNet layers, apart from those of its routed experts.
pub(super) fn hybrid(keys: &Keys, model_type: &str) -> Result<Value, String> {
    let common = decoder::config(keys, model_type)?;
    let (values, value_heads) = (keys.size("ssm.inner_size")?, keys.size("ssm.time_step_rank")?);
    if !values.is_multiple_of(value_heads) {
        return Err(keys.refusal("ssm.inner_size", "which is no whole number of heads"));
    }
    let key_width = keys.size("ssm.state_size")?;
    check_size(&keys.name("ssm.inner_size"), values, MAX_HEAD_COLUMNS)?;
    check_size(&keys.name("ssm.state_size"), key_width, MAX_HEAD_COLUMNS / value_heads)?;
    let shared = keys.optional_size("expert_shared_feed_forward_length")?;
    let flags = keys.layer_flags("attention.recurrent_layers")?;
    let period = keys.optional_size("full_attention_interval")?.unwrap_or(4);
    let own = json!({
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel")?,
        "linear_key_head_dim": key_width,
        "linear_num_key_heads": keys.size("ssm.group_count")?,
        "linear_value_head_dim": values / value_heads,
        "linear_num_value_heads": value_heads,
        "shared_expert_intermediate_size":
            shared.map_or_else(|| keys.size("feed_forward_length"), Ok)?,
        "layer_types": decoder::layer_types(keys, "linear_attention", flags, period)?,
    });
    Ok(merged([common, own]))
}

/// Inverts `-exp(log_rate)`. A rate that has underflowed becomes the smallest normal one.
fn log_rate(stored: f32) -> f32 {
    libm::logf(if stored == 0.0 { f32::MIN_POSITIVE } else { -stored })
}

pub(super) fn log_rates(wanted: &Wanted) -> Place {
    Place { restore: Some(log_rate), ..wanted.named("ssm_a") }
}

/// The family adds one to a norm's weights, which the converter has done already.
pub(super) fn less_one(place: Place) -> Place {
    Place { restore: Some(|weight| weight - 1.0), ..place }
}

pub(super) fn place(wanted: &Wanted) -> Option<Place> {
    match wanted.module {
        "linear_attn.A_log" => Some(log_rates(wanted)),
        // The first files have the fused projection as it is in the original.
        "linear_attn.in_proj_qkvz" if wanted.has("ssm_in") => Some(wanted.renamed("ssm_in")),
        "linear_attn.in_proj_qkvz" => Some(sorted_projection(wanted)),
        module if module.starts_with("linear_attn.") => names::renamed(wanted, &RENAMED),
        module if module.ends_with("norm") => names::place(wanted).map(less_one),
        _ => names::attention_input(wanted, 2).or_else(|| names::place(wanted)),
    }
}

/// Finds rows of `in_proj_qkvz`, which has the queries, keys, values and gates of one key head
/// together. The file has all queries, all keys and all values in one tensor, and gates in another.
fn sorted_projection(wanted: &Wanted) -> Place {
    let (heads, key) = (wanted.size("linear_num_key_heads"), wanted.size("linear_key_head_dim"));
    let values = wanted.size("linear_num_value_heads") * wanted.size("linear_value_head_dim");
    let (width, value) = (wanted.size("hidden_size"), values / heads);
    let group = 2 * (key + value);
    let qkv = || wanted.reshaped("attn_qkv", &[2 * heads * key + values, width]);
    // A part starts at `start` within each group, and at `first` in the file.
    let (place, start, first, each) = match wanted.first_row() % group {
        row if row < key => (qkv(), 0, 0, key),
        row if row < 2 * key => (qkv(), key, heads * key, key),
        row if row < 2 * key + value => (qkv(), 2 * key, 2 * heads * key, value),
        _ => (wanted.reshaped("attn_gate", &[values, width]), 2 * key + value, 0, value),
    };
    place.with_rows(move |row| first + row / group * each + row % group - start)
}
