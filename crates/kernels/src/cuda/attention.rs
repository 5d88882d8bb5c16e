//! Appends to the KV cache, and launches `attention.cu`.

use bytemuck::cast_slice;

use super::batch::Batch;
use super::buffer::Buffer;
use super::cache::Cache;
use super::compile::{Program, source};
use super::driver::Address;
use super::rows::{Rows, RowsView, StepKind, Vector};
use super::{Cuda, mirrored};
use crate::error::check_shape;
use crate::{AttentionShape, Error, PAGE_TOKENS, Result, Segment};

/// The widest attention head that fits a thread's registers.
const MAX_HEAD_WIDTH: usize = 256;
/// The widest latent that fits shared memory. A latent may be wider than a head, since its values
/// are summed in pieces.
const MAX_LATENT_HEAD_WIDTH: usize = 640;
const PIECE_WIDTH: usize = 128;
/// The positions in a span of attention: few enough that one sequence's decode spreads over the
/// GPU. The value is part of the arithmetic.
const SPAN_TOKENS: usize = 256;
/// The most queries that one block of threads takes.
const TASK_QUERIES: usize = 64;
/// A window beyond any context, and below the distance that a later position wraps around to.
const NO_WINDOW: usize = 1 << 30;

/// How `attention.cu` sees a head, with its widths padded.
struct Cut {
    /// The rows that a position stores: two for a key and a value, or one for a latent.
    sides: usize,
    row_width: usize,
    /// The number of blocks of threads that share a head's values.
    pieces: usize,
    piece_width: usize,
}

impl Cut {
    fn of(shape: &AttentionShape) -> Self {
        let [key, value] = [shape.head_width, shape.value_width()].map(|n| n.next_multiple_of(16));
        let piece_width = shape.latent_width.map_or(value, |_| value.min(PIECE_WIDTH));
        let (sides, pieces) =
            (shape.cached_width() / shape.kv_width(), value.div_ceil(piece_width));
        Self { sides, row_width: key.max(pieces * piece_width), pieces, piece_width }
    }
}

pub(super) fn program(shape: &AttentionShape) -> Result<Program<2>> {
    let most = shape.latent_width.map_or(MAX_HEAD_WIDTH, |_| MAX_LATENT_HEAD_WIDTH);
    if shape.head_width > most || shape.head_width % 2 == 1 {
        return Err(Error::Device(format!(
            "on a GPU, a head has an even width of at most {most}, not {}",
            shape.head_width
        )));
    }
    let Cut { sides, row_width, pieces, piece_width } = Cut::of(shape);
    let block_tokens = if row_width > 128 { 32 } else { 64 };
    Ok(Program {
        source: source!("attention.cu"),
        kernels: ["attend", "merge"],
        threads: 2 * TASK_QUERIES,
        shared_bytes: 2 * sides * block_tokens * (2 * row_width + 16),
        constants: vec![
            ("SIDES", sides),
            ("ROW_WIDTH", row_width),
            ("PIECES", pieces),
            ("PIECE_WIDTH", piece_width),
            ("BLOCK_TOKENS", block_tokens),
            ("SPAN_TOKENS", SPAN_TOKENS),
        ],
    })
}

mirrored! {
    struct Append {
        qkv: RowsView,
        places: Address,
        cache: Address,
        sides: u64,
        first_column: u32,
        kv_heads: u32,
        head_width: u32,
        padded_width: u32,
    }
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
        sight: u32,
    }
    struct Parts { first: u32, count: u32 }
    struct Attention {
        tasks: Address,
        parts: Address,
        pages: Address,
        cache: Address,
        qkv: Address,
        partials: Address,
        out: Address,
        sinks: Address,
        value_width: u64,
        heads: u32,
        kv_heads: u32,
        head_width: u32,
        window: u32,
        scale: f32,
        qkv_width: u32,
    }
}

pub(super) fn page_bytes(shape: &AttentionShape) -> usize {
    let Cut { sides, row_width, .. } = Cut::of(shape);
    shape.kv_heads * sides * PAGE_TOKENS * row_width * size_of::<u16>()
}

/// A step's attention tasks, for all layers with the same [`PlanKey`].
#[derive(Default)]
pub(super) struct Plan {
    /// The layers that the plan is for, or `None` once its step is over.
    pub made_for: Option<(usize, usize)>,
    tables: Buffer,
    tasks: Address,
    task_count: usize,
    parts: Address,
    part_count: usize,
}

/// Splits a step's attention into tasks. A segment with few queries or one row gets a task for each
/// span, and any other segment gets a task for each tile of queries.
fn cut(segments: &[Segment], group: usize, window: usize) -> (Vec<Task>, Vec<Parts>) {
    let (mut tasks, mut parts) = (Vec::new(), Vec::<Parts>::new());
    let (mut first_page, mut first_part) = (0, 0);
    for segment in segments {
        let queries = segment.rows * group;
        let by_span = queries <= TASK_QUERIES || segment.rows == 1;
        let mut parts_per_row = 1;
        for first_query in (0..queries).step_by(TASK_QUERIES) {
            let count = TASK_QUERIES.min(queries - first_query);
            let after = |query: usize| segment.end_for(segment.first_position + query / group);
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
                sight: segment.attended_length.unwrap_or(0) as u32,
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
    fn make(
        &mut self,
        cuda: &Cuda,
        segments: &[Segment],
        group: usize,
        window: usize,
    ) -> Result<()> {
        let (mut tasks, parts) = cut(segments, group, window);
        // Empty tasks keep the launch the same from one step to the next.
        tasks.resize(tasks.len().next_power_of_two(), Task::default());
        [self.tasks, self.parts] =
            self.tables.write_tables(&cuda.queue, [cast_slice(&tasks), cast_slice(&parts)])?;
        self.task_count = tasks.len();
        self.part_count = parts.last().map_or(0, |last| (last.first + last.count) as usize);
        self.made_for = Some((group, window));
        Ok(())
    }
}

pub(super) fn append(cuda: &Cuda, cache: &mut Cache, qkv: &Rows, batch: &Batch) -> Result<()> {
    let shape = &cache.layout.attention()?;
    let (needed, cut) = ((shape, shape.cached_width()), Cut::of(shape));
    batch.positions.check_attention("append", (qkv.count, qkv.width), needed, cache.pages)?;
    let step = Append {
        qkv: qkv.view(),
        places: batch.places,
        cache: cache.memory.address,
        sides: cut.sides as u64,
        first_column: (qkv.width - shape.cached_width()) as u32,
        kv_heads: shape.kv_heads as u32,
        head_width: shape.head_width as u32,
        padded_width: cut.row_width as u32,
    };
    cuda.row_step(StepKind::Append, (qkv.count, shape.kv_width()), step, &[step.qkv.layout()]);
    Ok(())
}

pub(super) fn attend(
    cuda: &Cuda,
    cache: &Cache,
    qkv: &Rows,
    (window, sinks): (Option<usize>, Option<&Vector>),
    batch: &mut Batch,
    out: &mut Rows,
) -> Result<()> {
    let shape = &cache.layout.attention()?;
    let (needed, cut) = ((shape, shape.query_width()), Cut::of(shape));
    batch.positions.check_attention("attend", (qkv.count, qkv.width), needed, cache.pages)?;
    check_shape("attend", "sinks", shape.heads, sinks.map_or(shape.heads, |sinks| sinks.len))?;
    let (group, window) =
        (shape.heads / shape.kv_heads, window.unwrap_or(NO_WINDOW).clamp(1, NO_WINDOW));
    // Plans are made in order, so a free one comes after all that this step has made.
    let usable = |plan: &Plan| plan.made_for.is_none_or(|made_for| made_for == (group, window));
    let index = batch.plans.iter().position(usable).unwrap_or(batch.plans.len());
    batch.plans.resize_with(batch.plans.len().max(index + 1), Plan::default);
    let plan = &mut batch.plans[index];
    if plan.made_for.is_none() {
        plan.make(cuda, &batch.positions.segments, group, window)?;
    }

    let part_bytes = shape.heads * cut.pieces * (cut.piece_width + 2) * size_of::<f32>();
    let attention = Attention {
        tasks: plan.tasks,
        parts: plan.parts,
        pages: batch.pages,
        cache: cache.memory.address,
        qkv: qkv.view().values,
        partials: batch.partials.reserve(&cuda.queue, plan.part_count * part_bytes)?,
        out: out.reshape(cuda, qkv.count, shape.heads * shape.value_width())?.values,
        sinks: sinks.map_or(0, |sinks| sinks.values.address),
        value_width: shape.value_width() as u64,
        heads: shape.heads as u32,
        kv_heads: shape.kv_heads as u32,
        head_width: shape.head_width as u32,
        window: window as u32,
        scale: shape.scale,
        qkv_width: qkv.width as u32,
    };
    let [attend, mut merge] = cache.kernels;
    merge.shared_bytes = 0;
    cuda.queue.launch(attend, [plan.task_count, shape.kv_heads * cut.pieces], &attention);
    cuda.queue.launch(merge, [out.count, out.width.div_ceil(merge.threads as usize)], &attention);
    Ok(())
}
