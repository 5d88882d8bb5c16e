//! SwiGLU blocks: a dense feed-forward, and a layer's experts as two grouped products.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::buffer::Buffer;
use super::driver::{Address, Pinned};
use super::gate::{Routes, Sums};
use super::handle::Cuda;
use super::low_rank::{LoraLaunch, LoraWeights, PackedLora, adapt, distinct};
use super::matrix::{Matrix, MatrixView};
use super::mirrored::mirrored;
use super::product::{self, Bf16Rows, Product};
use super::programs::MAX_EXPERTS;
use super::queue::Queue;
use super::rows::{Operand, Rows};
use super::scratch::Scratch;
use super::tiles::{ProductKernels, TILES, Tile};
use crate::error::{check_index, check_shape};
use crate::format::{BLOCK, PANEL_ROWS};
use crate::low_rank::LoraShape;
use crate::mlp::interleave_mlp;
use crate::{ByRow, Error, LoraUpdate, MlpShape, Result, Swiglu, Tensor, WeightFormat};

mirrored! {
    struct MlpView {
        gate_up: MatrixView,
        down: MatrixView,
        swiglu: Swiglu,
        expert: u32,
        recovery: [Address; 2],
    }
    struct Slot { row: u32, factor: f32 }
    struct Group { mlp: MlpView, first_slot: u32, slots: u32 }
    struct Grouping {
        pairs: Address,
        step_exponents: Address,
        experts: Address,
        tokens: Address,
        host_tokens: Address,
        groups: Address,
        slots: Address,
        sums: Address,
        faulty: Address,
        pair_count: u32,
        expert_count: u32,
        group_count: u32,
        log2_group_slots: u32,
        rows: u32,
        width: u32,
    }
}

pub struct Mlp {
    gate_up: Matrix,
    down: Matrix,
    recovery: [PackedLora; 2],
    swiglu: Swiglu,
}

impl Mlp {
    pub(super) fn pack(
        cuda: &Cuda,
        parts: &[Tensor; 3],
        formats: [WeightFormat; 2],
        swiglu: Swiglu,
    ) -> Result<Self> {
        let [gate_up, down] =
            interleave_mlp(parts, formats, PANEL_ROWS / 2)?.map(|(shape, sources)| {
                let mut matrix = Matrix::new(cuda, shape)?;
                matrix.write(cuda, 0, &sources).map(|()| matrix)
            });
        Ok(Self { gate_up: gate_up?, down: down?, recovery: Default::default(), swiglu })
    }

    pub(super) fn import(cuda: &Cuda, shape: MlpShape, packed: &[u8]) -> Result<Self> {
        let [gate_up, down] = shape.matrices();
        let (bytes, recovery) = shape.split(packed)?;
        let mut mlp = Self {
            gate_up: Matrix::import(cuda, gate_up, bytes[0])?,
            down: Matrix::import(cuda, down, bytes[1])?,
            recovery: Default::default(),
            swiglu: shape.swiglu,
        };
        mlp.set_recovery(cuda, &recovery).map(|()| mlp)
    }

    pub(super) fn set_recovery(&mut self, cuda: &Cuda, update: &LoraUpdate) -> Result<()> {
        let shapes = LoraShape::of_mlp(self.down.shape.rows, self.down.shape.columns);
        let recovery = PackedLora::upload(&cuda.queue, update)?;
        (0..2).try_for_each(|half| shapes[half].check(recovery[half].shape))?;
        self.recovery = recovery;
        Ok(())
    }

    /// Returns the addresses of the recovery's halves, with null for an empty half.
    fn recovery(&self) -> [Address; 2] {
        self.recovery.each_ref().map(|half| half.buffer.address)
    }

    fn view(&self, expert: usize) -> MlpView {
        let (gate_up, down, recovery) = (self.gate_up.view(), self.down.view(), self.recovery());
        MlpView { gate_up, down, swiglu: self.swiglu, expert: expert as u32, recovery }
    }

    fn check_lora(&self, lora: &[&LoraWeights], index: usize) -> Result<()> {
        let shapes = LoraShape::of_mlp(self.down.shape.rows, self.down.shape.columns);
        let check =
            |it: &&LoraWeights| (0..2).try_for_each(|half| it.check(index, half, shapes[half]));
        lora.iter().try_for_each(check)
    }

    fn inner_stride(&self) -> usize {
        self.down.shape.columns.next_multiple_of(BLOCK)
    }
}

impl Scratch {
    fn inner_rows(&mut self, cuda: &Cuda, count: usize, width: usize) -> Result<Bf16Rows> {
        let bytes = count * width.next_multiple_of(BLOCK) * size_of::<u16>();
        Ok(Bf16Rows { address: self.work.reserve(&cuda.queue, bytes)?, count, width })
    }

    /// Reserves room for what LoRA weights add to `slots` slots, and returns a launch that has no
    /// input yet. Its `out` is null if there are no LoRA weights to apply.
    fn lora_launch(
        &mut self,
        cuda: &Cuda,
        has_recovery: bool,
        lora: ByRow<LoraWeights>,
        rows: usize,
        slots: usize,
        stride: usize,
    ) -> Result<LoraLaunch> {
        if lora.is_empty() && !has_recovery {
            return Ok(LoraLaunch::default());
        }
        Ok(LoraLaunch {
            tables: self.tables(cuda, lora, rows)?,
            out: self.deltas.reserve(&cuda.queue, slots * stride * size_of::<f32>())?,
            out_stride: stride as u32,
            heads: 1,
            ..LoraLaunch::default()
        })
    }
}

impl LoraLaunch {
    /// Launches the LoRA kernel if there is work for it, and returns `product` set to add its
    /// deltas.
    fn launch_before(
        self,
        cuda: &Cuda,
        grid: [usize; 2],
        input: Bf16Rows,
        product: Product,
    ) -> Product {
        if self.out != 0 {
            let (input, input_stride) = (input.address, input.stride() as u32);
            let Product { groups, slots, .. } = product;
            let launch = Self { input, input_stride, groups, slots, ..self };
            cuda.queue.launch(cuda.kernels.adapt, grid, &launch);
        }
        Product { deltas: self.out, delta_stride: self.out_stride, ..product }
    }
}

pub(super) fn dense(
    cuda: &Cuda,
    mlp: &Mlp,
    lora: ByRow<LoraWeights>,
    input: &Operand,
    scratch: &mut Scratch,
    out: &mut Rows,
) -> Result<()> {
    mlp.gate_up.shape.check_input("mlp", input.encoding, input.width)?;
    let inner = scratch.inner_rows(cuda, input.rows, mlp.down.shape.columns)?;
    let to = Product {
        matrix: mlp.gate_up.view(),
        out: inner.address,
        out_stride: inner.stride() as u32,
        heads: 1,
        swiglu: mlp.swiglu,
        ..Product::default()
    };
    mlp.check_lora(&distinct(lora), 0)?;
    let [recovery, down_recovery] = mlp.recovery();
    let (rows, delta_stride) = (input.rows, 2 * inner.stride());
    let deltas = scratch.lora_launch(cuda, recovery != 0, lora, rows, rows, delta_stride)?;
    let to =
        LoraLaunch { recovery, ..deltas }.launch_before(cuda, [input.rows, 1], input.into(), to);
    product::launch_dense(cuda, &mlp.gate_up, |kernels| kernels.activate, input.into(), to);
    product::product(cuda, &mlp.down, inner, out)?;
    adapt(cuda, down_recovery, lora, 1, inner, scratch, out)
}

/// One layer's experts, with a table of them on the GPU, so that routes need not visit the host.
pub struct Experts {
    mlps: Vec<Option<Mlp>>,
    table: Buffer,
    tokens: Buffer,
    /// The GPU copies its counts here, so that reading them never waits for it.
    host_tokens: Pinned,
    queue: Arc<Queue>,
}

impl Experts {
    pub(super) fn new(cuda: &Cuda, count: usize) -> Result<Self> {
        check_index("new_experts", "count", count, MAX_EXPERTS + 1)?;
        let queue = cuda.queue.clone();
        let (mut table, mut tokens) = (Buffer::default(), Buffer::default());
        table.write(&queue, &vec![0; count * size_of::<MlpView>()])?;
        tokens.write(&queue, &vec![0; count * size_of::<u64>()])?;
        let host_tokens = Pinned::new(&queue.gpu, count.max(1) * size_of::<u64>())?;
        Ok(Self { mlps: (0..count).map(|_| None).collect(), table, tokens, host_tokens, queue })
    }

    pub(super) fn set(&mut self, expert: usize, mlp: Option<Mlp>) -> Result<()> {
        check_index("set_expert", "expert", expert, self.mlps.len())?;
        let entry = mlp.as_ref().map(|mlp| mlp.view(expert)).unwrap_or_default();
        let to = self.table.address + (expert * size_of::<MlpView>()) as u64;
        self.queue.upload(to, bytemuck::bytes_of(&entry))?;
        self.mlps[expert] = mlp;
        // This frees the old weights now, since the caller may want their memory.
        self.queue.finish()
    }

    pub(super) fn export(&self, expert: usize, out: &mut Vec<u8>) -> Result<()> {
        let mlp = self.mlps.get(expert).and_then(Option::as_ref).ok_or(Error::Absent(expert))?;
        [&mlp.gate_up, &mlp.down].iter().try_for_each(|matrix| matrix.export(&self.queue, out))?;
        for half in mlp.recovery.iter().filter(|half| half.shape.is_some()) {
            out.extend_from_slice(bytemuck::cast_slice(half.download(&self.queue)?.words()));
        }
        Ok(())
    }

    pub(super) fn tokens(&self, expert: usize) -> u64 {
        // SAFETY: there is an aligned count for each expert, which the GPU writes in one piece.
        let counts = self.host_tokens.host.cast::<AtomicU64>();
        let counts = unsafe { std::slice::from_raw_parts(counts, self.mlps.len()) };
        counts.get(expert).map_or(0, |count| count.load(Relaxed))
    }
}

impl Drop for Experts {
    fn drop(&mut self) {
        // Work that is still queued would write to `host_tokens`.
        let _ = self.queue.gpu.bind().and_then(|()| self.queue.finish());
    }
}

pub(super) fn run_experts(
    cuda: &Cuda,
    experts: &Experts,
    lora: ByRow<LoraWeights>,
    input: &Operand,
    routes: &Routes,
    scratch: &mut Scratch,
    out: &mut Sums,
) -> Result<()> {
    check_shape("run_experts", "rows", input.rows, routes.rows)?;
    let (mut held, mut stride, mut has_recovery) = (0, 0, false);
    let adapters = distinct(lora);
    let mut formats: [Vec<&Arc<ProductKernels>>; 2] = Default::default();
    for (expert, mlp) in (0..).zip(&experts.mlps).filter_map(|(at, mlp)| Some((at, mlp.as_ref()?)))
    {
        mlp.check_lora(&adapters, expert)?;
        mlp.gate_up.shape.check_input("mlp", input.encoding, input.width)?;
        (held, stride) = (held + 1, stride.max(mlp.inner_stride()));
        has_recovery |= mlp.recovery() != [0; 2];
        for (formats, Matrix { products, .. }) in formats.iter_mut().zip([&mlp.gate_up, &mlp.down])
        {
            if !formats.iter().any(|known| Arc::ptr_eq(known, products)) {
                formats.push(products);
            }
        }
    }
    // The host does not know the routes, so it launches for the most groups that they could make.
    let (pairs, busy) = (routes.pair_count, routes.pair_count.min(held));
    let panels = [2 * stride / PANEL_ROWS, input.width.div_ceil(PANEL_ROWS)];
    // Few experts get more than twice the mean number of rows.
    let rows = (2 * pairs).div_ceil(busy.max(1)).min(input.rows);
    let usable = formats.iter().flatten().map(|products| products.0.len()).min().unwrap_or(0);
    let index = Tile::choose(&cuda.queue.gpu, usable, panels[0].min(panels[1]), busy, rows);
    let tile = TILES[index];
    let group_count = busy + (pairs - busy) / tile.tokens;

    out.reshape(cuda, input.rows, input.width)?;
    let grouping = Grouping {
        pairs: routes.pairs.address,
        step_exponents: routes.step_exponents.address,
        experts: experts.table.address,
        tokens: experts.tokens.address,
        host_tokens: experts.host_tokens.address,
        groups: scratch.groups.reserve(&cuda.queue, group_count * size_of::<Group>())?,
        slots: scratch.slots.reserve(&cuda.queue, pairs * size_of::<Slot>())?,
        sums: out.values.address,
        faulty: out.faulty.address,
        pair_count: pairs as u32,
        expert_count: experts.mlps.len() as u32,
        group_count: group_count as u32,
        log2_group_slots: tile.tokens.ilog2(),
        rows: input.rows as u32,
        width: input.width as u32,
    };
    let inner = scratch.inner_rows(cuda, pairs, stride)?;
    let sorter = cuda.kernels.group.sized_for(pairs.max(input.width));
    cuda.queue.launch(sorter, [1 + input.rows, 1], &grouping);

    let Grouping { groups, slots, faulty, .. } = grouping;
    let between = |from: Bf16Rows, out, out_stride: usize| Product {
        groups,
        slots,
        faulty,
        input: from.address,
        input_stride: from.stride() as u32,
        out,
        out_stride: out_stride as u32,
        ..Product::default()
    };
    let [up, down] = panels.map(|panels| [panels.div_ceil(tile.panels), group_count]);
    let delta_stride = input.width.max(2 * stride);
    let deltas = scratch.lora_launch(cuda, has_recovery, lora, input.rows, pairs, delta_stride)?;
    let grid = [tile.tokens, group_count];
    // Each format's kernels pass over the experts of the others.
    let kernels = |half: usize| formats[half].iter().map(|products| products.0[index]);
    let to = between(input.into(), inner.address, stride);
    let to = deltas.launch_before(cuda, grid, input.into(), to);
    kernels(0).for_each(|kernels| cuda.queue.launch(kernels.activate, up, &to));
    let to = between(inner, grouping.sums, input.width);
    let to = LoraLaunch { half: 1, ..deltas }.launch_before(cuda, grid, inner, to);
    kernels(1).for_each(|kernels| cuda.queue.launch(kernels.contribute, down, &to));
    Ok(())
}
