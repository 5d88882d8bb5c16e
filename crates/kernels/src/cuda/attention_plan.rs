//! How a step's attention is split into the tasks of `attention.cu`.

use bytemuck::cast_slice;

use super::buffer::Buffer;
use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::mirrored;
use super::programs::{SPAN_TOKENS, TASK_QUERIES};
use crate::sparse::Pattern;
use crate::{Result, Segment};

/// A window beyond any context, and below the distance that a later position wraps around to.
pub(super) const NO_WINDOW: usize = 1 << 30;

mirrored! {
    struct Task {
        first_row: u32,
        first_position: u32,
        first_page: u32,
        first_query: u32,
        queries: u32,
        start: u32,
        end: u32,
        first_part: u32,
        parts_per_row: u32,
        attended_length: u32,
    }
    struct Parts { first: u32, count: u32 }
}

/// What a plan depends on besides its step's segments.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct PlanKey {
    /// The number of query heads that share a KV head.
    pub group: usize,
    pub window: usize,
}

/// A step's attention tasks, for all layers with the same [`PlanKey`].
#[derive(Default)]
pub(super) struct Plan {
    /// The layers that the plan is for, or `None` once its step is over.
    pub made_for: Option<PlanKey>,
    tables: Buffer,
    pub tasks: Address,
    pub task_count: usize,
    pub parts: Address,
    pub part_count: usize,
}

/// Consecutive rows that attend to the same list of positions, each up to its own end.
struct Run {
    first_position: usize,
    rows: usize,
    first_page: usize,
    /// The length of the list, if every row attends to all of it.
    attended_length: Option<usize>,
    /// Whether each span is a task, so that few queries still spread over the GPU.
    is_by_span: bool,
}

/// Returns a run for each segment.
fn runs(segments: &[Segment], group: usize) -> impl Iterator<Item = Run> {
    segments.iter().scan(0, move |end, segment| {
        let &Segment { first_position, rows, attended_length, .. } = segment;
        let first_page = std::mem::replace(end, *end + segment.pages.len());
        let is_by_span = rows * group <= TASK_QUERIES || rows == 1;
        Some(Run { first_position, rows, first_page, attended_length, is_by_span })
    })
}

/// Splits a step's attention into tasks, for each tile of queries and perhaps for each span.
fn split_into_tasks(runs: impl Iterator<Item = Run>, key: PlanKey) -> (Vec<Task>, Vec<Parts>) {
    let (mut tasks, mut parts) = (Vec::new(), Vec::<Parts>::new());
    let (PlanKey { group, window }, mut first_part) = (key, 0);
    for run in runs {
        let (queries, mut parts_per_row) = (run.rows * group, 1);
        for first_query in (0..queries).step_by(TASK_QUERIES) {
            let count = TASK_QUERIES.min(queries - first_query);
            let after = |query: usize| {
                run.attended_length.unwrap_or(run.first_position + query / group + 1)
            };
            let (start, end) =
                (after(first_query).saturating_sub(window), after(first_query + count - 1));
            let length = if run.is_by_span { SPAN_TOKENS } else { NO_WINDOW };
            let pieces = start / length..end.div_ceil(length);
            parts_per_row = pieces.len() as u32;
            tasks.extend(pieces.zip(first_part..).map(|(piece, first_part)| Task {
                first_row: parts.len() as u32,
                first_position: run.first_position as u32,
                first_page: run.first_page as u32,
                first_query: first_query as u32,
                queries: count as u32,
                start: start.max(piece * length) as u32,
                end: end.min((piece + 1) * length) as u32,
                first_part,
                parts_per_row,
                attended_length: run.attended_length.unwrap_or(0) as u32,
            }));
        }
        for _ in 0..run.rows {
            parts.push(Parts { first: first_part, count: parts_per_row });
            first_part += parts_per_row;
        }
    }
    // The longest tasks start first, so that none is left to run alone at the end.
    tasks.sort_by_key(|task| std::cmp::Reverse(task.end - task.start));
    (tasks, parts)
}

impl Plan {
    pub fn make(&mut self, cuda: &Cuda, segments: &[Segment], key: PlanKey) -> Result<()> {
        self.upload(cuda, runs(segments, key.group), key)
    }

    /// Plans sparse attention, in which each row has a list of its own.
    pub fn make_sparse(
        &mut self,
        cuda: &Cuda,
        segments: &[Segment],
        group: usize,
        pattern: Pattern,
    ) -> Result<()> {
        let rows = runs(segments, group).flat_map(|run| {
            (run.first_position..run.first_position + run.rows).map(move |first_position| {
                let attended_length = Some(pattern.at(first_position).len());
                Run { first_position, rows: 1, attended_length, ..run }
            })
        });
        self.upload(cuda, rows, PlanKey { group, window: NO_WINDOW })
    }

    fn upload(&mut self, cuda: &Cuda, runs: impl Iterator<Item = Run>, key: PlanKey) -> Result<()> {
        let (mut tasks, parts) = split_into_tasks(runs, key);
        // Empty tasks keep the launch the same from one step to the next.
        tasks.resize(tasks.len().next_power_of_two(), Task::default());
        [self.tasks, self.parts] =
            self.tables.write_tables(&cuda.queue, [cast_slice(&tasks), cast_slice(&parts)])?;
        self.task_count = tasks.len();
        self.part_count = parts.last().map_or(0, |last| (last.first + last.count) as usize);
        self.made_for = Some(key);
        Ok(())
    }
}
