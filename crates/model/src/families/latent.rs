//! Multi-head latent attention as DeepSeek V3 has it, which later families build on.

use serde::Deserialize;
use trackyard_kernels::{AttentionShape, Norm, Rope};

use super::decoder::{Config, Decoder};
use super::layer::Layer;
use crate::config::check_size;
use crate::{AttentionSpec, LatentSpec, MatrixSpec, NormSpec, Slice};

/// The epsilon of the latents' norms in most families, whatever the config says of the other norms.
const LATENT_EPSILON: f32 = 1e-6;

#[derive(Deserialize)]
pub(super) struct Latent {
    pub q_lora_rank: Option<usize>,
    kv_lora_rank: usize,
    qk_nope_head_dim: usize,
    pub qk_rope_head_dim: usize,
    v_head_dim: usize,
    #[serde(default)]
    rope_interleave: bool,
    #[serde(skip)]
    pub epsilon: Option<f32>,
}

impl Latent {
    pub fn read(decoder: &Decoder) -> Result<Self, String> {
        let latent: Self = decoder.options()?;
        check_size("q_lora_rank", latent.q_lora_rank.unwrap_or(1), 1 << 16)?;
        check_size("kv_lora_rank", latent.kv_lora_rank, 1 << 12)?;
        check_size("qk_nope_head_dim", latent.qk_nope_head_dim, 1 << 12)?;
        check_size("qk_rope_head_dim", latent.qk_rope_head_dim.max(1), 1 << 12)?;
        check_size("v_head_dim", latent.v_head_dim, 1 << 12).map(|()| latent)
    }

    pub fn attention(&self, layer: &Layer) -> Result<AttentionSpec, String> {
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
        let own_norm = Norm::new(self.epsilon.unwrap_or(LATENT_EPSILON));
        let norm = |name, width| NormSpec { norm: own_norm, ..layer.norm(name, width) };
        let by_head = |parts: Vec<Slice>| MatrixSpec { is_by_head: true, ..layer.matrix(parts) };

        let query_width = nope_width + rope_width;
        let queries = match self.q_lora_rank {
            Some(rank) => linear("q_b_proj", [heads * query_width, rank], false),
            None => linear("q_proj", [heads * query_width, width], false),
        };
        let query_bottleneck = self.q_lora_rank.map(|rank| {
            let matrix = layer.matrix([linear("q_a_proj", [rank, width], attention_bias)]);
            (matrix, norm("self_attn.q_a_layernorm", rank))
        });
        let kv_b = linear("kv_b_proj", [heads * (nope_width + value), rank], false);
        let keys = kv_b.of_each(heads, 0..nope_width);
        let has_rope = rope_width > 0;
        let latent = LatentSpec {
            norm: norm("self_attn.kv_a_layernorm", rank),
            query_bottleneck,
            value_queries: layer.matrix(queries.of_each(heads, 0..nope_width)),
            rope_queries: has_rope
                .then(|| layer.matrix(queries.of_each(heads, nope_width..query_width))),
            absorb: Some(by_head(keys.iter().map(Slice::transposed).collect())),
            expand: by_head(kv_b.of_each(heads, nope_width..nope_width + value)),
        };

        let scale = layer.decoder.rope.score_scale() / (query_width as f32).sqrt();
        let shape = AttentionShape::new(heads, 1, rank + rope_width, scale);
        let rope = has_rope.then(|| layer.decoder.rope.rope(rope_width)).transpose()?;
        let kv_a = linear("kv_a_proj_with_mqa", [rank + rope_width, width], attention_bias);
        Ok(AttentionSpec {
            rope: rope.map(|rope| Rope { first: rank, adjacent: self.rope_interleave, ..rope }),
            latent: Some(latent),
            ..AttentionSpec::new(
                AttentionShape { latent_width: Some(rank), ..shape },
                layer.matrix([kv_a]),
                layer.matrix([linear("o_proj", [width, heads * value], attention_bias)]),
            )
        })
    }
}
