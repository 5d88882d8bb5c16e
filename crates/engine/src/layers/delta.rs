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
    weights: DeltaWeights<D::Vector>,
    norm: RmsNorm<D>,
    gate: Linear<D>,
    output: Linear<D>,
    output_width: usize,
    slot: CacheSlot,
}

impl<D: Device> Delta<D> {
    pub fn load(loader: &mut WeightLoader<D>, spec: &DeltaSpec, slot: CacheSlot) -> Result<Self> {
        Ok(Self {
            input: loader.linear(&spec.input)?,
            weights: DeltaWeights {
                convolution: loader.vector(&spec.weights.convolution)?,
                log_rates: loader.vector(&spec.weights.log_rates)?,
                biases: loader.vector(&spec.weights.biases)?,
            },
            norm: loader.norm(&spec.norm)?,
            gate: loader.linear(&spec.gate)?,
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
        input: &BodyInput<D>,
        update: &mut D::Rows,
    ) -> Result<Output> {
        let Workspace { device, caches, products, buffers, .. } = work;
        let [projected, gates, _, mixed, ..] = buffers;
        products.linear(&self.input, input.rows, projected)?;
        products.linear(&self.gate, input.rows, gates)?;
        let batch = &context.groups[self.slot.group].batch;
        device.recur(caches.get(self.slot)?, projected, &self.weights, batch, mixed)?;
        self.norm.apply_to_heads(device, mixed, 0..self.output_width)?;
        device.modulate(mixed, gates, Squash::Silu)?;
        products.linear(&self.output, mixed, update)?;
        Ok(Output::Update)
    }
}
