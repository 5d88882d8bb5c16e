//! The paged cache, and how a step's attention is cut into the tasks of `attention.cu`.

use bytemuck::cast_slice;

use super::batch::Batch;
use super::buffer::Buffer;
use super::compile::{Program, source};
use super::driver::{Address, Kernel};
use super::rows::{Rows, RowsView, StepKind};
use super::{Cuda, mirrored};
use crate::error::{check_index, check_shape};
use crate::{AttentionShape, Error, PAGE_TOKENS, Result, Segment};

/// Wider heads do not fit a thread's registers.
const MAX_HEAD_WIDTH: usize = 256;
/// Short enough that one sequence's decoding spreads over the GPU. It is part of the arithmetic.
const SPAN_TOKENS: usize = 256;
const TASK_QUERIES: usize = 64;
/// Beyond any context, and below the distance that a later position wraps around to.
const NO_WINDOW: usize = 1 << 30;

fn padded_width(shape: &AttentionShape) -> usize {
    shape.head_width.next_multiple_of(16)
}

pub(super) fn program(width: usize) -> Program<2> {
    let block_tokens = if width > 128 { 32 } else { 64 };
    Program {
        source: source!("attention.cu"),
        kernels: ["attend", "merge"],
        threads: 2 * TASK_QUERIES,
        shared_bytes: 2 * 2 * block_tokens * (2 * width + 16),
        constants: vec![
            ("WIDTH", width),
            ("BLOCK_TOKENS", block_tokens),
            ("SPAN_TOKENS", SPAN_TOKENS),
        ],
    }
}

mirrored! {
    struct Append {
        qkv: RowsView,
        places: Address,
        cache: Address,
        heads: u32,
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
        heads: u32,
        kv_heads: u32,
        head_width: u32,
        window: u32,
        scale: f32,
        qkv_width: u32,
    }
}

pub struct Cache {
    shape: AttentionShape,
    pages: usize,
    memory: Buffer,
    kernels: [Kernel; 2],
}

pub(super) fn page_bytes(shape: &AttentionShape) -> usize {
    shape.kv_heads * 2 * PAGE_TOKENS * padded_width(shape) * size_of::<u16>()
}

/// A step's tasks, for the layers that have this many heads to a KV head, and this window.
#[derive(Default)]
pub(super) struct Plan {
    /// `None` once the step is over.
    pub made_for: Option<(usize, usize)>,
    tables: Buffer,
    tasks: Address,
    task_count: usize,
    parts: Address,
    part_count: usize,
}

/// A segment with few queries gets a task for each span, and any other for each tile of queries.
fn cut(segments: &[Segment], group: usize, window: usize) -> (Vec<Task>, Vec<Parts>) {
    let (mut tasks, mut parts) = (Vec::new(), Vec::<Parts>::new());
    let (mut first_page, mut first_part) = (0, 0);
    for segment in segments {
        let queries = segment.rows * group;
        let by_span = queries <= TASK_QUERIES;
        let mut parts_per_row = 1;
        for first_query in (0..queries).step_by(TASK_QUERIES) {
            let count = TASK_QUERIES.min(queries - first_query);
            let after = |query: usize| segment.first_position + query / group + 1;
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
            }));
        }
        for _ in 0..segment.rows {
            parts.push(Parts { first: first_part, count: parts_per_row });
            first_part += parts_per_row;
        }
        first_page += segment.pages.len() as u32;
    }
    // The longest start first, so that none is left to run alone at the end.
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

impl Cache {
    pub(super) fn new(cuda: &Cuda, shape: &AttentionShape, pages: usize) -> Result<Self> {
        if shape.head_width > MAX_HEAD_WIDTH || shape.head_width % 2 == 1 {
            return Err(Error::Device(format!(
                "on a GPU, a head has an even width of at most {MAX_HEAD_WIDTH}, not {}",
                shape.head_width
            )));
        }
        let kernels = cuda.attention_kernels(padded_width(shape))?;
        let memory = Buffer::new(&cuda.queue, pages.saturating_mul(page_bytes(shape)))?;
        Ok(Self { shape: *shape, pages, memory, kernels })
    }

    fn page_address(&self, page: u32) -> Result<Address> {
        check_index("move pages", "page", page as usize, self.pages)?;
        Ok(self.memory.address + u64::from(page) * page_bytes(&self.shape) as u64)
    }

    pub(super) fn export(&self, cuda: &Cuda, pages: &[u32]) -> Result<Vec<u8>> {
        let addresses: Result<Vec<_>> = pages.iter().map(|&page| self.page_address(page)).collect();
        let mut bytes = vec![0; pages.len() * page_bytes(&self.shape)];
        cuda.queue
            .download(addresses?.into_iter().zip(bytes.chunks_mut(page_bytes(&self.shape))))?;
        Ok(bytes)
    }

    pub(super) fn import(&mut self, cuda: &Cuda, page: u32, bytes: &[u8]) -> Result<()> {
        check_shape("import_page", "bytes", page_bytes(&self.shape), bytes.len())?;
        cuda.queue.upload(self.page_address(page)?, bytes)
    }

    fn check(&self, operation: &'static str, qkv: &Rows, batch: &Batch) -> Result<()> {
        batch.positions.check_rows(operation, (qkv.count, qkv.width), &self.shape)?;
        batch.positions.check_pages(operation, self.pages)
    }

    pub(super) fn append(&mut self, cuda: &Cuda, qkv: &Rows, batch: &Batch) -> Result<()> {
        self.check("append", qkv, batch)?;
        check_shape("append", "width", self.shape.qkv_width(), qkv.width)?;
        let step = Append {
            qkv: qkv.view(),
            places: batch.places,
            cache: self.memory.address,
            heads: self.shape.heads as u32,
            kv_heads: self.shape.kv_heads as u32,
            head_width: self.shape.head_width as u32,
            padded_width: padded_width(&self.shape) as u32,
        };
        cuda.row_step(
            StepKind::Append,
            (qkv.count, self.shape.kv_width()),
            step,
            &[step.qkv.layout()],
        );
        Ok(())
    }

    pub(super) fn attend(
        &self,
        cuda: &Cuda,
        qkv: &Rows,
        window: Option<usize>,
        batch: &mut Batch,
        out: &mut Rows,
    ) -> Result<()> {
        self.check("attend", qkv, batch)?;
        let shape = &self.shape;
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

        let partial_bytes = (padded_width(shape) + 2) * size_of::<f32>();
        let attention = Attention {
            tasks: plan.tasks,
            parts: plan.parts,
            pages: batch.pages,
            cache: self.memory.address,
            qkv: qkv.view().values,
            partials: batch
                .partials
                .reserve(&cuda.queue, plan.part_count * shape.heads * partial_bytes)?,
            out: out.reshape(cuda, qkv.count, shape.query_width())?.values,
            heads: shape.heads as u32,
            kv_heads: shape.kv_heads as u32,
            head_width: shape.head_width as u32,
            window: window as u32,
            scale: shape.scale,
            qkv_width: qkv.width as u32,
        };
        let [attend, mut merge] = self.kernels;
        merge.shared_bytes = 0;
        cuda.queue.launch(attend, [plan.task_count, shape.kv_heads], &attention);
        cuda.queue.launch(
            merge,
            [out.count, out.width.div_ceil(merge.threads as usize)],
            &attention,
        );
        Ok(())
    }
}
