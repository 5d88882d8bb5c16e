//! A step's rows in lanes, which take turns: while the experts have one, the track works on the next.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use trackyard_kernels::{Device, PAGE_TOKENS, Recurrence, SavedState, Segment};
use trackyard_wire::group::{StateAt, StatePlan, StepSequence};

use crate::adapters::{Library, Loaded};

/// Where a lane's rows belong, and what an expert layer leaves of them while they are away.
pub(super) struct Passage<D: Device> {
    pub lane: usize,
    /// For each page table.
    pub batches: Vec<D::Batch>,
    /// For each row, its adapter if that changes experts.
    pub adapters: Vec<Option<u32>>,
    /// For each row, unless none has one.
    pub loaded: Vec<Option<Arc<Loaded<D>>>>,
    pub routes: D::Routes,
    pub sums: D::Sums,
}

pub(super) struct Lane<D: Device> {
    pub passage: Passage<D>,
    pub stretches: Vec<StepSequence>,
    pub state: D::Rows,
    /// For each track of the model, its state at the end of a block of several.
    pub results: Vec<D::Rows>,
    /// The rows of `state` that need logits.
    pub scored: Vec<usize>,
}

/// The parts of a stretch hand its state on through its own page.
fn state_of(whole: &StatePlan, is_first: bool, positions: Range<u32>) -> StatePlan {
    let own = |position: u32| StateAt { position: position.min(whole.end.position), ..whole.end };
    let (start, end) =
        (if is_first { whole.start } else { own(positions.start) }, own(positions.end));
    let is_passed = |at: &StateAt| start.position < at.position && at.position <= end.position;
    StatePlan { start, snapshots: whole.snapshots.iter().copied().filter(is_passed).collect(), end }
}

fn recurrence(plan: &StatePlan) -> Recurrence {
    let saved = |at: &StateAt| SavedState { page: at.page, position: at.position as usize };
    let saves = plan.snapshots.iter().chain([&plan.end]).map(saved).collect();
    Recurrence { start: saved(&plan.start), saves }
}

/// The part of a stretch with these of its rows.
fn part_of(stretch: &StepSequence, rows: Range<u32>) -> StepSequence {
    let positions = stretch.first_position + rows.start..stretch.first_position + rows.end;
    StepSequence {
        first_position: positions.start,
        state: stretch.state.as_ref().map(|whole| state_of(whole, rows.start == 0, positions)),
        rows: rows.len() as u32,
        scored: rows.end.saturating_sub(rows.start.max(stretch.rows - stretch.scored)),
        ..stretch.clone()
    }
}

/// Into lanes of about one size. They run in order, so each finds the keys of those before it.
pub(super) fn cut(stretches: &[StepSequence], most: usize) -> Vec<Vec<StepSequence>> {
    let rows: usize = stretches.iter().map(|stretch| stretch.rows as usize).sum();
    let size = rows.div_ceil(most);
    let (mut lanes, mut dealt) = (vec![Vec::new(); rows.div_ceil(size)], 0);
    for stretch in stretches {
        let mut first = 0;
        while first < stretch.rows {
            let taken = (stretch.rows - first).min((size - dealt % size) as u32);
            lanes[dealt / size].push(part_of(stretch, first..first + taken));
            (first, dealt) = (first + taken, dealt + taken as usize);
        }
    }
    lanes
}

impl<D: Device> Lane<D> {
    pub fn new(lane: usize, tables: usize, tracks: usize) -> Self {
        let (adapters, loaded, routes, sums, stretches, state, scored) = Default::default();
        let batches = (0..tables).map(|_| Default::default()).collect();
        let results = (0..tracks).map(|_| Default::default()).collect();
        Self {
            passage: Passage { lane, batches, adapters, loaded, routes, sums },
            stretches,
            state,
            results,
            scored,
        }
    }

    pub fn rows(&self) -> usize {
        self.passage.adapters.len()
    }

    /// Each stretch must have a table for each batch.
    pub fn set(&mut self, library: &Library<D>, stretches: Vec<StepSequence>) -> Result<()> {
        let (device, Passage { batches, adapters, loaded, .. }) =
            (&library.device, &mut self.passage);
        let has_adapters = stretches.iter().any(|stretch| stretch.adapter.is_some());
        adapters.clear();
        loaded.clear();
        self.scored.clear();
        for stretch in &stretches {
            let own = stretch.adapter.map(|id| library.get(id)).transpose()?;
            let for_experts = stretch.adapter.filter(|_| own.iter().any(|own| own.has_experts));
            adapters.extend(std::iter::repeat_n(for_experts, stretch.rows as usize));
            loaded.resize(if has_adapters { adapters.len() } else { 0 }, own);
            self.scored.extend(adapters.len() - stretch.scored as usize..adapters.len());
        }
        for (table, batch) in batches.iter_mut().enumerate() {
            let segment = |stretch: &StepSequence| {
                let (first_position, rows) =
                    (stretch.first_position as usize, stretch.rows as usize);
                let table = &stretch.tables[table];
                // No kernel reads a page that its window has left.
                let pages = std::iter::repeat_n(0, table.released as usize)
                    .chain(table.pages.iter().copied());
                let pages = pages.take((first_position + rows).div_ceil(PAGE_TOKENS)).collect();
                let recurrence = stretch.state.as_ref().map(recurrence).unwrap_or_default();
                Segment { recurrence, ..Segment::new(first_position, rows, pages) }
            };
            device.set_batch(&stretches.iter().map(segment).collect::<Vec<_>>(), batch)?;
        }
        self.stretches = stretches;
        Ok(())
    }

    /// Only the rows that need logits.
    pub fn narrowed(&self) -> Vec<StepSequence> {
        let scored = self.stretches.iter().filter(|stretch| stretch.scored > 0);
        scored.map(|s| part_of(s, s.rows - s.scored..s.rows)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lanes_keep_the_order_of_rows_and_which_are_scored() {
        let stretch = |(first_position, rows, scored)| StepSequence {
            first_position,
            rows,
            scored,
            adapter: None,
            tables: Vec::new(),
            state: None,
        };
        let stretches = [(9, 1, 1), (0, 150, 30), (7, 49, 0)].map(stretch);
        let shape = |lane: Vec<StepSequence>| {
            lane.iter().map(|s| (s.first_position, s.rows, s.scored)).collect::<Vec<_>>()
        };
        let lanes: Vec<_> = cut(&stretches, 3).into_iter().map(shape).collect();
        assert_eq!(
            lanes,
            [&[(9, 1, 1), (0, 66, 0)][..], &[(66, 67, 13)], &[(133, 17, 17), (7, 49, 0)]]
        );
        assert_eq!(cut(&stretches[..1], 4).len(), 1);
    }
}
