use std::borrow::Cow;
use std::ops::{Range, RangeInclusive};

use crate::{
    AttentionShape, DeltaWeights, Draw, Encoding, Gating, Input, LoraUpdate, MatrixShape, MlpShape,
    Norm, Offer, Operand, PageFormat, Result, Rope, Routes, Scored, Segment, Squash, Sums, Swiglu,
    Tensor, Transfer, WeightFormat,
};

/// One for each row, or none at all.
pub type ByRow<'a, T> = &'a [Option<&'a T>];

/// All that the engine asks of the hardware.
pub trait Device:
    LoadWeights + PagedCaches + RowOps + MatrixOps + MixerOps + ExpertOps + Collectives
{
}

impl<D: LoadWeights + PagedCaches + RowOps + MatrixOps + MixerOps + ExpertOps + Collectives> Device
    for D
{
}

/// A device's identity, and the types of its buffers.
///
/// Buffers are opaque, and are reused from step to step: an operation gives its output the shape
/// that it needs. A row's result never depends on the other rows. A value that is not finite
/// spreads through its own sequence only, and surfaces in [`RowOps::sample`].
///
/// Operations run in order, but a device may put them off until the host asks for a result.
pub trait Backend: Send + Sync + 'static {
    type Vector: Send + Sync;
    type Matrix: Send + Sync;
    /// The three matrices of a SwiGLU block: a dense feed-forward, or one expert.
    type Mlp: Send + Sync;
    /// One layer's experts, of which any may be absent.
    type Experts: Send + Sync;
    /// What one adapter adds to a matrix, a SwiGLU block, each head or each of a layer's experts.
    type LoraWeights: Send + Sync;
    /// One layer's pages, of keys and values or of recurrent states.
    type Cache: Send;

    /// Activations: one row of floats per token.
    type Rows: Default + Send;
    type Operand: Default + Send;
    /// Where the rows of a step belong.
    type Batch: Default + Send;
    type Routes: Default + Send;
    type Sums: Default + Send;
    /// Working memory of the SwiGLU operations and of sampling.
    type Scratch: Default + Send;

    /// The numerics class: devices that agree on it compute the same bits.
    fn numerics(&self) -> String;

    /// The hardware, for people.
    fn describe(&self) -> String;

    /// Waits for all operations so far.
    fn finish(&self) -> Result<()>;
}

/// Packs weights into a device's own layout, and exports them again.
pub trait LoadWeights: Backend {
    fn load_vector(&self, values: &Tensor) -> Result<Self::Vector>;

    /// Its rows are unspecified until they are written.
    fn new_matrix(&self, shape: MatrixShape) -> Result<Self::Matrix>;

    /// Packs the rows of all `parts` from `first` on, which is a multiple of [`crate::BLOCK`].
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

    /// Takes the gate, up and down projections, in that order.
    fn load_mlp(
        &self,
        parts: &[Tensor; 3],
        formats: [WeightFormat; 2],
        swiglu: Swiglu,
    ) -> Result<Self::Mlp>;

    /// Makes an update part of the block. Every row takes it, and then its own.
    fn set_recovery(&self, mlp: &mut Self::Mlp, update: &LoraUpdate) -> Result<()>;

    /// Takes what [`LoadWeights::export_expert`] gave on a device of the same numerics class.
    fn import_mlp(&self, shape: MlpShape, packed: &[u8]) -> Result<Self::Mlp>;

    /// Appends an expert's weights to `out`, packed as they are in memory.
    fn export_expert(
        &self,
        experts: &Self::Experts,
        expert: usize,
        out: &mut Vec<u8>,
    ) -> Result<()>;

    fn new_experts(&self, count: usize) -> Result<Self::Experts>;

    fn set_expert(
        &self,
        experts: &mut Self::Experts,
        expert: usize,
        mlp: Option<Self::Mlp>,
    ) -> Result<()>;

    /// All are empty at first.
    fn new_lora(&self, count: usize) -> Result<Self::LoraWeights>;

    fn set_lora(
        &self,
        updates: &mut Self::LoraWeights,
        index: usize,
        update: LoraUpdate,
    ) -> Result<()>;

    fn export_lora(&self, updates: &Self::LoraWeights, index: usize) -> Result<LoraUpdate>;
}

/// Allocates the pages of KV caches and recurrent states, and moves their bytes.
pub trait PagedCaches: Backend {
    fn cache_page_bytes(&self, format: PageFormat) -> usize;

    fn new_cache(&self, format: PageFormat, pages: usize) -> Result<Self::Cache>;

    /// Whether caches take the host's memory, and only as they are written.
    fn caches_on_host(&self) -> bool;

    /// The bytes of these pages, one after the other.
    fn export_pages(&self, cache: &Self::Cache, pages: &[u32]) -> Result<Vec<u8>>;

    fn import_page(&self, cache: &mut Self::Cache, page: u32, bytes: &[u8]) -> Result<()>;

    /// Fills them with zeros.
    fn wipe_pages(&self, cache: &mut Self::Cache, pages: RangeInclusive<u32>) -> Result<()>;
}

/// Works on each row of activations by itself, from the embedding to sampling.
pub trait RowOps: Backend {
    fn embed(
        &self,
        table: &Self::Matrix,
        inputs: &[Input],
        scale: f32,
        out: &mut Self::Rows,
    ) -> Result<()>;

    fn zeros(&self, count: usize, width: usize, out: &mut Self::Rows) -> Result<()>;

    fn select(&self, rows: &Self::Rows, wanted: &[usize], out: &mut Self::Rows) -> Result<()>;

    fn rms_norm(
        &self,
        rows: &Self::Rows,
        weight: &Self::Vector,
        norm: Norm,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Takes out each row's mean and variance, and gives each column a weight and a bias.
    fn layer_norm(
        &self,
        rows: &Self::Rows,
        weight_and_bias: &[Self::Vector; 2],
        epsilon: f32,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Normalises each head in these columns by itself. A head is as wide as `weight`.
    fn norm_heads(
        &self,
        rows: &mut Self::Rows,
        columns: Range<usize>,
        weight: &Self::Vector,
        epsilon: f32,
    ) -> Result<()>;

    /// Makes each head of `out` that of the first side, and then that of the second.
    fn join_heads(&self, sides: [&Self::Rows; 2], heads: usize, out: &mut Self::Rows)
    -> Result<()>;

    /// `rows *= squash(gates)`, with a gate for each column or one for the whole row.
    fn modulate(&self, rows: &mut Self::Rows, gates: &Self::Rows, squash: Squash) -> Result<()>;

    /// In its approximation by tanh.
    fn gelu(&self, rows: &mut Self::Rows) -> Result<()>;

    /// `residual += scale × update`
    fn add(&self, residual: &mut Self::Rows, update: &Self::Rows, scale: f32) -> Result<()>;

    /// One draw per row of `scale × logits`; `None` for a row that is not finite.
    fn sample(
        &self,
        logits: &Self::Rows,
        scale: f32,
        draws: &[Draw],
        scratch: &mut Self::Scratch,
    ) -> Result<Vec<Option<Scored>>>;

    fn upload_rows(&self, values: &[f32], width: usize, out: &mut Self::Rows) -> Result<()>;

    fn download_rows(&self, rows: &Self::Rows) -> Result<Vec<f32>>;
}

/// Multiplies activations with dense weights and their LoRA updates.
pub trait MatrixOps: Backend {
    fn encode(&self, rows: &Self::Rows, encoding: Encoding, out: &mut Self::Operand) -> Result<()>;

    fn product(
        &self,
        matrix: &Self::Matrix,
        input: &Self::Operand,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Multiplies each head of `input` by its own rows of the matrix: so many outputs, from a
    /// multiple of [`crate::BLOCK`] on.
    fn product_by_head(
        &self,
        matrix: &Self::Matrix,
        outputs: usize,
        input: &Self::Rows,
        operand: &mut Self::Operand,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Adds each row's update to its product in `out`. After [`MatrixOps::product_by_head`], `input`
    /// is the operand which that has left.
    fn adapt(
        &self,
        updates: ByRow<Self::LoraWeights>,
        input: &Self::Operand,
        scratch: &mut Self::Scratch,
        out: &mut Self::Rows,
    ) -> Result<()>;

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
    fn set_batch(&self, segments: &[Segment], batch: &mut Self::Batch) -> Result<()>;

    /// Turns the queries and keys in `qkv` by their positions.
    fn rotate(
        &self,
        qkv: &mut Self::Rows,
        shape: &AttentionShape,
        rope: Rope,
        batch: &mut Self::Batch,
    ) -> Result<()>;

    /// Writes the keys and values in `qkv` to their pages.
    fn append(&self, cache: &mut Self::Cache, qkv: &Self::Rows, batch: &Self::Batch) -> Result<()>;

    /// Attention of the queries in `qkv` over the cache. A `window` counts the query's own
    /// position. A head's sink is one more score in its softmax, which has no value.
    fn attend(
        &self,
        cache: &Self::Cache,
        qkv: &Self::Rows,
        window: Option<usize>,
        sinks: Option<&Self::Vector>,
        batch: &mut Self::Batch,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Takes each segment's state through its rows by the gated delta rule.
    fn recur(
        &self,
        cache: &mut Self::Cache,
        input: &Self::Rows,
        weights: &DeltaWeights<Self::Vector>,
        batch: &Self::Batch,
        out: &mut Self::Rows,
    ) -> Result<()>;
}

/// Chooses experts, runs them, and combines their sums.
///
/// The downloads and uploads are the two ends of a dispatch. A track downloads the call and
/// uploads the sums, and an expert node does the reverse.
pub trait ExpertOps: Backend {
    /// A row's step is that share of its residual's RMS, rounded down to a power of two.
    fn gate(
        &self,
        logits: &Self::Rows,
        gating: Gating,
        choice_bias: Option<&Self::Vector>,
        residual: &Self::Rows,
        step_share: f32,
        out: &mut Self::Routes,
    ) -> Result<()>;

    /// Runs every pair in `routes`. A row whose expert is absent becomes faulty.
    fn run_experts(
        &self,
        experts: &Self::Experts,
        lora: ByRow<Self::LoraWeights>,
        input: &Self::Operand,
        routes: &Self::Routes,
        scratch: &mut Self::Scratch,
        out: &mut Self::Sums,
    ) -> Result<()>;

    /// `residual += scale × step × sums`. A faulty row becomes NaN.
    fn combine(
        &self,
        residual: &mut Self::Rows,
        sums: &Self::Sums,
        routes: &Self::Routes,
        scale: f32,
    ) -> Result<()>;

    /// The rows that an expert has ever run. It never waits for the device.
    fn expert_tokens(&self, experts: &Self::Experts, expert: usize) -> u64;

    fn download_call<'a>(
        &self,
        input: &'a Self::Operand,
        routes: &'a Self::Routes,
    ) -> Result<(Cow<'a, Operand>, Cow<'a, Routes>)>;

    fn upload_call(
        &self,
        host_input: Operand,
        host_routes: Routes,
        input: &mut Self::Operand,
        routes: &mut Self::Routes,
    ) -> Result<()>;

    fn download_sums<'a>(&self, sums: &'a Self::Sums) -> Result<Cow<'a, Sums>>;

    /// Leaves the contents of `host` unspecified.
    fn upload_sums(&self, host: &mut Sums, sums: &mut Self::Sums) -> Result<()>;
}

/// Moves rows between the devices of a track group without passing through the host.
///
/// A wait for the other members ends when `stop` returns true.
pub trait Collectives: Backend {
    /// A direct way to the devices of the other members of a track group.
    type Collective: Send;

    fn offer_collective(&self, leads: bool) -> Result<Offer>;

    fn join_collective(
        &self,
        address: &[u8],
        rank: usize,
        members: usize,
        stop: &mut dyn FnMut() -> bool,
    ) -> Result<Self::Collective>;

    /// Rows that are received must have their shape already.
    fn transfer(
        &self,
        collective: &mut Self::Collective,
        parts: &mut [Self::Rows],
        transfers: &[Transfer],
        stop: &mut dyn FnMut() -> bool,
    ) -> Result<()>;
}
