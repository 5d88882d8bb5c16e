//! What a model computes and where its weights are, whatever its family.

use std::ops::Range;

use trackyard_kernels::{AttentionShape, Encoding, Rope, WeightFormat};

#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub vocab_size: usize,
    /// Of the residual stream.
    pub width: usize,
    pub context_tokens: usize,
    pub norm_epsilon: f32,
    pub embedding_scale: f32,
    /// Multiplies what each attention and feed-forward adds to the residual stream.
    pub residual_scale: f32,
    pub logit_scale: f32,
    pub embedding: MatrixSpec,
    pub layers: Vec<LayerSpec>,
    pub final_norm: Slice,
    /// `None` where it is tied to the embedding.
    pub output: Option<MatrixSpec>,
}

#[derive(Clone, Debug)]
pub struct LayerSpec {
    pub attention_norm: Slice,
    pub attention: AttentionSpec,
    pub feed_forward_norm: Slice,
    pub feed_forward: FeedForwardSpec,
}

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub shape: AttentionShape,
    pub rope: Option<Rope>,
    pub state: StateSpec,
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
pub enum FeedForwardSpec {
    Dense(Box<MlpSpec>),
    Experts(ExpertsSpec),
}

#[derive(Clone, Debug)]
pub struct ExpertsSpec {
    pub gate: MatrixSpec,
    pub top_k: usize,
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

/// Consecutive rows of a tensor, whose last dimension is its columns.
#[derive(Clone, Debug)]
pub struct Slice {
    pub tensor: String,
    /// Of the whole tensor.
    pub shape: Vec<usize>,
    pub rows: Range<usize>,
}

impl Slice {
    pub(crate) fn whole(tensor: impl Into<String>, shape: &[usize]) -> Self {
        let rows = shape.iter().rev().skip(1).product();
        Self { tensor: tensor.into(), shape: shape.into(), rows: 0..rows }
    }

    /// Part `index` of those that have `rows` rows each.
    pub(crate) fn part(&self, index: usize, rows: usize) -> Self {
        Self { rows: index * rows..(index + 1) * rows, ..self.clone() }
    }

    pub(crate) fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }
}

impl MatrixSpec {
    pub(crate) fn new(slice: Slice, format: WeightFormat) -> Self {
        Self { parts: vec![slice], format }
    }

    fn bytes(&self) -> u64 {
        let rows = self.parts.iter().map(|part| part.rows.len()).sum();
        self.format.matrix_bytes(rows, self.parts.first().map_or(0, Slice::columns)) as u64
    }
}

impl MlpSpec {
    /// In memory, once loaded.
    pub fn bytes(&self) -> u64 {
        let bytes = |part: &Slice| self.format.matrix_bytes(part.rows.len(), part.columns()) as u64;
        self.parts().into_iter().map(bytes).sum()
    }

    pub(crate) fn parts(&self) -> [&Slice; 3] {
        [&self.gate, &self.up, &self.down]
    }
}

impl ModelSpec {
    pub fn experts(&self, layer: usize) -> Option<&ExpertsSpec> {
        match &self.layers.get(layer)?.feed_forward {
            FeedForwardSpec::Experts(experts) => Some(experts),
            FeedForwardSpec::Dense(_) => None,
        }
    }

    /// Every routed expert, with its layer and its index there.
    pub fn shards(&self) -> impl Iterator<Item = (usize, usize, &MlpSpec)> {
        (0..self.layers.len()).flat_map(|layer| {
            let experts = self.experts(layer).into_iter().flat_map(|spec| &spec.experts);
            experts.enumerate().map(move |(expert, mlp)| (layer, expert, mlp))
        })
    }

    /// The memory that all routed experts take.
    pub fn expert_bytes(&self) -> u64 {
        self.shards().map(|(_, _, mlp)| mlp.bytes()).sum()
    }

    /// The memory that the matrices on a track take.
    pub fn track_bytes(&self) -> u64 {
        let dense = self.dense_mlps().map(MlpSpec::bytes);
        self.track_matrices().map(MatrixSpec::bytes).chain(dense).sum()
    }

    /// The weights that one token reads, with its experts at their layers' mean size.
    pub fn bytes_per_token(&self) -> u64 {
        let chosen = (0..self.layers.len()).filter_map(|layer| self.experts(layer)).map(|spec| {
            let all: u64 = spec.experts.iter().map(MlpSpec::bytes).sum();
            all * spec.top_k as u64 / spec.experts.len() as u64
        });
        let only_looked_up = self.output.as_ref().map_or(0, |_| self.embedding.bytes());
        self.track_bytes() - only_looked_up + chosen.sum::<u64>()
    }

    fn track_matrices(&self) -> impl Iterator<Item = &MatrixSpec> {
        let attention = self.layers.iter().flat_map(|l| [&l.attention.qkv, &l.attention.output]);
        let gates = (0..self.layers.len()).filter_map(|layer| Some(&self.experts(layer)?.gate));
        attention.chain(gates).chain([&self.embedding]).chain(&self.output)
    }

    fn dense_mlps(&self) -> impl Iterator<Item = &MlpSpec> {
        self.layers.iter().filter_map(|layer| match &layer.feed_forward {
            FeedForwardSpec::Dense(mlp) => Some(&**mlp),
            FeedForwardSpec::Experts(_) => None,
        })
    }

    /// All that the model reads from its checkpoint.
    pub(crate) fn slices(&self) -> impl Iterator<Item = &Slice> {
        let norms = self.layers.iter().flat_map(|l| [&l.attention_norm, &l.feed_forward_norm]);
        let mlps = self.dense_mlps().chain(self.shards().map(|(_, _, mlp)| mlp));
        let matrices = self.track_matrices().flat_map(|matrix| &matrix.parts);
        norms.chain([&self.final_norm]).chain(matrices).chain(mlps.flat_map(MlpSpec::parts))
    }
}
