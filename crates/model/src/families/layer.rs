//! One layer of a [`Decoder`]: its tensors by their usual names, and the usual parts made of them.

use trackyard_kernels::{AttentionShape, Gating};

use super::decoder::{Config, Decoder};
use super::input::Formats;
use super::rope::RopeConfig;
use crate::config::{check_divides, check_size};
use crate::{
    AttentionSpec, BodySpec, ExpertsSpec, LayerId, MatrixSpec, MlpSpec, NormSpec, PartSpec,
    SharedSpec, Slice,
};

pub(super) const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
const MAX_INNER: usize = 1 << 20;

pub(super) enum FeedForward {
    Dense(Box<MlpSpec>),
    Sparse(Box<ExpertsSpec>),
}

impl From<ExpertsSpec> for FeedForward {
    fn from(spec: ExpertsSpec) -> Self {
        Self::Sparse(Box::new(spec))
    }
}

impl From<AttentionSpec> for BodySpec {
    fn from(spec: AttentionSpec) -> Self {
        Self::Attention(Box::new(spec))
    }
}

/// A layer's parts in order, with the experts that one of them names.
pub(super) struct LayerParts {
    pub parts: Vec<PartSpec>,
    pub experts: Option<(LayerId, ExpertsSpec)>,
}

pub(super) struct Layer<'a> {
    pub decoder: &'a Decoder<'a>,
    pub config: &'a Config,
    pub formats: Formats,
    pub index: usize,
    prefix: String,
}

impl<'a> Layer<'a> {
    pub fn new(decoder: &'a Decoder, index: usize, prefix: String) -> Self {
        Self { decoder, config: &decoder.config, formats: decoder.input.formats, index, prefix }
    }

    /// Returns the whole name of one of the layer's modules or tensors.
    pub fn name(&self, name: &str) -> String {
        format!("{}.{name}", self.prefix)
    }

    /// Returns whether this is the layer for multi-token prediction, which has experts and attends
    /// by itself, whatever the config's lists say of the other layers.
    pub fn is_for_prediction(&self) -> bool {
        self.index == self.config.num_hidden_layers
    }

    pub fn has(&self, name: &str) -> bool {
        (self.decoder.input.has)(&self.name(name))
    }

    /// Allows a checkpoint to have this module, which the layer does not use.
    pub fn spare(&self, module: &str) {
        self.decoder.spare_modules.borrow_mut().push(self.name(module));
    }

    /// Returns the usual two parts, each with a norm before it.
    pub fn halves(&self, mixer: BodySpec, feed_forward: FeedForward) -> LayerParts {
        let id = LayerId { track: 0, layer: self.index };
        let (feed_forward, experts) = match feed_forward {
            FeedForward::Dense(mlp) => (BodySpec::Dense(mlp), None),
            FeedForward::Sparse(spec) => (BodySpec::Experts(id), Some((id, *spec))),
        };
        let part = |norm, body| PartSpec::new(self.norm(norm, self.config.hidden_size), body);
        let parts =
            vec![part("input_layernorm", mixer), part("post_attention_layernorm", feed_forward)];
        LayerParts { parts, experts }
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Slice {
        Slice::whole(self.name(name), shape)
    }

    /// Returns a linear module's weight with its bias. `shape` is its outputs and inputs.
    pub fn linear(&self, name: &str, shape: [usize; 2], has_bias: bool) -> Slice {
        let weight = self.tensor(&format!("{name}.weight"), &shape);
        match has_bias {
            true => weight.with_bias(self.tensor(&format!("{name}.bias"), &shape[..1])),
            false => weight,
        }
    }

    /// Returns a matrix in the format for those that every token passes through.
    pub fn matrix(&self, parts: impl Into<Vec<Slice>>) -> MatrixSpec {
        MatrixSpec::stacked(parts.into(), self.formats.attention)
    }

    pub fn norm(&self, name: &str, width: usize) -> NormSpec {
        self.decoder.norm(&self.name(name), width)
    }

    pub fn attention(&self, is_windowed: bool) -> Result<AttentionSpec, String> {
        let &Config { hidden_size, num_attention_heads: heads, .. } = self.config;
        let kv_heads = self.config.num_key_value_heads.unwrap_or(heads);
        let width = self.config.head_dim.unwrap_or(hidden_size / heads);
        let shape = AttentionShape::new(heads, kv_heads, width, 1.0 / (width as f32).sqrt());
        self.attention_of(shape, &self.decoder.rope, is_windowed)
    }

    /// Returns attention with a shape and a RoPE that are not the same in all layers.
    pub fn attention_of(
        &self,
        shape: AttentionShape,
        rope: &RopeConfig,
        is_windowed: bool,
    ) -> Result<AttentionSpec, String> {
        let &Config { hidden_size: width, attention_bias, .. } = self.config;
        check_divides("num_key_value_heads", shape.kv_heads, "num_attention_heads", shape.heads)?;
        check_size("head_dim", shape.head_width, 1 << 12)?;
        let window = self.config.sliding_window.filter(|_| is_windowed);
        check_size("sliding_window", window.unwrap_or(1), 1 << 24)?;
        let linear =
            |name, shape| self.linear(&format!("self_attn.{name}_proj"), shape, attention_bias);
        let qkv = [("q", shape.query_width()), ("k", shape.kv_width()), ("v", shape.kv_width())];
        let qkv = self.matrix(qkv.map(|(name, rows)| linear(name, [rows, width])));
        let output = self.matrix([linear("o", [width, shape.query_width()])]);
        Ok(AttentionSpec {
            rope: Some(rope.rope(shape.head_width)?),
            window,
            ..AttentionSpec::new(shape, qkv, output)
        })
    }

    /// Adds norms of these widths for the queries and the keys.
    pub fn with_norms(&self, spec: AttentionSpec, query: usize, key: usize) -> AttentionSpec {
        let query_norm = Some(self.norm("self_attn.q_norm", query));
        AttentionSpec { query_norm, key_norm: Some(self.norm("self_attn.k_norm", key)), ..spec }
    }

    pub fn with_head_norms(&self, spec: AttentionSpec) -> AttentionSpec {
        let width = spec.shape.head_width;
        self.with_norms(spec, width, width)
    }

    /// Returns a SwiGLU block. `names` are the names of its gate, up and down projections.
    pub fn mlp(&self, module: &str, names: [&str; 3], inner: usize) -> MlpSpec {
        let (width, has_bias) = (self.config.hidden_size, self.config.mlp_bias);
        let shapes = [[inner, width], [inner, width], [width, inner]];
        let linear =
            |at: usize| self.linear(&format!("{module}.{}", names[at]), shapes[at], has_bias);
        self.mlp_of([0, 1, 2].map(linear))
    }

    fn mlp_of(&self, parts: [Slice; 3]) -> MlpSpec {
        let [gate, up, down] = parts;
        MlpSpec {
            swiglu: self.decoder.swiglu,
            ..MlpSpec::new(gate, up, down, self.formats.feed_forward)
        }
    }

    pub fn dense(&self) -> Result<FeedForward, String> {
        check_size("intermediate_size", self.config.intermediate_size, MAX_INNER)?;
        Ok(FeedForward::Dense(Box::new(self.mlp(
            "mlp",
            PROJECTIONS,
            self.config.intermediate_size,
        ))))
    }

    /// Returns the shared expert, or `None` if its size is zero.
    pub fn shared(&self, module: &str, inner: usize) -> Result<Option<SharedSpec>, String> {
        check_size("the shared experts' size", inner.max(1), MAX_INNER)?;
        let mlp = MlpSpec {
            formats: [self.formats.attention; 3],
            ..self.mlp(module, PROJECTIONS, inner)
        };
        Ok((inner > 0).then_some(SharedSpec {
            mlp,
            gate: None,
            input_norm: None,
            output_norm: None,
        }))
    }

    pub fn expert_size(&self) -> usize {
        self.config.moe_intermediate_size.unwrap_or(self.config.intermediate_size)
    }

    /// Returns routed experts with their gate in `module`, and a softmax over the chosen experts.
    pub fn experts_of(
        &self,
        module: &str,
        expert: impl Fn(usize) -> MlpSpec,
    ) -> Result<ExpertsSpec, String> {
        let &Config { hidden_size, num_experts: count, num_experts_per_tok: top_k, .. } =
            self.config;
        check_size("the number of experts", count, 1 << 11)?;
        check_size("num_experts_per_tok", top_k, count)?;
        check_size("an expert's intermediate_size", self.expert_size(), MAX_INNER)?;
        let gate =
            MatrixSpec::new(self.linear(module, [count, hidden_size], false), self.formats.gate);
        Ok(ExpertsSpec::new(gate, Gating::new(top_k), (0..count).map(expert).collect()))
    }

    /// Cuts an expert from a tensor of all gate and up projections and one of all down projections.
    pub fn fused_expert(&self, gate_up: &str, down: &str, index: usize) -> MlpSpec {
        let count = self.config.num_experts;
        let width = self.config.hidden_size;
        let inner = self.expert_size();
        let gate_up = self.tensor(gate_up, &[count, 2 * inner, width]);
        let down = self.tensor(down, &[count, width, inner]).part(index, width);
        let [gate, up] = [0, 1].map(|half| gate_up.part(2 * index + half, inner));
        self.mlp_of([gate, up, down])
    }

    /// Returns routed experts under their usual names, whether their tensors are fused or separate.
    pub fn experts(&self) -> Result<ExpertsSpec, String> {
        let (gate_up, down) = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj");
        let is_fused = self.has(gate_up);
        let mut spec = self.experts_of("mlp.gate", |index| match is_fused {
            true => self.fused_expert(gate_up, down, index),
            false => self.mlp(&format!("mlp.experts.{index}"), PROJECTIONS, self.expert_size()),
        })?;
        spec.gating.renormalizes = self.config.norm_topk_prob;
        Ok(spec)
    }
}
