//! Gemma 4: norms around every part, GELU experts beside a dense feed-forward, and two kinds of
//! attention with heads of their own sizes.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use trackyard_kernels::{AttentionShape, Swiglu};

use super::decoder::{Config, Decoder};
use super::input::FamilyInput;
use super::layer::{FeedForward, Layer, LayerParts, PROJECTIONS};
use super::rope::RopeConfig;
use crate::config::{check_size, merged, parse, positive};
use crate::{
    AttentionSpec, BodySpec, LayerEmbeddingSpec, MlpSpec, ModelSpec, NormSpec, PartSpec,
    SharedSpec, Slice, TableSpec,
};

#[derive(Deserialize)]
struct Options {
    head_dim: usize,
    num_key_value_heads: usize,
    global_head_dim: usize,
    num_global_key_value_heads: Option<usize>,
    #[serde(default)]
    attention_k_eq_v: bool,
    #[serde(default)]
    num_kv_shared_layers: usize,
    #[serde(default)]
    enable_moe_block: bool,
    #[serde(default)]
    use_double_wide_mlp: bool,
    #[serde(default)]
    hidden_size_per_layer_input: usize,
    vocab_size_per_layer_input: usize,
    final_logit_softcapping: Option<f32>,
}

/// The settings that `per_layer_config` may change for a layer.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Heads {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

struct Gemma {
    options: Options,
    is_sliding: Vec<bool>,
    per_layer: Option<BTreeMap<String, Heads>>,
    /// The RoPE of the layers with full attention, and of those with a window.
    ropes: [RopeConfig; 2],
    first_sharing: usize,
}

impl Gemma {
    fn heads(&self, index: usize) -> Heads {
        let Options { global_head_dim, num_global_key_value_heads, attention_k_eq_v, .. } =
            self.options;
        match &self.per_layer {
            Some(all) => {
                let own = all.iter().find(|(layer, _)| layer.parse() == Ok(index));
                own.map(|(_, heads)| *heads).unwrap_or_default()
            }
            None if self.is_sliding[index] => Heads::default(),
            None => Heads {
                head_dim: Some(global_head_dim),
                num_key_value_heads: num_global_key_value_heads.filter(|_| attention_k_eq_v),
            },
        }
    }

    fn shape(&self, layer: &Layer, index: usize) -> AttentionShape {
        let Heads { head_dim, num_key_value_heads } = self.heads(index);
        let kv_heads = num_key_value_heads.unwrap_or(self.options.num_key_value_heads);
        let width = head_dim.unwrap_or(self.options.head_dim);
        AttentionShape::new(layer.config.num_attention_heads, kv_heads, width, 1.0)
    }

    fn attention(&self, layer: &Layer) -> Result<AttentionSpec, String> {
        let (shape, is_sliding) = (self.shape(layer, layer.index), self.is_sliding[layer.index]);
        let rope = &self.ropes[usize::from(is_sliding)];
        let mut spec = layer.with_head_norms(layer.attention_of(shape, rope, is_sliding)?);
        if layer.index < self.first_sharing {
            if self.options.attention_k_eq_v && !is_sliding {
                spec.qkv.parts[2] = spec.qkv.parts[1].clone();
            }
            spec.value_norm =
                Some(NormSpec::unweighted(shape.head_width, layer.config.rms_norm_eps));
            return Ok(spec);
        }
        let owner = self.is_sliding[..self.first_sharing].iter().rposition(|&it| it == is_sliding);
        let owner = owner.filter(|&owner| self.shape(layer, owner) == shape);
        let cause =
            || format!("num_kv_shared_layers leaves layer {} no cache to read", layer.index);
        spec.shares_cache = Some(owner.ok_or_else(cause)?);
        spec.qkv.parts.truncate(1);
        spec.key_norm = None;
        ["self_attn.k_proj", "self_attn.v_proj", "self_attn.k_norm"]
            .into_iter()
            .for_each(|it| layer.spare(it));
        Ok(spec)
    }

    fn dense(&self, layer: &Layer) -> Result<MlpSpec, String> {
        let is_double = self.options.use_double_wide_mlp && layer.index >= self.first_sharing;
        check_size("intermediate_size", layer.config.intermediate_size, 1 << 19)?;
        Ok(layer.mlp("mlp", PROJECTIONS, layer.config.intermediate_size << usize::from(is_double)))
    }

    /// Returns the experts, with the dense feed-forward as their shared expert.
    fn experts(&self, layer: &Layer) -> Result<FeedForward, String> {
        let &Config { hidden_size: width, num_experts, rms_norm_eps, .. } = layer.config;
        let (gate_up, down) = ("experts.gate_up_proj", "experts.down_proj");
        let mut spec = layer.experts_of("router.proj", |index| match layer.has(gate_up) {
            true => layer.fused_expert(gate_up, down, index),
            false => layer.mlp(&format!("experts.{index}"), PROJECTIONS, layer.expert_size()),
        })?;
        let gate_norm = NormSpec::new(layer.tensor("router.scale", &[width]), rms_norm_eps);
        spec.gate_norm = Some(NormSpec { factor: 1.0 / (width as f32).sqrt(), ..gate_norm });
        spec.weight_scales = Some(layer.tensor("router.per_expert_scale", &[num_experts]));
        spec.sums_norm = Some(layer.norm("post_feedforward_layernorm_2", width));
        spec.shared = Some(SharedSpec {
            mlp: MlpSpec { formats: [layer.formats.attention; 3], ..self.dense(layer)? },
            gate: None,
            input_norm: Some(layer.norm("pre_feedforward_layernorm", width)),
            output_norm: Some(layer.norm("post_feedforward_layernorm_1", width)),
        });
        Ok(spec.into())
    }

    /// Returns the part that adds a token's embedding for this layer, in the small models.
    fn embedding(&self, layer: &Layer) -> Option<PartSpec> {
        let (own, root) = (self.options.hidden_size_per_layer_input, layer.decoder.root());
        let &Config { hidden_size: width, num_hidden_layers: layers, rms_norm_eps, .. } =
            layer.config;
        let run = layer.index * own..(layer.index + 1) * own;
        let of_model =
            |name: &str, shape: &[usize]| Slice::whole(format!("{root}.{name}.weight"), shape);
        let table = of_model(
            "embed_tokens_per_layer",
            &[self.options.vocab_size_per_layer_input, layers * own],
        );
        let projection = of_model("per_layer_model_projection", &[layers * own, width]);
        // The projection is divided by the root of the width before its norm, which only makes the
        // epsilon count for more. The two embeddings are averaged so that their variance stays.
        let norm = NormSpec::new(
            of_model("per_layer_projection_norm", &[own]),
            rms_norm_eps * width as f32,
        );
        let spec = LayerEmbeddingSpec {
            table: TableSpec { parts: vec![table.with_inputs(run.clone())] },
            table_scale: (own as f32 / 2.0).sqrt(),
            projection: layer.matrix([projection.with_outputs(run)]),
            projection_norm: NormSpec { factor: 0.5_f32.sqrt(), ..norm },
            gate: layer.matrix([layer.linear("per_layer_input_gate", [own, width], false)]),
            output: layer.matrix([layer.linear("per_layer_projection", [width, own], false)]),
        };
        (own > 0).then(|| PartSpec {
            update_norm: Some(layer.norm("post_per_layer_input_norm", width)),
            ..PartSpec::without_norm(BodySpec::LayerEmbedding(Box::new(spec)))
        })
    }

    fn layer(&self, layer: &Layer) -> Result<LayerParts, String> {
        let norm = |name| Some(layer.norm(name, layer.config.hidden_size));
        let (feed_forward, pre_norm) = match self.options.enable_moe_block {
            true => (self.experts(layer)?, norm("pre_feedforward_layernorm_2")),
            false => {
                (FeedForward::Dense(self.dense(layer)?.into()), norm("pre_feedforward_layernorm"))
            }
        };
        let mut all = layer.halves(self.attention(layer)?.into(), feed_forward);
        all.parts[0].update_norm = norm("post_attention_layernorm");
        all.parts[1].pre_norm = pre_norm;
        all.parts[1].update_norm = norm("post_feedforward_layernorm");
        all.parts.extend(self.embedding(layer));
        let scale = Some(layer.tensor("layer_scalar", &[1]));
        all.parts.last_mut().into_iter().for_each(|last| last.state_scale = scale.clone());
        Ok(all)
    }
}

pub(super) fn text(input: FamilyInput) -> Result<ModelSpec, String> {
    let defaults = json!({
        "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131072,
        "sliding_window": 512, "tie_word_embeddings": true, "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    });
    let given = input.config;
    // These two settings differ by layer, so the decoder must not see them.
    let by_layer = json!({"rope_parameters": null, "per_layer_config": null});
    let config =
        &merged([given.clone(), by_layer, json!({"num_experts_per_tok": given["top_k_experts"]})]);
    let mut decoder = Decoder::new(FamilyInput { config, ..input }, defaults)?;
    decoder.only("hidden_activation", &[json!("gelu_pytorch_tanh")])?;
    decoder.only("use_bidirectional_attention", &[json!("vision")])?;
    decoder.swiglu = Swiglu::gelu();
    let (options, sizes): (Options, _) = (decoder.options()?, &decoder.config);
    let layers = sizes.num_hidden_layers;
    check_size("hidden_size_per_layer_input", options.hidden_size_per_layer_input.max(1), 1 << 14)?;
    check_size("vocab_size_per_layer_input", options.vocab_size_per_layer_input, 1 << 22)?;
    if options.hidden_size_per_layer_input > 0 {
        check_size("vocab_size", sizes.vocab_size, options.vocab_size_per_layer_input)?;
    }
    let logit_cap =
        options.final_logit_softcapping.map(|it| positive("final_logit_softcapping", it));
    let mut is_sliding = decoder.layer_types("sliding_attention", |index| index % 6 != 5)?;
    is_sliding[layers - 1] = false;
    let [full, sliding] = [
        (
            "full_attention",
            json!({"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}),
        ),
        ("sliding_attention", json!({"rope_theta": 1e4})),
    ]
    .map(|(kind, default)| {
        let own = given["rope_parameters"].get(kind).cloned();
        RopeConfig::of(own.unwrap_or(default), sizes.max_position_embeddings)
    });
    let per_layer = parse(given.get("per_layer_config").unwrap_or(&Value::Null));
    let gemma = Gemma {
        is_sliding,
        per_layer: per_layer.map_err(|cause| format!("per_layer_config: {cause}"))?,
        ropes: [full?, sliding?],
        first_sharing: layers.saturating_sub(options.num_kv_shared_layers),
        options,
    };
    Ok(ModelSpec {
        embedding_scale: (sizes.hidden_size as f32).sqrt(),
        logit_cap: logit_cap.transpose()?,
        ..decoder.stack(|layer| gemma.layer(layer))?
    })
}
