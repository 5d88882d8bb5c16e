//! A layer's experts, which run as two grouped products.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::cast_slice;

use super::buffer::Buffer;
use super::driver::{Address, Pinned};
use super::gate::{Routes, Sums};
use super::handle::Cuda;
use super::low_rank::{LoraLaunch, LoraWeights, distinct};
use super::matrix::panels_of;
use super::mirrored::mirrored;
use super::mlp::{Activation, Formats, Inner, Mlp, MlpView, lora_launch};
use super::operand::InputRows;
use super::product::Product;
use super::programs::MAX_EXPERTS;
use super::queue::Queue;
use super::rows::Operand;
use super::scratch::Scratch;
use super::tiles::{TILES, Tile};
use crate::error::{check_index, check_shape};
use crate::{ByRow, Error, MlpShape, Result};

mirrored! {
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

/// What launches need to know of some experts.
#[derive(Default)]
struct Summary {
    count: usize,
    /// The experts' shapes, each of them once.
    shapes: Vec<MlpShape>,
    has_recovery: bool,
    gate_ups: Formats,
    downs: Formats,
}

impl Summary {
    fn of<'a>(mlps: impl Iterator<Item = &'a Mlp>) -> Self {
        let mut all = Self::default();
        for mlp in mlps {
            all.count += 1;
            all.has_recovery |= mlp.recovery() != [0; 2];
            if !all.shapes.contains(&mlp.shape) {
                all.shapes.push(mlp.shape);
                all.gate_ups.add(&mlp.products[..2]);
                all.downs.add(&mlp.products[2..]);
            }
        }
        all
    }
}

/// One layer's experts, with a table of them on the GPU, so that routes need not visit the host.
pub struct Experts {
    mlps: Vec<Option<Mlp>>,
    held: Summary,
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
        let mlps = (0..count).map(|_| None).collect();
        Ok(Self { mlps, held: Summary::default(), table, tokens, host_tokens, queue })
    }

    pub(super) fn set(&mut self, expert: usize, mlp: Option<Mlp>) -> Result<()> {
        check_index("set_expert", "expert", expert, self.mlps.len())?;
        let entry = mlp.as_ref().map(|mlp| mlp.view(expert)).unwrap_or_default();
        let to = self.table.address + (expert * size_of::<MlpView>()) as u64;
        self.queue.upload(to, bytemuck::bytes_of(&entry))?;
        self.mlps[expert] = mlp;
        self.held = Summary::of(self.mlps.iter().flatten());
        // This frees the old weights now, since the caller may want their memory.
        self.queue.finish()
    }

    pub(super) fn export(&self, expert: usize, out: &mut dyn Write) -> Result<()> {
        let mlp = self.mlps.get(expert).and_then(Option::as_ref).ok_or(Error::Absent(expert))?;
        mlp.export(&self.queue, out)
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
    check_shape("run_experts", "rows", input.rows.count, routes.rows)?;
    let adapters = distinct(lora);
    for (expert, mlp) in experts.mlps.iter().enumerate().take_while(|_| !adapters.is_empty()) {
        mlp.iter().try_for_each(|mlp| mlp.check_lora(&adapters, expert))?;
    }
    let tables = Grouping {
        pairs: routes.pairs.address,
        step_exponents: routes.step_exponents.address,
        experts: experts.table.address,
        tokens: experts.tokens.address,
        host_tokens: experts.host_tokens.address,
        pair_count: routes.pair_count as u32,
        expert_count: experts.mlps.len() as u32,
        ..Grouping::default()
    };
    launch(cuda, &experts.held, tables, lora, input, scratch, out)
}

pub(super) fn run_copies(
    cuda: &Cuda,
    mlps: &[&Mlp],
    input: &Operand,
    routes: &crate::Routes,
    scratch: &mut Scratch,
    out: &mut Sums,
) -> Result<()> {
    routes.check_rows("run_copies", input.rows.count)?;
    check_index("run_copies", "count", mlps.len(), MAX_EXPERTS + 1)?;
    let views: Vec<_> = mlps.iter().map(|mlp| mlp.view(0)).collect();
    let tables =
        [cast_slice(&views), cast_slice(&routes.pairs), cast_slice(&routes.step_exponents)];
    let [experts, pairs, step_exponents] = scratch.copies.write_tables(&cuda.queue, tables)?;
    let tables = Grouping {
        pairs,
        step_exponents,
        experts,
        pair_count: routes.pairs.len() as u32,
        expert_count: mlps.len() as u32,
        ..Grouping::default()
    };
    launch(cuda, &Summary::of(mlps.iter().copied()), tables, &[], input, scratch, out)
}

/// Launches a layer's kernels. `tables` says where its pairs and its experts are.
fn launch(
    cuda: &Cuda,
    held: &Summary,
    tables: Grouping,
    lora: ByRow<LoraWeights>,
    input: &Operand,
    scratch: &mut Scratch,
    out: &mut Sums,
) -> Result<()> {
    let InputRows { count, width, .. } = input.rows;
    let Summary { shapes, has_recovery, gate_ups, downs, .. } = held;
    shapes.iter().try_for_each(|shape| shape.check_input(input.encoding, width))?;
    let widest = shapes.iter().map(|shape| shape.inner).max().unwrap_or(0);
    // The host does not know the routes, so it launches for the most groups that they could make.
    let pairs = tables.pair_count as usize;
    let busy = pairs.min(held.count);
    let [inner_panels, down_panels] = [widest, width].map(panels_of);
    // Few experts get more than twice the mean number of rows.
    let rows = (2 * pairs).div_ceil(busy.max(1)).min(count);
    let usable = gate_ups.0.iter().chain(&downs.0).map(|it| it.tiles.len()).min().unwrap_or(0);
    let index =
        Tile::choose(&cuda.queue.gpu, usable, down_panels.min(2 * inner_panels), busy, rows);
    let tile = TILES[index];
    let group_count = busy + (pairs - busy) / tile.tokens;

    out.reshape(cuda, count, width)?;
    let grouping = Grouping {
        groups: scratch.groups.reserve(&cuda.queue, group_count * size_of::<Group>())?,
        slots: scratch.slots.reserve(&cuda.queue, pairs * size_of::<Slot>())?,
        sums: out.values.address,
        faulty: out.faulty.address,
        group_count: group_count as u32,
        log2_group_slots: tile.tokens.ilog2(),
        rows: count as u32,
        width: width as u32,
        ..tables
    };
    let inner = Inner::reserve(cuda, scratch, input, pairs, widest)?;
    let launch = lora_launch(cuda, scratch, *has_recovery, lora, input.rows)?;
    let delta_bytes = pairs * width * size_of::<f32>();
    let deltas = launch.map_or(Ok(0), |_| scratch.deltas.reserve(&cuda.queue, delta_bytes))?;
    cuda.queue.launch(cuda.kernels.group.sized_for(pairs.max(width)), [1 + count, 1], &grouping);

    let Grouping { groups, slots, sums, faulty, .. } = grouping;
    let gate_up = Product { groups, slots, input: input.rows.view, ..inner.gate_up() };
    gate_ups.0.iter().for_each(|it| gate_up.launch(cuda, it, index, inner_panels, group_count));
    let (launch, grid) =
        (launch.map(|it| LoraLaunch { groups, slots, ..it }), [tile.tokens, group_count]);
    inner.activate(cuda, launch, Activation { groups, ..Activation::default() }, grid);

    let (input, out_stride) = (inner.activated.view, width as u32);
    if let Some(launch) = launch {
        let launch = LoraLaunch { input, out: deltas, out_stride, half: 1, ..launch };
        cuda.queue.launch(cuda.kernels.adapt, grid, &launch);
    }
    let down = Product { input, out: sums, out_stride, faulty, deltas, is_gate_up: 0, ..gate_up };
    downs.0.iter().for_each(|it| down.launch(cuda, it, index, down_panels, group_count));
    Ok(())
}
