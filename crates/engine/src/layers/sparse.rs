//! What sparse attention has beside its keys and values: summaries of groups, and an indexer.

use anyhow::Result;
use trackyard_kernels::{AttentionShape, Device, Rope};
use trackyard_model::{IndexerSpec, SparseSpec};

use super::compressor::Compressor;
use super::micro_batch::BatchContext;
use super::products::Products;
use super::weights::{Linear, RmsNorm, WeightLoader};
use crate::cache::{CacheSlot, CacheSlots, CacheStore};

struct Indexer<D: Device> {
    keys: Compressor<D>,
    queries: Linear<D>,
    shape: AttentionShape,
    query_norm: Option<RmsNorm<D>>,
    rope: Option<Rope>,
    head_weights: Option<Linear<D>>,
}

/// The weights of a [`SparseSpec`] on a device.
pub(super) struct Selection<D: Device> {
    pub ratio: usize,
    summaries: Option<Compressor<D>>,
    picks: Option<usize>,
    indexer: Option<Indexer<D>>,
}

/// The rows that an attention layer computes from.
pub(super) struct Inputs<'a, D: Device> {
    pub keys: &'a D::Rows,
    /// The same rows, or their bottleneck.
    pub queries: &'a D::Rows,
}

impl<D: Device> Indexer<D> {
    fn load(
        loader: &mut WeightLoader<D>,
        spec: &IndexerSpec,
        slots: &mut CacheSlots,
    ) -> Result<Self> {
        let outputs: usize = spec.queries.parts.iter().map(|part| part.outputs()).sum();
        Ok(Self {
            keys: Compressor::load(loader, &spec.keys, slots)?,
            queries: loader.linear(&spec.queries)?,
            shape: AttentionShape::new(outputs / spec.keys.width, 0, spec.keys.width, 1.0),
            query_norm: loader.optional_norm(&spec.query_norm)?,
            rope: spec.keys.rope,
            head_weights: loader.optional_linear(&spec.head_weights)?,
        })
    }
}

impl<D: Device> Selection<D> {
    pub fn load(
        loader: &mut WeightLoader<D>,
        spec: &SparseSpec,
        slots: &mut CacheSlots,
    ) -> Result<Self> {
        let summaries = spec.summaries.as_ref().map(|it| Compressor::load(loader, it, slots));
        let indexer = spec.indexer.as_ref().map(|it| Indexer::load(loader, it, slots));
        let &SparseSpec { ratio, picks, .. } = spec;
        Ok(Self { ratio, summaries: summaries.transpose()?, picks, indexer: indexer.transpose()? })
    }

    pub fn summaries(&self) -> Option<CacheSlot> {
        self.summaries.as_ref().map(|summaries| summaries.slot)
    }

    /// Returns the number of picks, if some row of the batch has more groups than that.
    pub fn needed_picks(&self, context: &BatchContext<D>) -> Option<usize> {
        self.picks.filter(|&picks| context.longest / self.ratio > picks)
    }

    /// Caches the summaries and index keys that the rows complete. An indexer then leaves its picks
    /// in the context.
    pub fn run(
        &self,
        device: &D,
        products: &mut Products<D>,
        caches: &mut CacheStore<D>,
        context: &mut BatchContext<D>,
        inputs: Inputs<D>,
        scratch: &mut [D::Rows; 3],
    ) -> Result<()> {
        for compressor in self.summaries.iter().chain(self.indexer.iter().map(|it| &it.keys)) {
            compressor.run(device, products, caches, context, inputs.keys, scratch)?;
        }
        let Some((indexer, count)) = self.indexer.as_ref().zip(self.needed_picks(context)) else {
            return Ok(());
        };
        let [queries, weights, scores] = scratch;
        products.linear(&indexer.queries, inputs.queries, queries)?;
        if let Some(norm) = &indexer.query_norm {
            norm.apply_to_heads(device, queries, 0..indexer.shape.query_width())?;
        }
        context.rotate(device, queries, &indexer.shape, indexer.rope)?;
        if let Some(matrix) = &indexer.head_weights {
            products.linear(matrix, inputs.keys, weights)?;
        }
        let weights = indexer.head_weights.as_ref().map(|_| &*weights);
        let mut picks = std::mem::take(&mut context.carried.picks);
        let keys = context.paged(caches, indexer.keys.slot)?;
        device.pick(&keys, queries, weights, count, scores, &mut picks)?;
        context.carried.picks = picks;
        Ok(())
    }
}
