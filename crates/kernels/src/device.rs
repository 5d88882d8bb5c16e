use std::borrow::Cow;
use std::ops::Range;

use crate::{
    AttentionShape, Draw, Encoding, Gating, Input, MlpShape, Norm, Offer, Operand, Result, Rope,
    Routes, Scored, Segment, Sums, Tensor, Transfer, WeightFormat,
};

/// What the forward pass asks of the hardware.
///
/// Buffers are opaque, and are reused from step to step: an operation gives its output the shape
/// that it needs. A row's result never depends on the other rows. A value that is not finite
/// spreads through its own sequence only, and surfaces in [`Device::sample`].
///
/// Operations run in order, but a device may put them off until the host asks for a result.
pub trait Device: Send + Sync + 'static {
    type Vector: Send + Sync;
    type Matrix: Send + Sync;
    /// The three matrices of a SwiGLU block: a dense feed-forward, or one expert.
    type Mlp: Send + Sync;
    /// One layer's experts, of which any may be absent.
    type Experts: Send + Sync;
    /// One layer's paged keys and values.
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
    /// A direct way to the devices of the other members of a track group.
    type Collective: Send;

    /// The numerics class: devices that agree on it compute the same bits.
    fn numerics(&self) -> String;
    /// The hardware, for people.
    fn describe(&self) -> String;

    fn load_vector(&self, values: &Tensor) -> Result<Self::Vector>;
    /// Stacks the rows of `parts` into one matrix.
    fn load_matrix(&self, parts: &[Tensor], format: WeightFormat) -> Result<Self::Matrix>;
    /// Takes the gate, up and down projections, in that order.
    fn load_mlp(&self, parts: &[Tensor; 3], format: WeightFormat) -> Result<Self::Mlp>;
    /// Takes what [`Device::export_expert`] gave on a device of the same numerics class.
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
    /// The rows that an expert has ever run. It never waits for the device.
    fn expert_tokens(&self, experts: &Self::Experts, expert: usize) -> u64;
    fn cache_page_bytes(&self, shape: &AttentionShape) -> usize;
    fn new_cache(&self, shape: &AttentionShape, pages: usize) -> Result<Self::Cache>;
    /// Whether caches take the host's memory, and only as they are written.
    fn caches_on_host(&self) -> bool;
    /// The bytes of these pages, one after the other.
    fn export_pages(&self, cache: &Self::Cache, pages: &[u32]) -> Result<Vec<u8>>;
    fn import_page(&self, cache: &mut Self::Cache, page: u32, bytes: &[u8]) -> Result<()>;

    fn set_batch(&self, segments: &[Segment], batch: &mut Self::Batch) -> Result<()>;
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
    /// Normalises each of these heads by itself. A head is as wide as `weight`.
    fn norm_heads(
        &self,
        rows: &mut Self::Rows,
        heads: Range<usize>,
        weight: &Self::Vector,
        epsilon: f32,
    ) -> Result<()>;
    fn encode(&self, rows: &Self::Rows, encoding: Encoding, out: &mut Self::Operand) -> Result<()>;
    fn product(
        &self,
        matrix: &Self::Matrix,
        input: &Self::Operand,
        out: &mut Self::Rows,
    ) -> Result<()>;
    /// `residual += scale × update`
    fn add(&self, residual: &mut Self::Rows, update: &Self::Rows, scale: f32) -> Result<()>;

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
    /// Causal attention of the queries in `qkv` over the cache. A `window` counts the query's own
    /// position.
    fn attend(
        &self,
        cache: &Self::Cache,
        qkv: &Self::Rows,
        window: Option<usize>,
        batch: &mut Self::Batch,
        out: &mut Self::Rows,
    ) -> Result<()>;

    fn mlp(
        &self,
        mlp: &Self::Mlp,
        input: &Self::Operand,
        scratch: &mut Self::Scratch,
        out: &mut Self::Rows,
    ) -> Result<()>;
    fn gate(
        &self,
        logits: &Self::Rows,
        residual: &Self::Rows,
        gating: Gating,
        out: &mut Self::Routes,
    ) -> Result<()>;
    /// Runs every pair in `routes`. A row whose expert is absent becomes faulty.
    fn run_experts(
        &self,
        experts: &Self::Experts,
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

    /// One draw per row of `scale × logits`; `None` for a row that is not finite.
    fn sample(
        &self,
        logits: &Self::Rows,
        scale: f32,
        draws: &[Draw],
        scratch: &mut Self::Scratch,
    ) -> Result<Vec<Option<Scored>>>;

    /// Waits for all operations so far.
    fn finish(&self) -> Result<()>;
    fn upload_rows(&self, values: &[f32], width: usize, out: &mut Self::Rows) -> Result<()>;
    fn download_rows(&self, rows: &Self::Rows) -> Result<Vec<f32>>;

    // `place` is a rank and the number of members. Waits for them end when `stop` says so. Rows
    // that are received must have their shape already.
    fn offer_collective(&self, leads: bool) -> Result<Offer>;
    fn join_collective(
        &self,
        address: &[u8],
        place: (usize, usize),
        stop: &mut dyn FnMut() -> bool,
    ) -> Result<Self::Collective>;
    fn transfer(
        &self,
        collective: &mut Self::Collective,
        parts: &mut [Self::Rows],
        transfers: &[Transfer],
        stop: &mut dyn FnMut() -> bool,
    ) -> Result<()>;

    // The two ends of a dispatch. A track downloads the call and uploads the sums; an expert node
    // does the reverse.
    fn download_call<'a>(
        &self,
        input: &'a Self::Operand,
        routes: &'a Self::Routes,
    ) -> Result<(Cow<'a, Operand>, Cow<'a, Routes>)>;
    fn upload_call(
        &self,
        call: (Operand, Routes),
        input: &mut Self::Operand,
        routes: &mut Self::Routes,
    ) -> Result<()>;
    fn download_sums<'a>(&self, sums: &'a Self::Sums) -> Result<Cow<'a, Sums>>;
    /// Leaves the contents of `host` unspecified.
    fn upload_sums(&self, host: &mut Sums, sums: &mut Self::Sums) -> Result<()>;
}
