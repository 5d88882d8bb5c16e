//! The operations that the engine asks of the hardware, as traits with one job each.

use std::borrow::Cow;
use std::io::Write;
use std::ops::{Range, RangeInclusive};

use crate::{
    AttentionShape, Balance, Connections, DeltaWeights, Draw, Encoding, Filter, GateTerms, Gating,
    Input, LoraUpdate, MatrixShape, Mixing, MlpShape, Norm, Offer, Operand, PageFormat, Paged,
    Result, Rope, Routes, Scored, Segment, Sparse, Squash, Sums, Swiglu, Tensor, Transfer,
    WeightFormat,
};

/// An optional value for each row of a batch. An empty slice means that no row has one.
pub type ByRow<'a, T> = &'a [Option<&'a T>];

/// All that the engine asks of the hardware. Any type that implements the parts is a `Device`.
pub trait Device:
    LoadWeights
    + PagedCaches
    + RowOps
    + StreamOps
    + MatrixOps
    + MixerOps
    + SparseOps
    + ExpertOps
    + ExpertCopies
    + Collectives
{
}

impl<
    D: LoadWeights
        + PagedCaches
        + RowOps
        + StreamOps
        + MatrixOps
        + MixerOps
        + SparseOps
        + ExpertOps
        + ExpertCopies
        + Collectives,
> Device for D
{
}

/// A device's identity, and the types of its buffers.
///
/// Buffers are opaque, and are reused from step to step: an operation gives its output the shape
/// that it needs. A row's result never depends on the other rows. A value that is not finite
/// spreads through its own sequence only, and surfaces in [`RowOps::sample`].
///
/// Operations run in order, but a device may put them off until the host asks for a result.
pub trait Backend: Sized + Send + Sync + 'static {
    /// A vector of floats, such as the weights of a norm.
    type Vector: Send + Sync;
    /// A matrix of weights in one [`WeightFormat`].
    type Matrix: Send + Sync;
    /// The three matrices of a SwiGLU block: a dense feed-forward, or one expert.
    type Mlp: Send + Sync;
    /// One layer's experts, of which any may be absent.
    type Experts: Send + Sync;
    /// One adapter's LoRA weights for a matrix, a SwiGLU block, each head of a matrix, or each of a
    /// layer's experts.
    type LoraWeights: Send + Sync;
    /// One layer's pages, of keys and values or of recurrent states.
    type Cache: Send;

    /// Activations: one row of floats per token.
    type Rows: Default + Send;
    /// Activations in the [`Encoding`] that a matrix product consumes.
    type Operand: Default + Send;
    /// The position and the cache pages of each row in a step.
    type Batch: Default + Send;
    /// The gate's choices: the device's form of [`Routes`].
    type Routes: Default + Send;
    /// The experts' summed outputs: the device's form of [`Sums`].
    type Sums: Default + Send;
    /// Working memory of the SwiGLU operations, of sparse attention and of sampling.
    type Scratch: Default + Send;

    /// Returns the numerics class. Devices that agree on it compute the same bits.
    fn numerics(&self) -> String;

    /// Returns the numerics class of experts whose input has this encoding. Devices that agree on
    /// it compute the same sums, and can import each other's experts.
    fn expert_numerics(&self, _: Encoding) -> String {
        self.numerics()
    }

    /// Describes the hardware, for people to read.
    fn describe(&self) -> String;

    /// Starts the operations that have been put off, and does not wait for them.
    fn start(&self) -> Result<()> {
        Ok(())
    }

    /// Waits until all operations so far have run.
    fn finish(&self) -> Result<()>;
}

/// Packs weights into a device's own layout, and exports them again.
pub trait LoadWeights: Backend {
    /// Loads all values of a tensor, row by row, as one vector.
    fn load_vector(&self, values: &Tensor) -> Result<Self::Vector>;

    /// Allocates a matrix. Its rows are unspecified until [`LoadWeights::write_rows`] fills them.
    fn new_matrix(&self, shape: MatrixShape) -> Result<Self::Matrix>;

    /// Packs the rows of all `parts` into `matrix` from row `first` on, which must be a multiple of
    /// [`crate::BLOCK`].
    fn write_rows(&self, matrix: &mut Self::Matrix, first: usize, parts: &[Tensor]) -> Result<()>;

    /// Stacks the rows of `parts` into one matrix.
    fn load_matrix(&self, parts: &[Tensor], format: WeightFormat) -> Result<Self::Matrix> {
        let mut matrix = self.new_matrix(MatrixShape {
            rows: parts.iter().map(Tensor::rows).sum(),
            columns: parts.first().map_or(0, Tensor::columns),
            format,
            has_bias: parts.iter().any(Tensor::has_bias),
        })?;
        self.write_rows(&mut matrix, 0, parts).map(|()| matrix)
    }

    /// Loads a SwiGLU block from its gate, up and down projections and their formats, in that
    /// order.
    fn load_mlp(
        &self,
        parts: &[Tensor; 3],
        formats: [WeightFormat; 3],
        swiglu: Swiglu,
    ) -> Result<Self::Mlp>;

    /// Sets a block's recovery: LoRA weights that make up for its quantization error. Every row
    /// gets the recovery first, and then its own adapter's LoRA weights.
    fn set_recovery(&self, mlp: &mut Self::Mlp, update: &LoraUpdate) -> Result<()>;

    /// Loads a block from the bytes that [`LoadWeights::export_expert`] gave on a device with the
    /// same [`Backend::expert_numerics`].
    fn import_mlp(&self, shape: MlpShape, packed: &[u8]) -> Result<Self::Mlp>;

    /// Appends an expert's weights to `out`, packed as they are in memory.
    fn export_expert(
        &self,
        experts: &Self::Experts,
        expert: usize,
        out: &mut dyn Write,
    ) -> Result<()>;

    /// Creates a layer of `count` experts, all of them absent.
    fn new_experts(&self, count: usize) -> Result<Self::Experts>;

    /// Replaces an expert's weights. `None` makes the expert absent, and frees its memory.
    fn set_expert(
        &self,
        experts: &mut Self::Experts,
        expert: usize,
        mlp: Option<Self::Mlp>,
    ) -> Result<()>;

    /// Creates LoRA weights with `count` empty entries: one for each head or expert, or a single
    /// one for a plain matrix or block.
    fn new_lora(&self, count: usize) -> Result<Self::LoraWeights>;

    /// Replaces entry `index` of `lora`.
    fn set_lora(
        &self,
        lora: &mut Self::LoraWeights,
        index: usize,
        update: LoraUpdate,
    ) -> Result<()>;

    /// Returns entry `index` of `lora`, in the form that [`LoadWeights::set_lora`] takes.
    fn export_lora(&self, lora: &Self::LoraWeights, index: usize) -> Result<LoraUpdate>;
}

/// Allocates the pages of KV caches and recurrent states, and moves their bytes.
pub trait PagedCaches: Backend {
    /// Returns the bytes that one page takes on this device, padding included.
    fn cache_page_bytes(&self, format: PageFormat) -> usize;

    /// Allocates a cache of `pages` pages. It fails if no kernel reads `format`.
    fn new_cache(&self, format: PageFormat, pages: usize) -> Result<Self::Cache>;

    /// Gives a cache another number of pages. Those that remain keep their contents.
    fn resize_cache(&self, cache: &mut Self::Cache, pages: usize) -> Result<()>;

    /// Returns whether caches live in host memory, where a page takes room only once it is written.
    fn caches_on_host(&self) -> bool;

    /// Returns the bytes of `pages`, one page after the other.
    fn export_pages(&self, cache: &Self::Cache, pages: &[u32]) -> Result<Vec<u8>>;

    /// Overwrites a page with the bytes that [`PagedCaches::export_pages`] gave for one page.
    fn import_page(&self, cache: &mut Self::Cache, page: u32, bytes: &[u8]) -> Result<()>;

    /// Fills `pages` with zeros.
    fn wipe_pages(&self, cache: &mut Self::Cache, pages: RangeInclusive<u32>) -> Result<()>;
}

/// Works on each row of activations by itself, from the embedding to sampling.
pub trait RowOps: Backend {
    /// Writes one row for each input: its embedding, times `scale`.
    fn embed(
        &self,
        table: &Self::Matrix,
        inputs: &[Input],
        scale: f32,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Makes `out` `count` rows of `width` zeros.
    fn zeros(&self, count: usize, width: usize, out: &mut Self::Rows) -> Result<()>;

    /// Copies the rows with the `wanted` indices to `out`, in that order.
    fn select(&self, rows: &Self::Rows, wanted: &[usize], out: &mut Self::Rows) -> Result<()>;

    /// Divides each row by its root mean square, and multiplies each column by its weight.
    fn rms_norm(
        &self,
        rows: &Self::Rows,
        weight: &Self::Vector,
        norm: Norm,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Normalises each row to zero mean and unit variance, and then applies each column's weight
    /// and bias.
    fn layer_norm(
        &self,
        rows: &Self::Rows,
        weight_and_bias: &[Self::Vector; 2],
        epsilon: f32,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Applies an RMS norm to each head in `columns`, in place. `weight` covers either one head or
    /// all of them.
    fn norm_heads(
        &self,
        rows: &mut Self::Rows,
        columns: Range<usize>,
        head_width: usize,
        weight: &Self::Vector,
        epsilon: f32,
    ) -> Result<()>;

    /// Concatenates two sets of rows head by head: each head of `out` is that head of the first
    /// side, followed by that head of the second.
    fn join_heads(&self, sides: [&Self::Rows; 2], heads: usize, out: &mut Self::Rows)
    -> Result<()>;

    /// Computes `rows *= squash(gates)`, with a gate for each column or one for the whole row.
    fn modulate(&self, rows: &mut Self::Rows, gates: &Self::Rows, squash: Squash) -> Result<()>;

    /// Computes `rows = outer × squash(inner × rows)`.
    fn squash(&self, rows: &mut Self::Rows, inner: f32, squash: Squash, outer: f32) -> Result<()>;

    /// Computes `residual += scale × update`.
    fn add(&self, residual: &mut Self::Rows, update: &Self::Rows, scale: f32) -> Result<()>;

    /// Makes one draw from each row of `scale × logits`. A row that is not finite gives `None`.
    fn sample(
        &self,
        logits: &Self::Rows,
        scale: f32,
        draws: &[Draw],
        scratch: &mut Self::Scratch,
    ) -> Result<Vec<Option<Scored>>>;

    /// Copies row-major `values` from the host into rows of `width` columns.
    fn upload_rows(&self, values: &[f32], width: usize, out: &mut Self::Rows) -> Result<()>;

    /// Copies rows to the host, in row-major order.
    fn download_rows(&self, rows: &Self::Rows) -> Result<Vec<f32>>;
}

/// Works on rows that hold several residual streams of one `width` side by side.
pub trait StreamOps: Backend {
    /// Adds each stream of `input`, times its weight, to each stream of `out`.
    fn add_mixed(
        &self,
        input: &Self::Rows,
        mixing: Mixing<Self::Rows>,
        width: usize,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Makes hyper-connections from their logits, which come in the order of [`Connections`] and
    /// may end after the first kind. Each kind has a scale, and each logit a bias.
    fn balance(
        &self,
        logits: &Self::Rows,
        biases: &Self::Vector,
        scales: &Self::Vector,
        settings: Balance,
        out: &mut Connections<Self::Rows>,
    ) -> Result<()>;

    /// Gives each stream a weight by how well its two sides agree: the sigmoid of the signed square
    /// root of their scaled dot product.
    fn match_streams(
        &self,
        sides: [&Self::Rows; 2],
        width: usize,
        out: &mut Self::Rows,
    ) -> Result<()>;
}

/// Multiplies activations by dense weights and by LoRA weights.
pub trait MatrixOps: Backend {
    /// Converts rows to the input of a product. [`WeightFormat::encoding`] names the encoding that
    /// a matrix takes.
    fn encode(&self, rows: &Self::Rows, encoding: Encoding, out: &mut Self::Operand) -> Result<()>;

    /// Multiplies each row of `input` by the matrix, and adds the matrix's bias if it has one.
    fn product(
        &self,
        matrix: &Self::Matrix,
        input: &Self::Operand,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Multiplies each head of `input` by its own `outputs` rows of the matrix. Each head's rows
    /// start at a multiple of [`crate::BLOCK`]. The encoded input is left in `operand`.
    fn product_by_head(
        &self,
        matrix: &Self::Matrix,
        outputs: usize,
        input: &Self::Rows,
        operand: &mut Self::Operand,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Multiplies each row of `input` by its LoRA weights, and adds the result to the product in
    /// `out`. After [`MatrixOps::product_by_head`], `input` is the operand which that call left.
    fn adapt(
        &self,
        lora: ByRow<Self::LoraWeights>,
        input: &Self::Operand,
        scratch: &mut Self::Scratch,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Runs a dense SwiGLU block on every row, with each row's LoRA weights.
    fn mlp(
        &self,
        mlp: &Self::Mlp,
        lora: ByRow<Self::LoraWeights>,
        input: &Self::Operand,
        scratch: &mut Self::Scratch,
        out: &mut Self::Rows,
    ) -> Result<()>;
}

/// Mixes a sequence's positions, by attention or by recurrence.
pub trait MixerOps: Backend {
    /// Tells `batch` the segments of a step. The other operations of this trait read them there.
    fn set_batch(&self, segments: &[Segment], batch: &mut Self::Batch) -> Result<()>;

    /// Applies RoPE to the queries and keys in `qkv`, at their rows' positions.
    fn rotate(
        &self,
        qkv: &mut Self::Rows,
        shape: &AttentionShape,
        rope: Rope,
        batch: &mut Self::Batch,
    ) -> Result<()>;

    /// Writes the keys and values in `qkv` to their pages. A cache of rows takes the last columns
    /// of each row that ends a group.
    fn append(&self, cache: &mut Self::Cache, qkv: &Self::Rows, batch: &Self::Batch) -> Result<()>;

    /// Computes the attention of the queries in `qkv` over the cache.
    ///
    /// A sliding `window` counts the query's own position. A head's sink is one more score in its
    /// softmax, which has no value.
    fn attend(
        &self,
        cache: &Self::Cache,
        qkv: &Self::Rows,
        window: Option<usize>,
        sinks: Option<&Self::Vector>,
        batch: &mut Self::Batch,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Advances each segment's recurrent state through its rows by the gated delta rule, and saves
    /// it where the segment's [`crate::Recurrence`] says.
    fn recur(
        &self,
        cache: &mut Self::Cache,
        input: &Self::Rows,
        weights: &DeltaWeights<Self::Vector>,
        batch: &Self::Batch,
        out: &mut Self::Rows,
    ) -> Result<()>;
}

/// Reads caches of rows, for sparse attention and for filters over a sequence's last positions.
pub trait SparseOps: Backend {
    /// Filters the cached rows up to each row of the batch. A row that ends no group gets zeros.
    fn filter(
        &self,
        rows: &Paged<Self>,
        filter: &Filter<Self::Vector>,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Gives each row the numbers of its `count` best groups in ascending order, or of all its
    /// groups if it has fewer. Among equal scores, the earlier group is the better.
    ///
    /// A group's score is the sum over the heads of `weight × max(query · key, 0)`.
    fn pick(
        &self,
        keys: &Paged<Self>,
        queries: &Self::Rows,
        weights: Option<&Self::Rows>,
        count: usize,
        scratch: &mut Self::Rows,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Computes the attention of the queries in `qkv` over the rows that `sparse` gives each.
    fn attend_sparse(
        &self,
        sparse: &Sparse<Self>,
        qkv: &Self::Rows,
        scratch: &mut Self::Scratch,
        out: &mut Self::Rows,
    ) -> Result<()>;
}

/// Chooses experts, runs them, and combines their sums.
///
/// The downloads and uploads are the two ends of a dispatch. A track downloads the call and
/// uploads the sums, and an expert node does the reverse.
pub trait ExpertOps: Backend {
    /// Chooses each row's experts and their weights.
    ///
    /// It also sets each row's step, the unit in which [`Sums`] are counted: `step_share` of the
    /// residual's RMS, rounded down to a power of two.
    fn gate(
        &self,
        logits: &Self::Rows,
        gating: Gating,
        terms: GateTerms<Self>,
        residual: &Self::Rows,
        step_share: f32,
        out: &mut Self::Routes,
    ) -> Result<()>;

    /// Runs every token-expert pair in `routes`, and sums each row's weighted outputs into `out`. A
    /// row whose expert is absent becomes faulty.
    fn run_experts(
        &self,
        experts: &Self::Experts,
        lora: ByRow<Self::LoraWeights>,
        input: &Self::Operand,
        routes: &Self::Routes,
        scratch: &mut Self::Scratch,
        out: &mut Self::Sums,
    ) -> Result<()>;

    /// Adds `part` to `total`, which has the same shape. A row that is faulty in either is faulty.
    fn add_sums(&self, total: &mut Self::Sums, part: &Self::Sums) -> Result<()>;

    /// Computes `residual += scale × step × sums`. A faulty row becomes NaN.
    fn combine(
        &self,
        residual: &mut Self::Rows,
        sums: &Self::Sums,
        routes: &Self::Routes,
        scale: f32,
    ) -> Result<()>;

    /// Returns how many rows an expert has run so far. It never waits for the device.
    fn expert_tokens(&self, experts: &Self::Experts, expert: usize) -> u64;

    /// Brings the input and the routes of a dispatch to the host.
    fn download_call<'a>(
        &self,
        input: &'a Self::Operand,
        routes: &'a Self::Routes,
    ) -> Result<(Cow<'a, Operand>, Cow<'a, Routes>)>;

    /// Puts the input and the routes of a dispatch on the device.
    fn upload_call(
        &self,
        host_input: Operand,
        host_routes: Routes,
        input: &mut Self::Operand,
        routes: &mut Self::Routes,
    ) -> Result<()>;

    /// Brings the experts' sums to the host.
    fn download_sums<'a>(&self, sums: &'a Self::Sums) -> Result<Cow<'a, Sums>>;

    /// Puts the experts' sums on the device, and leaves the contents of `host` unspecified.
    fn upload_sums(&self, host: &mut Sums, sums: &mut Self::Sums) -> Result<()>;
}

/// Copies experts to a device while it computes, and runs them without a layer's table.
pub trait ExpertCopies: Backend {
    /// One thread's way to the device's memory, on which no operation waits.
    type Copier: Send;

    fn new_copier(&self) -> Result<Self::Copier>;

    /// Loads a block from the bytes that `export` writes, as [`LoadWeights::import_mlp`] does. It
    /// takes over the memory of `spare` if that is large enough. All operations that use `spare`
    /// must have finished.
    fn copy_mlp(
        &self,
        copier: &mut Self::Copier,
        shape: MlpShape,
        spare: Option<Self::Mlp>,
        export: &dyn Fn(&mut dyn Write) -> Result<()>,
    ) -> Result<Self::Mlp>;

    /// Does what [`ExpertOps::run_experts`] does, for pairs whose experts are indices of `mlps`.
    fn run_copies(
        &self,
        mlps: &[&Self::Mlp],
        input: &Self::Operand,
        routes: &Routes,
        scratch: &mut Self::Scratch,
        out: &mut Self::Sums,
    ) -> Result<()>;
}

/// Moves rows between the devices of a track group without passing through the host.
///
/// A wait for the other ranks ends with an error when `stop` returns true.
pub trait Collectives: Backend {
    /// A direct connection to the devices of a track group's other ranks.
    type Collective: Send;

    /// Returns what the other ranks need to know to form a collective with this one. `leads` is
    /// true on the one rank whose address they all use.
    fn offer_collective(&self, leads: bool) -> Result<Offer>;

    /// Joins the collective at the leader's `address`, and waits for all its `members` to join.
    fn join_collective(
        &self,
        address: &[u8],
        rank: usize,
        members: usize,
        stop: &mut dyn FnMut() -> bool,
    ) -> Result<Self::Collective>;

    /// Sends and receives `parts` as `transfers` say, and waits until that is done. Rows that are
    /// received must have their shape already.
    fn transfer(
        &self,
        collective: &mut Self::Collective,
        parts: &mut [Self::Rows],
        transfers: &[Transfer],
        stop: &mut dyn FnMut() -> bool,
    ) -> Result<()>;
}
