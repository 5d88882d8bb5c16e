//! Attention of many heads over the same rows, which may lie anywhere in a cache. Latent attention
//! and sparse attention both work this way.
//!
//! A lane is a head, so all heads of a task see the same rows and no sum crosses lanes. The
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
use crate::aligned::Aligned;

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
    /// The vectors that the task's heads fill, which is one or two.
    head_vectors: usize,
    /// The queries of the task's heads, column by column.
    queries: &'a [Lanes],
    sinks: Option<&'a [Lanes]>,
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

/// Multiplies `H` vectors of queries with the first `count` keys of a block, `N` at a time. Any
/// further scores are unspecified.
#[inline(always)]
pub(super) fn score_block<S: Simd, const N: usize, const H: usize>(
    simd: S,
    queries: &[[Lanes; H]],
    block: &[f32],
    count: usize,
) -> [[S::F32; H]; BLOCK_ROWS] {
    let (stride, zeros) = (block.len() / BLOCK_ROWS, [simd.splat(0.0); H]);
    let mut all = [zeros; BLOCK_ROWS];
    for first in (0..count).step_by(N) {
        let keys: [_; N] = from_fn(|n| &block[(first + n) * stride..][..queries.len()]);
        let mut scores = [zeros; N];
        for column in 0..queries.len() {
            for n in 0..N {
                // SAFETY: each key was cut to the length of `queries`.
                let key = simd.splat(unsafe { *keys[n].get_unchecked(column) });
                for h in 0..H {
                    scores[n][h] = simd.fma(key, simd.load(&queries[column][h]), scores[n][h]);
                }
            }
        }
        all[first..][..N].copy_from_slice(&scores);
    }
    all
}

/// Runs one task with `N` sums for each of its `H` vectors in registers. `block` has room for a
/// block's keys and values, and `out` for the sums of each column.
#[inline(always)]
fn attend_as<S: Simd, const N: usize, const H: usize>(
    simd: S,
    task: &Task,
    pass: &mut Pass,
    block: &mut [Lanes],
    out: &mut [Lanes],
) {
    let &Task { source, shape, query, kv_head, .. } = task;
    let (vectors, key_vectors) = (block.len() / BLOCK_ROWS, shape.head_width.div_ceil(LANES));
    let (stride, first_value) = (vectors * LANES, (vectors - key_vectors) * LANES);
    let (mut largest, mut total) =
        ([simd.splat(f32::MIN); H], [simd.splat(task.sinks.is_some().into()); H]);
    for (largest, sinks) in largest.iter_mut().zip(task.sinks.unwrap_or_default()) {
        *largest = simd.load(sinks);
    }
    out.fill([0.0; LANES]);
    let out = out.as_chunks_mut::<H>().0;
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

        let mut weights = [[simd.splat(0.0); H]; BLOCK_ROWS];
        if let Pass::Values { scores, .. } = pass {
            for (weight, score) in weights.as_flattened_mut().iter_mut().zip(&scores[place * H..]) {
                *weight = simd.load(score);
            }
        } else {
            weights = score_block::<S, N, H>(simd, task.queries.as_chunks().0, block, count);
        }
        if let Pass::Keys { scores, .. } = pass {
            for (weight, score) in weights.as_flattened().iter().zip(&mut scores[place * H..]) {
                *score = simd.store(*weight);
            }
            continue;
        }
        let (weights, mut corrections) = (&mut weights[..count], largest);
        for h in 0..H {
            let before = largest[h];
            for weights in &mut *weights {
                weights[h] = simd.mul(weights[h], simd.splat(shape.scale));
                largest[h] = simd.max(weights[h], largest[h]);
            }
            corrections[h] = exp(simd, simd.sub(before, largest[h]));
            total[h] = simd.mul(total[h], corrections[h]);
            for weights in &mut *weights {
                weights[h] = exp(simd, simd.sub(weights[h], largest[h]));
                total[h] = simd.add(total[h], weights[h]);
            }
        }

        assert!(first_value + out.len() <= stride);
        let columns = &mut out[own.start * LANES..own.end * LANES];
        for (run, out) in (own.start * LANES / N..).zip(columns.as_chunks_mut::<N>().0) {
            let mut sums = [[simd.splat(0.0); H]; N];
            for n in 0..N {
                for h in 0..H {
                    sums[n][h] = simd.mul(simd.load(&out[n][h]), corrections[h]);
                }
            }
            for (row, weights) in weights.iter().enumerate() {
                for n in 0..N {
                    // SAFETY: the assertion above keeps the column within its row.
                    let value =
                        unsafe { *block.get_unchecked(row * stride + first_value + run * N + n) };
                    for h in 0..H {
                        sums[n][h] = simd.fma(simd.splat(value), weights[h], sums[n][h]);
                    }
                }
            }
            for n in 0..N {
                for h in 0..H {
                    out[n][h] = simd.store(sums[n][h]);
                }
            }
        }
    }
    for sums in out {
        for h in 0..H {
            sums[h] = simd.store(simd.div(simd.load(&sums[h]), total[h]));
        }
    }
}

kernel! {
    fn attend_heads(simd, task: &Task, pass: &mut Pass, block: &mut [Lanes], out: &mut [Lanes]) {
        match (S::WIDE, task.head_vectors) {
            (true, 2) => attend_as::<S, 8, 2>(simd, task, pass, block, out),
            (true, _) => attend_as::<S, 8, 1>(simd, task, pass, block, out),
            (false, _) => attend_as::<S, 4, 1>(simd, task, pass, block, out),
        }
    }
}

kernel! {
    /// Returns the vectors of heads in each task. With two, each load feeds two multiplications.
    fn head_vectors(_simd, heads: usize) -> usize {
        if S::WIDE && heads.div_ceil(LANES).is_multiple_of(2) { 2 } else { 1 }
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
    let (stride, head_vectors) = (out.stride(), head_vectors(cpu.isa, group));
    let (lanes, runs) = (head_vectors * LANES, group.div_ceil(head_vectors * LANES));
    let out = Disjoint::new(out.values_mut());
    let tasks = Tasks {
        count: qkv.count * shape.kv_heads * runs,
        visible: &|task| source.visible(task / runs / shape.kv_heads),
        block_positions: BLOCK_ROWS,
        score_vectors: BLOCK_ROWS * head_vectors,
        value_vectors: value_width.div_ceil(LANES),
    };
    tasks.run(cpu, scores, |tasks, pass| {
        let block_vectors = BLOCK_ROWS * sides * width.div_ceil(LANES);
        let mut block = Aligned::zeros(block_vectors);
        let [mut queries, mut results, mut own_sinks] =
            [width, value_width.next_multiple_of(LANES), 1]
                .map(|columns| Aligned::<Lanes>::zeros(columns * head_vectors));
        for task in tasks {
            let (query, kv_head) = (task / runs / shape.kv_heads, task / runs % shape.kv_heads);
            let own = kv_head * group + task % runs * lanes..(kv_head + 1) * group;
            for lane in 0..lanes {
                // Lanes beyond the last head repeat it.
                let head = (own.start + lane).min(own.end - 1);
                let values = &qkv.row(query)[head * width..][..width];
                let columns = queries.as_flattened_mut().chunks_exact_mut(lanes);
                columns.zip(values).for_each(|(column, value)| column[lane] = *value);
                own_sinks.as_flattened_mut()[lane] = sinks.map_or(0.0, |sinks| sinks[head]);
            }
            let sinks = sinks.map(|_| &own_sinks[..]);
            let task =
                Task { source, shape, query, kv_head, head_vectors, queries: &queries, sinks };
            attend_heads(cpu.isa, &task, pass, &mut block, &mut results);
            let columns = pass.columns(value_width);
            for (lane, head) in own.take(lanes).enumerate() {
                let start = query * stride + head * value_width + columns.start;
                // SAFETY: each column of each row is in one pass of one task.
                let out = unsafe { out.slice(start, columns.len()) };
                let sums = results.as_flattened()[columns.start * lanes..].chunks_exact(lanes);
                out.iter_mut().zip(sums).for_each(|(out, column)| *out = column[lane]);
            }
        }
    });
}
