//! What one track does between two sync points.

use std::sync::Arc;

use anyhow::{Result, ensure};
use trackyard_kernels::{Device, Squash};
use trackyard_model::Model;
use trackyard_service::Heartbeat;

use super::lane::Passage;
use super::mixers::Work;
use super::weights::{Body, Linear, LoadedNorm, Part, Shared, Track};
use crate::experts::Experts;

/// The combine's step as a share of the residual's RMS, before rounding down to a power of two.
/// Most rows then fit 16 bits, and the error is far below that of 8-bit weights.
const STEP_SHARE: f32 = 1.0 / 2048.0;
/// Where a norm follows the experts, their output may have any size. This is of their input's RMS.
const FINE_STEP_SHARE: f32 = 1.0 / (1 << 20) as f32;

/// A lane, and its state on one track.
pub(super) type Traveller<'a, D> =
    (&'a mut Passage<D>, &'a mut <D as trackyard_kernels::Backend>::Rows);

pub(super) struct Layers<D: Device> {
    pub device: Arc<D>,
    pub model: Arc<Model>,
    pub experts: Experts<D>,
    pub caches: Vec<D::Cache>,
    /// For each recurrent layer.
    pub states: Vec<D::Cache>,
    normed: D::Rows,
    update: D::Rows,
    work: Work<D>,
}

/// Whether an expert layer's sums go straight into the state.
fn adds_directly<D: Device>(part: &Part<D>) -> bool {
    part.update_norm.is_none() && part.keeps_state
}

impl<D: Device> Layers<D> {
    pub fn new(
        device: Arc<D>,
        model: Arc<Model>,
        experts: Experts<D>,
        caches: Vec<D::Cache>,
        states: Vec<D::Cache>,
    ) -> Self {
        let (normed, update) = Default::default();
        let work = Work::new(device.clone());
        Self { device, model, experts, caches, states, normed, update, work }
    }

    /// Buffers are never swapped instead, so that a GPU sees the same addresses in every step.
    pub fn copy(&self, rows: usize, from: &D::Rows, to: &mut D::Rows) -> Result<()> {
        self.device.zeros(rows, self.model.spec.width, to)?;
        Ok(self.device.add(to, from, 1.0)?)
    }

    pub fn normalize(
        &mut self,
        (passage, state): &mut Traveller<D>,
        norm: &Option<LoadedNorm<D>>,
    ) -> Result<()> {
        let Some((weight, norm)) = norm else { return Ok(()) };
        self.device.rms_norm(state, weight, *norm, &mut self.normed)?;
        self.copy(passage.adapters.len(), &self.normed, state)
    }

    /// Each lane runs until it has called its experts, and comes back for their sums in its next turn.
    pub fn run(
        &mut self,
        track: &Track<D>,
        lanes: &mut [Traveller<D>],
        heartbeat: &Heartbeat,
    ) -> Result<()> {
        let calls = |part: &Part<D>| matches!(part.body, Body::Experts(_));
        lanes.iter_mut().try_for_each(|lane| self.normalize(lane, &track.entry_norm))?;
        let mut called = None;
        for turn in track.parts.split_inclusive(calls).chain([&[][..]]) {
            for lane in &mut *lanes {
                called.into_iter().try_for_each(|part| self.end_part(part, lane))?;
                for part in turn {
                    heartbeat.beat();
                    self.begin_part(part, lane)?;
                    if !calls(part) {
                        self.end_part(part, lane)?;
                    }
                }
            }
            called = turn.last().filter(|part| calls(part));
        }
        lanes.iter_mut().try_for_each(|lane| self.normalize(lane, &track.exit_norm))
    }

    pub fn begin_part(
        &mut self,
        part: &Part<D>,
        (passage, state): &mut Traveller<D>,
    ) -> Result<()> {
        let (device, spec, work) = (&*self.device, &self.model.spec, &mut self.work);
        work.products.adapters.clone_from(&passage.loaded);
        let input = match &part.pre_norm {
            Some((weight, norm)) => {
                device.rms_norm(state, weight, *norm, &mut self.normed).map(|()| &self.normed)?
            }
            None => &**state,
        };
        match &part.body {
            Body::Attention(weights) => {
                let cache = &mut self.caches[weights.slot.cache];
                work.attend(device, weights, input, cache, &mut passage.batches, &mut self.update)
            }
            Body::Delta(weights) => {
                let cache = &mut self.states[weights.cache];
                work.recur(device, weights, input, cache, &passage.batches[0], &mut self.update)
            }
            Body::Dense(mlp) => work.products.dense(mlp, input, &mut self.update),
            Body::Experts(weights) => {
                let Passage { lane, adapters, routes, sums, .. } = passage;
                let experts = &spec.experts[&weights.layer];
                let steps = match adds_directly(part) {
                    true => (&**state, STEP_SHARE / spec.residual_scale),
                    false => (input, FINE_STEP_SHARE),
                };
                let products = &mut work.products;
                products.multiply(&weights.gate, input, &mut work.projected)?;
                let bias = weights.choice_bias.as_ref();
                device.gate(&work.projected, experts.gating, bias, steps.0, steps.1, routes)?;
                if experts.encoding != weights.gate.encoding {
                    device.encode(input, experts.encoding, &mut products.operand)?;
                }
                let (place, call) =
                    ((*lane, weights.layer, &adapters[..]), (&products.operand, &*routes));
                self.experts.call(device, place, call, &mut products.scratch, sums)?;

                // While the rows are away.
                let Some(Shared { mlp, gate }) = &weights.shared else { return Ok(()) };
                ensure!(adds_directly(part), "a shared expert's output cannot have a norm");
                products.dense(mlp, input, &mut self.update)?;
                if let Some(gate) = gate {
                    products.multiply(gate, input, &mut work.gates)?;
                    device.modulate(&mut self.update, &work.gates, Squash::Sigmoid)?;
                }
                device.add(state, &self.update, spec.residual_scale)?;
                // A device that puts work off would otherwise start on it once the rows are back.
                if matches!(self.experts, Experts::Remote(_)) {
                    device.finish()?;
                }
                Ok(())
            }
        }
    }

    pub fn end_part(&mut self, part: &Part<D>, lane: &mut Traveller<D>) -> Result<()> {
        let (device, spec, (passage, state)) = (&*self.device, &self.model.spec, &mut *lane);
        let rows = passage.adapters.len();
        if matches!(part.body, Body::Experts(_)) {
            self.experts.collect(device, passage.lane, &mut passage.sums)?;
            if adds_directly(part) {
                device.combine(state, &passage.sums, &passage.routes, spec.residual_scale)?;
                return self.normalize(lane, &part.post_norm);
            }
            device.zeros(rows, spec.width, &mut self.update)?;
            device.combine(&mut self.update, &passage.sums, &passage.routes, 1.0)?;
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
        device.add(state, update, spec.residual_scale)?;
        self.normalize(lane, &part.post_norm)
    }

    pub fn free_buffers(&mut self) {
        (self.normed, self.update) = Default::default();
        self.work = Work::new(self.device.clone());
        self.experts.forget();
    }

    /// Or a removed adapter would seem to be in use.
    pub fn forget_adapters(&mut self) {
        self.work.products.adapters.clear();
    }

    /// Leaves only these rows in `state`.
    pub fn narrow(&mut self, state: &mut D::Rows, rows: &[usize]) -> Result<()> {
        self.device.select(state, rows, &mut self.update)?;
        self.copy(rows.len(), &self.update, state)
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
        work.products.multiply(output, &self.normed, &mut work.projected)?;
        Ok((&work.projected, &mut work.products.scratch))
    }
}
