//! What a model computes and where its weights are, whatever its family.
//!
//! A model is a chain of track blocks. Each track of a block starts from the same state and runs
//! its parts alone, and the sum of their results is the next state. An ordinary model has one track.

use std::collections::BTreeMap;
use std::fmt;

use trackyard_kernels::{AttentionShape, Encoding, MlpShape, Norm, Rope, WeightFormat};

use crate::Slice;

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
    Dense(Box<MlpSpec>),
    /// Those in [`ModelSpec::experts`].
    Experts(LayerId),
}

#[derive(Clone, Debug)]
pub struct NormSpec {
    /// `None` for ones.
    pub weight: Option<Slice>,
    pub width: usize,
    pub norm: Norm,
}

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub shape: AttentionShape,
    pub rope: Option<Rope>,
    /// For each head, after the rotation.
    pub query_norm: Option<NormSpec>,
    pub key_norm: Option<NormSpec>,
    pub state: StateSpec,
    /// Queries, keys and values; or queries alone where the state is shared.
    pub qkv: MatrixSpec,
    pub output: MatrixSpec,
}

/// What a layer keeps of a sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StateSpec {
    /// Values per row. A row is a position, except in recurrent state.
    pub row_width: usize,
    pub retention: Retention,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retention {
    /// Keys and values of every position.
    Full,
    /// Those of the last positions, the current one included.
    Window(usize),
    /// Nothing: the layer reads the state of this earlier one.
    Shared(usize),
    /// One compressed row for every position.
    Latent,
    /// One row that each position updates.
    Recurrent,
}

#[derive(Clone, Debug)]
pub struct ExpertsSpec {
    pub gate: MatrixSpec,
    pub top_k: usize,
    pub logit_cap: Option<f32>,
    /// How a row is sent to this layer's experts, all of which must take it.
    pub encoding: Encoding,
    /// Each is one shard, and may have its own size.
    pub experts: Vec<MlpSpec>,
}

/// A SwiGLU block.
#[derive(Clone, Debug)]
pub struct MlpSpec {
    pub gate: Slice,
    pub up: Slice,
    pub down: Slice,
    pub format: WeightFormat,
}

/// Slices stacked into one matrix.
#[derive(Clone, Debug)]
pub struct MatrixSpec {
    pub parts: Vec<Slice>,
    pub format: WeightFormat,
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

impl AttentionSpec {
    pub fn has_own_state(&self) -> bool {
        !matches!(self.state.retention, Retention::Shared(_))
    }
}

impl NormSpec {
    pub(crate) fn new(weight: Slice, epsilon: f32) -> Self {
        Self { width: weight.inputs(), weight: Some(weight), norm: Norm::new(epsilon) }
    }
}

impl MatrixSpec {
    pub(crate) fn new(slice: Slice, format: WeightFormat) -> Self {
        Self { parts: vec![slice], format }
    }
}

impl MlpSpec {
    pub fn shape(&self) -> MlpShape {
        MlpShape { width: self.gate.inputs(), inner: self.gate.outputs(), format: self.format }
    }

    pub(crate) fn parts(&self) -> [&Slice; 3] {
        [&self.gate, &self.up, &self.down]
    }
}

impl ModelSpec {
    pub fn tracks(&self) -> usize {
        self.blocks.iter().map(|block| block.tracks.len()).max().unwrap_or(1)
    }

    pub(crate) fn parts(&self, track: usize) -> impl Iterator<Item = &PartSpec> {
        self.blocks.iter().filter_map(move |block| block.tracks.get(track)).flat_map(|t| &t.parts)
    }

    /// One for each layer.
    pub fn attentions(&self, track: usize) -> impl Iterator<Item = &AttentionSpec> {
        self.parts(track).filter_map(PartSpec::attention)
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

    /// The blocks up to the last that writes a cache. Later ones matter only to scored rows.
    pub fn blocks_with_state(&self) -> usize {
        let writes = |part: &PartSpec| part.attention().is_some_and(AttentionSpec::has_own_state);
        self.blocks
            .iter()
            .rposition(|block| block.tracks[0].parts.iter().any(writes))
            .map_or(0, |last| last + 1)
    }
}
