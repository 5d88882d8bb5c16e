//! `qwen4exp`, which has `qwen35`'s layers, and keeps its n-grams' hash in the metadata.

use serde_json::{Value, json};

use super::keys::Keys;
use super::place::{Place, Wanted};
use super::{names, qwen3, qwen3next, qwen35};
use crate::config::merged;

const TABLE: &str = "per_layer_token_embd.weight";
const RATIOS: &str = "attention.compress_ratios";
/// The converter writes zeros where transformers has renamed the layers' types.
const USUAL_RATIO: usize = 4;
const RENAMED: [(&str, &str); 3] =
    [("ple.key_proj", "ple_key"), ("ple.value_proj", "ple_value"), ("ple.conv1d", "ple_conv1d")];
const NORMS: [(&str, &str); 5] = [
    ("ple.norm_key", "ple_norm_key"),
    ("ple.norm_query", "ple_norm_query"),
    ("ple.norm_conv", "ple_norm_conv"),
    ("self_attn.indexer.q_layernorm", "indexer.q_norm"),
    ("self_attn.indexer.k_layernorm", "indexer.k_norm"),
];
const CONNECTIONS: [(&str, &str); 4] = [
    ("attn_hyper_connection", "hc_attn"),
    ("mlp_hyper_connection", "hc_ffn"),
    ("model.hyper_connection_mixer", "output_hc"),
    ("hyper_connection_mixer", "nextn.hc_head"),
];

fn ngrams(keys: &Keys) -> Result<Value, String> {
    let layer = match keys.numbers("ple.layers")?[..] {
        [] => return Ok(json!({})),
        [layer] => layer.saturating_add(1),
        _ => return Err(keys.refusal("ple.layers", "but a file has only one table")),
    };
    let head_rows = keys.numbers("ple.head_vocab_sizes")?;
    let offsets = head_rows
        .iter()
        .scan(0_u64, |end, rows| Some(std::mem::replace(end, end.saturating_add(*rows))));
    if !offsets.eq(keys.numbers("ple.head_offsets")?) {
        return Err(keys.refusal("ple.head_offsets", "but the heads must follow each other"));
    }
    let rows = keys.tensor(TABLE).and_then(|it| it.shape.first());
    Ok(json!({
        "ple_layer_ids": [layer],
        "ple_embed_dim": head_rows.len() * keys.size("embedding_length_per_layer_input")?,
        "ple_conv_kernel_size": keys.size("ple.conv_kernel")?,
        "ngram_size": keys.size("ple.ngram_size")?,
        "heads_per_ngram": keys.size("ple.heads_per_ngram")?,
        "eos_token_id": keys.count("ple.eos_token_id")?,
        "ngram_multipliers": keys.numbers("ple.layer_multipliers")?,
        "ngram_head_rows": head_rows,
        "make_ngram_vocab_size_divisible_by": rows.ok_or(format!("it has no tensor {TABLE}"))?,
    }))
}

pub(super) fn config(keys: &Keys) -> Result<Value, String> {
    let hybrid = qwen3next::hybrid(keys, "qwen4_exp_text")?;
    let ratios = keys.layer_counts(RATIOS)?.into_iter().enumerate();
    let ratios = ratios.filter(|(layer, _)| hybrid["layer_types"][layer] == "full_attention");
    let ratios: Vec<_> =
        ratios.map(|(_, ratio)| if ratio == 0 { USUAL_RATIO } else { ratio }).collect();
    let ratio = ratios.first().filter(|&first| ratios.iter().all(|it| it == first));
    let own = json!({
        "output_gate_type": "sigmoid",
        "hc_count": keys.size("hyper_connection.count")?,
        "hc_lowrank": keys.size("hyper_connection.low_rank")?,
        "indexer_n_heads": keys.size("attention.indexer.head_count")?,
        "indexer_head_dim": keys.size("attention.indexer.key_length")?,
        "indexer_budget": keys.size("attention.indexer.top_k")?,
        "indexer_compress_ratio":
            ratio.ok_or_else(|| keys.refusal(RATIOS, "but all attention must have one ratio"))?,
    });
    Ok(merged([hybrid, qwen3::experts(keys)?, own, ngrams(keys)?]))
}

fn connections(wanted: &Wanted) -> Option<Place> {
    let (module, name) = wanted.module.rsplit_once('.')?;
    let (_, start) = CONNECTIONS.iter().find(|(own, _)| *own == module)?;
    let renamed = |end: &str| wanted.renamed(&format!("{start}_{end}"));
    let (both, rank) = (format!("{start}_down_inject"), wanted.size("hc_lowrank"));
    let rows = rank + wanted.size("hc_count");
    match name {
        "hc_norm" => Some(qwen3next::less_one(renamed("norm"))),
        "input_mix_weight_up" => Some(renamed("up")),
        "input_mix_weight_down" => Some(wanted.or_stacked(renamed("down"), &both, 0, rows)),
        "block_inject_weight" => Some(wanted.or_stacked(renamed("inject"), &both, rank, rows)),
        _ => None,
    }
}

/// The converter splits the indexer's projection into its queries and its key.
fn indexer_projection(wanted: &Wanted) -> Place {
    let (width, key) = (wanted.size("hidden_size"), wanted.size("indexer_head_dim"));
    let queries = wanted.size("indexer_n_heads") * key;
    if wanted.first_row() < queries {
        return wanted.reshaped("indexer.q_proj", &[queries, width]);
    }
    wanted.reshaped("indexer.k_proj", &[key, width]).with_rows(move |row| row - queries)
}

pub(super) fn place(wanted: &Wanted) -> Option<Place> {
    match wanted.module {
        "ple.ple_embedding.ngram_embedding" => {
            Some(Place { tensor: TABLE.into(), ..wanted.named(TABLE) })
        }
        "self_attn.indexer.index_qk_proj" => Some(indexer_projection(wanted)),
        _ => names::renamed(wanted, &NORMS)
            .map(qwen3next::less_one)
            .or_else(|| names::renamed(wanted, &RENAMED))
            .or_else(|| connections(wanted))
            .or_else(|| qwen35::place(wanted)),
    }
}
