//! `gemma4`, which lists the sizes of each layer, and has proportional RoPE as a tensor of factors.

use serde_json::{Map, Value, json};

use super::keys::Keys;
use super::place::{Place, Wanted};
use super::{decoder, names, rope};
use crate::config::merged;

const LOGIT_CAP: &str = "final_logit_softcapping";
const RENAMED: [(&str, &str); 13] = [
    ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    ("model.per_layer_model_projection", "per_layer_model_proj"),
    ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("router.proj", "ffn_gate_inp"),
    ("layer_scalar", "layer_output_scale"),
];

fn attention(keys: &Keys, first_sharing: usize) -> Result<Value, String> {
    let pattern = "attention.sliding_window_pattern";
    let is_sliding = keys.layer_flags(pattern)?.filter(|flags| flags.last() == Some(&false));
    let is_sliding =
        is_sliding.ok_or_else(|| keys.refusal(pattern, "but must end with full attention"))?;
    let (full, sliding) = (decoder::head_width(keys)?, keys.size("attention.key_length_swa")?);
    keys.only("attention.value_length_swa", &[sliding as f64])?;
    keys.only("rope.dimension_count_swa", &[sliding as f64])?;
    keys.only("rope.dimension_count", &[full as f64])?;
    let kv_heads = keys.layer_counts("attention.head_count_kv")?;
    let heads = keys.layers()?.map(|layer| {
        let width = if is_sliding[layer] { sliding } else { full };
        (layer.to_string(), json!({"head_dim": width, "num_key_value_heads": kv_heads[layer]}))
    });
    let lacks = |layer: usize, name| keys.tensor(&format!("blk.{layer}.{name}.weight")).is_none();
    Ok(json!({
        "per_layer_config": heads.collect::<Map<_, _>>(),
        "attention_k_eq_v": (0..first_sharing).any(|it| lacks(it, "attn_v") && lacks(it, "attn_qkv")),
        "sliding_window": keys.size("attention.sliding_window")?,
        "layer_types": decoder::layer_types(keys, "sliding_attention", Some(is_sliding), 1)?,
        "rope_parameters": {
            "full_attention": rope::proportional(keys, full)?,
            "sliding_attention": {"rope_theta": keys.optional_number("rope.freq_base_swa")?.unwrap_or(1e4)},
        },
    }))
}

pub(super) fn config(keys: &Keys) -> Result<Value, String> {
    let stack = decoder::stack(keys, "gemma4_text", &[LOGIT_CAP])?;
    let shared = keys.count("attention.shared_kv_layers")?.unwrap_or(0);
    let inner = keys.layer_counts("feed_forward_length")?;
    let table = keys.tensor("per_layer_token_embd.weight").and_then(|it| it.shape.first());
    let own = json!({
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": inner.last() != inner.first(),
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input")?.unwrap_or(0),
        "vocab_size_per_layer_input": table.unwrap_or(&1),
        LOGIT_CAP: keys.optional_number(LOGIT_CAP)?,
        "enable_moe_block": keys.some_layer_has("ffn_gate_inp.weight")?,
        "num_experts": keys.count("expert_count")?,
        "top_k_experts": keys.count("expert_used_count")?,
        "moe_intermediate_size": keys.count("expert_feed_forward_length")?,
    });
    Ok(merged([stack, attention(keys, inner.len().saturating_sub(shared))?, own]))
}

pub(super) fn place(wanted: &Wanted) -> Option<Place> {
    match wanted.module {
        "router.scale" => Some(wanted.named("ffn_gate_inp.scale")),
        "router.per_expert_scale" => Some(wanted.named("ffn_down_exps.scale")),
        _ => names::renamed(wanted, &RENAMED).or_else(|| names::place(wanted)),
    }
}
