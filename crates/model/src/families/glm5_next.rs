//! GLM-5.3-Flash: Kimi Delta Attention among sparse latent attention, on hyper-connections.

use serde::Deserialize;
use serde_json::{Value, json};
use trackyard_kernels::{Decay, DeltaShape, Filter, Squash, Swiglu};

use super::decoder::Decoder;
use super::deepseek_v3::{self, Routing};
use super::hyper_connections::HyperConnections;
use super::indexer::{self, Indexer};
use super::input::FamilyInput;
use super::latent::Latent;
use super::layer::Layer;
use crate::config::{check_divides, check_size, merged, positive};
use crate::stored::Spelling;
use crate::{BodySpec, CompressorSpec, DeltaSpec, ModelSpec, StreamsSpec};

const SPELLING: Spelling = Spelling(&[
    (".attn_hc.", ".hc_attn_"),
    (".ffn_hc.", ".hc_ffn_"),
    (".self_attn.f_", ".self_attn.forget_gate.f_"),
    (".self_attn.dt_bias", ".self_attn.forget_gate.dt_bias"),
    (".self_attn.A_log", ".self_attn.forget_gate.A_log"),
]);
const DEFAULT_FLOOR: f32 = -5.0;

#[derive(Deserialize)]
struct Options {
    swiglu_limit: f32,
    index_kpool: usize,
    linear_head_dim: usize,
    linear_num_heads: usize,
    linear_conv_kernel_dim: usize,
    linear_lower_bound: Option<f32>,
}

/// Returns the config with the settings of `linear_attn_config` under their other names.
fn flattened(config: &Value) -> Value {
    let mut flat = config.clone();
    let Some(nested) = config["linear_attn_config"].as_object() else { return flat };
    for (inner, outer) in [
        ("head_dim", "linear_head_dim"),
        ("num_heads", "linear_num_heads"),
        ("short_conv_kernel_size", "linear_conv_kernel_dim"),
        ("gate_lower_bound", "linear_lower_bound"),
    ] {
        nested.get(inner).into_iter().for_each(|value| flat[outer] = value.clone());
    }
    if flat["linear_lower_bound"].is_null() && nested.get("safe_gate") != Some(&json!(false)) {
        flat["linear_lower_bound"] = DEFAULT_FLOOR.into();
    }
    flat
}

impl Options {
    fn shape(&self) -> Result<DeltaShape, String> {
        let (heads, width) = (self.linear_num_heads, self.linear_head_dim);
        check_size("linear_num_heads", heads, 1 << 10)?;
        check_size("linear_head_dim", width, 1 << 10)?;
        check_size("linear_conv_kernel_dim", self.linear_conv_kernel_dim, 64)?;
        Ok(DeltaShape {
            key_heads: heads,
            key_width: width,
            value_heads: heads,
            value_width: width,
            taps: self.linear_conv_kernel_dim,
            decay: self
                .linear_lower_bound
                .map_or(Decay::ByColumn, |floor| Decay::Bounded { floor }),
        })
    }
}

fn delta(layer: &Layer, shape: DeltaShape) -> BodySpec {
    let (width, rank, all) = (layer.config.hidden_size, shape.key_width, shape.output_width());
    let linear = |name: &str, sizes| layer.linear(&format!("self_attn.{name}_proj"), sizes, false);
    let matrix = |name: &str, sizes| layer.matrix([linear(name, sizes)]);
    let taps = |name: &str, channels| {
        layer
            .tensor(&format!("self_attn.{name}conv1d.weight"), &[channels, 1, shape.taps])
            .transposed()
    };
    let inputs = [("q", all), ("k", all), ("v", all), ("b", shape.value_heads)];
    BodySpec::Delta(Box::new(DeltaSpec {
        shape,
        input: layer.matrix(inputs.map(|(name, outputs)| linear(name, [outputs, width]))),
        decay: Some([
            matrix("forget_gate.f_a", [rank, width]),
            matrix("forget_gate.f_b", [all, rank]),
        ]),
        convolution: match layer.has("self_attn.conv1d.weight") {
            true => vec![taps("", shape.channels())],
            false => ["q_", "k_", "v_"].map(|name| taps(name, all)).into(),
        },
        log_rates: layer.tensor("self_attn.forget_gate.A_log", &[shape.value_heads]),
        biases: layer.tensor("self_attn.forget_gate.dt_bias", &[all]),
        norm: layer.norm("self_attn.o_norm", shape.value_width),
        gate_bottleneck: Some(matrix("g_a", [rank, width])),
        gate: matrix("g_b", [all, rank]),
        squash: Squash::Sigmoid,
        output: matrix("o", [width, all]),
    }))
}

fn pooled_keys(layer: &Layer, indexer: &Indexer, ratio: usize) -> CompressorSpec {
    let width = indexer.index_head_dim;
    let tensor = |name: &str, shape: &[usize]| {
        layer.tensor(&format!("self_attn.indexer.index_kpool_compress_{name}"), shape)
    };
    CompressorSpec {
        logits: Some(layer.matrix([tensor("gate", &[width, layer.config.hidden_size])])),
        filter: Some(Filter::Softmax {
            ratio,
            overlaps: false,
            biases: tensor("ape", &[ratio, width]),
        }),
        ..indexer.keys(layer)
    }
}

pub(super) fn text(input: FamilyInput) -> Result<ModelSpec, String> {
    let defaults = json!({
        "vocab_size": 154880, "hidden_size": 4096, "intermediate_size": 12288,
        "num_hidden_layers": 45, "num_attention_heads": 64, "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-5, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "v_head_dim": 256,
        "num_experts": 288, "n_group": 1, "topk_group": 1, "swiglu_limit": 10, "index_topk": 2048,
        "index_head_dim": 128, "index_n_heads": 32, "index_kpool": 16, "linear_head_dim": 128,
        "linear_num_heads": 64, "linear_conv_kernel_dim": 4, "linear_lower_bound": DEFAULT_FLOOR,
    });
    let input = FamilyInput { config: &flattened(input.config), ..input };
    let mut decoder = Decoder::new(input, merged([deepseek_v3::defaults(), defaults]))?;
    decoder.only("mhc", &[json!(true)])?;
    decoder.only("index_kpool_compress", &[json!(true)])?;
    decoder.only("qk_rope_head_dim", &[json!(0)])?;
    decoder.only("index_kpool_always_select_tail", &[json!(true)])?;
    let options: Options = decoder.options()?;
    let limit = positive("swiglu_limit", options.swiglu_limit)?;
    decoder.swiglu = Swiglu { limit, ..Swiglu::default() };
    let mut latent = Latent::read(&decoder)?;
    latent.epsilon = Some(decoder.config.rms_norm_eps);
    let (routing, connections) = (Routing::read(&decoder)?, HyperConnections::read(&decoder)?);
    let (indexer, has_own) = (Indexer::read(&decoder)?, indexer::has_own(&decoder)?);
    check_size("index_kpool", options.index_kpool, 1 << 10)?;
    check_divides("index_kpool", options.index_kpool, "index_topk", indexer.index_topk)?;
    let (shape, is_recurrent) = (options.shape()?, decoder.recurrent_layers(4)?);
    let spec = decoder.stack(|layer| {
        let mixer = if is_recurrent[layer.index] {
            delta(layer, shape)
        } else {
            let keys = pooled_keys(layer, &indexer, options.index_kpool);
            indexer.apply(layer, latent.attention(layer)?, keys, has_own[layer.index]).into()
        };
        Ok(connections.connect(layer, layer.halves(mixer, routing.feed_forward(layer)?)))
    })?;
    Ok(spec.with_streams(connections.hc_mult, StreamsSpec::Mean).spelled(SPELLING))
}

/// A config without a `text_config` has the text model's settings at its top.
pub(super) fn multimodal(input: FamilyInput) -> Result<ModelSpec, String> {
    if input.config["text_config"].is_null() { text(input) } else { input.text_model(text) }
}
