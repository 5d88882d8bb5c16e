//! Qwen3, dense and MoE.

use serde::Deserialize;
use serde_json::json;

use super::decoder::Decoder;
use super::input::FamilyInput;
use super::layer::Layer;
use crate::ModelSpec;
use crate::config::check_size;

#[derive(Deserialize)]
struct Windows {
    #[serde(default)]
    use_sliding_window: bool,
    #[serde(default)]
    max_window_layers: usize,
}

/// The settings that say which layers have experts.
#[derive(Deserialize)]
pub(super) struct Sparsity {
    decoder_sparse_step: Option<usize>,
    #[serde(default)]
    mlp_only_layers: Vec<usize>,
}

impl Sparsity {
    pub fn includes(&self, layer: &Layer) -> Result<bool, String> {
        let step = self.decoder_sparse_step.unwrap_or(1);
        check_size("decoder_sparse_step", step, usize::MAX)?;
        let is_due = layer.config.num_experts > 0 && (layer.index + 1).is_multiple_of(step);
        Ok(is_due && !self.mlp_only_layers.contains(&layer.index))
    }
}

pub(super) fn dense(input: FamilyInput) -> Result<ModelSpec, String> {
    let defaults = json!({
        "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
        "head_dim": 128, "max_position_embeddings": 32768, "sliding_window": 4096,
        "max_window_layers": 28,
    });
    let decoder = Decoder::new(input, defaults)?;
    let Windows { use_sliding_window, max_window_layers } = decoder.options()?;
    let sliding = decoder.layer_types("sliding_attention", |index| index >= max_window_layers)?;
    decoder.spec(|layer| {
        let attention = layer.attention(use_sliding_window && sliding[layer.index])?;
        Ok((layer.with_head_norms(attention).into(), layer.dense()?))
    })
}

pub(super) fn sparse(input: FamilyInput) -> Result<ModelSpec, String> {
    let defaults = json!({
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 24, "num_key_value_heads": 4, "max_position_embeddings": 32768,
        "sliding_window": 4096, "moe_intermediate_size": 768, "num_experts": 128,
        "num_experts_per_tok": 8,
    });
    let decoder = Decoder::new(input, defaults)?;
    let (windows, sparsity): (Windows, Sparsity) = (decoder.options()?, decoder.options()?);
    decoder.spec(|layer| {
        let attention = layer.with_head_norms(layer.attention(windows.use_sliding_window)?);
        let feed_forward =
            if sparsity.includes(layer)? { layer.experts()?.into() } else { layer.dense()? };
        Ok((attention.into(), feed_forward))
    })
}
