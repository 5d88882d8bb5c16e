//! What a model computes and where its weights are, whatever its family.
//!
//! A model is a chain of track blocks. Each track of a block starts from the same state and runs
//! its parts alone, and the sum of their results is the next state. An ordinary model has one track.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use trackyard_kernels::{
    AttentionShape, BLOCK, DeltaShape, DeltaWeights, Encoding, Gating, MatrixShape, MlpShape, Norm,
    Rope, Swiglu, WeightFormat,
};

use crate::storage::Quantization;
use crate::{EncoderSpec, Slice, Weights};

#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub vocab_size: usize,
    /// Of the residual stream.
    pub width: usize,
    pub context_tokens: usize,
    pub embedding_scale: f32,
    /// Multiplies what each part adds to the residual stream.
    pub residual_scale: f32,
    pub logit_scale: f32,
    pub embedding: MatrixSpec,
    pub blocks: Vec<BlockSpec>,
    /// True of an ordinary model: one track, with no norm but before each part.
    pub(crate) splits_by_heads: bool,
    pub experts: BTreeMap<LayerId, ExpertsSpec>,
    pub final_norm: NormSpec,
    /// `None` where it is tied to the embedding.
    pub output: Option<MatrixSpec>,
    pub encoder: Option<EncoderSpec>,
    pub weights: Weights,
    pub(crate) quantization: Quantization,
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

#[derive(Clone, Debug)]
pub struct BlockSpec {
    /// One, or as many as the model has.
    pub tracks: Vec<TrackSpec>,
    /// Multiplies each result of several tracks.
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
    /// False where the result is the update alone, since another track carries the state.
    pub keeps_state: bool,
}

#[derive(Clone, Debug)]
pub enum BodySpec {
    Attention(Box<AttentionSpec>),
    Delta(Box<DeltaSpec>),
    Dense(Box<MlpSpec>),
    /// Those in [`ModelSpec::experts`].
    Experts(LayerId),
}

#[derive(Clone, Debug)]
pub struct NormSpec {
    /// `None` for ones.
    pub weight: Option<Slice>,
    /// Added to each weight.
    pub offset: f32,
    pub width: usize,
    pub norm: Norm,
}

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub shape: AttentionShape,
    pub rope: Option<Rope>,
    /// Each is of one head, or of all heads as one, as its width says.
    pub query_norm: Option<NormSpec>,
    pub key_norm: Option<NormSpec>,
    /// Whether those come after the rotation.
    pub norms_last: bool,
    /// The number of positions that a query attends to, its own included. `None` is all.
    pub window: Option<usize>,
    /// The earlier cache of the track that this layer reads, instead of keeping one.
    pub shares_cache: Option<usize>,
    /// Queries, keys and values; or queries alone where the cache is shared; or a latent alone.
    pub qkv: MatrixSpec,
    pub latent: Option<LatentSpec>,
    pub sinks: Option<Slice>,
    /// Its sigmoid multiplies the heads' results.
    pub gate: Option<MatrixSpec>,
    pub output: MatrixSpec,
}

/// Keys and values are never made from the latent. Their matrices go onto the queries and the
/// results instead, so that attention reads only what is cached.
#[derive(Clone, Debug)]
pub struct LatentSpec {
    /// Of the latent's columns that do not turn.
    pub norm: NormSpec,
    /// What the queries are made from, if not from the input.
    pub query_bottleneck: Option<(MatrixSpec, NormSpec)>,
    pub nope_queries: MatrixSpec,
    pub rope_queries: MatrixSpec,
    /// Both by head: from a plain query into the latent's space, and from there to a value.
    pub absorb: MatrixSpec,
    pub expand: MatrixSpec,
}

/// A gated DeltaNet layer.
#[derive(Clone, Debug)]
pub struct DeltaSpec {
    pub shape: DeltaShape,
    pub input: MatrixSpec,
    pub weights: DeltaWeights<Slice>,
    /// Of each head's result, which the SiLU of `gate` then multiplies.
    pub norm: NormSpec,
    pub gate: MatrixSpec,
    pub output: MatrixSpec,
}

#[derive(Clone, Debug)]
pub struct ExpertsSpec {
    pub gate: MatrixSpec,
    pub gating: Gating,
    /// Added to the scores that experts are chosen by.
    pub choice_bias: Option<Slice>,
    /// How a row is sent to this layer's experts, all of which must take it.
    pub encoding: Encoding,
    /// Each is one shard, and may have its own size.
    pub experts: Vec<MlpSpec>,
    pub shared: Option<SharedSpec>,
}

/// An expert that every row takes, and so stays with the track.
#[derive(Clone, Debug)]
pub struct SharedSpec {
    pub mlp: MlpSpec,
    /// One output, whose sigmoid is the expert's weight.
    pub gate: Option<MatrixSpec>,
}

/// A SwiGLU block.
#[derive(Clone, Debug)]
pub struct MlpSpec {
    pub gate: Slice,
    pub up: Slice,
    pub down: Slice,
    /// Of the gate and up projections, and of the down one.
    pub formats: [WeightFormat; 2],
    pub swiglu: Swiglu,
    /// Of the adapter that makes up for some of their rounding; zero for none.
    pub recovery_rank: usize,
}

/// Slices stacked into one matrix.
#[derive(Clone, Debug)]
pub struct MatrixSpec {
    pub parts: Vec<Slice>,
    pub format: WeightFormat,
    /// Then each part multiplies its own head of the input.
    pub is_by_head: bool,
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
    /// Of all positions, and with nothing else.
    pub(crate) fn new(shape: AttentionShape, qkv: MatrixSpec, output: MatrixSpec) -> Self {
        let (rope, query_norm, key_norm, norms_last, latent, sinks, gate) = Default::default();
        Self {
            shape,
            rope,
            query_norm,
            key_norm,
            norms_last,
            window: None,
            shares_cache: None,
            qkv,
            latent,
            sinks,
            gate,
            output,
        }
    }
}

impl NormSpec {
    pub(crate) fn new(weight: Slice, epsilon: f32) -> Self {
        Self { width: weight.inputs(), weight: Some(weight), offset: 0.0, norm: Norm::new(epsilon) }
    }
}

impl MatrixSpec {
    pub(crate) fn new(slice: Slice, format: WeightFormat) -> Self {
        Self::stacked(vec![slice], format)
    }

    pub(crate) fn stacked(parts: Vec<Slice>, format: WeightFormat) -> Self {
        Self { parts, format, is_by_head: false }
    }

    pub(crate) fn shape(&self) -> MatrixShape {
        let alignment = if self.is_by_head { BLOCK } else { 1 };
        MatrixShape {
            rows: self.parts.iter().map(|part| part.outputs().next_multiple_of(alignment)).sum(),
            columns: self.parts.first().map_or(0, Slice::inputs),
            format: self.format,
            has_bias: self.parts.iter().any(|part| part.bias.is_some()),
        }
    }

    /// The parts of those of these outputs that it has.
    pub(crate) fn outputs(&self, wanted: Range<usize>) -> Vec<Slice> {
        let mut first = 0;
        let cut = |part: &Slice| {
            let [start, end] =
                [wanted.start, wanted.end].map(|at| at.saturating_sub(first).min(part.outputs()));
            first += part.outputs();
            (start < end).then(|| part.with_outputs(start..end))
        };
        self.parts.iter().filter_map(cut).collect()
    }
}

impl MlpSpec {
    pub(crate) fn new([gate, up, down]: [Slice; 3], format: WeightFormat) -> Self {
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

    /// The projections that have each of the formats.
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

    /// Every routed expert, with its layer and its index there.
    pub fn shards(&self) -> impl Iterator<Item = (LayerId, usize, &MlpSpec)> {
        self.experts.iter().flat_map(|(&layer, spec)| {
            spec.experts.iter().enumerate().map(move |(expert, mlp)| (layer, expert, mlp))
        })
    }

    /// Each layer's routed experts or its dense SwiGLU block, by track block and then by track.
    pub fn feed_forwards(&self) -> impl Iterator<Item = &[MlpSpec]> {
        let parts =
            self.blocks.iter().flat_map(|block| &block.tracks).flat_map(|track| &track.parts);
        parts.filter_map(|part| match &part.body {
            BodySpec::Dense(mlp) => Some(std::slice::from_ref(&**mlp)),
            BodySpec::Experts(layer) => Some(&self.experts[layer].experts[..]),
            _ => None,
        })
    }

    /// `change` takes a layer's place among [`ModelSpec::feed_forwards`], and a block's in it.
    pub(crate) fn change_feed_forwards<E>(
        &mut self,
        mut change: impl FnMut(usize, usize, &mut MlpSpec) -> Result<(), E>,
    ) -> Result<(), E> {
        let (tracks, mut layer) = (self.blocks.iter_mut().flat_map(|block| &mut block.tracks), 0);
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

    pub fn is_compressed(&self) -> bool {
        self.quantization == Quantization::Pieces
    }

    /// The blocks up to the last that writes a cache. Later ones matter only to scored rows.
    pub fn blocks_with_state(&self) -> usize {
        let writes = |part: &PartSpec| part.body.caches().iter().any(|it| it.own().is_some());
        self.blocks
            .iter()
            .rposition(|block| block.tracks[0].parts.iter().any(writes))
            .map_or(0, |last| last + 1)
    }
}
