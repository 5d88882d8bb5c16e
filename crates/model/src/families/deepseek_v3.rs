//! DeepSeek V3, and Kimi K2, which has its architecture.

use serde::Deserialize;
use serde_json::{Value, json};
use trackyard_kernels::{Gating, Scores};

use super::decoder::Decoder;
use super::input::FamilyInput;
use super::latent::Latent;
use super::layer::{FeedForward, Layer};
use crate::ModelSpec;
use crate::config::{check_divides, check_size, merged, positive};

/// The settings of the gate and the shared experts, which GLM has too.
#[derive(Deserialize)]
pub(super) struct Routing {
    #[serde(default)]
    first_k_dense_replace: usize,
    mlp_layer_types: Option<Vec<String>>,
    #[serde(default)]
    n_shared_experts: u8,
    routed_scaling_factor: f32,
    n_group: Option<usize>,
    topk_group: Option<usize>,
}

impl Routing {
    pub fn read(decoder: &Decoder) -> Result<Self, String> {
        decoder.only("scoring_func", &[json!("sigmoid")])?;
        decoder.only("topk_method", &[json!("noaux_tc")])?;
        decoder.only("moe_layer_freq", &[json!(1)])?;
        decoder.options()
    }

    pub fn feed_forward(&self, layer: &Layer) -> Result<FeedForward, String> {
        let is_dense = match self.mlp_layer_types.as_ref().map(|kinds| kinds.get(layer.index)) {
            _ if layer.is_for_prediction() => false,
            None => layer.index < self.first_k_dense_replace,
            Some(Some(kind)) if kind == "dense" || kind == "sparse" => kind == "dense",
            Some(_) => {
                return Err(format!(
                    "mlp_layer_types has no supported entry for layer {}",
                    layer.index
                ));
            }
        };
        if is_dense {
            return layer.dense();
        }
        let (mut spec, count) = (layer.experts()?, layer.config.num_experts);
        let (groups, kept_groups) = (self.n_group.unwrap_or(1), self.topk_group.unwrap_or(1));
        check_size("n_group", groups, Gating::MAX_GROUPS)?;
        check_divides("n_group", groups, "n_routed_experts", count)?;
        check_size("topk_group", kept_groups, groups)?;
        check_size("num_experts_per_tok", spec.gating.top_k, count / groups * kept_groups)?;
        let scale = positive("routed_scaling_factor", self.routed_scaling_factor)?;
        spec.gating = Gating { scores: Scores::Sigmoid, scale, groups, kept_groups, ..spec.gating };
        spec.choice_bias = Some(layer.tensor("mlp.gate.e_score_correction_bias", &[count]));
        let shared_size = usize::from(self.n_shared_experts) * layer.expert_size();
        spec.shared = layer.shared("mlp.shared_experts", shared_size)?;
        Ok(spec.into())
    }
}

pub(super) fn defaults() -> Value {
    json!({
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096,
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": true,
        "moe_intermediate_size": 2048, "num_experts": 256, "num_experts_per_tok": 8,
        "n_shared_experts": 1, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4,
        "first_k_dense_replace": 3, "norm_topk_prob": true,
    })
}

/// Builds a model of a family that differs only in its defaults.
pub(super) fn with_defaults(input: FamilyInput, own: Value) -> Result<ModelSpec, String> {
    let decoder = Decoder::new(input, merged([defaults(), own]))?;
    let (latent, routing) = (Latent::read(&decoder)?, Routing::read(&decoder)?);
    decoder.spec_with_prediction(|layer| {
        Ok((latent.attention(layer)?.into(), routing.feed_forward(layer)?))
    })
}

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    with_defaults(input, json!({}))
}
