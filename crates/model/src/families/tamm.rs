//! What the models of Apple's `tamm` library have in common.

use serde::de::DeserializeOwned;
use serde_json::Value;
use trackyard_kernels::{AttentionShape, Rope};

use super::input::Formats;
use crate::config::{check_divides, check_size, parse, positive};
use crate::{BlockSpec, MatrixSpec, MlpSpec, ModelSpec, NormSpec, Slice};

pub(super) const TYPE_KEY: &str = "__tamm_type__";
/// The context length that Apple's reports train to. A config names no limit.
const CONTEXT_TOKENS: usize = 65_536;
/// Settings that change training, loading or what tamm returns, but no logit.
const WITHOUT_EFFECT: [&str; 13] = [
    TYPE_KEY,
    "attention_dropout_p",
    "device",
    "dtype",
    "freeze_params",
    "hidden_dropout_p",
    "include_loss_layer",
    "output_attentions",
    "output_expert_assignments",
    "output_hidden_states",
    "pretrained",
    "pretrained_path",
    "sdpa_implementation",
];

/// Parses a config. `T` must deny unknown fields, so that an error names an option that we lack,
/// such as `adapters`.
pub(super) fn parse_options<T: DeserializeOwned>(config: &Value) -> Result<T, String> {
    let options = config.as_object().into_iter().flatten();
    let options = options.filter(|(name, _)| !WITHOUT_EFFECT.contains(&name.as_str()));
    parse(&options.map(|(name, value)| (name, value.clone())).collect())
}

/// Returns the shape of attention. `width_name` is the setting that gives its `width`.
pub(super) fn shape(
    width_name: &str,
    width: usize,
    heads: usize,
    kv_heads: Option<usize>,
) -> Result<AttentionShape, String> {
    let kv_heads = kv_heads.unwrap_or(heads);
    check_size(width_name, width, 1 << 16)?;
    check_divides("num_heads", heads, width_name, width)?;
    check_divides("num_kv_heads", kv_heads, "num_heads", heads)?;
    let head_width = width / heads;
    check_divides("a rotary pair", 2, "the width of a head", head_width)?;
    Ok(AttentionShape::new(heads, kv_heads, head_width, 1.0 / (head_width as f32).sqrt()))
}

pub(super) fn rope(theta: f32, shape: &AttentionShape) -> Result<Rope, String> {
    Ok(Rope { adjacent: true, ..Rope::new(positive("rope_theta", theta)?, shape.head_width) })
}

/// Returns a SwiGLU block. `linear` takes a name within it, and the numbers of inputs and outputs.
pub(super) fn mlp(
    linear: impl Fn(&str, usize, usize) -> Slice,
    width: usize,
    inner: usize,
    formats: Formats,
) -> MlpSpec {
    let [gate, up] = ["hidden_transform.linear_0", "hidden_transform.linear_1"]
        .map(|name| linear(name, width, inner));
    MlpSpec::new(gate, up, linear("output_transform", inner, width), formats.feed_forward)
}

/// Builds the model around its blocks. The output matrix is always tied to the embedding, whether
/// or not the file has a copy.
pub(super) fn model(
    vocab_size: usize,
    width: usize,
    epsilon: f32,
    blocks: Vec<BlockSpec>,
    formats: Formats,
) -> Result<ModelSpec, String> {
    check_size("vocab_size", vocab_size, 1 << 22)?;
    let embedding = Slice::whole("embedding.weight", &[vocab_size, width]);
    let final_norm = NormSpec::new(Slice::whole("output_norm.weight", &[width]), epsilon);
    Ok(ModelSpec::new(
        MatrixSpec::new(embedding, formats.vocabulary),
        blocks,
        final_norm,
        CONTEXT_TOKENS,
    ))
}
