//! What the scheduler tells the forward pass to run.
//!
//! A step has no token ids, so the lead of a track group can pass it on to its followers.

use std::ops::Range;

/// The most rows in one step. A row is one position of one sequence.
pub const MAX_STEP_ROWS: usize = 2048;

/// The size of a pool of cache pages.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Capacity {
    pub pages: usize,
    /// How many of the pages may hold a prefix that no sequence uses.
    pub idle_pages: usize,
    /// The further pages in host memory, for the prefixes that a GPU evicts.
    pub host_pages: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// Each pool's copies, which are made in order before the sequences run.
    pub moves: Vec<Vec<Move>>,
    pub sequences: Vec<StepSequence>,
    /// The most micro-batches that the rows are cut into.
    pub micro_batches: u8,
}

/// A copy between a page of the cache and a slot in host memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Move {
    pub page: u32,
    pub slot: u32,
    pub to_host: bool,
}

/// One page whose bytes are copied out of the caches or into them, between two steps.
#[derive(Clone, Debug, PartialEq)]
pub struct PageCopy {
    /// Each pool's copies to and from the host, which are made first.
    pub moves: Vec<Vec<Move>>,
    pub pool: usize,
    pub page: u32,
}

/// The consecutive positions that a step runs of one sequence.
#[derive(Clone, Debug, PartialEq)]
pub struct StepSequence {
    pub first_position: u32,
    pub rows: u32,
    /// How many of the last rows run to the end, for their logits or their last states.
    pub scored: u32,
    pub adapter: Option<u32>,
    /// The sequence's pages in each cache group.
    pub caches: Vec<SequenceCache>,
}

/// Where a sequence's entries are in one cache group.
#[derive(Clone, Debug, PartialEq)]
pub enum SequenceCache {
    Table(PageTable),
    State(StatePlan),
}

/// A sequence's pages in a cache group that has a row for each position.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PageTable {
    /// The number of earlier pages, which a window has left behind.
    pub released: u32,
    pub pages: Vec<u32>,
}

/// Where a step finds a sequence's recurrent state, and where it leaves it.
#[derive(Clone, Debug, PartialEq)]
pub struct StatePlan {
    pub start: StateAt,
    /// The states to save on the way for the prefix cache, in order.
    pub snapshots: Vec<StateAt>,
    /// The state is left before any draft tokens, since they may be rejected.
    pub end: StateAt,
}

/// The page with the state after so many positions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StateAt {
    pub page: u32,
    pub position: u32,
}

/// What sequences have released, and private mode must zero.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wipe {
    /// The released pages of each pool.
    pub pages: Vec<Vec<u32>>,
    /// Whether a sequence has ended, whose rows may still be in the working buffers.
    pub buffers: bool,
}

impl Wipe {
    pub(crate) fn is_empty(&self) -> bool {
        !self.buffers && self.pages.iter().all(Vec::is_empty)
    }
}

impl StatePlan {
    /// Returns the plan for some of the positions. The parts hand the state on through the
    /// sequence's own page.
    fn part(&self, positions: Range<u32>, is_first: bool) -> Self {
        let own = |position: u32| StateAt { position: position.min(self.end.position), ..self.end };
        let start = if is_first { self.start } else { own(positions.start) };
        let end = own(positions.end);
        let is_passed = |at: &StateAt| start.position < at.position && at.position <= end.position;
        Self { start, snapshots: self.snapshots.iter().copied().filter(is_passed).collect(), end }
    }
}

impl StepSequence {
    /// Returns the part that has these of the rows.
    pub(crate) fn part(&self, rows: Range<u32>) -> Self {
        let positions = self.first_position + rows.start..self.first_position + rows.end;
        let cache = |cache: &SequenceCache| match cache {
            SequenceCache::Table(_) => cache.clone(),
            SequenceCache::State(plan) => {
                SequenceCache::State(plan.part(positions.clone(), rows.start == 0))
            }
        };
        Self {
            first_position: positions.start,
            rows: rows.len() as u32,
            scored: rows.end.saturating_sub(rows.start.max(self.rows - self.scored)),
            adapter: self.adapter,
            caches: self.caches.iter().map(cache).collect(),
        }
    }
}

impl Step {
    pub fn rows(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.rows as usize).sum()
    }

    /// Cuts the rows into micro-batches of about one size. They run in order, so each finds the
    /// keys of those before it.
    pub(crate) fn split(&self) -> Vec<Vec<StepSequence>> {
        let size = self.rows().div_ceil(self.micro_batches.into());
        let mut batches = vec![Vec::new(); self.rows().div_ceil(size)];
        let mut placed = 0;
        for sequence in &self.sequences {
            let mut first = 0;
            while first < sequence.rows {
                let taken = (sequence.rows - first).min((size - placed % size) as u32);
                batches[placed / size].push(sequence.part(first..first + taken));
                first += taken;
                placed += taken as usize;
            }
        }
        batches
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn micro_batches_keep_the_order_of_rows_and_which_are_scored() {
        let sequences =
            [(9, 1, 1), (0, 150, 30), (7, 49, 0)].map(|(first_position, rows, scored)| {
                StepSequence { first_position, rows, scored, adapter: None, caches: Vec::new() }
            });
        let split = |sequences: &[StepSequence], micro_batches| {
            Step { moves: Vec::new(), sequences: sequences.into(), micro_batches }.split()
        };
        let shape = |batch: Vec<StepSequence>| {
            batch.iter().map(|it| (it.first_position, it.rows, it.scored)).collect::<Vec<_>>()
        };
        let batches: Vec<_> = split(&sequences, 3).into_iter().map(shape).collect();
        assert_eq!(
            batches,
            [&[(9, 1, 1), (0, 66, 0)][..], &[(66, 67, 13)], &[(133, 17, 17), (7, 49, 0)]]
        );
        assert_eq!(split(&sequences[..1], 4).len(), 1);
    }
}
