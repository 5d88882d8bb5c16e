//! Attention of many heads over the same rows, which may lie anywhere in a cache. Latent attention
//! and sparse attention both work this way.
//!
//! A lane is a head, so the sixteen of a task see the same rows and no sum crosses lanes. The
//! running softmax takes a block of sixteen rows at a time.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use std::array::from_fn;
use std::ops::Range;

use super::cache::HalfVector;
use super::handle::Cpu;
use super::math::exp;
use super::passes::{Lanes, Pass, Tasks};
use super::pool::Disjoint;
use super::prefetch::{CACHE_LINE, prefetch};
use super::rows::Rows;
use super::simd::{LANES, Simd, kernel};
use crate::AttentionShape;

/// The number of rows that are converted to f32 and scored together.
pub(super) const BLOCK_ROWS: usize = 16;

/// One KV head's key and value in a cached row. A latent is both, and has an empty value.
pub(super) type StoredRow<'a> = [&'a [HalfVector]; 2];

/// The rows that the queries of a batch attend to.
pub(super) trait RowSource: Sync {
    /// Returns the numbers of a query's rows. Blocks start at multiples of [`BLOCK_ROWS`].
    fn visible(&self, query: usize) -> Range<usize>;
    fn row(&self, query: usize, kv_head: usize, number: usize) -> StoredRow<'_>;
}

struct Task<'a> {
    source: &'a dyn RowSource,
    shape: &'a AttentionShape,
    query: usize,
    kv_head: usize,
    /// The queries of the task's heads, column by column.
    queries: &'a [Lanes],
    sinks: Option<Lanes>,
}

#[inline(always)]
pub(super) fn widen<S: Simd>(simd: S, halves: &[HalfVector], out: &mut [Lanes]) {
    for (out, halves) in out.iter_mut().zip(halves) {
        *out = simd.store(simd.load_f16(halves));
    }
}

/// Asks for a row ahead of its use, since no hardware can predict where it is.
#[inline(always)]
pub(super) fn prefetch_row(halves: &[HalfVector]) {
    for line in halves.chunks(CACHE_LINE / size_of::<HalfVector>()) {
        prefetch::<2>(line.as_ptr().cast());
    }
}

/// Multiplies the queries with the first `count` keys of a block, `N` at a time. Any further scores
/// are unspecified.
#[inline(always)]
pub(super) fn score_block<S: Simd, const N: usize>(
    simd: S,
    queries: &[Lanes],
    block: &[f32],
    count: usize,
) -> [S::F32; BLOCK_ROWS] {
    let (stride, zero) = (block.len() / BLOCK_ROWS, simd.splat(0.0));
    let mut all = [zero; BLOCK_ROWS];
    for first in (0..count).step_by(N) {
        let keys: [_; N] = from_fn(|n| &block[(first + n) * stride..][..queries.len()]);
        let mut scores = [zero; N];
        for column in 0..queries.len() {
            let query = simd.load(&queries[column]);
            for n in 0..N {
                // SAFETY: each key was cut to the length of `queries`.
                let key = unsafe { *keys[n].get_unchecked(column) };
                scores[n] = simd.fma(simd.splat(key), query, scores[n]);
            }
        }
        all[first..][..N].copy_from_slice(&scores);
    }
    all
}

/// Runs one task with `N` sums in registers. `block` has room for a block's keys and values, and
/// `out` for a sum of each column.
#[inline(always)]
fn attend_as<S: Simd, const N: usize>(
    simd: S,
    task: &Task,
    pass: &mut Pass,
    block: &mut [Lanes],
    out: &mut [Lanes],
) {
    let &Task { source, shape, query, kv_head, .. } = task;
    let (vectors, key_vectors) = (block.len() / BLOCK_ROWS, shape.head_width.div_ceil(LANES));
    let (stride, first_value) = (vectors * LANES, (vectors - key_vectors) * LANES);
    let mut largest = simd.load(&task.sinks.unwrap_or([f32::MIN; LANES]));
    let mut total = simd.splat(task.sinks.is_some().into());
    out.fill([0.0; LANES]);
    let visible = source.visible(query);
    let blocks = pass.blocks(visible.start / BLOCK_ROWS..visible.end.div_ceil(BLOCK_ROWS));
    let own = pass.vectors(out.len() / LANES);
    // These are the vectors of a stored key and of a stored value that the pass reads.
    let [of_key, of_value] = match (&pass, vectors == key_vectors) {
        (Pass::Values { .. }, true) => [own.clone(), 0..0],
        (Pass::Values { .. }, false) => [0..0, own.clone()],
        (_, true) => [0..key_vectors, 0..0],
        (_, false) => [0..key_vectors, own.clone()],
    };
    for index in blocks.clone() {
        let seen = visible.start.max(index * BLOCK_ROWS)..visible.end.min((index + 1) * BLOCK_ROWS);
        let count = seen.len();
        for (number, floats) in seen.zip(block.chunks_mut(vectors)) {
            let [key, value] = source.row(query, kv_head, number);
            widen(simd, &key[of_key.clone()], &mut floats[of_key.start..]);
            widen(simd, &value[of_value.clone()], &mut floats[key_vectors + of_value.start..]);
            if number + BLOCK_ROWS < visible.end {
                let [key, value] = source.row(query, kv_head, number + BLOCK_ROWS);
                prefetch_row(&key[of_key.clone()]);
                prefetch_row(&value[of_value.clone()]);
            }
        }
        let (block, place) = (block.as_flattened(), (index - blocks.start) * BLOCK_ROWS);

        let mut weights = [simd.splat(0.0); BLOCK_ROWS];
        if let Pass::Values { scores, .. } = pass {
            for row in 0..count {
                weights[row] = simd.load(&scores[place + row]);
            }
        } else {
            weights = score_block::<S, N>(simd, task.queries, block, count);
        }
        if let Pass::Keys { scores, .. } = pass {
            for row in 0..count {
                scores[place + row] = simd.store(weights[row]);
            }
            continue;
        }
        let (weights, before) = (&mut weights[..count], largest);
        for weight in &mut *weights {
            *weight = simd.mul(*weight, simd.splat(shape.scale));
            largest = simd.max(*weight, largest);
        }
        let correction = exp(simd, simd.sub(before, largest));
        total = simd.mul(total, correction);
        for weight in &mut *weights {
            *weight = exp(simd, simd.sub(*weight, largest));
            total = simd.add(total, *weight);
        }

        assert!(first_value + out.len() <= stride);
        let columns = &mut out[own.start * LANES..own.end * LANES];
        for (run, out) in (own.start * LANES / N..).zip(columns.as_chunks_mut::<N>().0) {
            let mut sums = [simd.splat(0.0); N];
            for n in 0..N {
                sums[n] = simd.mul(simd.load(&out[n]), correction);
            }
            for (row, &weight) in weights.iter().enumerate() {
                for n in 0..N {
                    // SAFETY: the assertion above keeps the column within its row.
                    let value =
                        unsafe { *block.get_unchecked(row * stride + first_value + run * N + n) };
                    sums[n] = simd.fma(simd.splat(value), weight, sums[n]);
                }
            }
            for n in 0..N {
                out[n] = simd.store(sums[n]);
            }
        }
    }
    for sums in out {
        *sums = simd.store(simd.div(simd.load(sums), total));
    }
}

kernel! {
    fn attend_heads(simd, task: &Task, pass: &mut Pass, block: &mut [Lanes], out: &mut [Lanes]) {
        match S::WIDE {
            true => attend_as::<S, 8>(simd, task, pass, block, out),
            false => attend_as::<S, 4>(simd, task, pass, block, out),
        }
    }
}

pub(super) fn attend(
    cpu: &Cpu,
    shape: &AttentionShape,
    source: &dyn RowSource,
    qkv: &Rows,
    sinks: Option<&Vec<f32>>,
    scores: &mut Vec<Lanes>,
    out: &mut Rows,
) {
    let (width, value_width) = (shape.head_width, shape.value_width());
    let (group, sides) = (shape.heads / shape.kv_heads, shape.cached_width() / shape.kv_width());
    out.reshape(qkv.count, shape.heads * value_width);
    let (stride, runs) = (out.stride(), group.div_ceil(LANES));
    let out = Disjoint::new(out.values_mut());
    let tasks = Tasks {
        count: qkv.count * shape.kv_heads * runs,
        visible: &|task| source.visible(task / runs / shape.kv_heads),
        block_positions: BLOCK_ROWS,
        score_vectors: BLOCK_ROWS,
        value_vectors: value_width.div_ceil(LANES),
    };
    tasks.run(cpu, scores, |tasks, pass| {
        let block_vectors = BLOCK_ROWS * sides * width.div_ceil(LANES);
        let [mut queries, mut block, mut results] =
            [width, block_vectors, value_width.next_multiple_of(LANES)]
                .map(|count| vec![[0.0; LANES]; count]);
        for task in tasks {
            let (query, kv_head) = (task / runs / shape.kv_heads, task / runs % shape.kv_heads);
            let own = kv_head * group + task % runs * LANES..(kv_head + 1) * group;
            // Lanes beyond the last head repeat it.
            let heads: [_; LANES] = from_fn(|lane| (own.start + lane).min(own.end - 1));
            for (lane, head) in heads.into_iter().enumerate() {
                let values = &qkv.row(query)[head * width..][..width];
                queries.iter_mut().zip(values).for_each(|(lanes, value)| lanes[lane] = *value);
            }
            let sinks = sinks.map(|sinks| heads.map(|head| sinks[head]));
            let task = Task { source, shape, query, kv_head, queries: &queries, sinks };
            attend_heads(cpu.isa, &task, pass, &mut block, &mut results);
            let columns = pass.columns(value_width);
            for (lane, head) in own.take(LANES).enumerate() {
                let start = query * stride + head * value_width + columns.start;
                // SAFETY: each column of each row is in one pass of one task.
                let out = unsafe { out.slice(start, columns.len()) };
                out.iter_mut().zip(&results[columns.start..]).for_each(|(out, it)| *out = it[lane]);
            }
        }
    });
}
