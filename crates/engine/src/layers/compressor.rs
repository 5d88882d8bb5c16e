//! Makes and caches a row for each group of positions: a summary, or an indexer's key.

use anyhow::Result;
use trackyard_kernels::{AttentionShape, Device, Filter, Rope};
use trackyard_model::CompressorSpec;

use super::micro_batch::BatchContext;
use super::products::Products;
use super::residual::Normalization;
use super::weights::{Linear, RmsNorm, WeightLoader};
use crate::cache::{CacheSlot, CacheSlots, CacheStore};

/// A filter, with the cache of the last rows that it reads.
pub(super) struct CachedFilter<D: Device> {
    pub filter: Filter<D::Vector>,
    pub slot: CacheSlot,
}

impl<D: Device> CachedFilter<D> {
    pub fn run(
        &self,
        device: &D,
        caches: &mut CacheStore<D>,
        context: &BatchContext<D>,
        input: &D::Rows,
        out: &mut D::Rows,
    ) -> Result<()> {
        device.append(caches.get(self.slot)?, input, &context.groups[self.slot.group].batch)?;
        Ok(device.filter(&context.paged(caches, self.slot)?, &self.filter, out)?)
    }
}

/// The weights of a [`CompressorSpec`] on a device.
pub(super) struct Compressor<D: Device> {
    input: Linear<D>,
    layer_norm: Option<Normalization<D>>,
    logits: Option<Linear<D>>,
    filter: Option<CachedFilter<D>>,
    norm: Option<RmsNorm<D>>,
    rope: Option<Rope>,
    width: usize,
    /// The cache of the results.
    pub slot: CacheSlot,
}

impl<D: Device> Compressor<D> {
    pub fn load(
        loader: &mut WeightLoader<D>,
        spec: &CompressorSpec,
        slots: &mut CacheSlots,
    ) -> Result<Self> {
        let slot = slots.take()?;
        let layer_norm = spec.layer_norm.as_ref().map(|norm| {
            let [weight, bias] = norm.weight_and_bias.each_ref().map(|it| loader.vector(it));
            anyhow::Ok(Normalization::Layer {
                weight_and_bias: [weight?, bias?],
                epsilon: norm.epsilon,
            })
        });
        let filter = spec.filter.as_ref().map(|filter| {
            anyhow::Ok(CachedFilter { filter: loader.filter(filter)?, slot: slots.take()? })
        });
        Ok(Self {
            input: loader.linear(&spec.input)?,
            layer_norm: layer_norm.transpose()?,
            logits: loader.optional_linear(&spec.logits)?,
            filter: filter.transpose()?,
            norm: loader.optional_norm(&spec.norm)?,
            rope: spec.rope.map(|rope| Rope { lag: spec.layout().ratio - 1, ..rope }),
            width: spec.width,
            slot,
        })
    }

    /// Caches the result of each group that ends among the rows.
    pub fn run(
        &self,
        device: &D,
        products: &mut Products<D>,
        caches: &mut CacheStore<D>,
        context: &mut BatchContext<D>,
        input: &D::Rows,
        scratch: &mut [D::Rows; 3],
    ) -> Result<()> {
        let [mut rows, mut next, logits] = scratch.each_mut();
        products.linear(&self.input, input, rows)?;
        if let Some(norm) = &self.layer_norm {
            norm.apply(device, rows, next)?;
            (rows, next) = (next, rows);
        }
        if let Some(matrix) = &self.logits {
            products.linear(matrix, input, logits)?;
            device.join_heads([rows, logits], 1, next)?;
            (rows, next) = (next, rows);
        }
        if let Some(filter) = &self.filter {
            filter.run(device, caches, context, rows, next)?;
            rows = next;
        }
        if let Some(norm) = &self.norm {
            norm.apply_to_heads(device, rows, 0..self.width)?;
        }
        context.rotate(device, rows, &AttentionShape::new(1, 0, self.width, 1.0), self.rope)?;
        Ok(device.append(caches.get(self.slot)?, rows, &context.groups[self.slot.group].batch)?)
    }
}
