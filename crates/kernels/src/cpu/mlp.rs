//! SwiGLU blocks: a dense feed-forward, and experts with their rows grouped into real products.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::handle::Cpu;
use super::low_rank::{Deltas, Job, LoraWeights, PackedLora, adapt, add};
use super::math::over_one_plus_exp;
use super::matrix::Matrix;
use super::pool::Disjoint;
use super::prefetch::{CACHE_LINE, prefetch};
use super::product::{Strip, StripWeights, multiply_strip, product};
use super::rows::{OperandWriter, Rows};
use super::simd::{LANES, kernel};
use crate::combine::MAX_STEPS;
use crate::error::{check_index, check_shape};
use crate::format::BLOCK;
use crate::low_rank::LoraShape;
use crate::operand::largest_magnitude;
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

    pub(crate) fn export(&self, out: &mut Vec<u8>) {
        for (matrix, piece) in self.shape.pieces() {
            out.extend_from_slice(self.matrices[matrix].piece(piece));
        }
        for half in &self.recovery {
            out.extend_from_slice(bytemuck::cast_slice(half.words()));
        }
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

    pub(super) fn export(&self, expert: usize, out: &mut Vec<u8>) -> Result<()> {
        let mlp = self.0.get(expert).and_then(|expert| expert.mlp.as_ref());
        mlp.ok_or(Error::Absent(expert))?.export(out);
        Ok(())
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
        for (row, (gate, up)) in strips[0].iter().zip(strips[1]).enumerate() {
            let mut values = [[0.0; LANES]; 2];
            for (values, (gate, up)) in values.iter_mut().zip(gate.iter().zip(up)) {
                let gate = simd.min(simd.splat(limit), simd.load(gate));
                let up = simd.max(simd.splat(-limit), simd.min(simd.splat(limit), simd.load(up)));
                let slope = simd.fma(simd.mul(gate, simd.splat(-cubic)), gate, simd.splat(-slope));
                let silu = over_one_plus_exp(simd, gate, simd.mul(gate, slope));
                *values = simd.store(simd.mul(silu, simd.add(up, simd.splat(offset))));
            }
            // SAFETY: `activate` gives each block of a group to one task.
            unsafe { out.write(row * blocks + block, &bytemuck::cast(values)) };
        }
    }
}

/// Computes every group's inner activations, already encoded for its down projection.
fn activate(cpu: &Cpu, groups: &[Group], input: &Operand, scratch: &mut Scratch) -> Result<()> {
    let Scratch { inner: inners, deltas } = scratch;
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
        let mut strips = [Vec::new(), Vec::new()];
        for task in range {
            let (index, block) = tasks[task];
            let (next_index, next_block) = tasks[(task + 1) % tasks.len()];
            let Group { mlp, rows, lora, first_job, .. } = &groups[index];
            let [gate, up] = [0, 1].map(|half| StripWeights::new(&mlp.matrices[half], block));
            let next = StripWeights::new(&groups[next_index].mlp.matrices[0], next_block);
            let order = [gate, up, next];
            for (half, out) in strips.iter_mut().enumerate() {
                out.resize(rows.len(), Strip::default());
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

/// Groups the pairs by expert, and marks the rows of an absent expert as faulty.
fn group_by_expert<'a>(
    experts: &'a Experts,
    lora: ByRow<'a, LoraWeights>,
    routes: &Routes,
    sums: &mut Sums,
) -> Result<Vec<Group<'a>>> {
    let (mut pairs, rows) = (routes.pairs.clone(), routes.step_exponents.len());
    pairs.iter().try_for_each(|pair| check_index("run_experts", "row", pair.row as usize, rows))?;
    pairs.sort_by_key(|pair| pair.expert);
    let (mut groups, mut first_job) = (Vec::new(), 0);
    for pairs in pairs.chunk_by(|a, b| a.expert == b.expert) {
        let Some(Expert { mlp: Some(mlp), tokens }) = experts.0.get(pairs[0].expert as usize)
        else {
            pairs.iter().for_each(|pair| sums.mark_faulty(pair.row as usize));
            continue;
        };
        tokens.fetch_add(pairs.len() as u64, Relaxed);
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
    faulty: Vec<AtomicBool>,
}

#[inline(always)]
fn add_rounded(sums: &mut [i64], steps: &[f32; BLOCK]) {
    // Adding this rounds to the nearest even integer and leaves it in the low bits.
    const SHIFT: f64 = (3_u64 << 51) as f64;
    for (sum, &value) in sums.iter_mut().zip(steps) {
        let rounded = (f64::from(value) + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits());
        *sum = sum.wrapping_add(rounded as i64);
    }
}

kernel! {
    /// Rounds one strip of a group's outputs to whole steps, and adds them to their rows' sums.
    fn add_steps(_simd, group: &Group, strip: usize, outputs: &[Strip], sums: &SumsWriter) {
        let columns = BLOCK.min(sums.width - strip * BLOCK);
        for ((&row, factor), output) in group.rows.iter().zip(&group.factors).zip(outputs) {
            let mut steps: [f32; BLOCK] = bytemuck::cast(*output);
            for value in &mut steps {
                *value *= factor;
            }
            if largest_magnitude(&steps) < MAX_STEPS {
                let start = row as usize * sums.width + strip * BLOCK;
                // SAFETY: `run_experts` gives each strip's columns to one task.
                let out = unsafe { sums.values.slice(start, columns) };
                // These rows' next strip is due soon, and the hardware sees no stream in it.
                let next = out.as_ptr_range().end.cast::<u8>();
                for line in 0..size_of::<[i64; BLOCK]>() / CACHE_LINE {
                    prefetch::<2>(next.wrapping_add(line * CACHE_LINE));
                }
                // A whole block stays in registers, which a loop of unknown length would not.
                match out.as_mut_array::<BLOCK>() {
                    Some(whole) => add_rounded(whole, &steps),
                    None => add_rounded(out, &steps),
                }
            } else {
                sums.faulty[row as usize].store(true, Relaxed);
            }
        }
    }
}

pub(super) fn run_experts(
    cpu: &Cpu,
    experts: &Experts,
    lora: ByRow<LoraWeights>,
    input: &Operand,
    routes: &Routes,
    scratch: &mut Scratch,
    out: &mut Sums,
) -> Result<()> {
    check_shape("run_experts", "rows", input.rows, routes.step_exponents.len())?;
    if !lora.is_empty() {
        check_shape("run_experts", "updates", input.rows, lora.len())?;
    }
    out.reset(input.rows, input.width);
    let groups = group_by_expert(experts, lora, routes, out)?;
    activate(cpu, &groups, input, scratch)?;
    let Scratch { inner: inners, deltas } = scratch;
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

    let sums = SumsWriter {
        width: input.width,
        values: Disjoint::new(&mut out.values),
        faulty: out.faulty.iter().copied().map(AtomicBool::new).collect(),
    };
    let most_rows = groups.iter().map(|group| group.rows.len()).max().unwrap_or(0);
    let in_order: Vec<u32> = (0..most_rows as u32).collect();
    cpu.pool.run(input.blocks_per_row(), |strips| {
        let mut outputs = vec![Strip::default(); most_rows];
        for (index, (group, inner)) in groups.iter().zip(&*inners).enumerate() {
            let (rows, down) = (&in_order[..group.rows.len()], group.mlp.down());
            let next_down = groups[(index + 1) % groups.len()].mlp.down();
            let next_group = StripWeights::new(next_down, strips.start);
            for strip in strips.clone() {
                let weights = StripWeights::new(down, strip);
                let next = if strip + 1 < strips.end {
                    StripWeights::new(down, strip + 1)
                } else {
                    next_group
                };
                multiply_strip(cpu.isa, weights, next, inner, rows, &mut outputs);
                for (job, outputs) in (group.first_job..).zip(&mut outputs[..group.lora.len()]) {
                    let own = deltas.of(job, strip).into_iter();
                    own.for_each(|deltas| add(outputs.as_flattened_mut(), deltas));
                }
                add_steps(cpu.isa, group, strip, &outputs, &sums);
            }
        }
    });
    out.faulty = sums.faulty.into_iter().map(AtomicBool::into_inner).collect();
    Ok(())
}
