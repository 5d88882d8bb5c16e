//! Spreads attention over more threads than it has tasks, as one stream's decode needs.
//!
//! A softmax takes its blocks in order, so positions cannot be divided without changing bits. But a
//! score depends on no other block, and a column of the result on no other column. So a first pass
//! divides the keys by position, and a second divides the values by column.

use std::ops::Range;

use super::handle::Cpu;
use super::pool::Disjoint;
use super::simd::LANES;

/// Below so many positions, a second barrier costs more than it saves.
const LEAST_POSITIONS: usize = 256;

pub(super) type Lanes = [f32; LANES];

/// The part of a task that one call does. Scores lie block after block, from the first of `blocks`
/// or of the task.
pub(super) enum Pass<'a> {
    Whole,
    Keys { blocks: Range<usize>, scores: &'a mut [Lanes] },
    Values { scores: &'a [Lanes], vectors: Range<usize> },
}

impl Pass<'_> {
    /// Returns those of a task's blocks that this pass reads.
    #[inline(always)]
    pub fn blocks(&self, all: Range<usize>) -> Range<usize> {
        if let Self::Keys { blocks, .. } = self { blocks.clone() } else { all }
    }

    /// Returns those vectors of a head's result that this pass gives.
    #[inline(always)]
    pub fn vectors(&self, all: usize) -> Range<usize> {
        match self {
            Self::Whole => 0..all,
            Self::Keys { .. } => 0..0,
            Self::Values { vectors, .. } => vectors.clone(),
        }
    }

    /// Returns the columns of [`Pass::vectors`].
    pub fn columns(&self, width: usize) -> Range<usize> {
        let vectors = self.vectors(width.div_ceil(LANES));
        vectors.start * LANES..width.min(vectors.end * LANES)
    }
}

/// Tasks that each take some queries through a range of positions.
pub(super) struct Tasks<'a> {
    pub count: usize,
    pub visible: &'a (dyn Fn(usize) -> Range<usize> + Sync),
    pub block_positions: usize,
    /// The vectors in a block's scores, and in a head's result.
    pub score_vectors: usize,
    pub value_vectors: usize,
}

impl Tasks<'_> {
    fn blocks(&self, task: usize) -> Range<usize> {
        let visible = (self.visible)(task);
        visible.start / self.block_positions..visible.end.div_ceil(self.block_positions)
    }

    /// Calls `body` on each task, either whole or in the parts of both passes.
    pub fn run(
        &self,
        cpu: &Cpu,
        scores: &mut Vec<Lanes>,
        body: impl Fn(Range<usize>, &mut Pass) + Sync,
    ) {
        let &Self { count, score_vectors, value_vectors, .. } = self;
        let parts = cpu.pool.threads() / count.max(1);
        let longest = (0..count).take_while(|_| parts > 1).map(|task| self.blocks(task).len());
        let longest = longest.max().unwrap_or(0);
        if longest * self.block_positions < LEAST_POSITIONS {
            return cpu.pool.run(count, |tasks| body(tasks, &mut Pass::Whole));
        }
        let share =
            |all: usize, parts: usize, part: usize| all * part / parts..all * (part + 1) / parts;
        let stride = longest * score_vectors;
        scores.resize(scores.len().max(count * stride), [0.0; LANES]);
        let writer = Disjoint::new(scores);
        cpu.pool.run(count * parts, |range| {
            for (task, part) in range.map(|index| (index / parts, index % parts)) {
                let all = self.blocks(task);
                let own = share(all.len(), parts, part);
                let start = task * stride + own.start * score_vectors;
                // SAFETY: each block of each task is in one part.
                let scores = unsafe { writer.slice(start, own.len() * score_vectors) };
                let blocks = all.start + own.start..all.start + own.end;
                body(task..task + 1, &mut Pass::Keys { blocks, scores });
            }
        });
        let parts = parts.min(value_vectors);
        cpu.pool.run(count * parts, |range| {
            for (task, part) in range.map(|index| (index / parts, index % parts)) {
                let (scores, vectors) =
                    (&scores[task * stride..], share(value_vectors, parts, part));
                body(task..task + 1, &mut Pass::Values { scores, vectors });
            }
        });
    }
}
