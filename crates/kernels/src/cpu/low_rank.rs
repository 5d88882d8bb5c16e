//! Adapters' updates, a row at a time: in a mixed batch, few rows share one.

use super::Cpu;
use super::math::sum_lanes;
use super::pool::Disjoint;
use super::rows::Rows;
use super::simd::{LANES, kernel};
use crate::error::{check_index, check_shape};
use crate::low_rank::{Sections, check_fit};
use crate::{ByRow, Encoding, LowRank, MAX_RANKS, Operand, Result, Update};

pub struct Updates(pub(super) Vec<Update>);

impl Updates {
    pub(super) fn get(&self, index: usize) -> Result<&Update> {
        check_index("adapter", "update", index, self.0.len())?;
        Ok(&self.0[index])
    }
}

type Block = [[f32; LANES]; 2];

kernel! {
    fn apply(simd, weights: &Sections, input: &[Block], shrunk: &mut [f32], out: &mut [Block]) {
        let ranks = weights.shrink.chunks(input.len()).zip(weights.scales);
        for (shrunk, (row, scale)) in shrunk.iter_mut().zip(ranks) {
            let mut sums = [simd.splat(0.0); 2];
            for (pairs, values) in row.iter().zip(input) {
                let [low, high] = simd.load_bf16_pairs(pairs);
                sums[0] = simd.fma(low, simd.load(&values[0]), sums[0]);
                sums[1] = simd.fma(high, simd.load(&values[1]), sums[1]);
            }
            *shrunk = scale * sum_lanes(simd, simd.add(sums[0], sums[1]));
        }
        for (out, span) in out.iter_mut().zip(weights.spans) {
            let ([first, ranks, start], mut sums) = (span.map(|n| n as usize), [simd.splat(0.0); 2]);
            for (pairs, &value) in weights.expand[start..][..ranks].iter().zip(&shrunk[first..]) {
                let [low, high] = simd.load_bf16_pairs(pairs);
                sums[0] = simd.fma(low, simd.splat(value), sums[0]);
                sums[1] = simd.fma(high, simd.splat(value), sums[1]);
            }
            *out = [simd.store(sums[0]), simd.store(sums[1])];
        }
    }
}

kernel! {
    fn decode(_simd, input: &Operand, row: usize, out: &mut Vec<Block>) {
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

/// An update, and the row that it takes.
pub(super) type Job<'a> = (&'a LowRank, &'a Operand, usize);

/// What updates add to the outputs of some rows.
#[derive(Default)]
pub(super) struct Deltas {
    blocks: Vec<Block>,
    /// For each job that had an update, its first block.
    starts: Vec<Option<usize>>,
}

impl Deltas {
    pub fn compute<'a>(&mut self, cpu: &Cpu, jobs: impl Iterator<Item = Option<Job<'a>>>) {
        let (mut tasks, mut blocks) = (Vec::new(), 0);
        self.starts.clear();
        for job in jobs {
            let task = job.and_then(|(update, input, row)| Some((update.split()?, input, row)));
            self.starts.push(task.as_ref().map(|_| blocks));
            if let Some(task) = task {
                let count = task.0.spans.len();
                tasks.push((task, blocks));
                blocks += count;
            }
        }
        if tasks.is_empty() {
            return;
        }
        // Rows with the same weights then find them in the cache.
        tasks.sort_by_key(|((weights, ..), _)| weights.shrink.as_ptr());
        self.blocks.resize(self.blocks.len().max(blocks), Block::default());
        let out = Disjoint::new(&mut self.blocks);
        cpu.pool.run(tasks.len(), |range| {
            let (mut values, mut shrunk) = (Vec::new(), [0.0; MAX_RANKS]);
            for ((weights, input, row), start) in &tasks[range] {
                decode(cpu.isa, input, *row, &mut values);
                // SAFETY: each task has blocks of its own.
                let out = unsafe { out.slice(*start, weights.spans.len()) };
                apply(cpu.isa, weights, &values, &mut shrunk, out);
            }
        });
    }

    /// From this block of the job's outputs on.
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

/// `half` is that of each [`Update`].
pub(super) fn adapt(
    cpu: &Cpu,
    (updates, half): (ByRow<Updates>, usize),
    input: &Operand,
    deltas: &mut Deltas,
    out: &mut Rows,
) -> Result<()> {
    if updates.is_empty() {
        return Ok(());
    }
    check_shape("adapt", "rows", out.count, updates.len())?;
    let heads = (input.rows / out.count).max(1);
    check_shape("adapt", "input rows", heads * out.count, input.rows)?;
    let outputs = out.width / heads;
    let job = |row: usize| {
        let Some(updates) = updates[row / heads] else { return Ok(None) };
        let update = &updates.get(row % heads)?[half];
        check_fit(update.shape(), (outputs, input.width)).map(|()| Some((update, input, row)))
    };
    deltas.compute(cpu, (0..input.rows).map(job).collect::<Result<Vec<_>>>()?.into_iter());
    for row in 0..input.rows {
        let own = &mut out.row_mut(row / heads)[row % heads * outputs..][..outputs];
        deltas.of(row, 0).into_iter().for_each(|deltas| add(own, deltas));
    }
    Ok(())
}
