use serde::Deserialize;
use serde_json::json;
use trackyard_kernels::{BLOCK, Swiglu, WeightFormat};

use super::decoder::{Config, Decoder};
use super::layer::Layer;
use super::{Source, check_divides, positive};
use crate::storage::{MXFP4_SUFFIX, Quantization};
use crate::{MlpSpec, ModelSpec};

#[derive(Deserialize)]
struct Activation {
    swiglu_alpha: f32,
    swiglu_limit: f32,
}

/// Gate and up projections take turns in one tensor. Floats are stored input by input, and MXFP4
/// output by output.
fn expert(layer: &Layer, index: usize, swiglu: Swiglu) -> MlpSpec {
    let (count, width, inner) =
        (layer.config.num_experts, layer.config.hidden_size, layer.expert_size());
    let is_packed = layer.decoder.quantization == Quantization::Mxfp4;
    let linear = |name: &str, outputs: usize, inputs: usize| {
        let tensor = |suffix: &str, shape: &[usize]| {
            layer.tensor(&format!("mlp.experts.{name}{suffix}"), shape)
        };
        let weight = match is_packed {
            true => tensor(MXFP4_SUFFIX, &[count, outputs, inputs]).part(index, outputs),
            false => tensor("", &[count, inputs, outputs]).part(index, inputs).transposed(),
        };
        weight.with_bias(tensor("_bias", &[count, outputs]).part(index, 1))
    };
    let [gate, up] = linear("gate_up_proj", 2 * inner, width).alternating();
    let format = if is_packed { WeightFormat::Mxfp4 } else { layer.formats.feed_forward };
    MlpSpec { swiglu, ..MlpSpec::new([gate, up, linear("down_proj", width, inner)], format) }
}

pub(super) fn spec(source: Source) -> Result<ModelSpec, String> {
    let defaults = json!({
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
        "head_dim": 64, "attention_bias": true, "sliding_window": 128,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000,
        "num_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "truncate": false,
            "original_max_position_embeddings": 4096,
        },
    });
    let decoder = Decoder::new(source, defaults)?;
    let Config { hidden_size, intermediate_size, num_experts, .. } = decoder.config;
    if decoder.quantization == Quantization::Mxfp4 {
        check_divides(("an MXFP4 block", BLOCK), ("hidden_size", hidden_size))?;
        check_divides(("an MXFP4 block", BLOCK), ("intermediate_size", intermediate_size))?;
    }
    let Activation { swiglu_alpha, swiglu_limit } = decoder.options()?;
    let (slope, limit) =
        (positive("swiglu_alpha", swiglu_alpha)?, positive("swiglu_limit", swiglu_limit)?);
    let sliding = decoder.layer_types("sliding_attention", |index| index % 2 == 0)?;
    decoder.spec(|layer| {
        let mut attention = layer.attention(sliding[layer.index])?;
        attention.sinks = Some(layer.tensor("self_attn.sinks", &[attention.shape.heads]));
        let swiglu = Swiglu { slope, limit, offset: 1.0 };
        let mut experts = layer.experts_of("mlp.router", |index| expert(layer, index, swiglu))?;
        experts.gate.parts = vec![layer.linear("mlp.router", [num_experts, hidden_size], true)];
        Ok((attention.into(), experts.into()))
    })
}
