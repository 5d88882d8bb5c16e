//! Apple's dense model, whose last layers read the keys and values of an earlier one.

use serde::Deserialize;

use super::input::FamilyInput;
use super::tamm;
use crate::config::check_size;
use crate::{AttentionSpec, BlockSpec, BodySpec, MatrixSpec, ModelSpec, NormSpec, PartSpec, Slice};

const NORM_EPSILON: f32 = 1e-5;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    vocab_size: usize,
    hidden_dim: usize,
    num_layers: usize,
    num_kv_reuse_layers: usize,
    num_heads: usize,
    num_kv_heads: Option<usize>,
    hidden_dim_scale_factor: f64,
    rope_theta: f32,
}

/// The defaults are those of tamm 0.2, which leaves them out of its JSON.
impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 153_600,
            hidden_dim: 2048,
            num_layers: 56,
            num_kv_reuse_layers: 21,
            num_heads: 16,
            num_kv_heads: Some(2),
            hidden_dim_scale_factor: 3.25,
            rope_theta: 500_000.0,
        }
    }
}

pub(super) fn spec(FamilyInput { config, formats, .. }: FamilyInput) -> Result<ModelSpec, String> {
    let config: Config = tamm::parse_options(config)?;
    let width = config.hidden_dim;
    let layers = config.num_layers;
    let reusing = config.num_kv_reuse_layers;
    let shape = tamm::shape("hidden_dim", width, config.num_heads, config.num_kv_heads)?;
    let rope = Some(tamm::rope(config.rope_theta, &shape)?);
    let inner = (width as f64 * config.hidden_dim_scale_factor).round_ties_even() as usize;
    check_size("hidden_dim × hidden_dim_scale_factor", inner, 1 << 20)?;
    check_size("num_layers", layers, 1 << 9)?;
    if reusing >= layers {
        return Err(format!("num_kv_reuse_layers ({reusing}) must be below num_layers ({layers})"));
    }

    let layer = |prefix: String, shares_cache: Option<usize>| {
        let tensor =
            |name: &str, shape: &[usize]| Slice::whole(format!("{prefix}.{name}.weight"), shape);
        let norm = |name: &str, width| NormSpec::new(tensor(name, &[width]), NORM_EPSILON);
        let head_norm =
            |name: &str| Some(norm(&format!("attention.{name}_norm"), shape.head_width));
        let square = |name: &str| MatrixSpec::new(tensor(name, &[width, width]), formats.attention);
        let (qkv, query_norm, key_norm) = if shares_cache.is_none() {
            let fused = tensor("attention.qkv_transform.fused_linear", &[shape.qkv_width(), width]);
            (
                MatrixSpec::new(fused, formats.attention),
                head_norm("qk_norm.query"),
                head_norm("qk_norm.key"),
            )
        } else {
            (square("attention.q_transform"), head_norm("q_norm.query"), None)
        };
        let plain = AttentionSpec::new(shape, qkv, square("attention.output_transform"));
        let attention = AttentionSpec {
            rope,
            query_norm,
            key_norm,
            norms_after_rope: true,
            shares_cache,
            ..plain
        };
        let linear = |name: &str, inputs, outputs| {
            tensor(&format!("feed_forward.{name}"), &[outputs, inputs])
        };
        let mlp = tamm::mlp(linear, width, inner, formats);
        [
            PartSpec::new(norm("attention.norm", width), BodySpec::Attention(Box::new(attention))),
            PartSpec::new(norm("feed_forward.norm", width), BodySpec::Dense(Box::new(mlp))),
        ]
    };
    let block = |prefix: &str, count: usize, shares_cache| {
        let layers = (0..count).map(|index| format!("{prefix}.layer_{index}"));
        BlockSpec::single(layers.flat_map(|prefix| layer(prefix, shares_cache)).collect())
    };
    let blocks = match layers - reusing {
        own if own == layers => vec![block("layers", own, None)],
        own => vec![
            block("layers.segment_0", own, None),
            block("layers.segment_1", reusing, Some(own - 1)),
        ],
    };
    tamm::model(config.vocab_size, width, NORM_EPSILON, blocks, formats)
}
