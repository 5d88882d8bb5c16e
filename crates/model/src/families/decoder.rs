//! The pre-norm decoder that most hub families are variations of.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use trackyard_kernels::{AttentionShape, Rope};

use super::{Formats, check_divides, check_size, parse};
use crate::{
    AttentionSpec, BlockSpec, BodySpec, LayerId, MatrixSpec, ModelSpec, NormSpec, PartSpec,
    Retention, Slice, StateSpec,
};

/// Defaults are those of transformers.
#[derive(Deserialize)]
#[serde(default)]
pub(super) struct Decoder {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    vocab_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    tie_word_embeddings: bool,
    rope_theta: f32,
    rope_parameters: Option<RopeConfig>,
    rope_scaling: Option<RopeConfig>,
    hidden_act: String,
    attention_bias: bool,
    mlp_bias: bool,
    quantization_config: Option<Value>,
}

impl Default for Decoder {
    fn default() -> Self {
        Self {
            hidden_size: 4096,
            intermediate_size: 11008,
            vocab_size: 32000,
            num_hidden_layers: 32,
            num_attention_heads: 32,
            num_key_value_heads: None,
            head_dim: None,
            max_position_embeddings: 2048,
            rms_norm_eps: 1e-6,
            tie_word_embeddings: false,
            rope_theta: 10000.0,
            rope_parameters: None,
            rope_scaling: None,
            hidden_act: "silu".into(),
            attention_bias: false,
            mlp_bias: false,
            quantization_config: None,
        }
    }
}

#[derive(Deserialize)]
struct RopeConfig {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
}

impl Decoder {
    pub fn parse(config: &Value) -> Result<Self, String> {
        let decoder: Self = parse(config)?;
        check_size("hidden_size", decoder.hidden_size, 1 << 16)?;
        check_size("intermediate_size", decoder.intermediate_size, 1 << 20)?;
        check_size("vocab_size", decoder.vocab_size, 1 << 22)?;
        check_size("num_hidden_layers", decoder.num_hidden_layers, 1 << 9)?;
        check_size("num_attention_heads", decoder.num_attention_heads, 1 << 10)?;
        check_size("max_position_embeddings", decoder.max_position_embeddings, 1 << 24)?;
        let unsupported = [
            ("a hidden_act other than silu", !["silu", "swish"].contains(&&*decoder.hidden_act)),
            ("attention_bias", decoder.attention_bias),
            ("mlp_bias", decoder.mlp_bias),
            ("quantization_config", decoder.quantization_config.is_some()),
        ];
        match unsupported.iter().find(|(_, present)| *present) {
            Some((setting, _)) => Err(format!("{setting} is not supported")),
            None => Ok(decoder),
        }
    }

    fn rope(&self) -> Result<Rope, String> {
        let config = self.rope_scaling.as_ref().or(self.rope_parameters.as_ref());
        let kind = config.and_then(|config| config.rope_type.as_ref().or(config.r#type.as_ref()));
        if let Some(kind) = kind.filter(|kind| *kind != "default") {
            return Err(format!("rope_type {kind:?} is not supported"));
        }
        Ok(Rope {
            theta: config.and_then(|config| config.rope_theta).unwrap_or(self.rope_theta),
            adjacent: false,
        })
    }

    fn shape(&self) -> Result<AttentionShape, String> {
        let heads = self.num_attention_heads;
        let kv_heads = self.num_key_value_heads.unwrap_or(heads);
        check_divides(("num_key_value_heads", kv_heads), ("num_attention_heads", heads))?;
        let head_width = self.head_dim.unwrap_or(self.hidden_size / heads);
        check_size("head_dim", head_width, 1 << 12)?;
        if head_width % 2 == 1 {
            return Err(format!("head_dim must be even, but is {head_width}"));
        }
        Ok(AttentionShape { heads, kv_heads, head_width, scale: 1.0 / (head_width as f32).sqrt() })
    }

    /// `feed_forward` gets a layer, and the prefix of its tensor names.
    pub fn spec(
        &self,
        formats: Formats,
        mut feed_forward: impl FnMut(LayerId, &str) -> BodySpec,
    ) -> Result<ModelSpec, String> {
        let (width, shape, rope) = (self.hidden_size, self.shape()?, self.rope()?);
        let norm = |name: String| {
            NormSpec::new(Slice::whole(name + ".weight", &[width]), self.rms_norm_eps)
        };
        let layer = |layer: usize| {
            let prefix = format!("model.layers.{layer}");
            let projection = |name: &str, shape: [usize; 2]| {
                Slice::whole(format!("{prefix}.self_attn.{name}_proj.weight"), &shape)
            };
            let qkv =
                [("q", shape.query_width()), ("k", shape.kv_width()), ("v", shape.kv_width())];
            let parts = qkv.map(|(name, rows)| projection(name, [rows, width])).into();
            let output = projection("o", [width, shape.query_width()]);
            let attention = BodySpec::Attention(Box::new(AttentionSpec {
                shape,
                rope: Some(rope),
                query_norm: None,
                key_norm: None,
                state: StateSpec { row_width: 2 * shape.kv_width(), retention: Retention::Full },
                qkv: MatrixSpec { parts, format: formats.attention },
                output: MatrixSpec::new(output, formats.attention),
            }));
            let feed_forward = feed_forward(LayerId { track: 0, layer }, &prefix);
            [
                PartSpec::new(norm(format!("{prefix}.input_layernorm")), attention),
                PartSpec::new(norm(format!("{prefix}.post_attention_layernorm")), feed_forward),
            ]
        };
        let vocabulary = |name: &str| {
            MatrixSpec::new(Slice::whole(name, &[self.vocab_size, width]), formats.vocabulary)
        };
        Ok(ModelSpec {
            vocab_size: self.vocab_size,
            width,
            context_tokens: self.max_position_embeddings,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
            embedding: vocabulary("model.embed_tokens.weight"),
            blocks: vec![BlockSpec::single((0..self.num_hidden_layers).flat_map(layer).collect())],
            splits_by_heads: true,
            experts: BTreeMap::new(),
            final_norm: norm("model.norm".into()),
            output: (!self.tie_word_embeddings).then(|| vocabulary("lm_head.weight")),
        })
    }
}
