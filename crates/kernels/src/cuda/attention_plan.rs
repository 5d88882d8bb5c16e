//! How a step's attention is split into the tasks of `attention.cu`.

use bytemuck::cast_slice;

use super::buffer::Buffer;
use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::mirrored;
use super::programs::{SPAN_TOKENS, TASK_QUERIES};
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

/// Splits a step's attention into tasks. A segment with few queries or one row gets a task for each
/// span, and any other segment gets a task for each tile of queries.
fn split_into_tasks(segments: &[Segment], group: usize, window: usize) -> (Vec<Task>, Vec<Parts>) {
    let (mut tasks, mut parts) = (Vec::new(), Vec::<Parts>::new());
    let (mut first_page, mut first_part) = (0, 0);
    for segment in segments {
        let queries = segment.rows * group;
        let by_span = queries <= TASK_QUERIES || segment.rows == 1;
        let mut parts_per_row = 1;
        for first_query in (0..queries).step_by(TASK_QUERIES) {
            let count = TASK_QUERIES.min(queries - first_query);
            let after = |query: usize| segment.attended_end(segment.first_position + query / group);
            let (start, end) =
                (after(first_query).saturating_sub(window), after(first_query + count - 1));
            let length = if by_span { SPAN_TOKENS } else { NO_WINDOW };
            let pieces = start / length..end.div_ceil(length);
            parts_per_row = pieces.len() as u32;
            tasks.extend(pieces.zip(first_part..).map(|(piece, first_part)| Task {
                first_row: parts.len() as u32,
                first_position: segment.first_position as u32,
                first_page,
                first_query: first_query as u32,
                queries: count as u32,
                start: start.max(piece * length) as u32,
                end: end.min((piece + 1) * length) as u32,
                first_part,
                parts_per_row,
                attended_length: segment.attended_length.unwrap_or(0) as u32,
            }));
        }
        for _ in 0..segment.rows {
            parts.push(Parts { first: first_part, count: parts_per_row });
            first_part += parts_per_row;
        }
        first_page += segment.pages.len() as u32;
    }
    // The longest tasks start first, so that none is left to run alone at the end.
    tasks.sort_by_key(|task| std::cmp::Reverse(task.end - task.start));
    (tasks, parts)
}

impl Plan {
    pub fn make(&mut self, cuda: &Cuda, segments: &[Segment], key: PlanKey) -> Result<()> {
        let (mut tasks, parts) = split_into_tasks(segments, key.group, key.window);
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
