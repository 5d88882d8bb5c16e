//! What a model computes and where its weights are, whatever its family.
//!
//! A model is a chain of track blocks. Each track of a block starts from the same state and runs
//! its parts alone, and the sum of their results is the next state. Most models have one track.

use std::collections::BTreeMap;
use std::fmt;

use trackyard_kernels::{
    AttentionShape, DeltaShape, DeltaWeights, Encoding, Gating, MlpShape, Norm, Rope, Swiglu,
    WeightFormat,
};

use crate::stored::StoredFormats;
use crate::{EncoderSpec, MatrixSpec, Slice, Weights};

#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub width: usize,
    pub context_tokens: usize,
    pub embedding_scale: f32,
    /// The factor on what each part adds to the residual stream.
    pub residual_scale: f32,
    pub logit_scale: f32,
    pub embedding: MatrixSpec,
    pub blocks: Vec<BlockSpec>,
    /// Whether a track group may split the attention heads. That needs an ordinary model: one
    /// track, with no norm other than the one before each part.
    pub(crate) splits_by_heads: bool,
    pub experts: BTreeMap<LayerId, ExpertsSpec>,
    pub final_norm: NormSpec,
    /// The output matrix, or `None` where it is tied to the embedding.
    pub output: Option<MatrixSpec>,
    pub encoder: Option<EncoderSpec>,
    pub weights: Weights,
    /// The quantized formats that the config declares for the checkpoint's tensors.
    pub(crate) stored_formats: StoredFormats,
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
    pub pre_norm: Option<NormSpec>,
    pub body: BodySpec,
    pub update_norm: Option<NormSpec>,
    pub post_norm: Option<NormSpec>,
    /// Whether the result includes the incoming state. It is the update alone where another track
    /// carries the state.
    pub keeps_state: bool,
}

#[derive(Clone, Debug)]
pub enum BodySpec {
    Attention(Box<AttentionSpec>),
    Delta(Box<DeltaSpec>),
    Dense(Box<MlpSpec>),
    /// A mixture of experts, by its key in [`ModelSpec::experts`].
    Experts(LayerId),
}

#[derive(Clone, Debug)]
pub struct NormSpec {
    /// The norm's weights, or `None` where they are all one.
    pub weight: Option<Slice>,
    /// A constant that is added to each weight.
    pub offset: f32,
    pub width: usize,
    pub norm: Norm,
}

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub shape: AttentionShape,
    pub rope: Option<Rope>,
    /// The query and key norms each cover one head or all heads at once, as their widths say.
    pub query_norm: Option<NormSpec>,
    pub key_norm: Option<NormSpec>,
    /// Whether the query and key norms come after RoPE, instead of before it.
    pub norms_after_rope: bool,
    /// The number of positions that a query attends to, its own included, or `None` for all.
    pub window: Option<usize>,
    /// The earlier cache of the track that this layer reads, instead of keeping one.
    pub shares_cache: Option<usize>,
    /// The projection to queries, keys and values. It gives only queries where the cache is shared,
    /// and only the latent in latent attention.
    pub qkv: MatrixSpec,
    pub latent: Option<LatentSpec>,
    pub sinks: Option<Slice>,
    /// A projection whose sigmoid multiplies the heads' results.
    pub gate: Option<MatrixSpec>,
    pub output: MatrixSpec,
}

/// Multi-head latent attention (MLA).
///
/// Keys and values are never made from the latent. Their matrices are applied to the queries and
/// the results instead, so that attention reads only what is cached.
#[derive(Clone, Debug)]
pub struct LatentSpec {
    /// The norm of the latent's columns that RoPE does not rotate.
    pub norm: NormSpec,
    /// A low-rank projection and its norm, where queries are not made straight from the input.
    pub query_bottleneck: Option<(MatrixSpec, NormSpec)>,
    pub nope_queries: MatrixSpec,
    pub rope_queries: MatrixSpec,
    /// The matrix for each head that takes a query without RoPE into the latent's space.
    pub absorb: MatrixSpec,
    /// The matrix for each head that takes a result from the latent's space to a value.
    pub expand: MatrixSpec,
}

/// A gated DeltaNet layer.
#[derive(Clone, Debug)]
pub struct DeltaSpec {
    pub shape: DeltaShape,
    pub input: MatrixSpec,
    pub weights: DeltaWeights<Slice>,
    /// The norm of each head's result, which the SiLU of `gate` then multiplies.
    pub norm: NormSpec,
    pub gate: MatrixSpec,
    pub output: MatrixSpec,
}

/// A mixture-of-experts layer.
#[derive(Clone, Debug)]
pub struct ExpertsSpec {
    pub gate: MatrixSpec,
    pub gating: Gating,
    /// A bias that is added to the scores that experts are chosen by.
    pub choice_bias: Option<Slice>,
    /// The encoding in which a row is sent to this layer's experts. All of them must accept it.
    pub encoding: Encoding,
    /// The routed experts. Each is one shard, and may have its own size.
    pub experts: Vec<MlpSpec>,
    pub shared: Option<SharedSpec>,
}

/// An expert that every row passes through, and that therefore stays with the track.
#[derive(Clone, Debug)]
pub struct SharedSpec {
    pub mlp: MlpSpec,
    /// A projection to one output, whose sigmoid is the expert's weight.
    pub gate: Option<MatrixSpec>,
}

/// A SwiGLU block.
#[derive(Clone, Debug)]
pub struct MlpSpec {
    pub gate: Slice,
    pub up: Slice,
    pub down: Slice,
    /// The format of the gate and up projections, and the format of the down projection.
    pub formats: [WeightFormat; 2],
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
        Self {
            pre_norm: Some(pre_norm),
            body,
            update_norm: None,
            post_norm: None,
            keeps_state: true,
        }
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
        Self { gate, gating, choice_bias: None, encoding, experts, shared: None }
    }
}

impl AttentionSpec {
    /// Returns plain attention over all positions, without RoPE, norms, sinks or a gate.
    pub(crate) fn new(shape: AttentionShape, qkv: MatrixSpec, output: MatrixSpec) -> Self {
        Self {
            shape,
            rope: None,
            query_norm: None,
            key_norm: None,
            norms_after_rope: false,
            window: None,
            shares_cache: None,
            qkv,
            latent: None,
            sinks: None,
            gate: None,
            output,
        }
    }
}

impl NormSpec {
    pub(crate) fn new(weight: Slice, epsilon: f32) -> Self {
        Self { width: weight.inputs(), weight: Some(weight), offset: 0.0, norm: Norm::new(epsilon) }
    }
}

impl MlpSpec {
    pub(crate) fn new(gate: Slice, up: Slice, down: Slice, format: WeightFormat) -> Self {
        Self { gate, up, down, formats: [format; 2], swiglu: Swiglu::default(), recovery_rank: 0 }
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

    /// Returns the projections that have each of the two [`MlpSpec::formats`].
    pub fn halves(&self) -> [Vec<&Slice>; 2] {
        [vec![&self.gate, &self.up], vec![&self.down]]
    }
}

impl ModelSpec {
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
        let writes = |part: &PartSpec| part.body.caches().iter().any(|it| it.own().is_some());
        self.blocks
            .iter()
            .rposition(|block| block.tracks[0].parts.iter().any(writes))
            .map_or(0, |last| last + 1)
    }
}
