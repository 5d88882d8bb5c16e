//! Multi-head latent attention (MLA): many heads attend over one latent for each position.
//!
//! A lane is a head, so the sixteen of a task see the same positions and no sum crosses lanes. The
//! running softmax takes a page at a time.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use std::array::from_fn;
use std::ops::Range;

use super::cache::{Cache, value_vectors};
use super::handle::Cpu;
use super::math::exp;
use super::pool::Disjoint;
use super::rows::Rows;
use super::simd::{LANES, Simd, kernel};
use crate::batch::{Positions, RowPosition};
use crate::{AttentionShape, PAGE_TOKENS, Result};

type Lanes = [f32; LANES];

struct Task<'a> {
    cache: &'a Cache,
    shape: &'a AttentionShape,
    pages: &'a [u32],
    visible: Range<usize>,
    /// The queries of the task's heads, column by column.
    queries: &'a [Lanes],
    sinks: Option<Lanes>,
}

/// Runs one task with `N` sums in registers. `latents` has room for a page, and `out` for a sum of
/// each column.
#[inline(always)]
fn attend_as<S: Simd, const N: usize>(
    simd: S,
    task: &Task,
    latents: &mut [Lanes],
    out: &mut [Lanes],
) {
    let (stride, zero) = (value_vectors(task.shape) * LANES, simd.splat(0.0));
    let mut largest = simd.load(&task.sinks.unwrap_or([f32::MIN; LANES]));
    let mut total = simd.splat(task.sinks.is_some().into());
    out.fill([0.0; LANES]);
    for page in task.visible.start / PAGE_TOKENS..task.visible.end.div_ceil(PAGE_TOKENS) {
        let start = page * PAGE_TOKENS;
        let seen =
            task.visible.start.saturating_sub(start)..(task.visible.end - start).min(PAGE_TOKENS);
        let (_, stored) = task.cache.head(task.shape, task.pages[page], 0);
        for (floats, halves) in latents.iter_mut().zip(stored) {
            *floats = simd.store(simd.load_f16(halves));
        }
        let latents = latents.as_flattened();

        // Slots outside `seen` may hold NaN. They get scores, which are never read.
        let mut weights = [zero; PAGE_TOKENS];
        for first in (0..seen.end).step_by(N) {
            let keys: [_; N] = from_fn(|n| &latents[(first + n) * stride..][..task.queries.len()]);
            let mut scores = [zero; N];
            for (column, query) in task.queries.iter().enumerate() {
                let query = simd.load(query);
                for n in 0..N {
                    scores[n] = simd.fma(simd.splat(keys[n][column]), query, scores[n]);
                }
            }
            for n in 0..N {
                weights[first + n] = simd.mul(scores[n], simd.splat(task.shape.scale));
            }
        }
        let before = largest;
        for slot in seen.clone() {
            largest = simd.max(weights[slot], largest);
        }
        let correction = exp(simd, simd.sub(before, largest));
        total = simd.mul(total, correction);
        for slot in seen.clone() {
            weights[slot] = exp(simd, simd.sub(weights[slot], largest));
            total = simd.add(total, weights[slot]);
        }

        for (index, out) in out.as_chunks_mut::<N>().0.iter_mut().enumerate() {
            let mut sums = [zero; N];
            for n in 0..N {
                sums[n] = simd.mul(simd.load(&out[n]), correction);
            }
            for slot in seen.clone() {
                let values = &latents[slot * stride + index * N..][..N];
                for n in 0..N {
                    sums[n] = simd.fma(simd.splat(values[n]), weights[slot], sums[n]);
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
    fn attend_heads(simd, task: &Task, latents: &mut [Lanes], out: &mut [Lanes]) {
        match S::WIDE {
            true => attend_as::<S, 8>(simd, task, latents, out),
            false => attend_as::<S, 4>(simd, task, latents, out),
        }
    }
}

pub(super) fn attend(
    cpu: &Cpu,
    cache: &Cache,
    qkv: &Rows,
    window: usize,
    sinks: Option<&Vec<f32>>,
    batch: &Positions,
    out: &mut Rows,
) -> Result<()> {
    let shape = &cache.layout.attention()?;
    let (width, value_width) = (shape.head_width, shape.value_width());
    out.reshape(qkv.count, shape.heads * value_width);
    let (stride, runs) = (out.stride(), shape.heads.div_ceil(LANES));
    let out = Disjoint::new(out.values_mut());
    cpu.pool.run(qkv.count * runs, |tasks| {
        let [mut queries, mut latents, mut results] =
            [width, PAGE_TOKENS * value_vectors(shape), value_width.next_multiple_of(LANES)]
                .map(|count| vec![[0.0; LANES]; count]);
        for task in tasks {
            let (row, first) = (task / runs, task % runs * LANES);
            // Lanes beyond the last head repeat it.
            let heads: [_; LANES] = from_fn(|lane| (first + lane).min(shape.heads - 1));
            for (column, lanes) in queries.iter_mut().enumerate() {
                *lanes = heads.map(|head| qkv.row(row)[head * width + column]);
            }
            let RowPosition { segment, position } = batch.rows[row];
            let end = batch.segments[segment].attended_end(position);
            let task = Task {
                cache,
                shape,
                pages: &batch.segments[segment].pages,
                visible: end.saturating_sub(window)..end,
                queries: &queries,
                sinks: sinks.map(|sinks| heads.map(|head| sinks[head])),
            };
            attend_heads(cpu.isa, &task, &mut latents, &mut results);
            for (lane, head) in (first..shape.heads).take(LANES).enumerate() {
                // SAFETY: each head of each row is in one task.
                let out = unsafe { out.slice(row * stride + head * value_width, value_width) };
                out.iter_mut().zip(&results).for_each(|(out, lanes)| *out = lanes[lane]);
            }
        }
    });
    Ok(())
}
