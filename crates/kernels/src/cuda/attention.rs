//! Appends to the KV cache, and launches `attention.cu`.

use super::attention_plan::{NO_WINDOW, Plan, PlanKey};
use super::batch::Batch;
use super::buffer::Buffer;
use super::cache::Cache;
use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::mirrored;
use super::programs::HeadLayout;
use super::rows::{RowOpKind, Rows, RowsView, Vector};
use super::scratch::Scratch;
use super::sparse::RowsCache;
use crate::error::check_shape;
use crate::sparse::Pattern;
use crate::{AttentionShape, Paged, Result, Sparse};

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
    struct SparseView {
        own: RowsCache,
        summaries: RowsCache,
        picks: RowsView,
        window: u32,
        ratio: u32,
    }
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
        sparse: SparseView,
    }
}

pub(super) fn append(cuda: &Cuda, cache: &mut Cache, qkv: &Rows, batch: &Batch) -> Result<()> {
    let shape = &cache.layout.attention()?;
    shape.check("append", &batch.positions, qkv.shape(), shape.cached_width(), cache.pages)?;
    let head = HeadLayout::of(shape);
    let op = Append {
        qkv: qkv.view(),
        places: batch.places,
        cache: cache.memory.address,
        sides: head.sides as u64,
        first_column: (qkv.width - shape.cached_width()) as u32,
        kv_heads: shape.kv_heads as u32,
        head_width: shape.head_width as u32,
        padded_width: head.row_width as u32,
    };
    cuda.row_op(RowOpKind::Append, qkv.count, shape.kv_width(), op, &[op.qkv.layout()]);
    Ok(())
}

impl Attention {
    fn new(shape: &AttentionShape, qkv: &Rows, sinks: Option<&Vector>) -> Result<Self> {
        check_shape("attend", "sinks", shape.heads, sinks.map_or(shape.heads, |sinks| sinks.len))?;
        Ok(Self {
            qkv: qkv.view().values,
            sinks: sinks.map_or(0, |sinks| sinks.values.address),
            value_width: shape.value_width() as u64,
            heads: shape.heads as u32,
            kv_heads: shape.kv_heads as u32,
            head_width: shape.head_width as u32,
            window: NO_WINDOW as u32,
            scale: shape.scale,
            qkv_width: qkv.width as u32,
            ..Self::default()
        })
    }

    /// Runs a plan's tasks. `out` must have its shape already.
    fn launch(
        mut self,
        cuda: &Cuda,
        shape: &AttentionShape,
        cache: &Cache,
        plan: &Plan,
        partials: &mut Buffer,
        out: &Rows,
    ) -> Result<()> {
        let head = HeadLayout::of(shape);
        let part_bytes = shape.heads * head.pieces * (head.piece_width + 2) * size_of::<f32>();
        self.partials = partials.reserve(&cuda.queue, plan.part_count * part_bytes)?;
        (self.tasks, self.parts, self.out) = (plan.tasks, plan.parts, out.view().values);
        let [attend, mut merge] = cache.kernels()?;
        merge.shared_bytes = 0;
        cuda.queue.launch(attend, [plan.task_count, shape.kv_heads * head.pieces], &self);
        cuda.queue.launch(merge, [out.count, out.width.div_ceil(merge.threads as usize)], &self);
        Ok(())
    }
}

pub(super) fn attend(
    cuda: &Cuda,
    cache: &Cache,
    qkv: &Rows,
    window: Option<usize>,
    sinks: Option<&Vector>,
    batch: &mut Batch,
    out: &mut Rows,
) -> Result<()> {
    let shape = &cache.layout.attention()?;
    shape.check("attend", &batch.positions, qkv.shape(), shape.query_width(), cache.pages)?;
    let window = window.unwrap_or(NO_WINDOW).clamp(1, NO_WINDOW);
    let key = PlanKey { group: shape.heads / shape.kv_heads, window };
    // Plans are made in order, so a free one comes after all that this step has made.
    let usable = |plan: &Plan| plan.made_for.is_none_or(|made_for| made_for == key);
    let index = batch.plans.iter().position(usable).unwrap_or(batch.plans.len());
    batch.plans.resize_with(batch.plans.len().max(index + 1), Plan::default);
    let plan = &mut batch.plans[index];
    if plan.made_for.is_none() {
        plan.make(cuda, &batch.positions.segments, key)?;
    }
    let attention = Attention {
        pages: batch.pages,
        cache: cache.memory.address,
        window: window as u32,
        ..Attention::new(shape, qkv, sinks)?
    };
    out.reshape(cuda, qkv.count, shape.heads * shape.value_width())?;
    attention.launch(cuda, shape, cache, plan, &mut batch.partials, out)
}

pub(super) fn attend_sparse(
    cuda: &Cuda,
    sparse: &Sparse<Cuda>,
    qkv: &Rows,
    scratch: &mut Scratch,
    out: &mut Rows,
) -> Result<()> {
    let Paged { cache, batch } = sparse.own;
    let (shape, summaries) = (&cache.layout.sparse()?, sparse.summaries.as_ref());
    shape.check("attend", &batch.positions, qkv.shape(), shape.query_width(), cache.pages)?;
    let described = summaries.map(|Paged { cache, batch }| {
        cache.layout.rows().map(|layout| (layout, &batch.positions, cache.pages))
    });
    let (own, picks) = ((shape.rows_layout(), &batch.positions), sparse.picks.map(Rows::shape));
    let pattern = Pattern::of(sparse, own, described.transpose()?, picks)?;
    let summaries = summaries.map(|it| RowsCache::of(it.cache, it.batch)).transpose()?;
    let view = SparseView {
        own: RowsCache::of(cache, batch)?,
        summaries: summaries.unwrap_or_default(),
        picks: sparse.picks.map(Rows::view).unwrap_or_default(),
        window: pattern.window.map_or(0, |size| size.min(NO_WINDOW)) as u32,
        ratio: pattern.ratio as u32,
    };
    let Scratch { sparse_plan: plan, work: partials, .. } = scratch;
    plan.make_sparse(cuda, &batch.positions.segments, shape.heads / shape.kv_heads, pattern)?;
    let attention = Attention { sparse: view, ..Attention::new(shape, qkv, sparse.sinks)? };
    out.reshape(cuda, qkv.count, shape.heads * shape.value_width())?;
    attention.launch(cuda, shape, cache, plan, partials, out)
}
