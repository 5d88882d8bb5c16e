//! Qwen3-Next: Gated DeltaNet among gated attention. Qwen's later families have its layers too.

use serde::Deserialize;
use serde_json::{Value, json};
use trackyard_kernels::{Decay, DeltaShape, Squash};

use super::decoder::Decoder;
use super::input::FamilyInput;
use super::layer::{FeedForward, Layer};
use super::qwen3::Sparsity;
use crate::config::{check_divides, check_size};
use crate::{AttentionSpec, BodySpec, DeltaSpec, MatrixSpec, ModelSpec, NormSpec, Slice};

#[derive(Deserialize)]
struct Options {
    full_attention_interval: usize,
    linear_conv_kernel_dim: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    linear_num_key_heads: usize,
    linear_num_value_heads: usize,
    shared_expert_intermediate_size: usize,
}

/// A function that gives the slices of a DeltaNet layer's input projection, and those of its gate.
type Projections = fn(&Layer, &DeltaShape) -> [Vec<Slice>; 2];

impl Options {
    fn shape(&self) -> Result<DeltaShape, String> {
        let (key_heads, value_heads) = (self.linear_num_key_heads, self.linear_num_value_heads);
        check_size("linear_conv_kernel_dim", self.linear_conv_kernel_dim, 64)?;
        check_size("linear_key_head_dim", self.linear_key_head_dim, 1 << 10)?;
        check_size("linear_value_head_dim", self.linear_value_head_dim, 1 << 10)?;
        check_size("linear_num_value_heads", value_heads, 1 << 10)?;
        check_divides("linear_num_key_heads", key_heads, "linear_num_value_heads", value_heads)?;
        let (key_width, value_width) = (self.linear_key_head_dim, self.linear_value_head_dim);
        Ok(DeltaShape {
            key_heads,
            key_width,
            value_heads,
            value_width,
            taps: self.linear_conv_kernel_dim,
            decay: Decay::ByHead,
        })
    }
}

fn projection(layer: &Layer, name: &str, outputs: usize) -> Slice {
    layer.linear(&format!("linear_attn.in_proj_{name}"), [outputs, layer.config.hidden_size], false)
}

/// Cuts Qwen3-Next's two fused tensors, each of which groups its rows by key head.
fn fused_by_key_head(layer: &Layer, shape: &DeltaShape) -> [Vec<Slice>; 2] {
    let &DeltaShape { key_heads: heads, key_width, value_heads, .. } = shape;
    let qkvz = projection(layer, "qkvz", shape.channels() + shape.output_width());
    let (ba, group) = (projection(layer, "ba", 2 * value_heads), value_heads / heads);
    let (keys_end, values) = (2 * key_width, group * shape.value_width);
    let input = [
        qkvz.of_each(heads, 0..key_width),
        qkvz.of_each(heads, key_width..keys_end),
        qkvz.of_each(heads, keys_end..keys_end + values),
        ba.of_each(heads, 0..group),
        ba.of_each(heads, group..2 * group),
    ];
    [input.concat(), qkvz.of_each(heads, keys_end + values..keys_end + 2 * values)]
}

/// Returns the projections of Qwen3.5 and later, which have a tensor each.
pub(super) fn separate(layer: &Layer, shape: &DeltaShape) -> [Vec<Slice>; 2] {
    let input = [("qkv", shape.channels()), ("b", shape.value_heads), ("a", shape.value_heads)];
    let input = input.map(|(name, outputs)| projection(layer, name, outputs));
    [input.into(), vec![projection(layer, "z", shape.output_width())]]
}

/// The settings of a model in which most layers are DeltaNet layers.
pub(super) struct Hybrid {
    shape: DeltaShape,
    /// The function of each DeltaNet layer's gate.
    squash: Squash,
    is_recurrent: Vec<bool>,
    sparsity: Sparsity,
    shared_size: usize,
}

impl Hybrid {
    pub fn read(decoder: &Decoder, squash: Squash) -> Result<Self, String> {
        decoder.only("attn_output_gate", &[json!(true)])?;
        let options: Options = decoder.options()?;
        Ok(Self {
            shape: options.shape()?,
            squash,
            is_recurrent: decoder.recurrent_layers(options.full_attention_interval)?,
            sparsity: decoder.options()?,
            shared_size: options.shared_expert_intermediate_size,
        })
    }

    /// Returns the layer's mixer, unless that is attention.
    pub fn delta(&self, layer: &Layer, projections: Projections) -> Option<BodySpec> {
        let is_recurrent = !layer.is_for_prediction() && self.is_recurrent[layer.index];
        let &Self { shape, squash, .. } = is_recurrent.then_some(self)?;
        let [input, gate] = projections(layer, &shape).map(|parts| layer.matrix(parts));
        let taps = layer.tensor("linear_attn.conv1d.weight", &[shape.channels(), 1, shape.taps]);
        let sizes = [layer.config.hidden_size, shape.output_width()];
        Some(BodySpec::Delta(Box::new(DeltaSpec {
            shape,
            input,
            decay: None,
            convolution: vec![taps.transposed()],
            log_rates: layer.tensor("linear_attn.A_log", &[shape.value_heads]),
            biases: layer.tensor("linear_attn.dt_bias", &[shape.value_heads]),
            norm: NormSpec { offset: 0.0, ..layer.norm("linear_attn.norm", shape.value_width) },
            gate_bottleneck: None,
            gate,
            squash,
            output: layer.matrix([layer.linear("linear_attn.out_proj", sizes, false)]),
        })))
    }

    pub fn feed_forward(&self, layer: &Layer) -> Result<FeedForward, String> {
        if !self.sparsity.includes(layer)? {
            return layer.dense();
        }
        let mut spec = layer.experts()?;
        spec.shared = layer.shared("mlp.shared_expert", self.shared_size)?;
        let gate = layer.linear("mlp.shared_expert_gate", [1, layer.config.hidden_size], false);
        if let Some(shared) = &mut spec.shared {
            shared.gate = Some(MatrixSpec::new(gate, layer.formats.gate));
        }
        Ok(spec.into())
    }
}

/// Returns attention with an output gate. In `q_proj`, each head's gate follows its query.
pub(super) fn gated_attention(layer: &Layer) -> Result<AttentionSpec, String> {
    let mut spec = layer.with_head_norms(layer.attention(false)?);
    let (heads, width) = (spec.shape.heads, spec.shape.head_width);
    let sizes = [2 * heads * width, layer.config.hidden_size];
    let both = layer.linear("self_attn.q_proj", sizes, layer.config.attention_bias);
    spec.qkv.parts.splice(..1, both.of_each(heads, 0..width));
    spec.gate = Some(layer.matrix(both.of_each(heads, width..2 * width)));
    Ok(spec)
}

pub(super) fn defaults() -> Value {
    json!({
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 2,
        "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 512,
        "num_experts_per_tok": 10, "norm_topk_prob": true,
    })
}

pub(super) fn stack(mut decoder: Decoder, projections: Projections) -> Result<ModelSpec, String> {
    decoder.has_zero_centered_norms = true;
    decoder.only("output_gate_type", &[json!("silu"), json!("swish")])?;
    let hybrid = Hybrid::read(&decoder, Squash::Silu)?;
    decoder.spec_with_prediction(|layer| {
        let mixer = match hybrid.delta(layer, projections) {
            Some(delta) => delta,
            None => gated_attention(layer)?.into(),
        };
        Ok((mixer, hybrid.feed_forward(layer)?))
    })
}

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    stack(Decoder::new(input, defaults())?, fused_by_key_head)
}
