//! The pre-norm decoder that the hub's families are variations of.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::layer::{FeedForward, Layer};
use super::quantization::quantization;
use super::rope::RopeConfig;
use super::{Source, check_size, parse};
use crate::storage::Quantization;
use crate::{BlockSpec, BodySpec, LayerId, MatrixSpec, ModelSpec, NormSpec, PartSpec, Slice};

const MAX_CONTEXT_TOKENS: usize = 1 << 24;

#[derive(Deserialize)]
pub(super) struct Config {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    vocab_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    pub sliding_window: Option<usize>,
    #[serde(default)]
    pub num_experts: usize,
    #[serde(default)]
    pub num_experts_per_tok: usize,
    pub moe_intermediate_size: Option<usize>,
    #[serde(default)]
    pub norm_topk_prob: bool,
}

pub(super) struct Decoder<'a> {
    pub source: Source<'a>,
    /// The config over its defaults, without what is null.
    settings: Value,
    pub config: Config,
    pub rope: RopeConfig,
    pub quantization: Quantization,
    /// Whether stored norm weights count from one instead of zero.
    pub has_centred_norms: bool,
}

/// Refuses a setting that is there and is none of `allowed`.
pub(super) fn only(settings: &Value, name: &str, allowed: &[Value]) -> Result<(), String> {
    match &settings[name] {
        value if value.is_null() || allowed.contains(value) => Ok(()),
        value => Err(format!("{name} is {value}, which is not supported")),
    }
}

impl<'a> Decoder<'a> {
    /// `defaults` are those of transformers for this family, as far as they are not Llama's.
    pub fn new(source: Source<'a>, defaults: Value) -> Result<Self, String> {
        let llama = json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
            "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6, "rope_theta": 10000,
        });
        let layers = [&llama, &defaults, source.config].into_iter().filter_map(Value::as_object);
        let mut settings = serde_json::Map::new();
        // A null turns a default off, but for that of the positions.
        for (name, value) in
            layers.flatten().filter(|(name, value)| !value.is_null() || *name != "rope_parameters")
        {
            let is_count = ["num_local_experts", "n_routed_experts"].contains(&name.as_str());
            settings
                .insert(if is_count { "num_experts".into() } else { name.clone() }, value.clone());
        }
        settings.retain(|_, value| !value.is_null());
        let settings = Value::from(settings);

        let config: Config = parse(&settings)?;
        check_size("hidden_size", config.hidden_size, 1 << 16)?;
        check_size("vocab_size", config.vocab_size, 1 << 22)?;
        check_size("num_hidden_layers", config.num_hidden_layers, 1 << 9)?;
        check_size("num_attention_heads", config.num_attention_heads, 1 << 10)?;
        check_size("max_position_embeddings", config.max_position_embeddings, MAX_CONTEXT_TOKENS)?;
        only(&settings, "hidden_act", &[json!("silu"), json!("swish")])?;
        only(&settings, "is_causal", &[json!(true)])?;
        only(&settings, "per_layer_config", &[json!({})])?;
        only(&settings, "dual_chunk_attention_config", &[])?;
        let rope = RopeConfig::read(&settings)?;
        let turns_part = rope.partial_rotary_factor.is_some_and(|share| share != 1.0);
        if turns_part && defaults["partial_rotary_factor"].is_null() {
            return Err("partial_rotary_factor is not supported in this family".into());
        }
        let quantization = quantization(&settings["quantization_config"])
            .map_err(|cause| format!("quantization_config: {cause}"))?;
        if quantization == Quantization::Mxfp4 && settings["model_type"] != "gpt_oss" {
            return Err("quantization_config: mxfp4 is supported only for gpt_oss".into());
        }
        Ok(Self { source, settings, config, rope, quantization, has_centred_norms: false })
    }

    /// The settings that only some families have.
    pub fn options<T: DeserializeOwned>(&self) -> Result<T, String> {
        parse(&self.settings)
    }

    /// Refuses a setting that is there and is none of `allowed`.
    pub fn only(&self, name: &str, allowed: &[Value]) -> Result<(), String> {
        only(&self.settings, name, allowed)
    }

    /// For each layer, whether it is of the `other` type instead of having full attention.
    pub fn layer_types(
        &self,
        other: &str,
        by_default: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>, String> {
        let (count, types) = (self.config.num_hidden_layers, &self.settings["layer_types"]);
        if types.is_null() {
            return Ok((0..count).map(by_default).collect());
        }
        let types = types.as_array().filter(|types| types.len() == count);
        let types = types.ok_or_else(|| format!("layer_types must be a list of {count}"))?;
        match types.iter().find(|kind| *kind != other && *kind != "full_attention") {
            Some(kind) => Err(format!("layer_types has {kind}, which is not supported")),
            None => Ok(types.iter().map(|kind| kind == other).collect()),
        }
    }

    pub fn norm(&self, name: &str, width: usize) -> NormSpec {
        let weight = Slice::whole(format!("{name}.weight"), &[width]);
        NormSpec {
            offset: self.has_centred_norms.into(),
            ..NormSpec::new(weight, self.config.rms_norm_eps)
        }
    }

    /// `halves` makes a layer's two halves.
    pub fn spec(
        &self,
        halves: impl Fn(&Layer) -> Result<(BodySpec, FeedForward), String>,
    ) -> Result<ModelSpec, String> {
        let Config { hidden_size: width, vocab_size, .. } = self.config;
        let is_nested = (self.source.has)("model.language_model.embed_tokens.weight");
        let root = if is_nested { "model.language_model" } else { self.source.root };
        let (mut parts, mut experts) = (Vec::new(), BTreeMap::new());
        for index in 0..self.config.num_hidden_layers {
            let layer = Layer::new(self, index, format!("{root}.layers.{index}"));
            let (mixer, feed_forward) = halves(&layer)?;
            let feed_forward = match feed_forward {
                FeedForward::Dense(mlp) => BodySpec::Dense(mlp),
                FeedForward::Sparse(spec) => {
                    let id = LayerId { track: 0, layer: index };
                    experts.insert(id, *spec);
                    BodySpec::Experts(id)
                }
            };
            parts.push(PartSpec::new(layer.norm("input_layernorm", width), mixer));
            parts.push(PartSpec::new(layer.norm("post_attention_layernorm", width), feed_forward));
        }
        let vocabulary = |name: String| {
            MatrixSpec::new(
                Slice::whole(name, &[vocab_size, width]),
                self.source.formats.vocabulary,
            )
        };
        let stretched = self.rope.stretched_context().min(MAX_CONTEXT_TOKENS);
        Ok(ModelSpec {
            vocab_size,
            width,
            context_tokens: self.config.max_position_embeddings.max(stretched),
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
            embedding: vocabulary(format!("{root}.embed_tokens.weight")),
            blocks: vec![BlockSpec::single(parts)],
            splits_by_heads: true,
            experts,
            final_norm: self.norm(&format!("{root}.norm"), width),
            output: (!self.config.tie_word_embeddings).then(|| vocabulary("lm_head.weight".into())),
            encoder: None,
            weights: Default::default(),
            quantization: self.quantization,
        })
    }
}
