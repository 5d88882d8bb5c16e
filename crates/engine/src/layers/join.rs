//! The start of a layer for multi-token prediction.

use anyhow::Result;
use trackyard_kernels::{Device, Mixing};
use trackyard_model::JoinSpec;

use super::micro_batch::BatchContext;
use super::part::{Body, Output};
use super::residual::{BodyInput, copy_rows};
use super::weights::{Linear, RmsNorm, WeightLoader};
use super::workspace::Workspace;

/// The weights of a [`JoinSpec`] on a device. Its input and its update are all streams.
pub(super) struct Join<D: Device> {
    embedding_norm: RmsNorm<D>,
    embedding: Linear<D>,
    state_norm: RmsNorm<D>,
    state: Linear<D>,
    stream_width: usize,
    state_width: usize,
}

impl<D: Device> Join<D> {
    pub fn load(loader: &mut WeightLoader<D>, spec: &JoinSpec) -> Result<Self> {
        Ok(Self {
            embedding_norm: loader.norm(&spec.embedding_norm)?,
            embedding: loader.linear(&spec.embedding)?,
            state_norm: loader.norm(&spec.state_norm)?,
            state: loader.linear(&spec.state)?,
            stream_width: loader.model.spec.width,
            state_width: loader.model.spec.state_width(),
        })
    }
}

impl<D: Device> Body<D> for Join<D> {
    fn run(
        &self,
        work: &mut Workspace<D>,
        context: &mut BatchContext<D>,
        input: BodyInput<D>,
    ) -> Result<Output> {
        let Workspace { device, products, buffers: [states, embeddings, projected, ..], .. } = work;
        let device = &**device;
        copy_rows(device, context.rows(), self.state_width, input.rows, states)?;
        self.state_norm.apply_to_heads(device, states, 0..self.state_width)?;
        products.by_head(&self.state, self.stream_width, states, input.update)?;
        self.embedding_norm.apply(device, &context.carried.embedding, embeddings)?;
        products.linear(&self.embedding, embeddings, projected)?;
        device.add_mixed(projected, Mixing::Even(1.0), self.stream_width, input.update)?;
        Ok(Output::Update)
    }
}
