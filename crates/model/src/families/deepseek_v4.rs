//! DeepSeek V4: a window and summaries of earlier positions, on hyper-connections.

use serde::Deserialize;
use serde_json::{Value, json};
use trackyard_kernels::{
    AttentionShape, BLOCK, Filter, Gating, Rope, Scores, Swiglu, WeightFormat,
};

use super::decoder::{Config, Decoder};
use super::hyper_connections::HyperConnections;
use super::indexer::Indexer;
use super::input::FamilyInput;
use super::layer::{FeedForward, Layer};
use super::rope::RopeConfig;
use crate::config::{check_divides, check_size, merged, positive};
use crate::stored::Spelling;
use crate::{
    AttentionSpec, CompressorSpec, LatentSpec, MatrixSpec, ModelSpec, NormSpec, Slice, SparseSpec,
};

/// DeepSeek's own names come first. The spec has those of transformers, which adapters use.
const SPELLING: Spelling = Spelling(&[
    ("^layers.", "^model.layers."),
    ("^embed.", "^model.embed_tokens."),
    ("^model.embed.", "^model.embed_tokens."),
    ("^norm.", "^model.norm."),
    ("^head.", "^lm_head."),
    ("^hc_head_", "^model.hc_head_"),
    (".hc_head.hc_", ".hc_head_"),
    (".attn_hc.", ".hc_attn_"),
    (".ffn_hc.", ".hc_ffn_"),
    (".scale$", ".weight_scale_inv$"),
    (".attn_norm.", ".input_layernorm."),
    (".ffn_norm.", ".post_attention_layernorm."),
    (".ffn.", ".mlp."),
    (".gate.bias$", ".gate.e_score_correction_bias$"),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
    (".attn.", ".self_attn."),
    (".attn_sink$", ".sinks$"),
    (".wq_a.", ".q_a_proj."),
    (".q_norm.", ".q_a_norm."),
    (".wq_b.", ".q_b_proj."),
    (".wkv.", ".kv_proj."),
    (".wo_a.", ".o_a_proj."),
    (".wo_b.", ".o_b_proj."),
    (".ape$", ".position_bias$"),
    (".self_attn.norm.", ".self_attn.kv_norm."),
    (".compressor.norm.", ".compressor.kv_norm."),
    (".compressor.wgate.", ".compressor.gate_proj."),
    (".self_attn.indexer.q_b", ".self_attn.compressor.indexer.q_b"),
    (".self_attn.indexer.weights", ".self_attn.compressor.indexer.scorer.weights"),
    (".indexer.compressor.", ".compressor.indexer."),
]);

const WINDOW: &str = "sliding_attention";
const PICKED: &str = "compressed_sparse_attention";
const HEAVY: &str = "heavily_compressed_attention";

#[derive(Deserialize)]
struct Options {
    head_dim: usize,
    q_lora_rank: usize,
    o_groups: usize,
    o_lora_rank: usize,
    sliding_window: usize,
    swiglu_limit: f32,
    routed_scaling_factor: f32,
    num_hash_layers: usize,
    mlp_layer_types: Option<Vec<String>>,
    layer_types: Option<Vec<String>>,
    compress_ratios: Option<Vec<usize>>,
    compress_rates: Rates,
    compress_rate_csa: Option<usize>,
    compress_rate_hca: Option<usize>,
}

#[derive(Deserialize)]
struct Rates {
    compressed_sparse_attention: usize,
    heavily_compressed_attention: usize,
}

/// Returns the settings of RoPE in layers that have only a window, and in the others.
fn rope_settings(config: &Value) -> [Value; 2] {
    let given = [&config["rope_scaling"], &config["rope_parameters"]];
    let given = given.into_iter().find(|it| it.is_object()).unwrap_or(&Value::Null);
    if given["main"].is_object() && given["compress"].is_object() {
        return ["main", "compress"].map(|kind| given[kind].clone());
    }
    let number = |name: &str, default: f64| config[name].as_f64().unwrap_or(default);
    let of_width = config["qk_rope_head_dim"].as_f64().map(|it| it / number("head_dim", 512.0));
    let share = number("partial_rotary_factor", of_width.unwrap_or(0.125));
    let with = |theta: f64| json!({"rope_theta": theta, "partial_rotary_factor": share});
    let compress = with(number("compress_rope_theta", 160_000.0));
    [
        with(number("rope_theta", 10_000.0)),
        merged([json!({"attention_factor": 1}), given.clone(), compress]),
    ]
}

/// Moves RoPE to the last columns of a head of this width.
fn at_end(rope: Rope, width: usize) -> Rope {
    Rope { first: width - 2 * rope.pairs, adjacent: true, ..rope }
}

fn compressor(
    layer: &Layer,
    module: &str,
    width: usize,
    ratio: usize,
    overlaps: bool,
    rope: Rope,
) -> CompressorSpec {
    let (outputs, name) = (width << usize::from(overlaps), |own: &str| format!("{module}.{own}"));
    let input = ["kv_proj", "gate_proj"]
        .map(|own| layer.linear(&name(own), [outputs, layer.config.hidden_size], false));
    let biases = layer.tensor(&name("position_bias"), &[ratio, outputs]);
    CompressorSpec {
        filter: Some(Filter::Softmax { ratio, overlaps, biases }),
        norm: Some(layer.norm(&name("kv_norm"), width)),
        rope: Some(at_end(rope, width)),
        ..CompressorSpec::new(width, layer.matrix(input))
    }
}

impl Options {
    fn check(&self, config: &Config) -> Result<(), String> {
        check_size("head_dim", self.head_dim, 1 << 12)?;
        check_size("o_lora_rank", self.o_lora_rank, 1 << 16)?;
        check_size("sliding_window", self.sliding_window, 1 << 16)?;
        check_divides("o_groups", self.o_groups, "num_attention_heads", config.num_attention_heads)
    }

    fn layer_type(&self, index: usize) -> Result<&str, String> {
        let by_ratio = |ratio: &usize| {
            let kinds = [(0, WINDOW), (4, PICKED), (128, HEAVY)];
            kinds.into_iter().find(|(own, _)| own == ratio).map(|(_, kind)| kind)
        };
        let kind = match (&self.layer_types, &self.compress_ratios) {
            (Some(kinds), _) => kinds.get(index).map(String::as_str),
            (None, Some(ratios)) => ratios.get(index).and_then(by_ratio),
            (None, None) => Some(if index > 2 && index % 2 == 1 { PICKED } else { HEAVY }),
        };
        kind.filter(|kind| [WINDOW, PICKED, HEAVY].contains(kind)).ok_or_else(|| {
            format!("layer_types or compress_ratios has no supported entry for layer {index}")
        })
    }

    fn sparse(&self, layer: &Layer, indexer: &Indexer, rope: Rope) -> Result<SparseSpec, String> {
        let (kind, rates) = (self.layer_type(layer.index)?, &self.compress_rates);
        let ratio = match kind {
            PICKED => self.compress_rate_csa.unwrap_or(rates.compressed_sparse_attention),
            HEAVY => self.compress_rate_hca.unwrap_or(rates.heavily_compressed_attention),
            _ => return Ok(SparseSpec { ratio: 1, summaries: None, picks: None, indexer: None }),
        };
        check_size("compress_rates", ratio, 1 << 10)?;
        let (module, is_picked) = ("self_attn.compressor", kind == PICKED);
        let picker = is_picked.then(|| {
            let own = format!("{module}.indexer");
            let keys = compressor(layer, &own, indexer.index_head_dim, ratio, true, rope);
            let [queries, weights] =
                ["q_b_proj", "scorer.weights_proj"].map(|it| format!("{own}.{it}"));
            indexer.with_keys(layer, keys, &queries, &weights)
        });
        Ok(SparseSpec {
            ratio,
            summaries: Some(compressor(layer, module, self.head_dim, ratio, is_picked, rope)),
            picks: is_picked.then_some(indexer.index_topk),
            indexer: picker,
        })
    }

    fn attention(&self, layer: &Layer, rope: Rope, sparse: SparseSpec) -> AttentionSpec {
        let &Config { hidden_size: width, num_attention_heads: heads, rms_norm_eps, .. } =
            layer.config;
        let &Self { head_dim, q_lora_rank: rank, o_groups: groups, o_lora_rank, .. } = self;
        let linear =
            |name: &str, sizes| layer.linear(&format!("self_attn.{name}_proj"), sizes, false);
        let matrix = |name: &str, sizes| layer.matrix([linear(name, sizes)]);
        let grouped = linear("o_a", [groups * o_lora_rank, heads / groups * head_dim]);
        let latent = LatentSpec {
            norm: layer.norm("self_attn.kv_norm", head_dim),
            query_bottleneck: Some((
                matrix("q_a", [rank, width]),
                layer.norm("self_attn.q_a_norm", rank),
            )),
            value_queries: matrix("q_b", [heads * head_dim, rank]),
            rope_queries: None,
            absorb: None,
            expand: MatrixSpec {
                is_by_head: true,
                ..layer.matrix(grouped.of_each(groups, 0..o_lora_rank))
            },
        };
        let shape = AttentionShape::new(heads, 1, head_dim, 1.0 / (head_dim as f32).sqrt());
        AttentionSpec {
            rope: Some(at_end(rope, head_dim)),
            query_norm: Some(NormSpec::unweighted(head_dim, rms_norm_eps)),
            window: Some(self.sliding_window),
            latent: Some(latent),
            sparse: Some(sparse),
            sinks: Some(layer.tensor("self_attn.sinks", &[heads])),
            ..AttentionSpec::new(
                AttentionShape { latent_width: Some(head_dim), ..shape },
                matrix("kv", [head_dim, width]),
                matrix("o_b", [width, groups * o_lora_rank]),
            )
        }
    }

    fn experts(&self, layer: &Layer) -> Result<FeedForward, String> {
        let &Config { hidden_size, vocab_size, num_experts, num_experts_per_tok, .. } =
            layer.config;
        let mut spec = layer.experts()?;
        let scale = positive("routed_scaling_factor", self.routed_scaling_factor)?;
        spec.gating =
            Gating { scores: Scores::RootOfSoftplus, scale, renormalizes: true, ..spec.gating };
        spec.shared = layer.shared("mlp.shared_experts", layer.expert_size())?;
        let is_hashed = match &self.mlp_layer_types {
            None => layer.index < self.num_hash_layers,
            Some(kinds) => match kinds.get(layer.index).map(String::as_str) {
                Some("hash_moe") => true,
                Some("moe") => false,
                _ => {
                    return Err(format!(
                        "mlp_layer_types has no supported entry for layer {}",
                        layer.index
                    ));
                }
            },
        };
        // The release that sees images has a second bias for their tokens.
        layer.spare("mlp.gate.bias_vl");
        if is_hashed {
            let (name, shape) = (layer.name("mlp.gate.tid2eid"), [vocab_size, num_experts_per_tok]);
            spec.chosen_by_token = Some(Slice::whole_numbers(name, &shape, num_experts as u64));
        } else {
            spec.choice_bias =
                Some(layer.tensor("mlp.gate.e_score_correction_bias", &[num_experts]));
        }
        if layer.decoder.has_mxfp4_experts {
            check_divides("an FP4 block", BLOCK, "hidden_size", hidden_size)?;
            check_divides("an FP4 block", BLOCK, "moe_intermediate_size", layer.expert_size())?;
            spec.experts.iter_mut().for_each(|mlp| mlp.formats = [WeightFormat::Mxfp4; 3]);
            spec.encoding = WeightFormat::Mxfp4.encoding();
        }
        Ok(spec.into())
    }
}

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    let defaults = json!({
        "vocab_size": 129280, "num_hidden_layers": 43, "num_attention_heads": 64, "head_dim": 512,
        "max_position_embeddings": 1048576, "partial_rotary_factor": 0.125, "q_lora_rank": 1024,
        "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128, "index_n_heads": 64,
        "index_head_dim": 128, "index_topk": 512, "compress_rates": {PICKED: 4, HEAVY: 128},
        "moe_intermediate_size": 2048, "num_experts": 256, "num_experts_per_tok": 6,
        "routed_scaling_factor": 1.5, "swiglu_limit": 10, "num_hash_layers": 3,
    });
    let [main, compress] = rope_settings(input.config);
    let config =
        &merged([input.config.clone(), json!({"rope_scaling": null, "rope_parameters": compress})]);
    let mut decoder = Decoder::new(FamilyInput { config, ..input }, defaults)?;
    decoder.only("scoring_func", &[json!("sqrtsoftplus")])?;
    decoder.only("norm_topk_prob", &[json!(true)])?;
    decoder.only("n_shared_experts", &[json!(1)])?;
    decoder.only("num_key_value_heads", &[json!(1)])?;
    decoder.only("mlp_bias", &[json!(false)])?;
    let options: Options = decoder.options()?;
    options.check(&decoder.config)?;
    decoder.swiglu =
        Swiglu { limit: positive("swiglu_limit", options.swiglu_limit)?, ..Swiglu::default() };
    let (indexer, connections) = (Indexer::read(&decoder)?, HyperConnections::read(&decoder)?);
    let main =
        RopeConfig::of(main, decoder.config.max_position_embeddings)?.rope(options.head_dim)?;
    let compress = decoder.rope.rope(options.head_dim)?;
    check_size("the width of RoPE", 2 * compress.pairs, indexer.index_head_dim)?;
    let spec = decoder.stack(|layer| {
        let sparse = options.sparse(layer, &indexer, compress)?;
        let rope = if sparse.summaries.is_some() { compress } else { main };
        let attention = options.attention(layer, rope, sparse);
        Ok(connections.connect(layer, layer.halves(attention.into(), options.experts(layer)?)))
    })?;
    let merge = connections.streams(&decoder, &format!("{}.hc_head", decoder.root()), false);
    Ok(spec.with_streams(connections.hc_mult, merge).spelled(SPELLING))
}
