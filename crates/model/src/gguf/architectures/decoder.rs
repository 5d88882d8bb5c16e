//! The settings that most architectures share. A missing key has the default of llama.cpp's loader.

use serde_json::{Value, json};

use super::keys::Keys;
use super::rope;
use crate::config::merged;

/// Keys that change what a model computes in a way that most families lack, each with the values
/// that change nothing.
const NEUTRAL: [(&str, &[f64]); 13] = [
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.rope_pattern", &[1.0]),
    ("attention.temperature_scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("final_logit_softcapping", &[0.0]),
    ("pooling_type", &[0.0]),
    ("rope.scaling.alpha", &[0.0]),
    ("rope.scaling.attn_factor", &[1.0]),
    ("rope.scaling.yarn_ext_factor", &[1.0]),
    (CLAMPS[0], &[0.0]),
    (CLAMPS[1], &[0.0]),
];
/// A file with this key has rotated weights, which need their inputs rotated too.
const HADAMARD_KEY: &str = "prism.hadamard.version";
const SOFTMAX: f64 = 1.0;
/// The limits of SwiGLU in the routed experts and in the shared ones.
pub(super) const CLAMPS: [&str; 2] = ["swiglu_clamp_exp", "swiglu_clamp_shexp"];
pub(super) const SIGMOID: usize = 2;

/// Returns the settings that do not depend on the kind of attention or of feed-forward. The
/// caller reads the `honoured` keys of [`NEUTRAL`] itself.
pub(super) fn stack(keys: &Keys, model_type: &str, honoured: &[&str]) -> Result<Value, String> {
    let mut neutral = NEUTRAL.iter().filter(|(key, _)| !honoured.contains(key));
    neutral.try_for_each(|(key, allowed)| keys.only(key, allowed))?;
    if keys.header.metadata.contains_key(HADAMARD_KEY) {
        return Err(format!("it has {HADAMARD_KEY}, but rotated weights are not supported"));
    }
    let layers = keys.layers()?;
    let inner = keys.get("feed_forward_length").map(|_| keys.layer_counts("feed_forward_length"));
    let embedding = keys.tensor("token_embd.weight").and_then(|it| it.shape.first());
    Ok(json!({
        "model_type": model_type,
        "vocab_size": embedding.ok_or("it has no tensor token_embd.weight")?,
        "hidden_size": keys.size("embedding_length")?,
        "intermediate_size": inner.transpose()?.map_or(0, |sizes| sizes[0]),
        "hidden_act": keys.text("hidden_activation")?.unwrap_or("silu"),
        "num_hidden_layers": layers.end,
        "num_attention_heads": keys.size("attention.head_count")?,
        "max_position_embeddings": keys.size("context_length")?,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon")?,
        "tie_word_embeddings": keys.tensor("output.weight").is_none(),
    }))
}

pub(super) fn head_width(keys: &Keys) -> Result<usize, String> {
    let even_share = keys.size("embedding_length")? / keys.size("attention.head_count")?;
    let width = keys.count("attention.key_length")?.unwrap_or(even_share);
    if keys.count("attention.value_length")?.unwrap_or(even_share) != width {
        return Err(keys.refusal("attention.value_length", "but must equal the keys' length"));
    }
    Ok(width)
}

/// Returns the settings of attention with separate keys and values, apart from any window.
pub(super) fn attention(keys: &Keys) -> Result<Value, String> {
    let (heads, width) = (keys.size("attention.head_count")?, head_width(keys)?);
    let rotated = keys.count("rope.dimension_count")?.unwrap_or(width);
    if !(1..=width).contains(&rotated) {
        return Err(keys.refusal("rope.dimension_count", &format!("but a head has {width}")));
    }
    Ok(json!({
        "num_key_value_heads": keys.count("attention.head_count_kv")?.unwrap_or(heads),
        "head_dim": width,
        "partial_rotary_factor": rope::share(rotated, width),
        "rope_parameters": rope::parameters(keys, rotated)?,
        "attention_bias":
            keys.some_layer_has("attn_q.bias")? || keys.some_layer_has("attn_qkv.bias")?,
    }))
}

/// Refuses a window that hides any position, in an architecture that has none.
pub(super) fn refuse_window(keys: &Keys) -> Result<(), String> {
    match keys.optional_size("attention.sliding_window")? {
        Some(window) if window < keys.size("context_length")? => {
            Err(keys.unsupported("attention.sliding_window"))
        }
        _ => Ok(()),
    }
}

/// Returns the settings of a decoder whose attention is the usual one, and sees all positions.
pub(super) fn config(keys: &Keys, model_type: &str) -> Result<Value, String> {
    let config = merged([stack(keys, model_type, &[])?, attention(keys)?]);
    refuse_window(keys).map(|()| config)
}

/// Returns the settings of experts that a softmax weighs.
pub(super) fn softmax_experts(keys: &Keys) -> Result<Value, String> {
    keys.only("expert_gating_func", &[0.0, SOFTMAX])?;
    keys.only("expert_weights_scale", &[0.0, 1.0])?;
    keys.only("expert_group_count", &[0.0, 1.0])?;
    Ok(json!({
        "num_experts": keys.size("expert_count")?,
        "num_experts_per_tok": keys.size("expert_used_count")?,
    }))
}

/// Returns the settings of experts with DeepSeek V3's gating. `gating` is the function that applies
/// where the file names none.
pub(super) fn sigmoid_experts(keys: &Keys, gating: Option<usize>) -> Result<Value, String> {
    if keys.optional_size("expert_gating_func")?.or(gating) != Some(SIGMOID) {
        return Err(keys.refusal("expert_gating_func", "but only a sigmoid (2) is supported"));
    }
    scaled_experts(keys)
}

/// Returns the settings of DeepSeek's experts, apart from the function that scores them.
pub(super) fn scaled_experts(keys: &Keys) -> Result<Value, String> {
    let groups = keys.optional_size("expert_group_count")?.unwrap_or(1);
    Ok(json!({
        "num_experts": keys.size("expert_count")?,
        "num_experts_per_tok": keys.size("expert_used_count")?,
        "moe_intermediate_size": keys.size("expert_feed_forward_length")?,
        "n_shared_experts": keys.count("expert_shared_count")?.unwrap_or(0),
        "first_k_dense_replace": keys.count("leading_dense_block_count")?.unwrap_or(0),
        "routed_scaling_factor": keys.optional_number("expert_weights_scale")?.unwrap_or(1.0),
        "norm_topk_prob": keys.flag("expert_weights_norm")?.unwrap_or(false),
        "n_group": groups,
        "topk_group": if groups == 1 { 1 } else { keys.size("expert_group_used_count")? },
    }))
}

/// Returns `layer_types`, in which the flagged layers are of the `other` type. Without `flags`, all
/// are but the last of every `period`.
pub(super) fn layer_types(
    keys: &Keys,
    other: &'static str,
    flags: Option<Vec<bool>>,
    period: usize,
) -> Result<Vec<&'static str>, String> {
    let by_period = keys.layers()?.map(|layer| !(layer + 1).is_multiple_of(period));
    let flags = flags.unwrap_or_else(|| by_period.collect());
    Ok(flags.into_iter().map(|is_other| if is_other { other } else { "full_attention" }).collect())
}
