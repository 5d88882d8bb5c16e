//! gpt-oss, with attention sinks, sliding windows, and experts in floats or MXFP4.

use serde::Deserialize;
use serde_json::json;
use trackyard_kernels::{BLOCK, Swiglu, WeightFormat};

use super::decoder::{Config, Decoder};
use super::input::FamilyInput;
use super::layer::Layer;
use crate::config::{check_divides, positive};
use crate::stored::mxfp4;
use crate::{MlpSpec, ModelSpec};

#[derive(Deserialize)]
struct Activation {
    swiglu_alpha: f32,
    swiglu_limit: f32,
}

/// Returns one expert, whose gate and up outputs are interleaved in one tensor. Floats are stored
/// with a row for each input, and MXFP4 with a row for each output.
fn expert(layer: &Layer, index: usize, swiglu: Swiglu) -> MlpSpec {
    let count = layer.config.num_experts;
    let width = layer.config.hidden_size;
    let inner = layer.expert_size();
    let is_mxfp4 = layer.decoder.has_mxfp4_experts;
    let linear = |name: &str, outputs: usize, inputs: usize| {
        let tensor = |suffix: &str, shape: &[usize]| {
            layer.tensor(&format!("mlp.experts.{name}{suffix}"), shape)
        };
        let weight = match is_mxfp4 {
            true => tensor(mxfp4::CODES_SUFFIX, &[count, outputs, inputs]).part(index, outputs),
            false => tensor("", &[count, inputs, outputs]).part(index, inputs).transposed(),
        };
        weight.with_bias(tensor("_bias", &[count, outputs]).part(index, 1))
    };
    let [gate, up] = linear("gate_up_proj", 2 * inner, width).alternating();
    let format = if is_mxfp4 { WeightFormat::Mxfp4 } else { layer.formats.feed_forward };
    MlpSpec { swiglu, ..MlpSpec::new(gate, up, linear("down_proj", width, inner), format) }
}

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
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
    let decoder = Decoder::new(input, defaults)?;
    let Config { hidden_size, intermediate_size, num_experts, .. } = decoder.config;
    if decoder.has_mxfp4_experts {
        check_divides("an MXFP4 block", BLOCK, "hidden_size", hidden_size)?;
        check_divides("an MXFP4 block", BLOCK, "intermediate_size", intermediate_size)?;
    }
    let Activation { swiglu_alpha, swiglu_limit } = decoder.options()?;
    let slope = positive("swiglu_alpha", swiglu_alpha)?;
    let limit = positive("swiglu_limit", swiglu_limit)?;
    let sliding = decoder.layer_types("sliding_attention", |index| index % 2 == 0)?;
    decoder.spec(|layer| {
        let mut attention = layer.attention(sliding[layer.index])?;
        attention.sinks = Some(layer.tensor("self_attn.sinks", &[attention.shape.heads]));
        let swiglu = Swiglu { slope, cubic: 0.0, limit, offset: 1.0 };
        let mut experts = layer.experts_of("mlp.router", |index| expert(layer, index, swiglu))?;
        experts.gate.parts = vec![layer.linear("mlp.router", [num_experts, hidden_size], true)];
        Ok((attention.into(), experts.into()))
    })
}
