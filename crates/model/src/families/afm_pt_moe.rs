//! Apple's Parallel-Track MoE. Its tensors are `[track, (expert,) input, output]`.

use std::collections::BTreeMap;

use serde::Deserialize;
use trackyard_kernels::{AttentionShape, Gating, Norm, Rope};

use super::input::{FamilyInput, Formats};
use super::tamm;
use crate::config::{check_divides, check_size, positive};
use crate::{
    AttentionSpec, BlockSpec, BodySpec, ExpertsSpec, LayerId, MatrixSpec, ModelSpec, NormSpec,
    PartSpec, Slice, TrackSpec,
};

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum NormKind {
    RmsNorm,
    PreScaleRmsNorm,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum AttentionKind {
    #[serde(alias = "local")]
    LocalRope,
    GlobalNope,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum FeedForwardKind {
    Dense,
    Sparse,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    vocab_size: usize,
    num_tracks: usize,
    num_layers_per_track: usize,
    num_layers_per_track_per_sync_point: usize,
    hidden_dim: usize,
    attention_hidden_dim: usize,
    dense_feed_forward_hidden_dim: usize,
    sparse_feed_forward_hidden_dim: usize,
    num_heads: usize,
    num_kv_heads: Option<usize>,
    rope_theta: f32,
    attention_layer_pattern: Vec<AttentionKind>,
    /// The window of local attention, not counting the current token.
    local_attention_window_size: usize,
    feed_forward_layer_pattern: Vec<FeedForwardKind>,
    num_experts: usize,
    num_experts_per_token: usize,
    experts_router_logits_cap: Option<f32>,
    pre_norm: Option<NormKind>,
    post_norm: Option<NormKind>,
    pre_residual_norm: Option<NormKind>,
    tracks_dispatch_norm: Option<NormKind>,
    tracks_combine_norm: Option<NormKind>,
    scale_qk_norm: bool,
    norm_eps: f32,
    tracks_combine_op: String,
}

/// The defaults are those of tamm 0.2, which leaves them out of its JSON.
impl Default for Config {
    fn default() -> Self {
        use AttentionKind::{GlobalNope, LocalRope};
        Self {
            vocab_size: 153_600,
            num_tracks: 8,
            num_layers_per_track: 48,
            num_layers_per_track_per_sync_point: 4,
            hidden_dim: 2048,
            attention_hidden_dim: 512,
            dense_feed_forward_hidden_dim: 5888,
            sparse_feed_forward_hidden_dim: 2944,
            num_heads: 4,
            num_kv_heads: None,
            rope_theta: 500_000.0,
            attention_layer_pattern: vec![LocalRope, LocalRope, LocalRope, GlobalNope],
            local_attention_window_size: 4096,
            feed_forward_layer_pattern: vec![FeedForwardKind::Dense, FeedForwardKind::Sparse],
            num_experts: 40,
            num_experts_per_token: 2,
            experts_router_logits_cap: Some(50.0),
            pre_norm: Some(NormKind::RmsNorm),
            post_norm: None,
            pre_residual_norm: None,
            tracks_dispatch_norm: None,
            tracks_combine_norm: None,
            scale_qk_norm: true,
            norm_eps: 1e-5,
            tracks_combine_op: "mean".into(),
        }
    }
}

impl Config {
    fn check(&self) -> Result<(), String> {
        let (layers, depth) = (self.num_layers_per_track, self.num_layers_per_track_per_sync_point);
        check_size("num_tracks", self.num_tracks, 64)?;
        check_size("num_layers_per_track", layers, 1 << 9)?;
        check_divides(
            "num_layers_per_track_per_sync_point",
            depth,
            "num_layers_per_track",
            layers,
        )?;
        check_size("hidden_dim", self.hidden_dim, 1 << 16)?;
        let uses = |kind| self.feed_forward_layer_pattern.iter().take(layers).any(|k| *k == kind);
        if uses(FeedForwardKind::Dense) {
            check_size(
                "dense_feed_forward_hidden_dim",
                self.dense_feed_forward_hidden_dim,
                1 << 20,
            )?;
        }
        if uses(FeedForwardKind::Sparse) {
            let (inner, experts) = (self.sparse_feed_forward_hidden_dim, self.num_experts);
            check_size("sparse_feed_forward_hidden_dim", inner, 1 << 20)?;
            check_size("num_experts", experts, 1 << 11)?;
            check_size("num_experts_per_token", self.num_experts_per_token, experts)?;
            check_size("tracks × layers × experts", self.num_tracks * layers * experts, 1 << 20)?;
        }
        let window = self.local_attention_window_size.saturating_add(1);
        check_size("local_attention_window_size + 1", window, 1 << 24)?;
        let attention = &self.attention_layer_pattern;
        let feed_forward = &self.feed_forward_layer_pattern;
        check_size("the length of attention_layer_pattern", attention.len(), 1 << 9)?;
        check_size("the length of feed_forward_layer_pattern", feed_forward.len(), 1 << 9)?;
        positive("experts_router_logits_cap", self.experts_router_logits_cap.unwrap_or(1.0))
            .map(drop)
    }
}

/// Names one track's tensors under a prefix.
#[derive(Clone)]
struct Scope<'a> {
    config: &'a Config,
    formats: Formats,
    track: usize,
    prefix: String,
}

impl Scope<'_> {
    fn within(&self, name: &str) -> Self {
        Self { prefix: format!("{}.{name}", self.prefix), ..self.clone() }
    }

    /// Returns the tensor that stacks all tracks. `shape` is the shape of one track's part.
    fn tensor(&self, name: &str, shape: &[usize]) -> Slice {
        Slice::whole(
            format!("{}.{name}.weight", self.prefix),
            &[&[self.config.num_tracks], shape].concat(),
        )
    }

    fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Slice {
        self.tensor(name, &[inputs, outputs]).part(self.track, inputs).transposed()
    }

    fn norm(&self, name: &str, kind: Option<NormKind>, width: usize) -> Option<NormSpec> {
        let norm = Norm {
            epsilon: self.config.norm_eps,
            weights_first: kind? == NormKind::PreScaleRmsNorm,
        };
        Some(NormSpec {
            norm,
            ..NormSpec::new(self.tensor(name, &[width]).part(self.track, 1), norm.epsilon)
        })
    }

    fn part(&self, body: BodySpec) -> PartSpec {
        let (config, width) = (self.config, self.config.hidden_dim);
        let residual = self.within("residual_connection");
        PartSpec {
            pre_norm: self.norm("norm", config.pre_norm, width),
            update_norm: residual.norm("pre_residual_norm", config.pre_residual_norm, width),
            post_norm: residual.norm("post_norm", config.post_norm, width),
            ..PartSpec::without_norm(body)
        }
    }

    fn attention(&self, kind: AttentionKind, shape: AttentionShape, rope: Rope) -> PartSpec {
        let (config, width) = (self.config, self.config.hidden_dim);
        let (rope, window) = match kind {
            AttentionKind::LocalRope => (Some(rope), Some(config.local_attention_window_size + 1)),
            AttentionKind::GlobalNope => (None, None),
        };
        let head_norm = |name| {
            let norm = self.norm(name, Some(NormKind::RmsNorm), shape.head_width)?;
            Some(NormSpec { weight: norm.weight.filter(|_| config.scale_qk_norm), ..norm })
        };
        let fused = self.linear("qkv_transform.fused_linear", width, shape.qkv_width());
        let output = self.linear("output_transform", shape.query_width(), width);
        let [qkv, output] = [fused, output].map(|it| MatrixSpec::new(it, self.formats.attention));
        self.part(BodySpec::Attention(Box::new(AttentionSpec {
            rope,
            query_norm: head_norm("qk_norm.query_norm"),
            key_norm: head_norm("qk_norm.key_norm"),
            norms_after_rope: true,
            window,
            ..AttentionSpec::new(shape, qkv, output)
        })))
    }

    fn dense(&self) -> PartSpec {
        let linear = |name: &str, inputs, outputs| self.linear(name, inputs, outputs);
        let (width, inner) = (self.config.hidden_dim, self.config.dense_feed_forward_hidden_dim);
        self.part(BodySpec::Dense(Box::new(tamm::mlp(linear, width, inner, self.formats))))
    }

    fn experts(&self) -> ExpertsSpec {
        let (config, width, count) = (self.config, self.config.hidden_dim, self.config.num_experts);
        let expert = |index: usize| {
            let linear = |name: &str, inputs, outputs| {
                let all = self.tensor(&format!("experts.{name}"), &[count, inputs, outputs]);
                all.part(self.track * count + index, inputs).transposed()
            };
            tamm::mlp(linear, width, config.sparse_feed_forward_hidden_dim, self.formats)
        };
        let gate =
            MatrixSpec::new(self.linear("router.input_transform", width, count), self.formats.gate);
        let gating = Gating {
            logit_cap: config.experts_router_logits_cap,
            ..Gating::new(config.num_experts_per_token)
        };
        ExpertsSpec::new(gate, gating, (0..count).map(expert).collect())
    }
}

fn cyclic<T: Copy>(pattern: &[T], layer: usize) -> T {
    pattern[layer % pattern.len()]
}

pub(super) fn spec(FamilyInput { config, formats, .. }: FamilyInput) -> Result<ModelSpec, String> {
    let config: &Config = &tamm::parse_options(config)?;
    config.check()?;
    let shape = tamm::shape(
        "attention_hidden_dim",
        config.attention_hidden_dim,
        config.num_heads,
        config.num_kv_heads,
    )?;
    let rope = tamm::rope(config.rope_theta, &shape)?;
    let scale = match config.tracks_combine_op.to_lowercase().as_str() {
        "mean" => 1.0 / config.num_tracks as f32,
        "sum" => 1.0,
        other => return Err(format!("tracks_combine_op must be mean or sum, but is {other:?}")),
    };

    let (width, depth) = (config.hidden_dim, config.num_layers_per_track_per_sync_point);
    let mut experts = BTreeMap::new();
    let mut share = |block: usize, track: usize| {
        let scope = Scope { config, formats, track, prefix: format!("layers.segment_{block}") };
        let parts = (0..depth).flat_map(|index| {
            let id = LayerId { track, layer: block * depth + index };
            let within = |part: &str| scope.within(&format!("layer_{index}.{part}"));
            let (attention, feed_forward) = (within("attention"), within("feed_forward"));
            let feed_forward = match cyclic(&config.feed_forward_layer_pattern, id.layer) {
                FeedForwardKind::Dense => feed_forward.dense(),
                FeedForwardKind::Sparse => {
                    experts.insert(id, feed_forward.experts());
                    feed_forward.part(BodySpec::Experts(id))
                }
            };
            let kind = cyclic(&config.attention_layer_pattern, id.layer);
            [attention.attention(kind, shape, rope), feed_forward]
        });
        TrackSpec {
            parts: parts.collect(),
            entry_norm: scope.norm("input_transform.norm", config.tracks_dispatch_norm, width),
            exit_norm: scope.norm("output_transform.norm", config.tracks_combine_norm, width),
        }
    };
    let block = |block| BlockSpec {
        tracks: (0..config.num_tracks).map(|track| share(block, track)).collect(),
        scale,
    };
    let blocks = (0..config.num_layers_per_track / depth).map(block).collect();
    Ok(ModelSpec {
        experts,
        splits_by_heads: false,
        ..tamm::model(config.vocab_size, width, config.norm_eps, blocks, formats)?
    })
}
