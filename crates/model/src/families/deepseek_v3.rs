//! DeepSeek V3, and Kimi K2, which has its architecture.

use serde::Deserialize;
use serde_json::json;
use trackyard_kernels::{AttentionShape, Gating, Norm, Rope, Scores};

use super::decoder::{Config, Decoder};
use super::input::FamilyInput;
use super::layer::{FeedForward, Layer};
use crate::config::{check_divides, check_size, positive};
use crate::{AttentionSpec, LatentSpec, MatrixSpec, ModelSpec, NormSpec, Slice};

/// The epsilon of the latents' norms, whatever the config says of the other norms.
const LATENT_EPSILON: f32 = 1e-6;

/// The settings of the gate and the shared experts, which GLM has too.
#[derive(Deserialize)]
pub(super) struct Routing {
    #[serde(default)]
    first_k_dense_replace: usize,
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
        if layer.index < self.first_k_dense_replace {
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

#[derive(Deserialize)]
struct Latent {
    q_lora_rank: Option<usize>,
    kv_lora_rank: usize,
    qk_nope_head_dim: usize,
    qk_rope_head_dim: usize,
    v_head_dim: usize,
    #[serde(default)]
    rope_interleave: bool,
}

impl Latent {
    fn check(&self) -> Result<(), String> {
        check_size("q_lora_rank", self.q_lora_rank.unwrap_or(1), 1 << 16)?;
        check_size("kv_lora_rank", self.kv_lora_rank, 1 << 12)?;
        check_size("qk_nope_head_dim", self.qk_nope_head_dim, 1 << 12)?;
        check_size("qk_rope_head_dim", self.qk_rope_head_dim, 1 << 12)?;
        check_size("v_head_dim", self.v_head_dim, 1 << 12)
    }

    fn attention(&self, layer: &Layer) -> Result<AttentionSpec, String> {
        let &Config { hidden_size: width, num_attention_heads: heads, attention_bias, .. } =
            layer.config;
        let &Self {
            kv_lora_rank: rank,
            qk_nope_head_dim: nope_width,
            qk_rope_head_dim: rope_width,
            v_head_dim: value,
            ..
        } = self;
        let linear =
            |name: &str, shape, bias| layer.linear(&format!("self_attn.{name}"), shape, bias);
        let norm =
            |name, width| NormSpec { norm: Norm::new(LATENT_EPSILON), ..layer.norm(name, width) };
        let by_head = |parts: Vec<Slice>| MatrixSpec { is_by_head: true, ..layer.matrix(parts) };

        let query_rows = heads * (nope_width + rope_width);
        let queries = match self.q_lora_rank {
            Some(rank) => linear("q_b_proj", [query_rows, rank], false),
            None => linear("q_proj", [query_rows, width], false),
        };
        let query_bottleneck = self.q_lora_rank.map(|rank| {
            let matrix = layer.matrix([linear("q_a_proj", [rank, width], attention_bias)]);
            (matrix, norm("self_attn.q_a_layernorm", rank))
        });
        let kv_b = linear("kv_b_proj", [heads * (nope_width + value), rank], false);
        let latent = LatentSpec {
            norm: norm("self_attn.kv_a_layernorm", rank),
            query_bottleneck,
            nope_queries: layer.matrix(queries.of_each(heads, 0..nope_width)),
            rope_queries: layer.matrix(queries.of_each(heads, nope_width..nope_width + rope_width)),
            absorb: by_head(
                kv_b.of_each(heads, 0..nope_width).iter().map(Slice::transposed).collect(),
            ),
            expand: by_head(kv_b.of_each(heads, nope_width..nope_width + value)),
        };

        let scale = layer.decoder.rope.score_scale() / ((nope_width + rope_width) as f32).sqrt();
        let shape = AttentionShape::new(heads, 1, rank + rope_width, scale);
        let rope = layer.decoder.rope.rope(rope_width)?;
        Ok(AttentionSpec {
            rope: Some(Rope { first: rank, adjacent: self.rope_interleave, ..rope }),
            latent: Some(latent),
            ..AttentionSpec::new(
                AttentionShape { latent_width: Some(rank), ..shape },
                layer.matrix([linear(
                    "kv_a_proj_with_mqa",
                    [rank + rope_width, width],
                    attention_bias,
                )]),
                layer.matrix([linear("o_proj", [width, heads * value], attention_bias)]),
            )
        })
    }
}

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    let defaults = json!({
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096,
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": true,
        "moe_intermediate_size": 2048, "num_experts": 256, "num_experts_per_tok": 8,
        "n_shared_experts": 1, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4,
        "first_k_dense_replace": 3, "norm_topk_prob": true,
    });
    let decoder = Decoder::new(input, defaults)?;
    let (latent, routing): (Latent, _) = (decoder.options()?, Routing::read(&decoder)?);
    latent.check()?;
    decoder.spec(|layer| Ok((latent.attention(layer)?.into(), routing.feed_forward(layer)?)))
}
