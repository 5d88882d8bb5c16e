//! The gated delta rule: a mixer that keeps one recurrent state in place of keys and values.

use anyhow::Result;
use trackyard_kernels::{DeltaWeights, Device, Squash};
use trackyard_model::DeltaSpec;

use super::micro_batch::BatchContext;
use super::part::{Body, Output};
use super::residual::BodyInput;
use super::weights::{Linear, RmsNorm, WeightLoader};
use super::workspace::Workspace;
use crate::cache::CacheSlot;

/// The weights of a [`DeltaSpec`] on a device.
pub(super) struct Delta<D: Device> {
    input: Linear<D>,
    decay: Option<[Linear<D>; 2]>,
    weights: DeltaWeights<D::Vector>,
    norm: RmsNorm<D>,
    gate_bottleneck: Option<Linear<D>>,
    gate: Linear<D>,
    squash: Squash,
    output: Linear<D>,
    output_width: usize,
    slot: CacheSlot,
}

impl<D: Device> Delta<D> {
    pub fn load(loader: &mut WeightLoader<D>, spec: &DeltaSpec, slot: CacheSlot) -> Result<Self> {
        let decay = match &spec.decay {
            Some([first, second]) => Some([loader.linear(first)?, loader.linear(second)?]),
            None => None,
        };
        Ok(Self {
            decay,
            input: loader.linear(&spec.input)?,
            weights: DeltaWeights {
                convolution: loader.model.load_joined(loader.device, &spec.convolution)?,
                log_rates: loader.vector(&spec.log_rates)?,
                biases: loader.vector(&spec.biases)?,
            },
            norm: loader.norm(&spec.norm)?,
            gate_bottleneck: loader.optional_linear(&spec.gate_bottleneck)?,
            gate: loader.linear(&spec.gate)?,
            squash: spec.squash,
            output: loader.linear(&spec.output)?,
            output_width: spec.shape.output_width(),
            slot,
        })
    }
}

impl<D: Device> Body<D> for Delta<D> {
    fn run(
        &self,
        work: &mut Workspace<D>,
        context: &mut BatchContext<D>,
        input: BodyInput<D>,
    ) -> Result<Output> {
        let Workspace { device, caches, products, buffers, .. } = work;
        let [mut projected, gates, narrow, mixed, decays, joined] = buffers.each_mut();
        products.linear(&self.input, input.rows, projected)?;
        if let Some([first, second]) = &self.decay {
            products.linear(first, input.rows, narrow)?;
            products.linear(second, narrow, decays)?;
            device.join_heads([projected, decays], 1, joined)?;
            projected = joined;
        }
        let gate_input = match &self.gate_bottleneck {
            Some(matrix) => products.linear(matrix, input.rows, narrow).map(|()| &*narrow)?,
            None => input.rows,
        };
        products.linear(&self.gate, gate_input, gates)?;
        let batch = &context.groups[self.slot.group].batch;
        device.recur(caches.get(self.slot)?, projected, &self.weights, batch, mixed)?;
        self.norm.apply_to_heads(device, mixed, 0..self.output_width)?;
        device.modulate(mixed, gates, self.squash)?;
        products.linear(&self.output, mixed, input.update)?;
        Ok(Output::Update)
    }
}
