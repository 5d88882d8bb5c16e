//! What a model computes and where its weights are, whatever its family.
//!
//! A model is a chain of track blocks. Each track of a block starts from the same state and runs
//! its parts alone, and the sum of their results is the next state. Most models have one track.

use std::collections::BTreeMap;
use std::fmt;

use trackyard_kernels::{Balance, Encoding, Gating, MlpShape, Norm, Swiglu, WeightFormat};

use crate::stored::{Spelling, StoredFormats};
use crate::{
    AttentionSpec, DeltaSpec, EncoderSpec, LayerEmbeddingSpec, MatrixSpec, NgramSpec, Slice,
    Weights,
};

#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub vocab_size: usize,
    /// The width of a residual stream.
    pub width: usize,
    /// The number of residual streams, each of which starts as the embedding.
    pub streams: usize,
    pub context_tokens: usize,
    pub embedding_scale: f32,
    /// The factor on what each part adds to the residual stream.
    pub residual_scale: f32,
    pub logit_scale: f32,
    /// A soft cap, which replaces each logit by `cap × tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
    pub embedding: MatrixSpec,
    pub blocks: Vec<BlockSpec>,
    /// Whether a track group may split the attention heads. That needs an ordinary model: one
    /// track, with no norm other than the one before each part.
    pub(crate) splits_by_heads: bool,
    pub experts: BTreeMap<LayerId, ExpertsSpec>,
    /// The rule that makes one stream of several after the last layer.
    pub merge: Option<StreamsSpec>,
    pub final_norm: Option<NormSpec>,
    /// The output matrix, or `None` where it is tied to the embedding.
    pub output: Option<MatrixSpec>,
    pub encoder: Option<EncoderSpec>,
    /// The layer for multi-token prediction, as a model of its own that starts from this one's last
    /// state. Only a spec that has seen the checkpoint's tensors has it.
    pub(crate) prediction: Option<Box<ModelSpec>>,
    pub weights: Weights,
    /// The quantized formats that the config declares for the checkpoint's tensors.
    pub(crate) stored_formats: StoredFormats,
    /// The modules that a checkpoint may have among its layers although they are not used.
    pub(crate) spare_modules: Vec<String>,
    pub(crate) is_compressed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LayerId {
    pub track: usize,
    pub layer: usize,
}

impl fmt::Display for LayerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer {} of track {}", self.layer, self.track)
    }
}

/// A track block: the layers between two sync points.
#[derive(Clone, Debug)]
pub struct BlockSpec {
    /// The block's tracks: either one, or as many as the model has.
    pub tracks: Vec<TrackSpec>,
    /// The factor on each track's result, where there are several tracks.
    pub scale: f32,
}

/// One track's share of one block.
#[derive(Clone, Debug, Default)]
pub struct TrackSpec {
    pub entry_norm: Option<NormSpec>,
    pub parts: Vec<PartSpec>,
    pub exit_norm: Option<NormSpec>,
}

/// Half a layer: `state = post_norm(state + update_norm(body(pre_norm(state))))`.
#[derive(Clone, Debug)]
pub struct PartSpec {
    /// The rule by which the part reads and writes several streams. The norm before it still applies.
    pub streams: Option<StreamsSpec>,
    pub pre_norm: Option<NormSpec>,
    pub body: BodySpec,
    pub update_norm: Option<NormSpec>,
    pub post_norm: Option<NormSpec>,
    /// Whether the result includes the incoming state. It is the update alone where another track
    /// carries the state.
    pub keeps_state: bool,
    /// A single number that multiplies the state after the part.
    pub state_scale: Option<Slice>,
}

/// How one input is made of several residual streams, and how an update goes back into them.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "only a model's last rule is ever the small one")]
pub enum StreamsSpec {
    /// The input is the mean of the streams. Nothing goes back.
    Mean,
    /// Hyper-connections, whose logits are a projection of all streams after one norm.
    Balanced { norm: NormSpec, logits: MatrixSpec, biases: Slice, scales: Slice, settings: Balance },
    /// The input is the mean of the normalised streams, each column times a gate of low rank. The
    /// update goes into each stream with a weight that `write` gives the logit of.
    Gated { norm: NormSpec, bottleneck: MatrixSpec, gate: MatrixSpec, write: Option<MatrixSpec> },
}

#[derive(Clone, Debug)]
pub enum BodySpec {
    Attention(Box<AttentionSpec>),
    Delta(Box<DeltaSpec>),
    Ngram(Box<NgramSpec>),
    LayerEmbedding(Box<LayerEmbeddingSpec>),
    Join(Box<JoinSpec>),
    Dense(Box<MlpSpec>),
    /// A mixture of experts, by its key in [`ModelSpec::experts`].
    Experts(LayerId),
}

/// The start of a prediction layer. Each stream becomes a projection of itself, plus a projection
/// of the row's embedding.
#[derive(Clone, Debug)]
pub struct JoinSpec {
    pub embedding_norm: NormSpec,
    pub embedding: MatrixSpec,
    pub state_norm: NormSpec,
    pub state: MatrixSpec,
}

#[derive(Clone, Debug)]
pub struct NormSpec {
    /// The norm's weights, or `None` where they are all one.
    pub weight: Option<Slice>,
    /// A constant that is added to each weight.
    pub offset: f32,
    /// A constant that then multiplies each weight.
    pub factor: f32,
    /// The number of columns that are normalised together. The weights may cover several such runs.
    pub width: usize,
    pub norm: Norm,
}

/// A mixture-of-experts layer.
#[derive(Clone, Debug)]
pub struct ExpertsSpec {
    /// The norm with which the gate reads the residual stream, unless it reads the experts' input.
    pub gate_norm: Option<NormSpec>,
    pub gate: MatrixSpec,
    pub gating: Gating,
    /// The experts of each token, where the gate only weights them.
    pub chosen_by_token: Option<Slice>,
    /// A factor on each expert's weight.
    pub weight_scales: Option<Slice>,
    /// A bias that is added to the scores that experts are chosen by.
    pub choice_bias: Option<Slice>,
    /// The encoding in which a row is sent to this layer's experts. All of them must accept it.
    pub encoding: Encoding,
    /// The routed experts. Each is one shard, and may have its own size.
    pub experts: Vec<MlpSpec>,
    /// The norm of the routed experts' sum, before the shared expert's output is added.
    pub sums_norm: Option<NormSpec>,
    pub shared: Option<SharedSpec>,
}

/// An expert that every row passes through, and that therefore stays with the track.
#[derive(Clone, Debug)]
pub struct SharedSpec {
    pub mlp: MlpSpec,
    /// A projection to one output, whose sigmoid is the expert's weight.
    pub gate: Option<MatrixSpec>,
    /// The norm with which it reads the residual stream, unless it reads the routed experts' input.
    pub input_norm: Option<NormSpec>,
    pub output_norm: Option<NormSpec>,
}

/// A SwiGLU block.
#[derive(Clone, Debug)]
pub struct MlpSpec {
    pub gate: Slice,
    pub up: Slice,
    pub down: Slice,
    /// The formats of the gate, up and down projections.
    pub formats: [WeightFormat; 3],
    pub swiglu: Swiglu,
    /// The rank of the adapter that makes up for some of the quantization error, or zero for none.
    pub recovery_rank: usize,
}

impl BlockSpec {
    pub(crate) fn single(parts: Vec<PartSpec>) -> Self {
        Self { tracks: vec![TrackSpec { parts, ..TrackSpec::default() }], scale: 1.0 }
    }
}

impl PartSpec {
    pub(crate) fn new(pre_norm: NormSpec, body: BodySpec) -> Self {
        Self { pre_norm: Some(pre_norm), ..Self::without_norm(body) }
    }

    pub(crate) fn without_norm(body: BodySpec) -> Self {
        Self {
            streams: None,
            pre_norm: None,
            body,
            update_norm: None,
            post_norm: None,
            keeps_state: true,
            state_scale: None,
        }
    }

    /// Returns whether the part is `state += body(pre_norm(state))`.
    pub(crate) fn is_plain(&self) -> bool {
        let has_norms = self.update_norm.is_some() || self.post_norm.is_some();
        !has_norms && self.streams.is_none() && self.state_scale.is_none()
    }

    pub(crate) fn writes_cache(&self) -> bool {
        self.body.caches().iter().any(|cache| cache.own().is_some())
    }

    pub fn attention(&self) -> Option<&AttentionSpec> {
        match &self.body {
            BodySpec::Attention(attention) => Some(attention),
            _ => None,
        }
    }
}

impl ExpertsSpec {
    pub(crate) fn new(gate: MatrixSpec, gating: Gating, experts: Vec<MlpSpec>) -> Self {
        let encoding = experts.first().map(|mlp| mlp.formats[0].encoding()).unwrap_or_default();
        Self {
            gate_norm: None,
            gate,
            gating,
            chosen_by_token: None,
            weight_scales: None,
            choice_bias: None,
            encoding,
            experts,
            sums_norm: None,
            shared: None,
        }
    }
}

impl NormSpec {
    pub(crate) fn new(weight: Slice, epsilon: f32) -> Self {
        let unweighted = Self::unweighted(weight.inputs(), epsilon);
        Self { weight: Some(weight), ..unweighted }
    }

    pub(crate) fn unweighted(width: usize, epsilon: f32) -> Self {
        Self { weight: None, offset: 0.0, factor: 1.0, width, norm: Norm::new(epsilon) }
    }
}

impl MlpSpec {
    pub(crate) fn new(gate: Slice, up: Slice, down: Slice, format: WeightFormat) -> Self {
        Self { gate, up, down, formats: [format; 3], swiglu: Swiglu::default(), recovery_rank: 0 }
    }

    pub fn shape(&self) -> MlpShape {
        let &Self { formats, swiglu, recovery_rank, .. } = self;
        let has_bias = self.parts().iter().any(|part| part.bias.is_some());
        let (width, inner) = (self.gate.inputs(), self.gate.outputs());
        MlpShape { width, inner, formats, has_bias, swiglu, recovery_rank }
    }

    pub fn parts(&self) -> [&Slice; 3] {
        [&self.gate, &self.up, &self.down]
    }

    /// Returns the formats of the two [`MlpSpec::halves`], where each half has only one.
    pub fn half_formats(&self) -> [WeightFormat; 2] {
        [self.formats[0], self.formats[2]]
    }

    /// Returns the projections that read the block's input, and the one that writes its output.
    pub fn halves(&self) -> [Vec<&Slice>; 2] {
        [vec![&self.gate, &self.up], vec![&self.down]]
    }
}

impl ModelSpec {
    /// Returns a model of one stream with tied weights, no experts and no constant factors.
    pub(crate) fn new(
        embedding: MatrixSpec,
        blocks: Vec<BlockSpec>,
        final_norm: NormSpec,
        context_tokens: usize,
    ) -> Self {
        Self {
            vocab_size: embedding.parts[0].outputs(),
            width: embedding.parts[0].inputs(),
            streams: 1,
            context_tokens,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
            embedding,
            blocks,
            splits_by_heads: true,
            experts: BTreeMap::new(),
            merge: None,
            final_norm: Some(final_norm),
            output: None,
            encoder: None,
            prediction: None,
            weights: Weights::default(),
            stored_formats: StoredFormats::default(),
            spare_modules: Vec::new(),
            is_compressed: false,
        }
    }

    pub(crate) fn with_streams(self, streams: usize, merge: StreamsSpec) -> Self {
        Self { streams, merge: Some(merge), ..self }
    }

    /// Returns the spec of a family whose files may have other names for its tensors.
    pub(crate) fn spelled(mut self, spelling: Spelling) -> Self {
        self.stored_formats.spelling = spelling;
        self
    }

    /// Returns the width of all residual streams together.
    pub fn state_width(&self) -> usize {
        self.streams * self.width
    }

    /// Returns whether a layer reads the embedding, which must then last through a step.
    pub fn keeps_embedding(&self) -> bool {
        self.parts(0).any(|it| matches!(it.body, BodySpec::LayerEmbedding(_) | BodySpec::Join(_)))
    }

    /// Returns whether this is another model's layer for multi-token prediction. Its rows start as
    /// that model's last states, and it shares that model's embedding and output matrix.
    pub fn is_prediction_layer(&self) -> bool {
        self.parts(0).any(|part| matches!(part.body, BodySpec::Join(_)))
    }

    pub fn tracks(&self) -> usize {
        self.blocks.iter().map(|block| block.tracks.len()).max().unwrap_or(1)
    }

    pub(crate) fn parts(&self, track: usize) -> impl Iterator<Item = &PartSpec> {
        self.blocks.iter().filter_map(move |block| block.tracks.get(track)).flat_map(|t| &t.parts)
    }

    pub fn attentions(&self, track: usize) -> impl Iterator<Item = &AttentionSpec> {
        self.parts(track).filter_map(PartSpec::attention)
    }

    pub fn deltas(&self, track: usize) -> impl Iterator<Item = &DeltaSpec> {
        self.parts(track).filter_map(|part| match &part.body {
            BodySpec::Delta(delta) => Some(&**delta),
            _ => None,
        })
    }

    pub fn shard(&self, layer: LayerId, expert: usize) -> Option<&MlpSpec> {
        self.experts.get(&layer)?.experts.get(expert)
    }

    /// Returns every routed expert, with its layer and its index there.
    pub fn shards(&self) -> impl Iterator<Item = (LayerId, usize, &MlpSpec)> {
        self.experts.iter().flat_map(|(&layer, spec)| {
            spec.experts.iter().enumerate().map(move |(expert, mlp)| (layer, expert, mlp))
        })
    }

    /// Returns each layer's routed experts or its dense SwiGLU block, ordered by track block and
    /// then by track.
    pub fn feed_forwards(&self) -> impl Iterator<Item = &[MlpSpec]> {
        let parts =
            self.blocks.iter().flat_map(|block| &block.tracks).flat_map(|track| &track.parts);
        parts.filter_map(|part| match &part.body {
            BodySpec::Dense(mlp) => Some(std::slice::from_ref(&**mlp)),
            BodySpec::Experts(layer) => Some(&self.experts[layer].experts[..]),
            _ => None,
        })
    }

    /// Calls `change` on each SwiGLU block, with its layer's index among
    /// [`ModelSpec::feed_forwards`] and its own index in that layer.
    pub(crate) fn change_feed_forwards<E>(
        &mut self,
        mut change: impl FnMut(usize, usize, &mut MlpSpec) -> Result<(), E>,
    ) -> Result<(), E> {
        let tracks = self.blocks.iter_mut().flat_map(|block| &mut block.tracks);
        let mut layer = 0;
        for part in tracks.flat_map(|track| &mut track.parts) {
            let mlps = match &mut part.body {
                BodySpec::Dense(mlp) => std::slice::from_mut(&mut **mlp),
                BodySpec::Experts(id) => {
                    self.experts.get_mut(id).map_or(&mut [][..], |it| &mut it.experts)
                }
                _ => continue,
            };
            mlps.iter_mut().enumerate().try_for_each(|(index, mlp)| change(layer, index, mlp))?;
            layer += 1;
        }
        Ok(())
    }

    /// Returns whether `trackyard compress` wrote the checkpoint.
    pub fn is_compressed(&self) -> bool {
        self.is_compressed
    }

    /// Returns the number of blocks up to the last one that writes a cache. Later blocks matter
    /// only to rows whose logits are needed.
    pub fn blocks_with_state(&self) -> usize {
        self.blocks
            .iter()
            .rposition(|block| block.tracks[0].parts.iter().any(PartSpec::writes_cache))
            .map_or(0, |last| last + 1)
    }
}
