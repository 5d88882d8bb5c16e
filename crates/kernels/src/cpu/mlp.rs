//! SwiGLU blocks: a dense feed-forward, and experts with their rows grouped into real products.

use std::io::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::handle::Cpu;
use super::low_rank::{Deltas, Job, LoraWeights, PackedLora, adapt, add};
use super::math::over_one_plus_exp;
use super::matrix::Matrix;
use super::passes::Lanes;
use super::pool::Disjoint;
use super::product::{Strip, StripWeights, multiply_strip, product};
use super::rows::{OperandWriter, Rows};
use super::simd::kernel;
use crate::aligned::Aligned;
use crate::combine::MAX_STEPS;
use crate::error::{check_index, check_shape};
use crate::format::BLOCK;
use crate::low_rank::LoraShape;
use crate::tensor::stack;
use crate::{
    ByRow, Error, LoraUpdate, MlpShape, Operand, Pair, Result, Routes, Sums, Swiglu, Tensor,
    WeightFormat,
};

pub struct Mlp {
    shape: MlpShape,
    /// The gate, up and down projections.
    matrices: [Matrix; 3],
    recovery: [PackedLora; 2],
}

impl Mlp {
    fn zeros(cpu: &Cpu, shape: MlpShape) -> Result<Self> {
        let [gate, up, down] = shape.matrices().map(|shape| Matrix::zeros(cpu, shape));
        Ok(Self { shape, matrices: [gate?, up?, down?], recovery: Default::default() })
    }

    pub(super) fn pack(
        cpu: &Cpu,
        parts: &[Tensor; 3],
        formats: [WeightFormat; 3],
        swiglu: Swiglu,
    ) -> Result<Self> {
        let mut mlp = Self::zeros(cpu, MlpShape::of(parts, formats, swiglu)?)?;
        for (matrix, part) in mlp.matrices.iter_mut().zip(parts.chunks(1)) {
            matrix.write(cpu, 0, &stack(part)?.0)?;
        }
        Ok(mlp)
    }

    pub(super) fn import(cpu: &Cpu, shape: MlpShape, packed: &[u8]) -> Result<Self> {
        let ((mut pieces, recovery), mut mlp) = (shape.split(packed)?, Self::zeros(cpu, shape)?);
        for (matrix, piece) in shape.pieces() {
            let out = mlp.matrices[matrix].piece_mut(piece);
            let (own, rest) = pieces.split_at(out.len());
            out.copy_from_slice(own);
            pieces = rest;
        }
        mlp.set_recovery(cpu, &recovery).map(|()| mlp)
    }

    pub(crate) fn export(&self, out: &mut dyn Write) -> Result<()> {
        let pieces = self.shape.pieces().map(|(matrix, piece)| self.matrices[matrix].piece(piece));
        let recovery = self.recovery.iter().map(|half| bytemuck::cast_slice(half.words()));
        pieces.chain(recovery).try_for_each(|bytes| out.write_all(bytes)).map_err(Error::Export)
    }

    fn down(&self) -> &Matrix {
        &self.matrices[2]
    }

    pub(super) fn set_recovery(&mut self, cpu: &Cpu, update: &LoraUpdate) -> Result<()> {
        let recovery = [PackedLora::new(cpu, &update[0])?, PackedLora::new(cpu, &update[1])?];
        self.check(&recovery).map(|()| self.recovery = recovery)
    }

    /// Returns entry `index` of the LoRA weights of each of `rows`, after checking its shape.
    fn lora_of_rows<'a>(
        &self,
        all: ByRow<'a, LoraWeights>,
        rows: &[u32],
        index: usize,
    ) -> Result<Vec<Option<&'a [PackedLora; 2]>>> {
        if all.is_empty() && self.recovery.iter().any(|half| !half.words().is_empty()) {
            return Ok(vec![None; rows.len()]);
        }
        let checked = |lora: &'a LoraWeights| {
            let update = lora.get(index)?;
            self.check(update).map(|()| update)
        };
        let own = rows.iter().map_while(|&row| all.get(row as usize));
        own.map(|lora| lora.map(checked).transpose()).collect()
    }

    fn check(&self, update: &[PackedLora; 2]) -> Result<()> {
        let shapes = LoraShape::of_mlp(self.shape.width, self.shape.inner);
        (0..2).try_for_each(|half| update[half].check(shapes[half]))
    }
}

/// One layer's experts.
pub struct Experts(Vec<Expert>);

#[derive(Default)]
struct Expert {
    /// The weights, unless the expert is absent.
    mlp: Option<Mlp>,
    /// The number of rows that the expert has run.
    tokens: AtomicU64,
}

impl Experts {
    pub(super) fn new(count: usize) -> Self {
        Self((0..count).map(|_| Default::default()).collect())
    }

    pub(super) fn set(&mut self, expert: usize, mlp: Option<Mlp>) -> Result<()> {
        check_index("set_expert", "expert", expert, self.0.len())?;
        self.0[expert].mlp = mlp;
        Ok(())
    }

    pub(super) fn export(&self, expert: usize, out: &mut dyn Write) -> Result<()> {
        let mlp = self.0.get(expert).and_then(|expert| expert.mlp.as_ref());
        mlp.ok_or(Error::Absent(expert))?.export(out)
    }

    /// Returns an expert, if it is held, and counts the rows that it is about to run.
    pub(super) fn take_on(&self, expert: usize, rows: usize) -> Option<&Mlp> {
        let Expert { mlp, tokens } = self.0.get(expert)?;
        mlp.as_ref().inspect(|_| _ = tokens.fetch_add(rows as u64, Relaxed))
    }

    pub(super) fn tokens(&self, expert: usize) -> u64 {
        self.0.get(expert).map_or(0, |expert| expert.tokens.load(Relaxed))
    }
}

#[derive(Default)]
pub struct Scratch {
    /// The inner activations of each group.
    inner: Vec<Operand>,
    pub(super) deltas: Deltas,
    /// The scores between two passes of sparse attention.
    pub(super) scores: Vec<Lanes>,
    /// The sums of each share of a layer's experts but the first.
    partial_sums: Vec<i64>,
}

/// The rows that one SwiGLU block has to process.
struct Group<'a> {
    mlp: &'a Mlp,
    rows: Vec<u32>,
    /// The factor that converts each row's output into steps. A dense block has none.
    factors: Vec<f32>,
    /// Each row's LoRA weights. It is empty if the block has no recovery and the batch no adapter.
    lora: Vec<Option<&'a [PackedLora; 2]>>,
    /// The index of the group's first job in [`Deltas`].
    first_job: usize,
}

kernel! {
    /// Writes the activations of a strip of gates and one of ups as block `block` of each row.
    fn swiglu(simd, mlp: &Mlp, strips: [&[Strip]; 2], block: usize, out: &OperandWriter) {
        let (Swiglu { slope, cubic, limit, offset }, blocks) =
            (mlp.shape.swiglu, mlp.matrices[0].strips());
        // Two short loops let the CPU overlap rows, where one would be a long chain for each.
        let mut tile = [Strip::default(); 8];
        for first in (0..strips[0].len()).step_by(tile.len()) {
            let rows = strips[0][first..].iter().zip(&strips[1][first..]);
            for (values, (gate, up)) in tile.iter_mut().zip(rows) {
                for (values, (gate, up)) in values.iter_mut().zip(gate.iter().zip(up)) {
                    let gate = simd.min(simd.splat(limit), simd.load(gate));
                    let up = simd.min(simd.splat(limit), simd.load(up));
                    let up = simd.add(simd.max(simd.splat(-limit), up), simd.splat(offset));
                    let cubed = simd.mul(gate, simd.splat(-cubic));
                    let slope = simd.fma(cubed, gate, simd.splat(-slope));
                    let silu = over_one_plus_exp(simd, gate, simd.mul(gate, slope));
                    *values = simd.store(simd.mul(silu, up));
                }
            }
            for (row, values) in (first..strips[0].len()).zip(&tile) {
                // SAFETY: `activate` gives each block of a group to one task.
                unsafe { out.write(row * blocks + block, bytemuck::cast_ref(values)) };
            }
        }
    }
}

/// Computes every group's inner activations, already encoded for its down projection.
fn activate(cpu: &Cpu, groups: &[Group], input: &Operand, scratch: &mut Scratch) -> Result<()> {
    let Scratch { inner: inners, deltas, .. } = scratch;
    inners.resize_with(inners.len().max(groups.len()), Operand::default);
    let mut tasks = Vec::new();
    for (index, (group, inner)) in groups.iter().zip(&mut *inners).enumerate() {
        group.mlp.shape.check_input(input.encoding, input.width)?;
        inner.reshape(input.encoding, group.rows.len(), group.mlp.shape.inner);
        tasks.extend((0..inner.blocks_per_row()).map(|block| (index, block)));
    }
    tasks.sort_by_key(|&(index, block)| groups[index].mlp.matrices[0].node_of(block));
    let jobs = groups.iter().flat_map(|Group { mlp, rows, lora, .. }| {
        let rows = lora.iter().zip(rows);
        rows.map(|(lora, &row)| Job {
            recovery: &mlp.recovery[0],
            lora: lora.map(|halves| &halves[0]),
            input,
            row: row as usize,
        })
    });
    deltas.compute(cpu, jobs);
    let writers: Vec<_> = inners[..groups.len()].iter_mut().map(OperandWriter::new).collect();
    cpu.pool.run(tasks.len(), |range| {
        let mut strips = [(); 2].map(|()| Aligned::<Strip>::default());
        for task in range {
            let (index, block) = tasks[task];
            let (next_index, next_block) = tasks[(task + 1) % tasks.len()];
            let Group { mlp, rows, lora, first_job, .. } = &groups[index];
            let [gate, up] = [0, 1].map(|half| StripWeights::new(&mlp.matrices[half], block));
            let next = StripWeights::new(&groups[next_index].mlp.matrices[0], next_block);
            let order = [gate, up, next];
            for (half, out) in strips.iter_mut().enumerate() {
                out.resize(rows.len());
                multiply_strip(cpu.isa, order[half], order[half + 1], input, rows, out);
                for (job, strip) in (*first_job..).zip(&mut out[..lora.len()]) {
                    let own = deltas.of(job, half * mlp.matrices[0].strips() + block).into_iter();
                    own.for_each(|deltas| add(strip.as_flattened_mut(), deltas));
                }
            }
            swiglu(cpu.isa, mlp, [&strips[0], &strips[1]], block, &writers[index]);
        }
    });
    Ok(())
}

pub(super) fn dense(
    cpu: &Cpu,
    mlp: &Mlp,
    lora: ByRow<LoraWeights>,
    input: &Operand,
    scratch: &mut Scratch,
    out: &mut Rows,
) -> Result<()> {
    let rows: Vec<_> = (0..input.rows as u32).collect();
    let own = mlp.lora_of_rows(lora, &rows, 0)?;
    let group = Group { mlp, rows, factors: Vec::new(), lora: own, first_job: 0 };
    activate(cpu, &[group], input, scratch)?;
    product(cpu, mlp.down(), &scratch.inner[0], out)?;
    adapt(cpu, &mlp.recovery[1], lora, 1, &scratch.inner[0], &mut scratch.deltas, out)
}

/// Finds an expert by its number, and is told how many rows it gets.
pub(super) type FindExpert<'a> = &'a dyn Fn(usize, usize) -> Option<&'a Mlp>;

/// Groups the pairs by expert, and marks the rows of an absent expert as faulty.
fn group_by_expert<'a>(
    find: FindExpert<'a>,
    lora: ByRow<'a, LoraWeights>,
    routes: &Routes,
    sums: &mut Sums,
) -> Result<Vec<Group<'a>>> {
    let mut pairs = routes.pairs.clone();
    pairs.sort_by_key(|pair| pair.expert);
    let (mut groups, mut first_job) = (Vec::new(), 0);
    for pairs in pairs.chunk_by(|a, b| a.expert == b.expert) {
        let Some(mlp) = find(pairs[0].expert as usize, pairs.len()) else {
            pairs.iter().for_each(|pair| sums.mark_faulty(pair.row as usize));
            continue;
        };
        let factor = |pair: &Pair| {
            libm::ldexpf(pair.weight, -i32::from(routes.step_exponents[pair.row as usize]))
        };
        let rows: Vec<_> = pairs.iter().map(|pair| pair.row).collect();
        let lora = mlp.lora_of_rows(lora, &rows, pairs[0].expert as usize)?;
        let factors = pairs.iter().map(factor).collect();
        let jobs = lora.len();
        groups.push(Group { mlp, rows, factors, lora, first_job });
        first_job += jobs;
    }
    Ok(groups)
}

/// The sums of a batch, whose columns the tasks of one loop share out.
struct SumsWriter<'a> {
    width: usize,
    values: Disjoint<'a, i64>,
    faulty: &'a [AtomicBool],
}

/// One row's sums for one strip.
type StripSums = [i64; BLOCK];

/// The most bytes of sums that a thread adds to at a time, so that they stay in its L2 cache.
const HOT_SUMS_BYTES: usize = 256 << 10;

kernel! {
    /// Rounds a group's outputs for one strip to whole steps, and adds them to their rows' sums.
    fn add_steps(simd, group: &Group, outputs: &[Strip], sums: &mut [StripSums], faulty: &[AtomicBool]) {
        // Adding this rounds to the nearest even integer and leaves it in the low bits.
        const SHIFT: f64 = (3_u64 << 51) as f64;
        for ((&row, &factor), output) in group.rows.iter().zip(&group.factors).zip(outputs) {
            let halves = [simd.load(&output[0]), simd.load(&output[1])];
            let steps: [f32; BLOCK] = bytemuck::cast([
                simd.store(simd.mul(halves[0], simd.splat(factor))),
                simd.store(simd.mul(halves[1], simd.splat(factor))),
            ]);
            if steps.iter().fold(true, |fits, steps| fits & (steps.abs() < MAX_STEPS)) {
                for (sum, value) in sums[row as usize].iter_mut().zip(steps) {
                    let rounded = (f64::from(value) + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits());
                    *sum = sum.wrapping_add(rounded as i64);
                }
            } else {
                faulty[row as usize].store(true, Relaxed);
            }
        }
    }
}

/// Sets some strips of the sums to the total of the groups' down projections.
fn project_down(
    cpu: &Cpu,
    groups: &[Group],
    inners: &[Operand],
    deltas: &Deltas,
    all_strips: Range<usize>,
    out: &SumsWriter,
) {
    let (rows, most_rows) =
        (out.faulty.len(), groups.iter().map(|group| group.rows.len()).max().unwrap_or(0));
    let (in_order, mut outputs) = (Vec::from_iter(0..most_rows as u32), Aligned::zeros(most_rows));
    let hot_strips = (HOT_SUMS_BYTES / size_of::<StripSums>()).div_ceil(rows.max(1));
    let mut sums = Aligned::<StripSums>::zeros(rows * hot_strips.min(all_strips.len()));
    for first in all_strips.clone().step_by(hot_strips) {
        let strips = first..all_strips.end.min(first + hot_strips);
        for (index, (group, inner)) in groups.iter().zip(inners).enumerate() {
            let (own_rows, down) = (&in_order[..group.rows.len()], group.mlp.down());
            for strip in strips.clone() {
                let next = match groups.get(index + 1) {
                    _ if strip + 1 < strips.end => StripWeights::new(down, strip + 1),
                    Some(next) => StripWeights::new(next.mlp.down(), first),
                    None => StripWeights::new(groups[0].mlp.down(), strips.end % down.strips()),
                };
                let weights = StripWeights::new(down, strip);
                multiply_strip(cpu.isa, weights, next, inner, own_rows, &mut outputs);
                for (job, outputs) in (group.first_job..).zip(&mut outputs[..group.lora.len()]) {
                    let own = deltas.of(job, strip).into_iter();
                    own.for_each(|deltas| add(outputs.as_flattened_mut(), deltas));
                }
                add_steps(
                    cpu.isa,
                    group,
                    &outputs,
                    &mut sums[(strip - first) * rows..],
                    out.faulty,
                );
            }
        }
        for row in 0..rows {
            for (strip, sums) in strips.clone().zip(sums[row..].iter_mut().step_by(rows)) {
                let columns = BLOCK.min(out.width - strip * BLOCK);
                // SAFETY: `run_experts` gives each strip of each share to one task.
                let own = unsafe { out.values.slice(row * out.width + strip * BLOCK, columns) };
                own.copy_from_slice(&sums[..columns]);
                *sums = [0; BLOCK];
            }
        }
    }
}

pub(super) fn run_experts<'a>(
    cpu: &Cpu,
    find: FindExpert<'a>,
    lora: ByRow<'a, LoraWeights>,
    input: &Operand,
    routes: &Routes,
    scratch: &mut Scratch,
    out: &mut Sums,
) -> Result<()> {
    routes.check_rows("run_experts", input.rows)?;
    if !lora.is_empty() {
        check_shape("run_experts", "updates", input.rows, lora.len())?;
    }
    out.reshape(input.rows, input.width);
    let groups = group_by_expert(find, lora, routes, out)?;
    activate(cpu, &groups, input, scratch)?;
    let Scratch { inner: inners, deltas, partial_sums, .. } = scratch;
    let jobs = groups.iter().zip(&*inners).flat_map(|(group, inner)| {
        let (recovery, rows) = (&group.mlp.recovery[1], (0..).zip(&group.lora));
        rows.map(move |(row, lora)| Job {
            recovery,
            lora: lora.map(|halves| &halves[1]),
            input: inner,
            row,
        })
    });
    deltas.compute(cpu, jobs);

    // Sums are integers, so with more threads than strips the experts can be divided too.
    let (strip_count, length) = (input.blocks_per_row(), out.values.len().max(1));
    let shares = cpu.pool.threads().div_ceil(strip_count).min(groups.len()).max(1);
    partial_sums.resize((shares - 1) * length, 0);
    let faulty: Vec<_> = out.faulty.iter().copied().map(AtomicBool::new).collect();
    let writers = [&mut out.values[..]].into_iter().chain(partial_sums.chunks_mut(length));
    let writers: Vec<_> = writers
        .map(|it| SumsWriter { width: input.width, values: Disjoint::new(it), faulty: &faulty })
        .collect();
    cpu.pool.run(shares * strip_count, |tasks| {
        let touched = writers[..tasks.end.div_ceil(strip_count)].iter().enumerate();
        for (share, sums) in touched.skip(tasks.start / strip_count) {
            let first = share * strip_count;
            let strips = tasks.start.saturating_sub(first)..(tasks.end - first).min(strip_count);
            let own = groups.len() * share / shares..groups.len() * (share + 1) / shares;
            project_down(cpu, &groups[own.clone()], &inners[own], deltas, strips, sums);
        }
    });
    let totals = Disjoint::new(&mut out.values);
    cpu.pool.run(if shares > 1 { input.rows } else { 0 }, |rows| {
        // SAFETY: each row belongs to one task.
        let totals = unsafe { totals.slice(rows.start * input.width, rows.len() * input.width) };
        for partial in partial_sums.chunks(length) {
            let pairs = totals.iter_mut().zip(&partial[rows.start * input.width..]);
            pairs.for_each(|(total, part)| *total = total.wrapping_add(*part));
        }
    });
    out.faulty = faulty.into_iter().map(AtomicBool::into_inner).collect();
    Ok(())
}
