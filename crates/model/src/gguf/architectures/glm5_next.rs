//! `glm5-next`, which has `glm-dsa`'s attention, `deepseek4`'s streams and recurrent layers.

use serde_json::{Value, json};

use super::decoder::{self, CLAMPS, SIGMOID};
use super::keys::Keys;
use super::place::{Place, Wanted};
use super::{deepseek2, deepseek4, deepseek32, names, qwen3next};
use crate::config::merged;

const RENAMED: [(&str, &str); 10] = [
    ("self_attn.q_conv1d", "ssm_conv1d_q"),
    ("self_attn.k_conv1d", "ssm_conv1d_k"),
    ("self_attn.v_conv1d", "ssm_conv1d_v"),
    ("self_attn.forget_gate.f_a_proj", "ssm_f_a"),
    ("self_attn.forget_gate.f_b_proj", "ssm_f_b"),
    ("self_attn.forget_gate.dt_bias", "ssm_dt"),
    ("self_attn.b_proj", "ssm_beta"),
    ("self_attn.g_a_proj", "ssm_g_a"),
    ("self_attn.g_b_proj", "ssm_g_b"),
    ("self_attn.o_norm", "ssm_norm"),
];

pub(super) fn config(keys: &Keys) -> Result<Value, String> {
    let stack = decoder::stack(keys, "glm5_next_text", &CLAMPS)?;
    keys.only("attention.indexer.kpool_select_tail", &[1.0])?;
    let kv_heads = keys.layer_counts("attention.head_count_kv")?;
    let is_recurrent = kv_heads.iter().map(|heads| *heads == 0).collect();
    let (heads, width) = (keys.size("attention.head_count")?, keys.size("kda.head_dim")?);
    let own = json!({
        "layer_types": decoder::layer_types(keys, "linear_attention", Some(is_recurrent), 1)?,
        "index_kpool": keys.size("attention.indexer.kpool")?,
        "linear_num_heads": heads,
        "linear_head_dim": width,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel")?,
        "linear_lower_bound": keys.optional_number("kda.gate_lower_bound")?,
        // These two give the shape of a recurrent layer's fused projection.
        "num_key_value_heads": heads,
        "head_dim": width,
    });
    Ok(merged([
        stack,
        deepseek2::latent(keys)?,
        decoder::sigmoid_experts(keys, Some(SIGMOID))?,
        deepseek32::indexer(keys)?,
        deepseek4::streams_and_clamp(keys)?,
        own,
    ]))
}

pub(super) fn place(wanted: &Wanted) -> Option<Place> {
    if wanted.module == "self_attn.forget_gate.A_log" {
        return Some(qwen3next::log_rates(wanted));
    }
    let own = names::renamed(wanted, &RENAMED).or_else(|| deepseek4::connections(wanted));
    own.or_else(|| deepseek32::place(wanted))
}
