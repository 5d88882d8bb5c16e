//! The settings of the pre-norm decoder of which most families in transformers are variations.

use std::cell::RefCell;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use trackyard_kernels::Swiglu;

use super::input::FamilyInput;
use super::rope::RopeConfig;
use crate::config::{check_size, only, parse};
use crate::stored::{StoredFormats, mxfp4};
use crate::{NormSpec, Slice};

pub(super) const MAX_CONTEXT_TOKENS: usize = 1 << 24;
/// The names of a layer that attends to every position, or to those that an indexer picks.
const FULL_TYPES: [&str; 4] =
    ["full_attention", "indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"];

#[derive(Deserialize)]
pub(super) struct Config {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub vocab_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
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
    pub input: FamilyInput<'a>,
    /// The config merged over its defaults, without the settings that are null.
    settings: Value,
    pub config: Config,
    pub rope: RopeConfig,
    pub stored_formats: StoredFormats,
    /// Whether the experts are stored in MXFP4, and keep that format in memory.
    pub has_mxfp4_experts: bool,
    /// Whether norm weights are stored less one, so that zero means no scaling.
    pub has_zero_centered_norms: bool,
    /// The activation of every feed-forward and expert.
    pub swiglu: Swiglu,
    /// The starts of the names of tensors that a checkpoint may have without a use.
    pub spare_modules: RefCell<Vec<String>>,
}

impl<'a> Decoder<'a> {
    /// Reads the config. `defaults` are transformers' for this family, where they are not Llama's.
    pub fn new(input: FamilyInput<'a>, defaults: Value) -> Result<Self, String> {
        let llama = json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
            "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6, "rope_theta": 10000,
        });
        let layers = [&llama, &defaults, input.config].into_iter().filter_map(Value::as_object);
        let mut settings = serde_json::Map::new();
        // A null turns a default off, except for the default of `rope_parameters`.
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
        let has_partial_rope = rope.partial_rotary_factor.is_some_and(|share| share != 1.0);
        if has_partial_rope && defaults["partial_rotary_factor"].is_null() {
            return Err("partial_rotary_factor is not supported in this family".into());
        }
        let quantization = &settings["quantization_config"];
        let stored_formats = StoredFormats::declared_by(&settings)?;
        let has_mxfp4_experts = mxfp4::is_declared(quantization);
        if has_mxfp4_experts && settings["model_type"] != "gpt_oss" {
            return Err("quantization_config: mxfp4 is supported only for gpt_oss".into());
        }
        // modelopt keeps `expert_dtype` when it has turned those experts into NVFP4.
        let has_fp4_experts = quantization["quant_method"] == "fp8"
            && quantization["quant_algo"].is_null()
            && *quantization.get("expert_dtype").unwrap_or(&settings["expert_dtype"]) == "fp4";
        if has_fp4_experts && settings["model_type"] != "deepseek_v4" {
            return Err("expert_dtype: fp4 is supported only for deepseek_v4".into());
        }
        let has_mxfp4_experts = has_mxfp4_experts || has_fp4_experts;
        Ok(Self {
            input,
            settings,
            config,
            rope,
            stored_formats,
            has_mxfp4_experts,
            has_zero_centered_norms: false,
            swiglu: Swiglu::default(),
            spare_modules: RefCell::default(),
        })
    }

    /// Parses settings that only some families have.
    pub fn options<T: DeserializeOwned>(&self) -> Result<T, String> {
        parse(&self.settings)
    }

    /// Refuses a setting that is present and is none of `allowed`.
    pub fn only(&self, name: &str, allowed: &[Value]) -> Result<(), String> {
        only(&self.settings, name, allowed)
    }

    /// Returns for each layer whether it is of the `other` type, instead of having full attention.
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
        match types.iter().find(|kind| *kind != other && !FULL_TYPES.iter().any(|it| kind == it)) {
            Some(kind) => Err(format!("layer_types has {kind}, which is not supported")),
            None => Ok(types.iter().map(|kind| kind == other).collect()),
        }
    }

    /// Returns for each layer whether it is recurrent. By default, all are but every `interval`-th.
    pub fn recurrent_layers(&self, interval: usize) -> Result<Vec<bool>, String> {
        let all = self.layer_types("linear_attention", |at| !(at + 1).is_multiple_of(interval))?;
        if !all.contains(&false) {
            return Err("a model without a layer of full_attention is not supported".into());
        }
        Ok(all)
    }

    /// Returns the prefix of the names of the model's tensors.
    pub fn root(&self) -> &'static str {
        let is_nested = (self.input.has)("model.language_model.embed_tokens.weight");
        if is_nested { "model.language_model" } else { self.input.root }
    }

    /// Returns a norm that takes each of so many residual streams by itself.
    pub fn norm_of_streams(&self, name: &str, streams: usize) -> NormSpec {
        let width = self.config.hidden_size;
        NormSpec { width, ..self.norm(name, streams * width) }
    }

    pub fn norm(&self, name: &str, width: usize) -> NormSpec {
        let weight = Slice::whole(format!("{name}.weight"), &[width]);
        NormSpec {
            offset: self.has_zero_centered_norms.into(),
            ..NormSpec::new(weight, self.config.rms_norm_eps)
        }
    }
}
