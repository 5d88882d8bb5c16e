//! Qwen3-Next, and the text model of Qwen3.5, which stores the same layers in other tensors.

use serde::Deserialize;
use serde_json::{Value, json};
use trackyard_kernels::{DeltaShape, DeltaWeights};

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

/// Returns Qwen3.5's projections, which have a tensor each.
fn separate(layer: &Layer, shape: &DeltaShape) -> [Vec<Slice>; 2] {
    let input = [("qkv", shape.channels()), ("b", shape.value_heads), ("a", shape.value_heads)];
    let input = input.map(|(name, outputs)| projection(layer, name, outputs));
    [input.into(), vec![projection(layer, "z", shape.output_width())]]
}

fn delta(layer: &Layer, shape: DeltaShape, projections: Projections) -> BodySpec {
    let [input, gate] = projections(layer, &shape).map(|parts| layer.matrix(parts));
    let weights = DeltaWeights {
        convolution: layer
            .tensor("linear_attn.conv1d.weight", &[shape.channels(), 1, shape.taps])
            .transposed(),
        log_rates: layer.tensor("linear_attn.A_log", &[shape.value_heads]),
        biases: layer.tensor("linear_attn.dt_bias", &[shape.value_heads]),
    };
    let norm = NormSpec { offset: 0.0, ..layer.norm("linear_attn.norm", shape.value_width) };
    let sizes = [layer.config.hidden_size, shape.output_width()];
    let output = layer.matrix([layer.linear("linear_attn.out_proj", sizes, false)]);
    BodySpec::Delta(Box::new(DeltaSpec { shape, input, weights, norm, gate, output }))
}

/// Returns attention with an output gate. In `q_proj`, each head's gate follows its query.
fn gated_attention(layer: &Layer) -> Result<AttentionSpec, String> {
    let mut spec = layer.with_head_norms(layer.attention(false)?);
    let (heads, width) = (spec.shape.heads, spec.shape.head_width);
    let sizes = [2 * heads * width, layer.config.hidden_size];
    let both = layer.linear("self_attn.q_proj", sizes, layer.config.attention_bias);
    spec.qkv.parts.splice(..1, both.of_each(heads, 0..width));
    spec.gate = Some(layer.matrix(both.of_each(heads, width..2 * width)));
    Ok(spec)
}

fn experts(layer: &Layer, shared_size: usize) -> Result<FeedForward, String> {
    let mut spec = layer.experts()?;
    spec.shared = layer.shared("mlp.shared_expert", shared_size)?;
    let gate = layer.linear("mlp.shared_expert_gate", [1, layer.config.hidden_size], false);
    if let Some(shared) = &mut spec.shared {
        shared.gate = Some(MatrixSpec::new(gate, layer.formats.gate));
    }
    Ok(spec.into())
}

fn defaults() -> Value {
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

fn hybrid(mut decoder: Decoder, projections: Projections) -> Result<ModelSpec, String> {
    decoder.has_zero_centered_norms = true;
    decoder.only("attn_output_gate", &[json!(true)])?;
    decoder.only("output_gate_type", &[json!("silu"), json!("swish")])?;
    let (options, sparsity): (Options, Sparsity) = (decoder.options()?, decoder.options()?);
    let (shape, interval) = (options.shape()?, options.full_attention_interval);
    let is_recurrent =
        decoder.layer_types("linear_attention", |at| !(at + 1).is_multiple_of(interval))?;
    if !is_recurrent.contains(&false) {
        return Err("a model without a layer of full_attention is not supported".into());
    }
    decoder.spec(|layer| {
        let mixer = match is_recurrent[layer.index] {
            true => delta(layer, shape, projections),
            false => gated_attention(layer)?.into(),
        };
        match sparsity.includes(layer)? {
            true => Ok((mixer, experts(layer, options.shared_expert_intermediate_size)?)),
            false => Ok((mixer, layer.dense()?)),
        }
    })
}

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    hybrid(Decoder::new(input, defaults())?, fused_by_key_head)
}

pub(super) fn text_3_5(input: FamilyInput) -> Result<ModelSpec, String> {
    let mut defaults = defaults();
    for (name, value) in [
        ("vocab_size", 248_320),
        ("num_hidden_layers", 40),
        ("num_experts", 256),
        ("num_experts_per_tok", 8),
    ] {
        defaults[name] = value.into();
    }
    let decoder = Decoder::new(input, defaults)?;
    decoder.only("norm_topk_prob", &[json!(true)])?;
    hybrid(decoder, separate)
}

/// Builds the text model of a multimodal checkpoint. The vision model's tensors are never read.
pub(super) fn multimodal_3_5(input: FamilyInput) -> Result<ModelSpec, String> {
    let mut text = input.config["text_config"].as_object().ok_or("it has no text_config")?.clone();
    for name in ["quantization_config", "tie_word_embeddings"] {
        text.extend(input.config.get(name).map(|value| (name.into(), value.clone())));
    }
    text_3_5(FamilyInput { config: &text.into(), ..input })
}
