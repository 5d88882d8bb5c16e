//! The indexer of DeepSeek Sparse Attention (DSA), which GLM has too.

use serde::Deserialize;
use serde_json::Value;

use super::decoder::Decoder;
use super::layer::Layer;
use crate::config::check_size;
use crate::{AttentionSpec, CompressorSpec, IndexerSpec, LayerNormSpec, MatrixSpec, SparseSpec};

const MODULE: &str = "self_attn.indexer";
const KEY_EPSILON: f32 = 1e-6;

#[derive(Deserialize)]
pub(super) struct Indexer {
    pub index_topk: usize,
    pub index_head_dim: usize,
    pub index_n_heads: usize,
    q_lora_rank: usize,
}

/// The settings that say which layers take an earlier layer's picks.
#[derive(Deserialize)]
struct Sharing {
    indexer_types: Option<Vec<String>>,
    index_topk_pattern: Option<Value>,
    index_topk_freq: Option<usize>,
    index_skip_topk_offset: Option<usize>,
}

/// Returns for each layer whether it has an indexer of its own.
pub(super) fn has_own(decoder: &Decoder) -> Result<Vec<bool>, String> {
    let (sharing, count): (Sharing, _) = (decoder.options()?, decoder.config.num_hidden_layers);
    let kinds: Vec<Value> = match (sharing.indexer_types, sharing.index_topk_pattern) {
        (Some(kinds), _) => kinds.into_iter().map(Value::from).collect(),
        (None, Some(Value::Array(kinds))) => kinds,
        (None, Some(Value::String(letters))) => {
            letters.chars().map(|it| it.to_string().into()).collect()
        }
        (None, Some(other)) => vec![other],
        (None, None) => {
            let period = sharing.index_topk_freq.unwrap_or(1).max(1);
            let offset = sharing.index_skip_topk_offset.unwrap_or(2);
            return Ok((1..=count)
                .map(|it| it.saturating_sub(offset).is_multiple_of(period))
                .collect());
        }
    };
    let is_own = |kind: &Value| match kind.as_str() {
        Some("full" | "F") => Some(true),
        Some("shared" | "S") => Some(false),
        _ => None,
    };
    let own: Option<Vec<_>> = kinds.iter().map(is_own).collect();
    own.filter(|own| own.len() >= count)
        .ok_or_else(|| format!("indexer_types must be a list of {count}, each full or shared"))
}

impl Indexer {
    pub fn read(decoder: &Decoder) -> Result<Self, String> {
        let indexer: Self = decoder.options()?;
        check_size("index_topk", indexer.index_topk, 1 << 16)?;
        check_size("index_head_dim", indexer.index_head_dim, 1 << 10)?;
        check_size("index_n_heads", indexer.index_n_heads, 1 << 10)?;
        check_size("q_lora_rank", indexer.q_lora_rank, 1 << 16).map(|()| indexer)
    }

    /// Returns an indexer with these keys, and with the projections in these modules.
    pub fn with_keys(
        &self,
        layer: &Layer,
        keys: CompressorSpec,
        queries: &str,
        head_weights: &str,
    ) -> IndexerSpec {
        let sizes = [self.index_n_heads * self.index_head_dim, self.q_lora_rank];
        let weights =
            layer.linear(head_weights, [self.index_n_heads, layer.config.hidden_size], false);
        IndexerSpec {
            keys,
            queries: layer.matrix([layer.linear(queries, sizes, false)]),
            query_norm: None,
            head_weights: Some(MatrixSpec::new(weights, layer.formats.gate)),
        }
    }

    /// Returns the compressor that gives each position its key, without RoPE.
    pub fn keys(&self, layer: &Layer) -> CompressorSpec {
        let width = self.index_head_dim;
        let input = layer.linear(&format!("{MODULE}.wk"), [width, layer.config.hidden_size], false);
        let weight_and_bias = ["weight", "bias"]
            .map(|kind| layer.tensor(&format!("{MODULE}.k_norm.{kind}"), &[width]));
        CompressorSpec {
            layer_norm: Some(LayerNormSpec { weight_and_bias, epsilon: KEY_EPSILON }),
            ..CompressorSpec::new(width, layer.matrix([input]))
        }
    }

    /// Makes attention sparse. The layer takes an earlier one's picks unless it `has_own`.
    pub fn apply(
        &self,
        layer: &Layer,
        attention: AttentionSpec,
        keys: CompressorSpec,
        has_own: bool,
    ) -> AttentionSpec {
        let ratio = keys.layout().ratio;
        let [queries, weights] = ["wq_b", "weights_proj"].map(|name| format!("{MODULE}.{name}"));
        let indexer = has_own.then(|| self.with_keys(layer, keys, &queries, &weights));
        if !has_own {
            layer.spare(MODULE);
        }
        let picks = Some(self.index_topk / ratio);
        AttentionSpec {
            sparse: Some(SparseSpec { ratio, summaries: None, picks, indexer }),
            ..attention
        }
    }
}
