//! Appends to the KV cache, and launches `attention.cu`.

use super::attention_plan::{NO_WINDOW, Plan, PlanKey};
use super::batch::Batch;
use super::cache::Cache;
use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::mirrored;
use super::programs::HeadLayout;
use super::rows::{RowOpKind, Rows, RowsView, Vector};
use crate::Result;
use crate::error::check_shape;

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
    let head = HeadLayout::of(shape);
    check_shape("attend", "sinks", shape.heads, sinks.map_or(shape.heads, |sinks| sinks.len))?;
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

    let part_bytes = shape.heads * head.pieces * (head.piece_width + 2) * size_of::<f32>();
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
    cuda.queue.launch(attend, [plan.task_count, shape.kv_heads * head.pieces], &attention);
    cuda.queue.launch(merge, [out.count, out.width.div_ceil(merge.threads as usize)], &attention);
    Ok(())
}
