//! The device's traits for [`Cuda`]. Each operation leads to the file that launches its kernel.

use std::borrow::Cow;
use std::io::Write;
use std::ops::{Range, RangeInclusive};

use super::batch::Batch;
use super::buffer::Buffer;
use super::cache::{self, Cache};
use super::copier::Copier;
use super::experts::{self, Experts};
use super::gate::{self, Routes, Sums};
use super::handle::Cuda;
use super::low_rank::{self, LoraWeights};
use super::matrix::Matrix;
use super::mlp::{self, Mlp};
use super::nccl::{self, Collective};
use super::rows::{self, Operand, Rows, Vector};
use super::scratch::Scratch;
use super::{attention, product, recurrence, sample, sparse, streams};
use crate::{
    AttentionShape, Backend, Balance, ByRow, Collectives, Connections, DeltaWeights, Draw,
    Encoding, ExpertCopies, ExpertOps, Filter, GateTerms, Gating, Input, LoadWeights, LoraUpdate,
    MatrixOps, MatrixShape, MixerOps, Mixing, MlpShape, Norm, Offer, PageFormat, PageLayout, Paged,
    PagedCaches, Result, Rope, RowOps, Scored, Segment, Sparse, SparseOps, Squash, StreamOps,
    Swiglu, Tensor, Transfer, WeightFormat,
};

/// The version of the GPU's arithmetic. Raise it with any change to a result's bits.
const ARITHMETIC_VERSION: u32 = 2;

impl Backend for Cuda {
    type Vector = Vector;
    type Matrix = Matrix;
    type Mlp = Mlp;
    type Experts = Experts;
    type LoraWeights = LoraWeights;
    type Cache = Cache;
    type Rows = Rows;
    type Operand = Operand;
    type Batch = Batch;
    type Routes = Routes;
    type Sums = Sums;
    type Scratch = Scratch;

    fn numerics(&self) -> String {
        format!("cuda-sm_{}/kv-f16/v{ARITHMETIC_VERSION}", self.queue.gpu.architecture)
    }

    /// Products of quantized weights, their activation and their LoRA weights give the CPU's bits.
    fn expert_numerics(&self, encoding: Encoding) -> String {
        match encoding {
            Encoding::Int8 => self.host.numerics(),
            Encoding::F32 => self.numerics(),
        }
    }

    fn describe(&self) -> String {
        format!("cuda:{} {}", self.ordinal, self.queue.gpu.name)
    }

    fn start(&self) -> Result<()> {
        self.queue.start()
    }

    fn finish(&self) -> Result<()> {
        self.queue.finish()
    }
}

impl LoadWeights for Cuda {
    fn load_vector(&self, values: &Tensor) -> Result<Vector> {
        let host = values.to_floats()?;
        let mut values = Buffer::default();
        values.write(&self.queue, bytemuck::cast_slice(&host))?;
        Ok(Vector { values, len: host.len() })
    }

    fn new_matrix(&self, shape: MatrixShape) -> Result<Matrix> {
        Matrix::new(self, shape)
    }

    fn write_rows(&self, matrix: &mut Matrix, first: usize, parts: &[Tensor]) -> Result<()> {
        matrix.write(self, first, parts)
    }

    fn load_mlp(
        &self,
        parts: &[Tensor; 3],
        formats: [WeightFormat; 3],
        swiglu: Swiglu,
    ) -> Result<Mlp> {
        Mlp::pack(self, parts, formats, swiglu)
    }

    fn set_recovery(&self, mlp: &mut Mlp, update: &LoraUpdate) -> Result<()> {
        mlp.set_recovery(self, update)
    }

    fn import_mlp(&self, shape: MlpShape, packed: &[u8]) -> Result<Mlp> {
        Mlp::import(self, shape, packed)
    }

    fn export_expert(&self, experts: &Experts, expert: usize, out: &mut dyn Write) -> Result<()> {
        experts.export(expert, out)
    }

    fn new_experts(&self, count: usize) -> Result<Experts> {
        Experts::new(self, count)
    }

    fn set_expert(&self, experts: &mut Experts, expert: usize, mlp: Option<Mlp>) -> Result<()> {
        experts.set(expert, mlp)
    }

    fn new_lora(&self, count: usize) -> Result<LoraWeights> {
        LoraWeights::new(self, count)
    }

    fn set_lora(&self, lora: &mut LoraWeights, index: usize, update: LoraUpdate) -> Result<()> {
        lora.set(self, index, &update)
    }

    fn export_lora(&self, lora: &LoraWeights, index: usize) -> Result<LoraUpdate> {
        lora.export(self, index)
    }
}

impl PagedCaches for Cuda {
    fn cache_page_bytes(&self, format: PageFormat) -> usize {
        cache::page_bytes(format)
    }

    fn new_cache(&self, format: PageFormat, pages: usize) -> Result<Cache> {
        Cache::new(self, format, pages)
    }

    fn resize_cache(&self, cache: &mut Cache, pages: usize) -> Result<()> {
        cache.resize(self, pages)
    }

    fn caches_on_host(&self) -> bool {
        false
    }

    fn export_pages(&self, cache: &Cache, pages: &[u32]) -> Result<Vec<u8>> {
        cache.export(self, pages)
    }

    fn import_page(&self, cache: &mut Cache, page: u32, bytes: &[u8]) -> Result<()> {
        cache.import(self, page, bytes)
    }

    fn wipe_pages(&self, cache: &mut Cache, pages: RangeInclusive<u32>) -> Result<()> {
        cache.wipe(self, pages)
    }
}

impl RowOps for Cuda {
    fn embed(&self, table: &Matrix, inputs: &[Input], scale: f32, out: &mut Rows) -> Result<()> {
        product::embed(self, table, inputs, scale, out)
    }

    fn zeros(&self, count: usize, width: usize, out: &mut Rows) -> Result<()> {
        rows::zeros(self, count, width, out)
    }

    fn select(&self, rows: &Rows, wanted: &[usize], out: &mut Rows) -> Result<()> {
        rows::select(self, rows, wanted, out)
    }

    fn rms_norm(&self, rows: &Rows, weight: &Vector, norm: Norm, out: &mut Rows) -> Result<()> {
        rows::rms_norm(self, rows, weight, norm, out)
    }

    fn layer_norm(
        &self,
        rows: &Rows,
        weights: &[Vector; 2],
        epsilon: f32,
        out: &mut Rows,
    ) -> Result<()> {
        rows::layer_norm(self, rows, weights, epsilon, out)
    }

    fn norm_heads(
        &self,
        rows: &mut Rows,
        columns: Range<usize>,
        head_width: usize,
        weight: &Vector,
        epsilon: f32,
    ) -> Result<()> {
        rows::norm_heads(self, rows, columns, head_width, weight, epsilon)
    }

    fn join_heads(&self, sides: [&Rows; 2], heads: usize, out: &mut Rows) -> Result<()> {
        rows::join_heads(self, sides, heads, out)
    }

    fn modulate(&self, rows: &mut Rows, gates: &Rows, squash: Squash) -> Result<()> {
        rows::modulate(self, rows, gates, squash)
    }

    fn squash(&self, rows: &mut Rows, inner: f32, squash: Squash, outer: f32) -> Result<()> {
        rows::squash_rows(self, rows, inner, squash, outer);
        Ok(())
    }

    fn add(&self, residual: &mut Rows, update: &Rows, scale: f32) -> Result<()> {
        rows::add(self, residual, update, scale)
    }

    fn sample(
        &self,
        logits: &Rows,
        scale: f32,
        draws: &[Draw],
        scratch: &mut Scratch,
    ) -> Result<Vec<Option<Scored>>> {
        sample::sample(self, logits, scale, draws, scratch)
    }

    fn upload_rows(&self, values: &[f32], width: usize, out: &mut Rows) -> Result<()> {
        let out = out.reshape(self, crate::error::count_rows(values, width)?, width)?;
        self.queue.upload(out.values, bytemuck::cast_slice(values))
    }

    fn download_rows(&self, rows: &Rows) -> Result<Vec<f32>> {
        let mut values = vec![0.0; rows.count * rows.width];
        self.queue.download([(rows.view().values, bytemuck::cast_slice_mut(&mut values))])?;
        Ok(values)
    }
}

impl StreamOps for Cuda {
    fn add_mixed(
        &self,
        input: &Rows,
        mixing: Mixing<Rows>,
        width: usize,
        out: &mut Rows,
    ) -> Result<()> {
        streams::add_mixed(self, input, mixing, width, out)
    }

    fn balance(
        &self,
        logits: &Rows,
        biases: &Vector,
        scales: &Vector,
        settings: Balance,
        out: &mut Connections<Rows>,
    ) -> Result<()> {
        streams::balance(self, logits, biases, scales, settings, out)
    }

    fn match_streams(&self, sides: [&Rows; 2], width: usize, out: &mut Rows) -> Result<()> {
        streams::match_streams(self, sides, width, out)
    }
}

impl MatrixOps for Cuda {
    fn encode(&self, rows: &Rows, encoding: Encoding, out: &mut Operand) -> Result<()> {
        rows::encode(self, rows, 1, encoding, out)
    }

    fn product(&self, matrix: &Matrix, input: &Operand, out: &mut Rows) -> Result<()> {
        matrix.shape.check_input("product", input.encoding, input.rows.width)?;
        let outputs = matrix.shape.rows;
        product::by_head(self, matrix.view, &matrix.products, 1, outputs, input.rows, out)
    }

    fn product_by_head(
        &self,
        matrix: &Matrix,
        outputs: usize,
        input: &Rows,
        operand: &mut Operand,
        out: &mut Rows,
    ) -> Result<()> {
        let heads = matrix.shape.heads(outputs, input.width)?;
        rows::encode(self, input, heads, matrix.shape.format.encoding(), operand)?;
        product::by_head(self, matrix.view, &matrix.products, heads, outputs, operand.rows, out)
    }

    fn adapt(
        &self,
        lora: ByRow<LoraWeights>,
        input: &Operand,
        scratch: &mut Scratch,
        out: &mut Rows,
    ) -> Result<()> {
        low_rank::adapt(self, 0, lora, 0, input.rows, scratch, out)
    }

    fn mlp(
        &self,
        mlp: &Mlp,
        lora: ByRow<LoraWeights>,
        input: &Operand,
        scratch: &mut Scratch,
        out: &mut Rows,
    ) -> Result<()> {
        mlp::dense(self, mlp, lora, input, scratch, out)
    }
}

impl MixerOps for Cuda {
    fn set_batch(&self, segments: &[Segment], batch: &mut Batch) -> Result<()> {
        batch.set(self, segments)
    }

    fn rotate(
        &self,
        qkv: &mut Rows,
        shape: &AttentionShape,
        rope: Rope,
        batch: &mut Batch,
    ) -> Result<()> {
        batch.rotate(self, qkv, shape, rope)
    }

    fn append(&self, cache: &mut Cache, qkv: &Rows, batch: &Batch) -> Result<()> {
        match cache.layout {
            PageLayout::Attention(_) => attention::append(self, cache, qkv, batch),
            _ => sparse::append(self, cache, qkv, batch),
        }
    }

    fn attend(
        &self,
        cache: &Cache,
        qkv: &Rows,
        window: Option<usize>,
        sinks: Option<&Vector>,
        batch: &mut Batch,
        out: &mut Rows,
    ) -> Result<()> {
        attention::attend(self, cache, qkv, window, sinks, batch, out)
    }

    fn recur(
        &self,
        cache: &mut Cache,
        input: &Rows,
        weights: &DeltaWeights<Vector>,
        batch: &Batch,
        out: &mut Rows,
    ) -> Result<()> {
        recurrence::recur(self, cache, input, weights, batch, out)
    }
}

impl SparseOps for Cuda {
    fn filter(&self, rows: &Paged<Self>, filter: &Filter<Vector>, out: &mut Rows) -> Result<()> {
        sparse::filter(self, rows, filter, out)
    }

    fn pick(
        &self,
        keys: &Paged<Self>,
        queries: &Rows,
        weights: Option<&Rows>,
        count: usize,
        scratch: &mut Rows,
        out: &mut Rows,
    ) -> Result<()> {
        sparse::pick(self, keys, queries, weights, count, scratch, out)
    }

    fn attend_sparse(
        &self,
        sparse: &Sparse<Self>,
        qkv: &Rows,
        scratch: &mut Scratch,
        out: &mut Rows,
    ) -> Result<()> {
        attention::attend_sparse(self, sparse, qkv, scratch, out)
    }
}

impl ExpertOps for Cuda {
    fn gate(
        &self,
        logits: &Rows,
        gating: Gating,
        terms: GateTerms<Self>,
        residual: &Rows,
        step_share: f32,
        out: &mut Routes,
    ) -> Result<()> {
        gate::gate(self, logits, gating, terms, residual, step_share, out)
    }

    fn run_experts(
        &self,
        experts: &Experts,
        lora: ByRow<LoraWeights>,
        input: &Operand,
        routes: &Routes,
        scratch: &mut Scratch,
        out: &mut Sums,
    ) -> Result<()> {
        experts::run_experts(self, experts, lora, input, routes, scratch, out)
    }

    fn add_sums(&self, total: &mut Sums, part: &Sums) -> Result<()> {
        gate::add_sums(self, total, part)
    }

    fn combine(&self, residual: &mut Rows, sums: &Sums, routes: &Routes, scale: f32) -> Result<()> {
        gate::combine(self, residual, sums, routes, scale)
    }

    fn expert_tokens(&self, experts: &Experts, expert: usize) -> u64 {
        experts.tokens(expert)
    }

    fn download_call<'a>(
        &self,
        input: &'a Operand,
        routes: &'a Routes,
    ) -> Result<(Cow<'a, crate::Operand>, Cow<'a, crate::Routes>)> {
        let (input, routes) = gate::download_call(self, input, routes)?;
        Ok((Cow::Owned(input), Cow::Owned(routes)))
    }

    fn upload_call(
        &self,
        host_input: crate::Operand,
        host_routes: crate::Routes,
        input: &mut Operand,
        routes: &mut Routes,
    ) -> Result<()> {
        routes.upload(self, &host_routes)?;
        rows::upload_operand(self, &host_input, input)
    }

    fn download_sums<'a>(&self, sums: &'a Sums) -> Result<Cow<'a, crate::Sums>> {
        sums.download(self).map(Cow::Owned)
    }

    fn upload_sums(&self, host: &mut crate::Sums, sums: &mut Sums) -> Result<()> {
        sums.upload(self, host)
    }
}

impl ExpertCopies for Cuda {
    type Copier = Copier;

    fn new_copier(&self) -> Result<Copier> {
        Copier::new(&self.queue)
    }

    fn copy_mlp(
        &self,
        copier: &mut Copier,
        shape: MlpShape,
        spare: Option<Mlp>,
        export: &dyn Fn(&mut dyn Write) -> Result<()>,
    ) -> Result<Mlp> {
        Mlp::copy(self, copier, shape, spare, export)
    }

    fn run_copies(
        &self,
        mlps: &[&Mlp],
        input: &Operand,
        routes: &crate::Routes,
        scratch: &mut Scratch,
        out: &mut Sums,
    ) -> Result<()> {
        experts::run_copies(self, mlps, input, routes, scratch, out)
    }
}

impl Collectives for Cuda {
    type Collective = Collective;

    fn offer_collective(&self, leads: bool) -> Result<Offer> {
        nccl::offer(self, leads)
    }

    fn join_collective(
        &self,
        address: &[u8],
        rank: usize,
        members: usize,
        stop: &mut dyn FnMut() -> bool,
    ) -> Result<Collective> {
        Collective::join(self, address, rank, members, stop)
    }

    fn transfer(
        &self,
        collective: &mut Collective,
        parts: &mut [Rows],
        transfers: &[Transfer],
        stop: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        collective.transfer(parts, transfers, stop)
    }
}
