//! The layer parts that mix a sequence's positions: attention, dense or sparse, and DeltaNet.

use trackyard_kernels::{AttentionShape, DeltaShape, Filter, Rope, RowsLayout, Squash};

use crate::{MatrixSpec, NormSpec, Slice};

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub shape: AttentionShape,
    pub rope: Option<Rope>,
    /// The query and key norms each cover one head or all heads at once, as their widths say.
    pub query_norm: Option<NormSpec>,
    pub key_norm: Option<NormSpec>,
    pub value_norm: Option<NormSpec>,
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
    pub sparse: Option<SparseSpec>,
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
    /// The norm of the latent's columns that are its value.
    pub norm: NormSpec,
    /// A low-rank projection and its norm, where queries are not made straight from the input.
    pub query_bottleneck: Option<(MatrixSpec, NormSpec)>,
    /// The projection to the part of each query that meets the latent's value.
    pub value_queries: MatrixSpec,
    /// The projection to the rest of each query, if the latent has more columns than its value.
    pub rope_queries: Option<MatrixSpec>,
    /// The matrix for each head that takes a query into the latent's space, unless it is there.
    pub absorb: Option<MatrixSpec>,
    /// The matrix for each head, or each run of heads, that takes results out of that space.
    pub expand: MatrixSpec,
}

/// Attention over few of the earlier positions. [`trackyard_kernels::Sparse`] explains it.
#[derive(Clone, Debug)]
pub struct SparseSpec {
    /// The number of positions in a group.
    pub ratio: usize,
    /// What makes each group's summary, in a layer that has a window.
    pub summaries: Option<CompressorSpec>,
    /// The most groups that a query attends to, or `None` for all.
    pub picks: Option<usize>,
    /// What picks the groups. A layer without one takes the picks of the last layer that has one.
    pub indexer: Option<IndexerSpec>,
}

#[derive(Clone, Debug)]
pub struct IndexerSpec {
    /// What makes each group's key. The queries get the same RoPE.
    pub keys: CompressorSpec,
    /// The projection to the queries, from the attention's query bottleneck if it has one.
    pub queries: MatrixSpec,
    pub query_norm: Option<NormSpec>,
    pub head_weights: Option<MatrixSpec>,
}

/// Makes one cached row for each group of positions. Its steps are in the order of the fields.
#[derive(Clone, Debug)]
pub struct CompressorSpec {
    pub width: usize,
    pub input: MatrixSpec,
    pub layer_norm: Option<LayerNormSpec>,
    /// The projection to the filter's logits, unless `input` gives them too.
    pub logits: Option<MatrixSpec>,
    /// What pools a group. Without it, a group is one position.
    pub filter: Option<Filter<Slice>>,
    pub norm: Option<NormSpec>,
    pub rope: Option<Rope>,
}

#[derive(Clone, Debug)]
pub struct LayerNormSpec {
    pub weight_and_bias: [Slice; 2],
    pub epsilon: f32,
}

/// A gated DeltaNet layer.
#[derive(Clone, Debug)]
pub struct DeltaSpec {
    pub shape: DeltaShape,
    pub input: MatrixSpec,
    /// The two factors of the projection to the logits of decay, unless `input` gives them too.
    pub decay: Option<[MatrixSpec; 2]>,
    /// The convolution's weights, with a row for each tap. Several slices lie side by side.
    pub convolution: Vec<Slice>,
    pub log_rates: Slice,
    pub biases: Slice,
    /// The norm of each head's result, which the squashed gate then multiplies.
    pub norm: NormSpec,
    /// A projection that comes before `gate`, which is then of low rank.
    pub gate_bottleneck: Option<MatrixSpec>,
    pub gate: MatrixSpec,
    pub squash: Squash,
    pub output: MatrixSpec,
}

/// How much of a layer's caches one query reads, counted in positions' keys and values.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reach {
    /// The most positions that are read, or `None` for all.
    pub positions: Option<usize>,
    /// What each earlier position adds beyond that, through index keys and summaries.
    pub share: f64,
}

impl Reach {
    pub fn at(self, position: usize) -> f64 {
        position.min(self.positions.unwrap_or(position)) as f64 + self.share * position as f64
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
            value_norm: None,
            norms_after_rope: false,
            window: None,
            shares_cache: None,
            qkv,
            latent: None,
            sparse: None,
            sinks: None,
            gate: None,
            output,
        }
    }

    pub fn reach(&self) -> Reach {
        let Some(SparseSpec { ratio, summaries, picks, indexer }) = &self.sparse else {
            return Reach { positions: self.window, share: 0.0 };
        };
        let index_width = indexer.as_ref().map_or(0, |indexer| indexer.keys.width);
        let has_all_summaries = summaries.is_some() && picks.is_none();
        let rows = index_width as f64 / self.shape.cached_width() as f64;
        let positions = match self.window {
            Some(window) => Some(window + picks.unwrap_or(0)),
            None => picks.map(|picks| picks * ratio),
        };
        Reach { positions, share: (rows + f64::from(has_all_summaries)) / *ratio as f64 }
    }
}

impl CompressorSpec {
    /// Returns a compressor that caches the projection of each position as it is.
    pub(crate) fn new(width: usize, input: MatrixSpec) -> Self {
        Self { width, input, layer_norm: None, logits: None, filter: None, norm: None, rope: None }
    }

    /// Returns the layout of the cache of the results.
    pub fn layout(&self) -> RowsLayout {
        let ratio = self.filter.as_ref().map_or(1, Filter::ratio);
        RowsLayout { parts: 1, part_width: self.width, ratio }
    }
}
