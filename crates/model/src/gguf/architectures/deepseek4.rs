//! `deepseek4`, whose tensors the converter only renames and stacks.

use serde_json::{Value, json};

use super::decoder::{self, CLAMPS};
use super::keys::Keys;
use super::place::{Place, Wanted};
use super::{deepseek2, deepseek32, names, rope};
use crate::config::merged;

const ROOT_OF_SOFTPLUS: f64 = 4.0;
const RENAMED: [(&str, &str); 13] = [
    ("model.hc_head_fn", "output_hc_fn"),
    ("model.hc_head_base", "output_hc_base"),
    ("model.hc_head_scale", "output_hc_scale"),
    ("self_attn.sinks", "attn_sinks"),
    ("self_attn.q_a_norm", "attn_q_a_norm"),
    ("self_attn.kv_proj", "attn_kv"),
    ("self_attn.kv_norm", "attn_kv_a_norm"),
    ("self_attn.o_a_proj", "attn_output_a"),
    ("self_attn.o_b_proj", "attn_output_b"),
    ("self_attn.compressor.indexer.q_b_proj", "indexer.attn_q_b"),
    ("self_attn.compressor.indexer.scorer.weights_proj", "indexer.proj"),
    ("mlp.gate.tid2eid", "ffn_gate_tid2eid"),
    ("mlp.gate.bias_vl", "exp_probs_b_vl"),
];
const OF_COMPRESSOR: [(&str, &str); 4] =
    [("kv_proj", "kv"), ("gate_proj", "gate"), ("position_bias", "ape"), ("kv_norm", "norm")];

/// Returns the settings of the hyper-connections and of the clamped SwiGLU, which GLM-5.3 has too.
pub(super) fn streams_and_clamp(keys: &Keys) -> Result<Value, String> {
    let [routed, shared] = CLAMPS;
    let limit = keys.optional_number(routed)?;
    keys.only(shared, &[limit.unwrap_or(0.0).into()])?;
    Ok(json!({
        "swiglu_limit": limit.unwrap_or(f32::MAX),
        "hc_mult": keys.size("hyper_connection.count")?,
        "hc_sinkhorn_iters": keys.size("hyper_connection.sinkhorn_iterations")?,
        "hc_eps": keys.number("hyper_connection.epsilon")?,
    }))
}

pub(super) fn config(keys: &Keys) -> Result<Value, String> {
    let stack = decoder::stack(keys, "deepseek_v4", &CLAMPS)?;
    keys.only("expert_gating_func", &[ROOT_OF_SOFTPLUS])?;
    let (width, rotated) = (decoder::head_width(keys)?, keys.size("rope.dimension_count")?);
    let rope = rope::parameters(keys, rotated)?;
    let own = json!({
        "head_dim": width,
        "num_key_value_heads": keys.size("attention.head_count_kv")?,
        "partial_rotary_factor": rope::share(rotated, width),
        "rope_theta": rope["rope_theta"],
        "compress_rope_theta": keys.number("attention.compress_rope_freq_base")?,
        "rope_parameters": rope,
        "compress_ratios": keys.layer_counts("attention.compress_ratios")?,
        "sliding_window": keys.size("attention.sliding_window")?,
        "q_lora_rank": keys.size("attention.q_lora_rank")?,
        "o_groups": keys.size("attention.output_group_count")?,
        "o_lora_rank": keys.size("attention.output_lora_rank")?,
        "num_hash_layers": keys.count("hash_layer_count")?.unwrap_or(0),
    });
    let experts = decoder::scaled_experts(keys)?;
    Ok(merged([stack, experts, deepseek32::indexer(keys)?, streams_and_clamp(keys)?, own]))
}

/// Finds a layer's hyper-connections, which keep their names.
pub(super) fn connections(wanted: &Wanted) -> Option<Place> {
    wanted.module.starts_with("hc_").then(|| wanted.renamed(wanted.module))
}

fn compressor(wanted: &Wanted) -> Option<Place> {
    let own = wanted.module.strip_prefix("self_attn.compressor.")?;
    let (owner, own) = own.strip_prefix("indexer.").map_or(("attn", own), |it| ("indexer", it));
    let (_, name) = OF_COMPRESSOR.iter().find(|(module, _)| *module == own)?;
    Some(wanted.named(&format!("{owner}_compressor_{name}.weight")))
}

pub(super) fn place(wanted: &Wanted) -> Option<Place> {
    let own = names::renamed(wanted, &RENAMED).or_else(|| compressor(wanted));
    own.or_else(|| connections(wanted)).or_else(|| deepseek2::place(wanted))
}
