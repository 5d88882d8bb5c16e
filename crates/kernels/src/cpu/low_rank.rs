//! Applies LoRA weights one row at a time, since few rows of a mixed batch share an adapter.

use std::ops::Range;

use super::handle::Cpu;
use super::math::sum_lanes;
use super::memory::Region;
use super::pool::Disjoint;
use super::prefetch::{CACHE_LINE, prefetch};
use super::rows::Rows;
use super::simd::{LANES, kernel};
use crate::error::{check_index, check_shape};
use crate::format::BLOCK;
use crate::low_rank::{LoraShape, split};
use crate::{ByRow, Encoding, LoraUpdate, LowRank, MAX_RANKS, Operand, Result};

/// How far ahead each cache line is prefetched. One matrix's LoRA weights are too short for the
/// hardware to learn that they are read in order.
const READ_AHEAD_BYTES: usize = 4096;

/// The words of a [`LowRank`], on huge pages like all weights.
#[derive(Default)]
pub(super) struct PackedLora(Option<Region>);

impl PackedLora {
    pub fn new(cpu: &Cpu, packed: &LowRank) -> Result<Self> {
        let bytes: &[u8] = bytemuck::cast_slice(packed.words());
        let mut region =
            (!bytes.is_empty()).then(|| cpu.arenas[0].allocate(bytes.len())).transpose()?;
        region.iter_mut().for_each(|region| region.bytes_mut().copy_from_slice(bytes));
        Ok(Self(region))
    }

    pub fn words(&self) -> &[u32] {
        self.0.as_ref().map_or(&[], |region| bytemuck::cast_slice(region.bytes()))
    }

    pub fn check(&self, expected: LoraShape) -> Result<()> {
        expected.check(LoraShape::of_words(self.words()))
    }
}

/// One adapter's LoRA weights, with an entry for each head or expert.
pub struct LoraWeights(Vec<[PackedLora; 2]>);

impl LoraWeights {
    pub(super) fn new(count: usize) -> Self {
        Self((0..count).map(|_| Default::default()).collect())
    }

    pub(super) fn get(&self, index: usize) -> Result<&[PackedLora; 2]> {
        check_index("adapter", "update", index, self.0.len())?;
        Ok(&self.0[index])
    }

    pub(super) fn set(&mut self, cpu: &Cpu, index: usize, update: &LoraUpdate) -> Result<()> {
        self.get(index)?;
        self.0[index] = [PackedLora::new(cpu, &update[0])?, PackedLora::new(cpu, &update[1])?];
        Ok(())
    }

    pub(super) fn export(&self, index: usize) -> Result<LoraUpdate> {
        Ok(self.get(index)?.each_ref().map(|half| LowRank(half.words().into())))
    }
}

/// Prefetches one matrix's LoRA weights, and then the ones that are read next.
struct ReadAhead<'a> {
    address: *const u8,
    end: *const u8,
    next: &'a [u32],
}

impl ReadAhead<'_> {
    #[inline(always)]
    fn step(&mut self) {
        if self.address >= self.end {
            let next = std::mem::take(&mut self.next).as_ptr_range();
            (self.address, self.end) = (next.start.cast(), next.end.cast());
        }
        prefetch::<2>(self.address);
        self.address = self.address.wrapping_add(CACHE_LINE);
    }
}

type Block = [[f32; LANES]; 2];

kernel! {
    /// Adds the product of `input` with the LoRA weights `words` to `out`, and prefetches `next`.
    fn apply(
        simd,
        words: &[u32],
        next: &[u32],
        input: &[Block],
        shrunk: &mut [f32],
        out: &mut [Block],
    ) {
        let Some(weights) = split(words) else { return };
        let own = words.as_ptr_range();
        let address = own.start.cast::<u8>().wrapping_add(READ_AHEAD_BYTES);
        let mut ahead = ReadAhead { address, end: own.end.cast(), next };
        let ranks = weights.shrink.chunks(input.len()).zip(weights.scales);
        for (shrunk, (row, scale)) in shrunk.iter_mut().zip(ranks) {
            let mut sums = [simd.splat(0.0); 2];
            for (pairs, values) in row.iter().zip(input) {
                ahead.step();
                let [low, high] = simd.load_bf16_pairs(pairs);
                sums[0] = simd.fma(low, simd.load(&values[0]), sums[0]);
                sums[1] = simd.fma(high, simd.load(&values[1]), sums[1]);
            }
            *shrunk = scale * sum_lanes(simd, simd.add(sums[0], sums[1]));
        }
        for (out, span) in out.iter_mut().zip(weights.spans) {
            let [first, ranks, start] = span.map(|n| n as usize);
            let mut sums = [simd.splat(0.0); 2];
            for (pairs, &value) in weights.expand[start..][..ranks].iter().zip(&shrunk[first..]) {
                ahead.step();
                let [low, high] = simd.load_bf16_pairs(pairs);
                sums[0] = simd.fma(low, simd.splat(value), sums[0]);
                sums[1] = simd.fma(high, simd.splat(value), sums[1]);
            }
            for (out, sum) in out.iter_mut().zip(sums) {
                *out = simd.store(simd.add(simd.load(out), sum));
            }
        }
    }
}

kernel! {
    /// Converts one row of an operand back to floats.
    fn dequantize(_simd, input: &Operand, row: usize, out: &mut Vec<Block>) {
        out.resize(input.blocks_per_row(), Block::default());
        match input.encoding {
            Encoding::F32 => out.copy_from_slice(bytemuck::cast_slice(input.float_row(row))),
            Encoding::Int8 => {
                for (out, block) in out.iter_mut().zip(input.integer_row(row)) {
                    for (out, &level) in out.as_flattened_mut().iter_mut().zip(&block.values) {
                        *out = f32::from(level) * block.scale;
                    }
                }
            }
        }
    }
}

/// One row of input, with the recovery and the adapter's LoRA weights to apply to it.
pub(super) struct Job<'a> {
    pub recovery: &'a PackedLora,
    pub lora: Option<&'a PackedLora>,
    pub input: &'a Operand,
    pub row: usize,
}

/// A job that has LoRA weights to apply.
struct Task<'a> {
    /// The words of the recovery and of the adapter, either of which may be empty.
    words: [&'a [u32]; 2],
    input: &'a Operand,
    row: usize,
    /// The task's outputs in [`Deltas::blocks`].
    blocks: Range<usize>,
}

/// What LoRA weights add to the outputs of some rows.
#[derive(Default)]
pub(super) struct Deltas {
    blocks: Vec<Block>,
    /// The first block of each job's outputs, or `None` for a job without LoRA weights.
    starts: Vec<Option<usize>>,
}

impl Deltas {
    pub fn compute<'a>(&mut self, cpu: &Cpu, jobs: impl Iterator<Item = Job<'a>>) {
        let (mut tasks, mut blocks) = (Vec::new(), 0);
        self.starts.clear();
        for Job { recovery, lora, input, row } in jobs {
            let words = [recovery.words(), lora.map_or(&[][..], PackedLora::words)];
            let outputs =
                words.into_iter().find_map(LoraShape::of_words).map(|shape| shape.outputs);
            self.starts.push(outputs.map(|_| blocks));
            if let Some(count) = outputs.map(|outputs| outputs.div_ceil(BLOCK)) {
                tasks.push(Task { words, input, row, blocks: blocks..blocks + count });
                blocks += count;
            }
        }
        if tasks.is_empty() {
            return;
        }
        // Sorting lets rows with the same weights find them in the CPU's cache.
        tasks.sort_by_key(|task| task.words.map(<[u32]>::as_ptr));
        self.blocks.resize(self.blocks.len().max(blocks), Block::default());
        let out = Disjoint::new(&mut self.blocks);
        cpu.pool.run(tasks.len(), |range| {
            let (mut values, mut shrunk) = (Vec::new(), [0.0; MAX_RANKS]);
            for task in range {
                let Task { words: [recovery, lora], input, row, blocks } = &tasks[task];
                dequantize(cpu.isa, input, *row, &mut values);
                // SAFETY: each task has blocks of its own.
                let out = unsafe { out.slice(blocks.start, blocks.len()) };
                out.fill(Block::default());
                let next = tasks[(task + 1) % tasks.len()].words;
                let next = next[usize::from(next[0].is_empty())];
                let after_recovery = if lora.is_empty() { next } else { lora };
                apply(cpu.isa, recovery, after_recovery, &values, &mut shrunk, out);
                apply(cpu.isa, lora, next, &values, &mut shrunk, out);
            }
        });
    }

    /// Returns a job's deltas from output block `block` on, if it has any.
    #[inline(always)]
    pub fn of(&self, job: usize, block: usize) -> Option<&[f32]> {
        let start = (*self.starts.get(job)?)?;
        Some(self.blocks[start + block..].as_flattened().as_flattened())
    }
}

#[inline(always)]
pub(super) fn add(outputs: &mut [f32], deltas: &[f32]) {
    outputs.iter_mut().zip(deltas).for_each(|(output, delta)| *output += delta);
}

/// Adds the recovery and each row's LoRA weights to `out`. `half` selects the half of each
/// [`LoraUpdate`].
pub(super) fn adapt(
    cpu: &Cpu,
    recovery: &PackedLora,
    lora: ByRow<LoraWeights>,
    half: usize,
    input: &Operand,
    deltas: &mut Deltas,
    out: &mut Rows,
) -> Result<()> {
    if !lora.is_empty() {
        check_shape("adapt", "rows", out.count, lora.len())?;
    } else if recovery.0.is_none() {
        return Ok(());
    }
    let heads = (input.rows / out.count).max(1);
    check_shape("adapt", "input rows", heads * out.count, input.rows)?;
    let outputs = out.width / heads;
    let job = |row: usize| {
        let Some(Some(lora)) = lora.get(row / heads) else {
            return Ok(Job { recovery, lora: None, input, row });
        };
        let packed = &lora.get(row % heads)?[half];
        packed.check(LoraShape { outputs, inputs: input.width })?;
        Ok(Job { recovery, lora: Some(packed), input, row })
    };
    deltas.compute(cpu, (0..input.rows).map(job).collect::<Result<Vec<_>>>()?.into_iter());
    for row in 0..input.rows {
        let own = &mut out.row_mut(row / heads)[row % heads * outputs..][..outputs];
        deltas.of(row, 0).into_iter().for_each(|deltas| add(own, deltas));
    }
    Ok(())
}
