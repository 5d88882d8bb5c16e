//! `deepseek2`, as far as it is DeepSeek V3's family. DeepSeek V2 has other gating.

use serde_json::{Value, json};

use super::decoder;
use super::keys::Keys;
use super::place::{Place, Wanted};
use super::{names, rope};
use crate::config::merged;

// These are the models' numbers of layers and of experts.
const DEEPSEEK_V3: (usize, usize) = (61, 256);
const KIMI_K2: (usize, usize) = (61, 384);
const GLM_FLASH: (usize, usize) = (47, 64);

const RENAMED: [(&str, &str); 5] = [
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
];

/// Returns the width of a head's keys or values. Files that split `attn_kv_b` have it under a key
/// of its own, and use the plain key for the latent.
fn head_width(keys: &Keys, key: &str) -> Result<usize, String> {
    keys.optional_size(&format!("{key}_mla"))?.map_or_else(|| keys.size(key), Ok)
}

/// Returns the settings of latent attention.
pub(super) fn latent(keys: &Keys) -> Result<Value, String> {
    decoder::refuse_window(keys)?;
    let rotated = keys.count("rope.dimension_count")?.unwrap_or(0);
    let unrotated = head_width(keys, "attention.key_length")?.checked_sub(rotated);
    let too_wide = || keys.refusal("rope.dimension_count", "which is more than a key has");
    let mut rope = rope::parameters(keys, rotated)?;
    if let Some(multiplier) = keys.optional_number("rope.scaling.yarn_log_multiplier")? {
        // The file has a tenth of `mscale_all_dim`, and llama.cpp takes `mscale` to be the same.
        let mscale = multiplier / 0.1;
        rope = merged([rope, json!({"mscale": mscale, "mscale_all_dim": mscale})]);
    }
    Ok(json!({
        "q_lora_rank": keys.optional_size("attention.q_lora_rank")?,
        "kv_lora_rank": keys.size("attention.kv_lora_rank")?,
        "qk_nope_head_dim": unrotated.ok_or_else(too_wide)?,
        "qk_rope_head_dim": rotated,
        "v_head_dim": head_width(keys, "attention.value_length")?,
        "rope_interleave": true,
        "rope_parameters": rope,
    }))
}

pub(super) fn config(keys: &Keys) -> Result<Value, String> {
    let (stack, own) = (decoder::stack(keys, "deepseek_v3", &[])?, latent(keys)?);
    // GLM-4.7-Flash is known by its shape, since its first files name no gating function.
    let shape = (keys.layers()?.len(), keys.size("expert_count")?);
    let gating = (shape == GLM_FLASH).then_some(decoder::SIGMOID);
    let mut config = merged([stack, decoder::sigmoid_experts(keys, gating)?, own]);
    // Files from before the converter wrote these keys take the values of the original's config.
    if shape == DEEPSEEK_V3 && keys.get("expert_group_count").is_none() {
        config["n_group"] = 8.into();
        config["topk_group"] = 4.into();
    }
    let is_yarn = config["rope_parameters"]["rope_type"] == "yarn";
    if shape == KIMI_K2 && is_yarn && keys.get("rope.scaling.yarn_beta_fast").is_none() {
        config["rope_parameters"]["beta_fast"] = 1.0.into();
    }
    Ok(config)
}

pub(super) fn place(wanted: &Wanted) -> Option<Place> {
    match wanted.module {
        "self_attn.kv_b_proj" if wanted.has("attn_k_b") => Some(split_expansion(wanted)),
        "self_attn.kv_b_proj" => Some(wanted.renamed("attn_kv_b")),
        _ => names::place(wanted).or_else(|| names::renamed(wanted, &RENAMED)),
    }
}

/// Finds one head's keys or values of `kv_b_proj`. The converter transposes the keys' part, which
/// is also how latent attention multiplies it.
fn split_expansion(wanted: &Wanted) -> Place {
    let [heads, rank, keys, values] =
        ["num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"]
            .map(|setting| wanted.size(setting));
    let both = keys + values;
    let head = wanted.first_row() / both;
    if wanted.first_row() % both < keys {
        let place = wanted.reshaped("attn_k_b", &[heads, rank, keys]).transposed();
        place.with_rows(move |column| head * rank + column).with_columns(move |row| row % both)
    } else {
        let place = wanted.reshaped("attn_v_b", &[heads, values, rank]);
        place.with_rows(move |row| row - (head + 1) * keys)
    }
}
