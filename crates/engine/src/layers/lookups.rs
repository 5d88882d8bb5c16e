//! The parts that look each row's tokens up in a large table, on the host.

use anyhow::Result;
use trackyard_kernels::{Device, Mixing, Squash};
use trackyard_model::{LayerEmbeddingSpec, Multipliers, NgramHash, NgramSpec, Table};

use super::compressor::CachedFilter;
use super::micro_batch::BatchContext;
use super::part::{Body, Output};
use super::residual::{BodyInput, copy_rows};
use super::weights::{Linear, RmsNorm, WeightLoader};
use super::workspace::Workspace;
use crate::cache::CacheSlot;

/// The weights of an [`NgramSpec`] on a device. Its input and its update are all streams.
pub(super) struct Ngram<D: Device> {
    table: Table,
    hash: NgramHash<Vec<u64>>,
    key: Linear<D>,
    value: Linear<D>,
    key_norm: RmsNorm<D>,
    query_norm: RmsNorm<D>,
    value_norm: RmsNorm<D>,
    convolution: CachedFilter<D>,
    stream_width: usize,
    state_width: usize,
}

impl<D: Device> Ngram<D> {
    pub fn load(loader: &mut WeightLoader<D>, spec: &NgramSpec, slot: CacheSlot) -> Result<Self> {
        let (model, NgramHash { multipliers, head_rows, boundary }) =
            (loader.model, spec.hash.clone());
        let multipliers = match multipliers {
            Multipliers::Stored(slice) => model.load_numbers(&slice)?,
            Multipliers::Given(numbers) => numbers,
        };
        Ok(Self {
            table: model.open_table(&spec.table),
            hash: NgramHash { multipliers, head_rows, boundary },
            key: loader.linear(&spec.key)?,
            value: loader.linear(&spec.value)?,
            key_norm: loader.norm(&spec.key_norm)?,
            query_norm: loader.norm(&spec.query_norm)?,
            value_norm: loader.norm(&spec.value_norm)?,
            convolution: CachedFilter { filter: loader.filter(&spec.convolution)?, slot },
            stream_width: model.spec.width,
            state_width: model.spec.state_width(),
        })
    }
}

impl<D: Device> Body<D> for Ngram<D> {
    fn run(
        &self,
        work: &mut Workspace<D>,
        context: &mut BatchContext<D>,
        input: BodyInput<D>,
    ) -> Result<Output> {
        let Workspace { device, caches, products, buffers, .. } = work;
        let [embeddings, keys, queries, values, gates, convolved] = buffers;
        let (device, rows, all) = (&**device, context.rows(), self.state_width);
        let wanted = context.carried.tokens.iter().flat_map(|it| self.hash.rows(it.latest_first()));
        let found = self.table.read(&wanted.collect::<Vec<_>>())?;
        device.upload_rows(&found, found.len() / rows, embeddings)?;
        products.linear(&self.key, embeddings, keys)?;
        products.linear(&self.value, embeddings, values)?;
        self.key_norm.apply_to_heads(device, keys, 0..all)?;
        copy_rows(device, rows, all, input.rows, queries)?;
        self.query_norm.apply_to_heads(device, queries, 0..all)?;
        device.match_streams([keys, queries], self.stream_width, gates)?;
        device.zeros(rows, all, input.update)?;
        device.add_mixed(values, Mixing::ByRow(gates), self.stream_width, input.update)?;

        let normed = keys;
        copy_rows(device, rows, all, input.update, normed)?;
        self.value_norm.apply_to_heads(device, normed, 0..all)?;
        self.convolution.run(device, caches, context, normed, convolved)?;
        device.squash(convolved, 1.0, Squash::Silu, 1.0)?;
        device.add(input.update, convolved, 1.0)?;
        Ok(Output::Update)
    }
}

/// The weights of a [`LayerEmbeddingSpec`] on a device.
pub(super) struct LayerEmbedding<D: Device> {
    table: Table,
    table_scale: f32,
    projection: Linear<D>,
    projection_norm: RmsNorm<D>,
    gate: Linear<D>,
    output: Linear<D>,
}

impl<D: Device> LayerEmbedding<D> {
    pub fn load(loader: &mut WeightLoader<D>, spec: &LayerEmbeddingSpec) -> Result<Self> {
        Ok(Self {
            table: loader.model.open_table(&spec.table),
            table_scale: spec.table_scale,
            projection: loader.linear(&spec.projection)?,
            projection_norm: loader.norm(&spec.projection_norm)?,
            gate: loader.linear(&spec.gate)?,
            output: loader.linear(&spec.output)?,
        })
    }
}

impl<D: Device> Body<D> for LayerEmbedding<D> {
    fn run(
        &self,
        work: &mut Workspace<D>,
        context: &mut BatchContext<D>,
        input: BodyInput<D>,
    ) -> Result<Output> {
        let Workspace { device, products, buffers: [own, projected, sum, gates, ..], .. } = work;
        let tokens: Vec<_> = context.carried.tokens.iter().map(|it| it.own() as usize).collect();
        let found = self.table.read(&tokens)?;
        device.upload_rows(&found, found.len() / context.rows(), own)?;
        products.linear(&self.projection, &context.carried.embedding, projected)?;
        self.projection_norm.apply(device, projected, sum)?;
        device.add(sum, own, self.table_scale)?;
        products.linear(&self.gate, input.rows, gates)?;
        device.modulate(sum, gates, Squash::Gelu)?;
        products.linear(&self.output, sum, input.update)?;
        Ok(Output::Update)
    }
}
