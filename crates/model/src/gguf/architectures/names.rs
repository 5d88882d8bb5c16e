//! The tensors that most architectures share, and the converter's ways of stacking and fusing them.

use super::place::{Place, Wanted};

/// The modules that the converter only renames.
const RENAMED: [(&str, &str); 25] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("block_sparse_moe.gate", "ffn_gate_inp"),
    ("block_sparse_moe.e_score_correction_bias", "exp_probs_b"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
    ("enorm", "nextn.enorm"),
    ("hnorm", "nextn.hnorm"),
    ("eh_proj", "nextn.eh_proj"),
    ("shared_head.norm", "nextn.shared_head_norm"),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Projection {
    Gate,
    Up,
    Down,
}

pub(super) fn renamed(wanted: &Wanted, table: &[(&str, &str)]) -> Option<Place> {
    table.iter().find(|(module, _)| *module == wanted.module).map(|(_, stem)| wanted.renamed(stem))
}

pub(super) fn place(wanted: &Wanted) -> Option<Place> {
    match wanted.module {
        "post_attention_layernorm" if wanted.has("post_attention_norm") => {
            Some(wanted.renamed("post_attention_norm"))
        }
        "post_attention_layernorm" => Some(wanted.renamed("ffn_norm")),
        _ => separate_expert(wanted)
            .or_else(|| attention_input(wanted, 1))
            .or_else(|| renamed(wanted, &RENAMED)),
    }
}

/// Finds queries, keys or values, which `--fuse-qkv` stacks in that order. The query projection has
/// `query_parts` outputs for each column of a head.
pub(super) fn attention_input(wanted: &Wanted, query_parts: usize) -> Option<Place> {
    let (stem, kv_before) = match wanted.module {
        "self_attn.q_proj" => ("attn_q", None),
        "self_attn.k_proj" => ("attn_k", Some(0)),
        "self_attn.v_proj" => ("attn_v", Some(1)),
        _ => return None,
    };
    if !wanted.has("attn_qkv") {
        return Some(wanted.renamed(stem));
    }
    let queries = query_parts * wanted.size("num_attention_heads") * wanted.size("head_dim");
    let keys = wanted.size("num_key_value_heads") * wanted.size("head_dim");
    let first = kv_before.map_or(0, |count| queries + count * keys);
    let shape = [&[queries + 2 * keys], wanted.slice.shape.get(1..)?].concat();
    Some(wanted.reshaped("attn_qkv", &shape).with_outputs(move |output| first + output))
}

/// Finds an expert that has tensors of its own in the original.
fn separate_expert(wanted: &Wanted) -> Option<Place> {
    let (index, name) = wanted.module.split_once("experts.")?.1.split_once('.')?;
    let projection = match name {
        "gate_proj" | "w1" => Projection::Gate,
        "up_proj" | "w3" => Projection::Up,
        "down_proj" | "w2" => Projection::Down,
        _ => return None,
    };
    Some(expert(wanted, index.parse().ok()?, projection, wanted.slice.shape[..].try_into().ok()?))
}

/// Finds one projection of an expert, whose `shape` is its outputs and inputs. The place counts
/// rows from the projection's first.
pub(super) fn expert(
    wanted: &Wanted,
    index: usize,
    projection: Projection,
    shape: [usize; 2],
) -> Place {
    let (count, [outputs, inputs]) = (wanted.size("num_experts"), shape);
    let stem = ["ffn_gate", "ffn_up", "ffn_down"][projection as usize];
    // Mixtral's first files have a tensor for each expert.
    let own = format!("{stem}.{index}");
    if wanted.has(&own) {
        wanted.reshaped(&own, &shape)
    } else if projection != Projection::Down && wanted.has("ffn_gate_up_exps") {
        let first = (2 * index + projection as usize) * outputs;
        let both = wanted.reshaped("ffn_gate_up_exps", &[count, 2 * outputs, inputs]);
        both.with_rows(move |row| first + row)
    } else {
        let all = wanted.reshaped(&format!("{stem}_exps"), &[count, outputs, inputs]);
        all.with_rows(move |row| index * outputs + row)
    }
}
