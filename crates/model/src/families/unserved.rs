//! The sizes of two families that can be planned for, though not served.

use serde::Deserialize;
use serde_json::Value;
use trackyard_kernels::WeightFormat;
use trackyard_placement::{LayerOutline, Outline};

use super::{Formats, check_size, parse};
use crate::outline::{KV_BYTES, row_bytes};

/// Sizes are narrow, so that no product of them overflows.
#[derive(Deserialize)]
struct Config {
    hidden_size: u16,
    intermediate_size: u16,
    moe_intermediate_size: u16,
    vocab_size: u32,
    num_hidden_layers: u8,
    num_attention_heads: u8,
    num_experts_per_tok: u16,
    #[serde(alias = "n_routed_experts", alias = "num_local_experts")]
    num_experts: u16,
    #[serde(default)]
    n_shared_experts: u8,
    #[serde(default)]
    first_k_dense_replace: u8,
    #[serde(default)]
    tie_word_embeddings: bool,
}

#[derive(Deserialize)]
struct Grouped {
    num_key_value_heads: u8,
    head_dim: u16,
}

#[derive(Deserialize)]
struct Latent {
    q_lora_rank: u16,
    kv_lora_rank: u16,
    qk_nope_head_dim: u16,
    qk_rope_head_dim: u16,
    v_head_dim: u16,
}

/// Of one layer: its weights, the values that it caches, and its operations for each position.
fn attention(config: &Value, width: u64, heads: u64) -> Result<[u64; 3], String> {
    if config["model_type"] == "qwen3_moe" {
        let Grouped { num_key_value_heads, head_dim } = parse(config)?;
        let [queries, keys] = [heads, num_key_value_heads.into()].map(|n| n * u64::from(head_dim));
        return Ok([2 * width * (queries + keys), 2 * keys, 4 * queries]);
    }
    let Latent { q_lora_rank, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim } =
        parse(config)?;
    let [q_rank, kv_rank, plain, turned, value] =
        [q_lora_rank, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim].map(u64::from);
    let queries = q_rank * (width + heads * (plain + turned));
    let latents = width * (kv_rank + turned) + kv_rank * heads * (plain + value);
    Ok([
        queries + latents + heads * value * width,
        kv_rank + turned,
        2 * heads * (2 * kv_rank + turned),
    ])
}

fn sizes(json: &Value, formats: Formats, tracks: usize) -> Result<Outline, String> {
    let config: Config = parse(json)?;
    let (width, inner) =
        (usize::from(config.hidden_size), usize::from(config.moe_intermediate_size));
    let (experts, top_k) =
        (usize::from(config.num_experts), usize::from(config.num_experts_per_tok));
    check_size("hidden_size", width, usize::MAX)?;
    check_size("moe_intermediate_size", inner, usize::MAX)?;
    check_size("num_experts", experts, 1 << 11)?;
    check_size("num_experts_per_tok", top_k, experts)?;
    let layers = u64::from(config.num_hidden_layers);
    let dense_layers = u64::from(config.first_k_dense_replace).min(layers);
    let sparse_layers = layers - dense_layers;

    let bytes =
        |format: WeightFormat, weights: u64| weights * format.matrix_bytes(32, 32) as u64 / 1024;
    let shard_weights = 3 * (width * inner) as u64;
    let [attention, cached, operations] =
        attention(json, width as u64, config.num_attention_heads.into())?;
    let dense = dense_layers * 3 * width as u64 * u64::from(config.intermediate_size)
        + sparse_layers * u64::from(config.n_shared_experts) * shard_weights;
    let gates = sparse_layers * (width * experts) as u64;
    let logit_weights = u64::from(config.vocab_size) * width as u64;
    let vocabulary_bytes = bytes(formats.vocabulary, logit_weights);
    let track_read_bytes = bytes(formats.attention, layers * attention)
        + bytes(formats.feed_forward, dense)
        + bytes(formats.gate, gates)
        + vocabulary_bytes;
    let layer = LayerOutline {
        experts,
        top_k,
        shard_bytes: bytes(formats.feed_forward, shard_weights),
        shard_weights,
        row_bytes: row_bytes(formats.feed_forward.encoding(), width),
    };
    if tracks > 1 {
        return Err("--tracks cannot be planned for this family".into());
    }
    Ok(Outline {
        track_bytes: track_read_bytes
            + if config.tie_word_embeddings { 0 } else { vocabulary_bytes },
        track_read_bytes,
        track_weights: layers * attention + dense + gates,
        logit_weights,
        kv_bytes_per_token: layers * cached * KV_BYTES,
        attention_operations: layers * operations,
        syncs: 0,
        state_bytes: 0,
        expert_tracks: 1,
        layers: vec![layer; sparse_layers as usize],
    })
}

/// `None` for any other family.
pub(crate) fn outline(
    config: &Value,
    weights: WeightFormat,
    tracks: usize,
) -> Option<Result<Outline, String>> {
    let is_known = ["qwen3_moe", "deepseek_v3"].iter().any(|name| config["model_type"] == *name);
    is_known.then(|| sizes(config, Formats::new(weights), tracks))
}
