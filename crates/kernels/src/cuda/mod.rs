//! An NVIDIA GPU as a [`Device`].

mod attention;
mod batch;
mod buffer;
mod compile;
mod driver;
mod gate;
mod matrix;
mod mlp;
mod nccl;
mod product;
mod queue;
mod rows;
mod sample;
#[cfg(test)]
mod tests;
mod work;

use std::borrow::Cow;
use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use self::attention::Cache;
use self::batch::Batch;
use self::buffer::Buffer;
use self::compile::Compiler;
use self::driver::{Gpu, Kernel};
use self::gate::{Routes, Sums};
use self::matrix::{Matrix, Slab};
use self::mlp::{Experts, Mlp};
use self::nccl::Collective;
use self::product::Products;
use self::queue::Queue;
use self::rows::{Operand, Rows, Vector};
use crate::tensor::stack;
use crate::{
    AttentionShape, Device, Draw, Encoding, Gating, Input, MlpShape, Norm, Offer, Result, Rope,
    Scored, Segment, Tensor, Transfer, WeightFormat,
};

/// Raise this with any change to a result's bits.
const ARITHMETIC_VERSION: u32 = 1;
const NO_TOKEN: u32 = u32::MAX;

/// Declares structs that a `.cu` file has too, with the same fields in the same order.
macro_rules! mirrored {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        pub(super) struct $name { $(pub $field: $type),* }
    )*};
}
use mirrored;

/// Those that every model needs.
struct Kernels {
    rows: Kernel,
    select: Kernel,
    pack: Kernel,
    group: Kernel,
    sample: Kernel,
}

#[derive(Default)]
pub struct Scratch {
    /// The inner rows of a SwiGLU block, or the sampler's lists.
    work: Buffer,
    groups: Buffer,
    slots: Buffer,
    draws: Buffer,
    results: Buffer,
}

pub struct Cuda {
    ordinal: u16,
    queue: Arc<Queue>,
    compiler: Compiler,
    kernels: Kernels,
    // These are compiled as weights and caches need them, so never during a request.
    products: Mutex<HashMap<WeightFormat, Arc<Products>>>,
    attention: Mutex<HashMap<usize, [Kernel; 2]>>,
    slab: Mutex<Slab>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn load_once<K: Eq + Hash, V: Clone>(
    loaded: &Mutex<HashMap<K, V>>,
    key: K,
    load: impl FnOnce() -> Result<V>,
) -> Result<V> {
    let mut loaded = lock(loaded);
    let value = loaded.get(&key).cloned().map_or_else(load, Ok)?;
    loaded.insert(key, value.clone());
    Ok(value)
}

impl Cuda {
    /// Compiled kernels are kept in `kernel_cache`.
    pub fn open(ordinal: u16, kernel_cache: Option<PathBuf>) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        let compiler = Compiler::new(kernel_cache)?;
        let [rows, select] = compiler.load(&gpu, &rows::program())?;
        let [pack] = compiler.load(&gpu, &matrix::program())?;
        let [group] = compiler.load(&gpu, &mlp::program())?;
        let [sample] = compiler.load(&gpu, &sample::program())?;
        let (queue, kernels) =
            (Arc::new(Queue::new(gpu)?), Kernels { rows, select, pack, group, sample });
        let (products, attention, slab) = Default::default();
        Ok(Self { ordinal, queue, compiler, kernels, products, attention, slab })
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.queue.gpu.free_bytes()
    }

    /// What `describe` leaves out.
    pub fn details(&self) -> String {
        let (gpu, (major, minor)) = (&self.queue.gpu, self.compiler.version);
        let (count, shared) = (gpu.multiprocessors, gpu.shared_bytes >> 10);
        format!("{count} multiprocessors with {shared} KiB of shared memory, NVRTC {major}.{minor}")
    }

    fn products(&self, format: WeightFormat) -> Result<Arc<Products>> {
        load_once(&self.products, format, || Products::load(self, format).map(Arc::new))
    }

    fn attention_kernels(&self, width: usize) -> Result<[Kernel; 2]> {
        let load = || self.compiler.load(&self.queue.gpu, &attention::program(width));
        load_once(&self.attention, width, load)
    }
}

impl Device for Cuda {
    type Vector = Vector;
    type Matrix = Matrix;
    type Mlp = Mlp;
    type Experts = Experts;
    type Cache = Cache;
    type Rows = Rows;
    type Operand = Operand;
    type Batch = Batch;
    type Routes = Routes;
    type Sums = Sums;
    type Scratch = Scratch;
    type Collective = Collective;

    fn numerics(&self) -> String {
        format!("cuda-sm_{}/kv-f16/v{ARITHMETIC_VERSION}", self.queue.gpu.architecture)
    }

    fn describe(&self) -> String {
        format!("cuda:{} {}", self.ordinal, self.queue.gpu.name)
    }

    fn load_vector(&self, values: &Tensor) -> Result<Vector> {
        let (host, mut values) = (values.to_vector()?, Buffer::default());
        values.write(&self.queue, bytemuck::cast_slice(&host))?;
        Ok(Vector { values, len: host.len() })
    }

    fn load_matrix(&self, parts: &[Tensor], format: WeightFormat) -> Result<Matrix> {
        let (sources, columns) = stack(parts)?;
        Matrix::pack(self, &sources, columns, format)
    }

    fn load_mlp(&self, parts: &[Tensor; 3], format: WeightFormat) -> Result<Mlp> {
        Mlp::pack(self, parts, format)
    }

    fn import_mlp(&self, shape: MlpShape, packed: &[u8]) -> Result<Mlp> {
        Mlp::import(self, shape, packed)
    }

    fn export_expert(&self, experts: &Experts, expert: usize, out: &mut Vec<u8>) -> Result<()> {
        experts.export(expert, out)
    }

    fn new_experts(&self, count: usize) -> Result<Experts> {
        Experts::new(self, count)
    }

    fn set_expert(&self, experts: &mut Experts, expert: usize, mlp: Option<Mlp>) -> Result<()> {
        experts.set(expert, mlp)
    }

    fn expert_tokens(&self, experts: &Experts, expert: usize) -> u64 {
        experts.tokens(expert)
    }

    fn cache_page_bytes(&self, shape: &AttentionShape) -> usize {
        attention::page_bytes(shape)
    }

    fn new_cache(&self, shape: &AttentionShape, pages: usize) -> Result<Cache> {
        Cache::new(self, shape, pages)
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

    fn set_batch(&self, segments: &[Segment], batch: &mut Batch) -> Result<()> {
        batch.set(self, segments)
    }

    fn embed(&self, table: &Matrix, inputs: &[Input], scale: f32, out: &mut Rows) -> Result<()> {
        rows::embed(self, table, inputs, scale, out)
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

    fn norm_heads(
        &self,
        rows: &mut Rows,
        heads: Range<usize>,
        weight: &Vector,
        epsilon: f32,
    ) -> Result<()> {
        rows::norm_heads(self, rows, heads, weight, epsilon)
    }

    fn encode(&self, rows: &Rows, encoding: Encoding, out: &mut Operand) -> Result<()> {
        rows::encode(self, rows, encoding, out)
    }

    fn product(&self, matrix: &Matrix, input: &Operand, out: &mut Rows) -> Result<()> {
        matrix.format.check_input("product", matrix.columns, (input.encoding, input.width))?;
        product::product(self, matrix, input.into(), out)
    }

    fn add(&self, residual: &mut Rows, update: &Rows, scale: f32) -> Result<()> {
        rows::add(self, residual, update, scale)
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
        cache.append(self, qkv, batch)
    }

    fn attend(
        &self,
        cache: &Cache,
        qkv: &Rows,
        window: Option<usize>,
        batch: &mut Batch,
        out: &mut Rows,
    ) -> Result<()> {
        cache.attend(self, qkv, window, batch, out)
    }

    fn mlp(&self, mlp: &Mlp, input: &Operand, scratch: &mut Scratch, out: &mut Rows) -> Result<()> {
        mlp::dense(self, mlp, input, scratch, out)
    }

    fn gate(&self, logits: &Rows, residual: &Rows, gating: Gating, out: &mut Routes) -> Result<()> {
        gate::gate(self, logits, residual, gating, out)
    }

    fn run_experts(
        &self,
        experts: &Experts,
        input: &Operand,
        routes: &Routes,
        scratch: &mut Scratch,
        out: &mut Sums,
    ) -> Result<()> {
        mlp::run_experts(self, experts, input, routes, scratch, out)
    }

    fn combine(&self, residual: &mut Rows, sums: &Sums, routes: &Routes, scale: f32) -> Result<()> {
        gate::combine(self, residual, sums, routes, scale)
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

    fn finish(&self) -> Result<()> {
        self.queue.finish()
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

    fn offer_collective(&self, leads: bool) -> Result<Offer> {
        nccl::offer(self, leads)
    }

    fn join_collective(
        &self,
        address: &[u8],
        place: (usize, usize),
        stop: &mut dyn FnMut() -> bool,
    ) -> Result<Collective> {
        Collective::join(self, address, place, stop)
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
        call: (crate::Operand, crate::Routes),
        input: &mut Operand,
        routes: &mut Routes,
    ) -> Result<()> {
        routes.upload(self, &call.1)?;
        rows::upload_operand(self, &call.0, input)
    }

    fn download_sums<'a>(&self, sums: &'a Sums) -> Result<Cow<'a, crate::Sums>> {
        sums.download(self).map(Cow::Owned)
    }

    fn upload_sums(&self, host: &mut crate::Sums, sums: &mut Sums) -> Result<()> {
        sums.upload(self, host)
    }
}
