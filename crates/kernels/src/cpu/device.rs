//! The device's traits for [`Cpu`]. Each operation leads to the file that has its kernel.

use std::borrow::Cow;
use std::convert::Infallible;
use std::io::Write;
use std::ops::{Range, RangeInclusive};

use super::batch::Batch;
use super::cache::{self, Cache};
use super::handle::Cpu;
use super::low_rank::{self, LoraWeights, PackedLora};
use super::matrix::Matrix;
use super::mlp::{self, Experts, Mlp, Scratch};
use super::rows::{self, Rows};
use super::{attention, filter, gate, indexer, product, recurrence, sample, sparse, streams};
use crate::error::count_rows;
use crate::tensor::stack;
use crate::{
    AttentionShape, Backend, Balance, ByRow, Collectives, Connections, DeltaWeights, Draw,
    Encoding, Error, ExpertCopies, ExpertOps, Filter, GateTerms, Gating, Input, LoadWeights,
    LoraUpdate, MatrixOps, MatrixShape, MixerOps, Mixing, MlpShape, Norm, Offer, Operand,
    PageFormat, PageLayout, Paged, PagedCaches, Result, Rope, Routes, RowOps, Scored, Segment,
    Sparse, SparseOps, Squash, StreamOps, Sums, Swiglu, Tensor, Transfer, WeightFormat,
};

/// The version of the CPU's arithmetic. Raise it with any change to a result's bits; a test pins
/// the two together.
pub(super) const ARITHMETIC_VERSION: u32 = 1;

const NO_COLLECTIVE: &str = "--sync nccl needs --device cuda";

impl Backend for Cpu {
    type Vector = Vec<f32>;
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
        format!("cpu/kv-f16/v{ARITHMETIC_VERSION}")
    }

    fn describe(&self) -> String {
        let (isa, threads) = (self.isa, self.pool.threads());
        match self.arenas.len() {
            1 => format!("cpu {isa} x{threads}"),
            nodes => format!("cpu {isa} x{threads} on {nodes} NUMA nodes"),
        }
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

impl LoadWeights for Cpu {
    fn load_vector(&self, values: &Tensor) -> Result<Vec<f32>> {
        values.to_floats()
    }

    fn new_matrix(&self, shape: MatrixShape) -> Result<Matrix> {
        Matrix::zeros(self, shape)
    }

    fn write_rows(&self, matrix: &mut Matrix, first: usize, parts: &[Tensor]) -> Result<()> {
        let (sources, columns) = stack(parts)?;
        matrix.shape.check_rows(first, sources.len(), columns)?;
        matrix.write(self, first, &sources)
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
        Ok(Experts::new(count))
    }

    fn set_expert(&self, experts: &mut Experts, expert: usize, mlp: Option<Mlp>) -> Result<()> {
        experts.set(expert, mlp)
    }

    fn new_lora(&self, count: usize) -> Result<LoraWeights> {
        Ok(LoraWeights::new(count))
    }

    fn set_lora(&self, lora: &mut LoraWeights, index: usize, update: LoraUpdate) -> Result<()> {
        lora.set(self, index, &update)
    }

    fn export_lora(&self, lora: &LoraWeights, index: usize) -> Result<LoraUpdate> {
        lora.export(index)
    }
}

impl PagedCaches for Cpu {
    fn cache_page_bytes(&self, format: PageFormat) -> usize {
        cache::page_bytes(format)
    }

    fn new_cache(&self, format: PageFormat, pages: usize) -> Result<Cache> {
        Cache::new(format, pages)
    }

    fn resize_cache(&self, cache: &mut Cache, pages: usize) -> Result<()> {
        cache.resize(pages)
    }

    fn caches_on_host(&self) -> bool {
        true
    }

    fn export_pages(&self, cache: &Cache, pages: &[u32]) -> Result<Vec<u8>> {
        cache.export(pages)
    }

    fn import_page(&self, cache: &mut Cache, page: u32, bytes: &[u8]) -> Result<()> {
        cache.import(page, bytes)
    }

    fn wipe_pages(&self, cache: &mut Cache, pages: RangeInclusive<u32>) -> Result<()> {
        cache.wipe(pages)
    }
}

impl RowOps for Cpu {
    fn embed(&self, table: &Matrix, inputs: &[Input], scale: f32, out: &mut Rows) -> Result<()> {
        rows::embed(table, inputs, scale, out)
    }

    fn zeros(&self, count: usize, width: usize, out: &mut Rows) -> Result<()> {
        out.reshape(count, width);
        out.values_mut().fill(0.0);
        Ok(())
    }

    fn select(&self, rows: &Rows, wanted: &[usize], out: &mut Rows) -> Result<()> {
        rows::select(rows, wanted, out)
    }

    fn rms_norm(&self, rows: &Rows, weight: &Vec<f32>, norm: Norm, out: &mut Rows) -> Result<()> {
        rows::rms_norm(self, rows, weight, norm, out)
    }

    fn layer_norm(
        &self,
        rows: &Rows,
        weights: &[Vec<f32>; 2],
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
        weight: &Vec<f32>,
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
        _: &mut Scratch,
    ) -> Result<Vec<Option<Scored>>> {
        sample::sample(self, logits, scale, draws)
    }

    fn upload_rows(&self, values: &[f32], width: usize, out: &mut Rows) -> Result<()> {
        out.reshape(count_rows(values, width)?, width);
        for row in 0..out.count {
            out.row_mut(row).copy_from_slice(&values[row * width..][..width]);
        }
        Ok(())
    }

    fn download_rows(&self, rows: &Rows) -> Result<Vec<f32>> {
        Ok((0..rows.count).map(|row| rows.row(row)).collect::<Vec<_>>().concat())
    }
}

impl StreamOps for Cpu {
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
        biases: &Vec<f32>,
        scales: &Vec<f32>,
        settings: Balance,
        out: &mut Connections<Rows>,
    ) -> Result<()> {
        streams::balance(self, logits, biases, scales, settings, out)
    }

    fn match_streams(&self, sides: [&Rows; 2], width: usize, out: &mut Rows) -> Result<()> {
        streams::match_streams(self, sides, width, out)
    }
}

impl MatrixOps for Cpu {
    fn encode(&self, rows: &Rows, encoding: Encoding, out: &mut Operand) -> Result<()> {
        rows::encode(self, rows, 1, encoding, out);
        Ok(())
    }

    fn product(&self, matrix: &Matrix, input: &Operand, out: &mut Rows) -> Result<()> {
        product::product(self, matrix, input, out)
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
        rows::encode(self, input, heads, matrix.shape.format.encoding(), operand);
        product::by_head(self, matrix, heads, outputs, operand, out)
    }

    fn adapt(
        &self,
        lora: ByRow<LoraWeights>,
        input: &Operand,
        scratch: &mut Scratch,
        out: &mut Rows,
    ) -> Result<()> {
        low_rank::adapt(self, &PackedLora::default(), lora, 0, input, &mut scratch.deltas, out)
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

impl MixerOps for Cpu {
    fn set_batch(&self, segments: &[Segment], batch: &mut Batch) -> Result<()> {
        batch.set(segments)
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
            PageLayout::Attention(_) => cache.append(self, qkv, batch),
            _ => cache.append_rows(qkv, batch),
        }
    }

    fn attend(
        &self,
        cache: &Cache,
        qkv: &Rows,
        window: Option<usize>,
        sinks: Option<&Vec<f32>>,
        batch: &mut Batch,
        out: &mut Rows,
    ) -> Result<()> {
        attention::attend(self, cache, qkv, window, sinks, batch, out)
    }

    fn recur(
        &self,
        cache: &mut Cache,
        input: &Rows,
        weights: &DeltaWeights<Vec<f32>>,
        batch: &Batch,
        out: &mut Rows,
    ) -> Result<()> {
        recurrence::recur(self, cache, input, weights, batch, out)
    }
}

impl SparseOps for Cpu {
    fn filter(&self, rows: &Paged<Self>, filter: &Filter<Vec<f32>>, out: &mut Rows) -> Result<()> {
        filter::filter(self, rows, filter, out)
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
        indexer::pick(self, keys, queries, weights, count, scratch, out)
    }

    fn attend_sparse(
        &self,
        sparse: &Sparse<Self>,
        qkv: &Rows,
        scratch: &mut Scratch,
        out: &mut Rows,
    ) -> Result<()> {
        sparse::attend(self, sparse, qkv, &mut scratch.scores, out)
    }
}

impl ExpertOps for Cpu {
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
        let find = |expert, rows| experts.take_on(expert, rows);
        mlp::run_experts(self, &find, lora, input, routes, scratch, out)
    }

    fn add_sums(&self, total: &mut Sums, part: &Sums) -> Result<()> {
        gate::add_sums(total, part)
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
    ) -> Result<(Cow<'a, Operand>, Cow<'a, Routes>)> {
        Ok((Cow::Borrowed(input), Cow::Borrowed(routes)))
    }

    fn upload_call(
        &self,
        host_input: Operand,
        host_routes: Routes,
        input: &mut Operand,
        routes: &mut Routes,
    ) -> Result<()> {
        (*input, *routes) = (host_input, host_routes);
        Ok(())
    }

    fn download_sums<'a>(&self, sums: &'a Sums) -> Result<Cow<'a, Sums>> {
        Ok(Cow::Borrowed(sums))
    }

    fn upload_sums(&self, host: &mut Sums, sums: &mut Sums) -> Result<()> {
        std::mem::swap(host, sums);
        Ok(())
    }
}

impl ExpertCopies for Cpu {
    type Copier = Vec<u8>;

    fn new_copier(&self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn copy_mlp(
        &self,
        packed: &mut Vec<u8>,
        shape: MlpShape,
        spare: Option<Mlp>,
        export: &dyn Fn(&mut dyn Write) -> Result<()>,
    ) -> Result<Mlp> {
        // The arena gives the next block of the same size this one's place.
        drop(spare);
        packed.clear();
        export(packed).and_then(|()| Mlp::import(self, shape, packed))
    }

    fn run_copies(
        &self,
        mlps: &[&Mlp],
        input: &Operand,
        routes: &Routes,
        scratch: &mut Scratch,
        out: &mut Sums,
    ) -> Result<()> {
        let find = |index: usize, _| mlps.get(index).copied();
        mlp::run_experts(self, &find, &[], input, routes, scratch, out)
    }
}

impl Collectives for Cpu {
    type Collective = Infallible;

    fn offer_collective(&self, _: bool) -> Result<Offer> {
        Err(Error::Device(NO_COLLECTIVE.into()))
    }

    fn join_collective(
        &self,
        _: &[u8],
        _: usize,
        _: usize,
        _: &mut dyn FnMut() -> bool,
    ) -> Result<Infallible> {
        Err(Error::Device(NO_COLLECTIVE.into()))
    }

    fn transfer(
        &self,
        never: &mut Infallible,
        _: &mut [Rows],
        _: &[Transfer],
        _: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        match *never {}
    }
}
