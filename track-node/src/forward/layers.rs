//! What one track does between two sync points.

use std::sync::Arc;

use anyhow::Result;
use trackyard_kernels::{Device, Gating, PAGE_TOKENS, Segment};
use trackyard_model::Model;
use trackyard_wire::group::Stretch;

use super::weights::{Attention, Body, Linear, LoadedNorm, Part, Track};
use crate::experts::Experts;

/// The combine's step as a share of the residual's RMS, before rounding down to a power of two.
/// Most rows then fit 16 bits, and the error is far below that of 8-bit weights.
const STEP_SHARE: f32 = 1.0 / 2048.0;
/// Where a norm follows the experts, their output may have any size. This is of their input's RMS.
const FINE_STEP_SHARE: f32 = 1.0 / (1 << 20) as f32;

/// The buffers of the products.
struct Work<D: Device> {
    operand: D::Operand,
    /// Queries, keys and values; or the logits of the gate or the vocabulary.
    projected: D::Rows,
    /// All query heads' results.
    attended: D::Rows,
    routes: D::Routes,
    sums: D::Sums,
    scratch: D::Scratch,
}

pub(super) struct Layers<D: Device> {
    pub device: Arc<D>,
    pub model: Arc<Model>,
    experts: Experts<D>,
    caches: Vec<D::Cache>,
    /// For each page table.
    batches: Vec<D::Batch>,
    /// For each row of the step.
    adapters: Vec<Option<u32>>,
    normed: D::Rows,
    update: D::Rows,
    work: Work<D>,
}

fn multiply<D: Device>(
    device: &D,
    linear: &Linear<D>,
    input: &D::Rows,
    operand: &mut D::Operand,
    out: &mut D::Rows,
) -> Result<()> {
    device.encode(input, linear.1, operand)?;
    Ok(device.product(&linear.0, operand, out)?)
}

impl<D: Device> Work<D> {
    fn attend(
        &mut self,
        device: &D,
        weights: &Attention<D>,
        input: &D::Rows,
        cache: &mut D::Cache,
        batches: &mut [D::Batch],
        out: &mut D::Rows,
    ) -> Result<()> {
        let (shape, qkv) = (&weights.shape, &mut self.projected);
        multiply(device, &weights.qkv, input, &mut self.operand, qkv)?;
        if let Some(rope) = weights.rope {
            // Every table has the same positions, and a batch keeps its angles.
            device.rotate(qkv, shape, rope, &mut batches[0])?;
        }
        let heads = [0..shape.heads, shape.heads..shape.heads + shape.kv_heads];
        for (norm, heads) in [&weights.query_norm, &weights.key_norm].into_iter().zip(heads) {
            if let Some((weight, norm)) = norm {
                device.norm_heads(qkv, heads, weight, norm.epsilon)?;
            }
        }
        let batch = &mut batches[weights.slot.table];
        if weights.appends {
            device.append(cache, qkv, batch)?;
        }
        device.attend(cache, qkv, weights.window, batch, &mut self.attended)?;
        multiply(device, &weights.output, &self.attended, &mut self.operand, out)
    }
}

impl<D: Device> Layers<D> {
    pub fn new(
        device: Arc<D>,
        model: Arc<Model>,
        experts: Experts<D>,
        caches: Vec<D::Cache>,
        tables: usize,
    ) -> Self {
        let (operand, projected, attended, routes, sums, scratch) = Default::default();
        let work = Work { operand, projected, attended, routes, sums, scratch };
        let (adapters, normed, update) = Default::default();
        let batches = (0..tables).map(|_| Default::default()).collect();
        Self { device, model, experts, caches, batches, adapters, normed, update, work }
    }

    pub fn rows(&self) -> usize {
        self.adapters.len()
    }

    /// Each stretch must have a table for each batch.
    pub fn set_rows(&mut self, stretches: &[Stretch]) -> Result<()> {
        self.adapters.clear();
        self.adapters
            .extend(stretches.iter().flat_map(|s| std::iter::repeat_n(s.adapter, s.rows as usize)));
        for (table, batch) in self.batches.iter_mut().enumerate() {
            let segment = |stretch: &Stretch| {
                let (first_position, rows, table) = (
                    stretch.first_position as usize,
                    stretch.rows as usize,
                    &stretch.tables[table],
                );
                // No kernel reads a page that its window has left.
                let pages = std::iter::repeat_n(0, table.released as usize)
                    .chain(table.pages.iter().copied());
                let pages = pages.take((first_position + rows).div_ceil(PAGE_TOKENS)).collect();
                Segment { first_position, rows, pages, adapter: stretch.adapter }
            };
            self.device.set_batch(&stretches.iter().map(segment).collect::<Vec<_>>(), batch)?;
        }
        Ok(())
    }

    pub fn clear(&self, rows: &mut D::Rows) -> Result<()> {
        Ok(self.device.zeros(self.rows(), self.model.spec.width, rows)?)
    }

    /// Buffers are never swapped instead, so that a GPU sees the same addresses in every step.
    pub fn copy(&self, from: &D::Rows, to: &mut D::Rows) -> Result<()> {
        self.clear(to)?;
        Ok(self.device.add(to, from, 1.0)?)
    }

    fn normalize(&mut self, state: &mut D::Rows, norm: &Option<LoadedNorm<D>>) -> Result<()> {
        let Some((weight, norm)) = norm else { return Ok(()) };
        self.device.rms_norm(state, weight, *norm, &mut self.normed)?;
        self.copy(&self.normed, state)
    }

    pub fn run(&mut self, track: &Track<D>, state: &mut D::Rows) -> Result<()> {
        self.normalize(state, &track.entry_norm)?;
        for part in &track.parts {
            self.run_part(part, state)?;
            self.normalize(state, &part.post_norm)?;
        }
        self.normalize(state, &track.exit_norm)
    }

    fn run_part(&mut self, part: &Part<D>, state: &mut D::Rows) -> Result<()> {
        let (rows, device, spec, work) =
            (self.rows(), &*self.device, &self.model.spec, &mut self.work);
        let input = match &part.pre_norm {
            Some((weight, norm)) => {
                device.rms_norm(state, weight, *norm, &mut self.normed).map(|()| &self.normed)?
            }
            None => &*state,
        };
        match &part.body {
            Body::Attention(weights) => {
                let cache = &mut self.caches[weights.slot.cache];
                work.attend(device, weights, input, cache, &mut self.batches, &mut self.update)?;
            }
            Body::Dense(mlp, encoding) => {
                device.encode(input, *encoding, &mut work.operand)?;
                device.mlp(mlp, &work.operand, &mut work.scratch, &mut self.update)?;
            }
            &Body::Experts { ref gate, layer } => {
                let (experts, direct) =
                    (&spec.experts[&layer], part.update_norm.is_none() && part.keeps_state);
                let (measure, step_share) = match direct {
                    true => (&*state, STEP_SHARE / spec.residual_scale),
                    false => (input, FINE_STEP_SHARE),
                };
                let gating =
                    Gating { top_k: experts.top_k, step_share, logit_cap: experts.logit_cap };
                multiply(device, gate, input, &mut work.operand, &mut work.projected)?;
                device.gate(&work.projected, measure, gating, &mut work.routes)?;
                if experts.encoding != gate.1 {
                    device.encode(input, experts.encoding, &mut work.operand)?;
                }
                let (place, call) = ((layer, &self.adapters[..]), (&work.operand, &work.routes));
                self.experts.run(device, place, call, &mut work.scratch, &mut work.sums)?;
                if direct {
                    return Ok(device.combine(
                        state,
                        &work.sums,
                        &work.routes,
                        spec.residual_scale,
                    )?);
                }
                device.zeros(rows, spec.width, &mut self.update)?;
                device.combine(&mut self.update, &work.sums, &work.routes, 1.0)?;
            }
        }
        let update = match &part.update_norm {
            Some((weight, norm)) => device
                .rms_norm(&self.update, weight, *norm, &mut self.normed)
                .map(|()| &self.normed)?,
            None => &self.update,
        };
        if !part.keeps_state {
            device.zeros(rows, spec.width, state)?;
        }
        Ok(device.add(state, update, spec.residual_scale)?)
    }

    /// Leaves only these rows in `state`, which must be as many as `set_rows` last named.
    pub fn narrow(&mut self, state: &mut D::Rows, rows: &[usize]) -> Result<()> {
        self.device.select(state, rows, &mut self.update)?;
        self.copy(&self.update, state)
    }

    /// Of these rows of `state`, with the scratch that sampling needs.
    pub fn logits(
        &mut self,
        state: &D::Rows,
        rows: &[usize],
        (weight, norm): &LoadedNorm<D>,
        output: &Linear<D>,
    ) -> Result<(&D::Rows, &mut D::Scratch)> {
        let (device, work) = (&*self.device, &mut self.work);
        device.select(state, rows, &mut self.update)?;
        device.rms_norm(&self.update, weight, *norm, &mut self.normed)?;
        multiply(device, output, &self.normed, &mut work.operand, &mut work.projected)?;
        Ok((&work.projected, &mut work.scratch))
    }
}
