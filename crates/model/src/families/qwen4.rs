//! Qwen4: Qwen3.5's layers on gated residual streams, with sparse attention and n-gram embeddings.

use serde::Deserialize;
use serde_json::{Value, json};
use trackyard_kernels::{Filter, MAX_STREAMS, Squash};

use super::decoder::Decoder;
use super::input::FamilyInput;
use super::layer::Layer;
use super::ngram::Ngrams;
use super::qwen3_next::{self, Hybrid};
use crate::config::{check_divides, check_size, merged};
use crate::{
    AttentionSpec, CompressorSpec, IndexerSpec, MatrixSpec, ModelSpec, Slice, SparseSpec,
    StreamsSpec,
};

#[derive(Deserialize)]
struct Options {
    hc_count: usize,
    hc_lowrank: usize,
    indexer_n_heads: usize,
    indexer_head_dim: usize,
    indexer_budget: usize,
    indexer_compress_ratio: usize,
    output_gate_type: Option<String>,
}

impl Options {
    fn read(decoder: &Decoder) -> Result<Self, String> {
        decoder.only("indexer_kv_heads", &[json!(1)])?;
        decoder.only("output_gate_type", &[json!("silu"), json!("sigmoid")])?;
        let own: Self = decoder.options()?;
        check_size("hc_count", own.hc_count, MAX_STREAMS)?;
        check_size("hc_lowrank", own.hc_lowrank, 1 << 16)?;
        check_size("indexer_n_heads", own.indexer_n_heads, 1 << 10)?;
        check_size("indexer_head_dim", own.indexer_head_dim, 1 << 10)?;
        check_size("indexer_budget", own.indexer_budget, 1 << 16)?;
        let ratio = own.indexer_compress_ratio;
        check_size("indexer_compress_ratio", ratio, 1 << 10)?;
        check_divides("indexer_compress_ratio", ratio, "indexer_budget", own.indexer_budget)
            .map(|()| own)
    }

    fn streams(&self, decoder: &Decoder, module: &str, writes: bool) -> StreamsSpec {
        let (count, formats) = (self.hc_count, decoder.input.formats);
        let width = count * decoder.config.hidden_size;
        let matrix = |name: &str, shape: [usize; 2], format| {
            MatrixSpec::new(Slice::whole(format!("{module}.{name}.weight"), &shape), format)
        };
        StreamsSpec::Gated {
            norm: decoder.norm_of_streams(&format!("{module}.hc_norm"), count),
            bottleneck: matrix(
                "input_mix_weight_down",
                [self.hc_lowrank, width],
                formats.attention,
            ),
            gate: matrix("input_mix_weight_up", [width, self.hc_lowrank], formats.attention),
            write: writes.then(|| matrix("block_inject_weight", [count, width], formats.gate)),
        }
    }

    fn attention(&self, layer: &Layer) -> Result<AttentionSpec, String> {
        let attention = qwen3_next::gated_attention(layer)?;
        let (width, ratio) = (self.indexer_head_dim, self.indexer_compress_ratio);
        let rotated = attention.rope.map_or(0, |rope| 2 * rope.pairs);
        check_size("head_dim × partial_rotary_factor", rotated, width)?;
        let query_width = self.indexer_n_heads * width;
        let sizes = [query_width + width, layer.config.hidden_size];
        let both = layer.linear("self_attn.indexer.index_qk_proj", sizes, false);
        let keys = CompressorSpec {
            filter: Some(Filter::Mean { ratio }),
            norm: Some(layer.norm("self_attn.indexer.k_layernorm", width)),
            rope: attention.rope,
            ..CompressorSpec::new(width, layer.matrix([both.with_outputs(query_width..sizes[0])]))
        };
        let indexer = Some(IndexerSpec {
            keys,
            queries: layer.matrix([both.with_outputs(0..query_width)]),
            query_norm: Some(layer.norm("self_attn.indexer.q_layernorm", width)),
            head_weights: None,
        });
        let picks = Some(self.indexer_budget / ratio);
        Ok(AttentionSpec {
            sparse: Some(SparseSpec { ratio, summaries: None, picks, indexer }),
            ..attention
        })
    }
}

fn text(input: FamilyInput, defaults: Value) -> Result<ModelSpec, String> {
    let shared = json!({
        "vocab_size": 248320, "num_hidden_layers": 40, "partial_rotary_factor": 1, "hc_count": 4,
        "hc_lowrank": 320,
    });
    let mut decoder = Decoder::new(input, merged([qwen3_next::defaults(), shared, defaults]))?;
    decoder.has_zero_centered_norms = true;
    let (options, ngrams) = (Options::read(&decoder)?, Ngrams::read(&decoder)?);
    let is_sigmoid = options.output_gate_type.as_deref() == Some("sigmoid");
    let hybrid = Hybrid::read(&decoder, if is_sigmoid { Squash::Sigmoid } else { Squash::Silu })?;
    let parts_of = |layer: &Layer| {
        let mixer = match hybrid.delta(layer, qwen3_next::separate) {
            Some(delta) => delta,
            None => options.attention(layer)?.into(),
        };
        let mut halves = layer.halves(mixer, hybrid.feed_forward(layer)?);
        for (part, name) in halves.parts.iter_mut().zip(["attn", "mlp"]) {
            let module = layer.name(&format!("{name}_hyper_connection"));
            (part.streams, part.pre_norm) = (Some(options.streams(&decoder, &module, true)), None);
        }
        halves.parts.splice(..0, ngrams.part(layer, options.hc_count)?);
        Ok(halves)
    };
    decoder.stack_with_prediction(parts_of, |spec, prefix| {
        let merge = options.streams(&decoder, &format!("{prefix}.hyper_connection_mixer"), false);
        ModelSpec { final_norm: None, ..spec.with_streams(options.hc_count, merge) }
    })
}

fn indexer(heads: usize) -> Value {
    json!({
        "indexer_n_heads": heads, "indexer_head_dim": 256, "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    })
}

pub(super) fn dense(input: FamilyInput) -> Result<ModelSpec, String> {
    text(input, merged([indexer(16), json!({"num_experts": 0, "intermediate_size": 12288})]))
}

pub(super) fn sparse(input: FamilyInput) -> Result<ModelSpec, String> {
    text(input, indexer(4))
}

/// The experimental release's config must give the indexer's sizes.
pub(super) fn experimental(input: FamilyInput) -> Result<ModelSpec, String> {
    text(input, json!({}))
}
