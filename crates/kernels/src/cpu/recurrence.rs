//! The gated delta rule, one position after the other, so that chunks cannot change a bit.
//!
//! A head's matrix is stored in tiles of value columns, so no sum crosses lanes. `cache.rs` has the
//! layout of a page.
#![allow(clippy::needless_range_loop, reason = "indices name registers")]

use super::batch::Batch;
use super::cache::{
    Cache, TILE_COLUMNS, TILE_VECTORS, kept_input_offset, state_head_elements, state_page_elements,
};
use super::handle::Cpu;
use super::math::{exp, mean_square, sigmoid, softplus, squash};
use super::pool::Disjoint;
use super::rows::Rows;
use super::simd::{LANES, Simd, kernel};
use crate::recurrence::UNIT_EPSILON;
use crate::{Decay, DeltaShape, DeltaWeights, Recurrence, Result, Segment, Squash};

type TileRow = [[f32; LANES]; TILE_VECTORS];

/// One sequence's part of a step.
struct Run<'a> {
    shape: &'a DeltaShape,
    weights: &'a DeltaWeights<Vec<f32>>,
    memory: &'a Disjoint<'a, f32>,
    segment: &'a Segment,
    rows: &'a Rows,
    first_row: usize,
}

/// One position's query, key and value for one head.
struct Token {
    query: Vec<f32>,
    key: Vec<f32>,
    /// The factor on each row of the state, and the key with which the state is read before that.
    decays: Vec<f32>,
    recall_key: Vec<f32>,
    /// The value, which `advance` replaces with the head's output.
    value: Vec<f32>,
}

impl Run<'_> {
    #[inline(always)]
    fn input(&self, position: usize) -> &[f32] {
        if let Some(row) = position.checked_sub(self.segment.first_position) {
            return self.rows.row(self.first_row + row);
        }
        let start = kept_input_offset(self.shape, self.segment.recurrence.start.page, position);
        // SAFETY: kept inputs are written only after all tasks have ended.
        unsafe { self.memory.read(start, self.shape.input_width()) }
    }

    /// Fills `out` with `width` convolved channels from `first` on, followed by zeros.
    #[inline(always)]
    fn convolve<S: Simd>(
        &self,
        simd: S,
        position: usize,
        first: usize,
        width: usize,
        out: &mut [f32],
    ) {
        out.fill(0.0);
        for (tap, weights) in self.weights.convolution.chunks(self.shape.channels()).enumerate() {
            let Some(seen) = (position + tap + 1).checked_sub(self.shape.taps) else { continue };
            let terms = weights[first..][..width].iter().zip(&self.input(seen)[first..]);
            out.iter_mut().zip(terms).for_each(|(out, (weight, value))| *out += weight * value);
        }
        for values in out.as_chunks_mut().0 {
            *values = squash(simd, values, Squash::Silu);
        }
    }

    /// Convolves a query or key head into `out`, and scales that vector to `length`.
    #[inline(always)]
    fn normalized_head<S: Simd>(
        &self,
        simd: S,
        position: usize,
        head: usize,
        length: f32,
        out: &mut [f32],
    ) {
        let width = self.shape.key_width;
        self.convolve(simd, position, head * width, width, out);
        let scale = length / (mean_square(simd, out) * out.len() as f32 + UNIT_EPSILON).sqrt();
        out.iter_mut().for_each(|value| *value *= scale);
    }

    /// Fills `out` with the decay of each row of a head's state at `position`.
    #[inline(always)]
    fn decays<S: Simd>(&self, simd: S, position: usize, head: usize, out: &mut [f32]) {
        let (shape, count) = (self.shape, self.shape.decays());
        let logits = &self.input(position)[shape.channels() + shape.value_heads..];
        let terms = logits.iter().zip(&self.weights.biases).skip(head * count).take(count);
        out.iter_mut().zip(terms).for_each(|(out, (logit, bias))| *out = logit + bias);
        let rate = libm::expf(self.weights.log_rates[head]);
        let unbounded = |step: f32| libm::expf(-rate * softplus(step));
        match shape.decay {
            Decay::ByHead => {
                let decay = unbounded(out[0]);
                out.fill(decay);
            }
            Decay::ByColumn => out.iter_mut().for_each(|step| *step = unbounded(*step)),
            Decay::Bounded { floor } => {
                for steps in out.as_chunks_mut::<LANES>().0 {
                    let shares = squash(simd, &steps.map(|step| rate * step), Squash::Sigmoid);
                    *steps = simd.store(exp(simd, simd.mul(simd.load(&shares), simd.splat(floor))));
                }
            }
        }
    }
}

kernel! {
    /// Advances one head's state by one position.
    fn advance(
        simd,
        run: &Run,
        position: usize,
        head: usize,
        state: &mut [f32],
        token: &mut Token,
    ) {
        let &DeltaShape { key_heads, key_width, value_heads, value_width, .. } = run.shape;
        let Token { query, key, decays, recall_key, value } = token;
        let key_head = head / (value_heads / key_heads);
        run.normalized_head(simd, position, key_head, 1.0 / (key_width as f32).sqrt(), query);
        run.normalized_head(simd, position, key_heads + key_head, 1.0, key);
        let first = 2 * key_heads * key_width + head * value_width;
        run.convolve(simd, position, first, value_width, value);
        let strength = simd.splat(sigmoid(run.input(position)[run.shape.channels() + head]));
        run.decays(simd, position, head, decays);
        // A decay that all rows share is applied once, to their sum.
        let (recall_key, shared_decay) = if run.shape.decay == Decay::ByHead {
            (&*key, simd.splat(decays[0]))
        } else {
            let decayed = key.iter().zip(&*decays).map(|(key, decay)| key * decay);
            recall_key.iter_mut().zip(decayed).for_each(|(out, value)| *out = value);
            (&*recall_key, simd.splat(1.0))
        };

        let tiles = bytemuck::cast_slice_mut::<f32, TileRow>(state).chunks_mut(key_width);
        for (tile, values) in tiles.zip(bytemuck::cast_slice_mut::<f32, TileRow>(value)) {
            let [mut change, mut out] = [[simd.splat(0.0); TILE_VECTORS]; 2];
            for (row, &key) in tile.iter().zip(recall_key) {
                for v in 0..TILE_VECTORS {
                    change[v] = simd.fma(simd.splat(key), simd.load(&row[v]), change[v]);
                }
            }
            for v in 0..TILE_VECTORS {
                let recalled = simd.mul(change[v], shared_decay);
                change[v] = simd.mul(simd.sub(simd.load(&values[v]), recalled), strength);
            }
            let factors = key.iter().zip(&*query).zip(&*decays);
            for (row, ((&key, &query), &decay)) in tile.iter_mut().zip(factors) {
                for v in 0..TILE_VECTORS {
                    let decayed = simd.mul(simd.load(&row[v]), simd.splat(decay));
                    let updated = simd.fma(simd.splat(key), change[v], decayed);
                    out[v] = simd.fma(simd.splat(query), updated, out[v]);
                    row[v] = simd.store(updated);
                }
            }
            for v in 0..TILE_VECTORS {
                values[v] = simd.store(out[v]);
            }
        }
    }
}

/// Copies the inputs that each saved state keeps into its page.
fn keep_inputs(
    shape: &DeltaShape,
    segment: &Segment,
    rows: &Rows,
    first_row: usize,
    memory: &mut [f32],
) {
    let (Recurrence { start, saves }, width) = (&segment.recurrence, shape.input_width());
    for &save in saves {
        for position in shape.kept_positions(save, segment.first_position + segment.rows) {
            let [from, to] =
                [start.page, save.page].map(|page| kept_input_offset(shape, page, position));
            match position.checked_sub(segment.first_position) {
                Some(row) => memory[to..][..width].copy_from_slice(rows.row(first_row + row)),
                None => memory.copy_within(from..from + width, to),
            }
        }
    }
}

pub(super) fn recur(
    cpu: &Cpu,
    cache: &mut Cache,
    rows: &Rows,
    weights: &DeltaWeights<Vec<f32>>,
    batch: &Batch,
    out: &mut Rows,
) -> Result<()> {
    let (shape, batch) = (&cache.layout.recurrent()?, &batch.positions);
    let lengths = [&weights.convolution, &weights.log_rates, &weights.biases].map(Vec::len);
    shape.check(batch, rows.shape(), lengths, cache.pages)?;
    let first_row = |segment| batch.rows.partition_point(|row| row.segment < segment);
    let (heads, width, floats) = (shape.value_heads, shape.value_width, state_head_elements(shape));
    out.reshape(rows.count, shape.output_width());
    let stride = out.stride();
    let out = Disjoint::new(out.values_mut());
    let memory = &Disjoint::new(bytemuck::cast_slice_mut(&mut cache.memory));
    cpu.pool.run(batch.segments.len() * heads, |tasks| {
        let [query, key, decays, recall_key] =
            [(); 4].map(|()| vec![0.0; shape.key_width.next_multiple_of(LANES)]);
        let mut token = Token {
            query,
            key,
            decays,
            recall_key,
            value: vec![0.0; width.next_multiple_of(TILE_COLUMNS)],
        };
        let mut state = vec![0.0; floats];
        for task in tasks {
            let (segment, head) = (&batch.segments[task / heads], task % heads);
            let run =
                Run { shape, weights, memory, segment, rows, first_row: first_row(task / heads) };
            let Recurrence { start, saves } = &segment.recurrence;
            let place = |page: u32| page as usize * state_page_elements(shape) + head * floats;
            // SAFETY: for every block below, `shape.check` has left each written page to one
            // segment, and a head has its own part of a page and of a row.
            match start.position {
                0 => state.fill(0.0),
                _ => state.copy_from_slice(unsafe { memory.read(place(start.page), floats) }),
            }
            for position in start.position..segment.first_position + segment.rows {
                advance(cpu.isa, &run, position, head, &mut state, &mut token);
                if let Some(row) = position.checked_sub(segment.first_position) {
                    let at = (run.first_row + row) * stride + head * width;
                    unsafe { out.slice(at, width) }.copy_from_slice(&token.value[..width]);
                }
                for save in saves.iter().filter(|save| save.position == position + 1) {
                    unsafe { memory.slice(place(save.page), floats) }.copy_from_slice(&state);
                }
            }
        }
    });
    for (index, segment) in batch.segments.iter().enumerate() {
        let memory = bytemuck::cast_slice_mut(&mut cache.memory);
        keep_inputs(shape, segment, rows, first_row(index), memory);
    }
    Ok(())
}
