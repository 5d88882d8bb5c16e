//! Attention over a paged KV cache: grouped-query or on a latent, and full, windowed or sparse.

use anyhow::Result;
use trackyard_kernels::{AttentionShape, Device, Rope, Sparse, Squash};
use trackyard_model::{AttentionSpec, Retention};

use super::latent::Latent;
use super::micro_batch::BatchContext;
use super::part::{Body, Output};
use super::residual::BodyInput;
use super::sparse::{Inputs, Selection};
use super::weights::{Linear, RmsNorm, WeightLoader};
use super::workspace::Workspace;
use crate::cache::{CacheSlot, CacheSlots, CacheStore};

/// The weights of an [`AttentionSpec`] on a device.
pub(super) struct Attention<D: Device> {
    shape: AttentionShape,
    rope: Option<Rope>,
    /// The norms of the queries, the keys and the values.
    norms: [Option<RmsNorm<D>>; 3],
    norms_after_rope: bool,
    qkv: Linear<D>,
    latent: Option<Latent<D>>,
    selection: Option<Selection<D>>,
    sinks: Option<D::Vector>,
    gate: Option<Linear<D>>,
    output: Linear<D>,
    slot: CacheSlot,
    /// A layer that reads another layer's cache appends nothing.
    appends: bool,
}

impl<D: Device> Attention<D> {
    pub fn load(
        loader: &mut WeightLoader<D>,
        spec: &AttentionSpec,
        slots: &mut CacheSlots,
    ) -> Result<Self> {
        let [query, key, value] =
            [&spec.query_norm, &spec.key_norm, &spec.value_norm].map(|it| loader.optional_norm(it));
        Ok(Self {
            shape: spec.shape,
            rope: spec.rope,
            norms: [query?, key?, value?],
            norms_after_rope: spec.norms_after_rope,
            slot: slots.take()?,
            qkv: loader.linear(&spec.qkv)?,
            latent: spec.latent.as_ref().map(|spec| Latent::load(loader, spec)).transpose()?,
            selection: spec
                .sparse
                .as_ref()
                .map(|it| Selection::load(loader, it, slots))
                .transpose()?,
            sinks: loader.optional_vector(&spec.sinks)?,
            gate: loader.optional_linear(&spec.gate)?,
            output: loader.linear(&spec.output)?,
            appends: spec.shares_cache.is_none(),
        })
    }

    /// Applies the norms and RoPE to rows that start with the queries.
    fn prepare(&self, device: &D, context: &mut BatchContext<D>, qkv: &mut D::Rows) -> Result<()> {
        if self.norms_after_rope {
            context.rotate(device, qkv, &self.shape, self.rope)?;
        }
        let (queries, each) = (self.shape.query_width(), self.shape.kv_width());
        let ends = [0, queries, queries + each, queries + 2 * each];
        for (norm, ends) in self.norms.iter().zip(ends.windows(2)) {
            norm.iter().try_for_each(|norm| norm.apply_to_heads(device, qkv, ends[0]..ends[1]))?;
        }
        context.rotate(device, qkv, &self.shape, self.rope.filter(|_| !self.norms_after_rope))
    }

    fn attend(
        &self,
        device: &D,
        caches: &CacheStore<D>,
        context: &mut BatchContext<D>,
        queries: &D::Rows,
        scratch: &mut D::Scratch,
        out: &mut D::Rows,
    ) -> Result<()> {
        let window = match self.slot.retention {
            Retention::Window(size) => Some(size),
            _ => None,
        };
        let sinks = self.sinks.as_ref();
        let Some(selection) = &self.selection else {
            let (cache, batch) =
                (caches.read(self.slot)?, &mut context.groups[self.slot.group].batch);
            return Ok(device.attend(cache, queries, window, sinks, batch, out)?);
        };
        let sparse = Sparse {
            own: context.paged(caches, self.slot)?,
            window,
            ratio: selection.ratio,
            summaries: selection.summaries().map(|slot| context.paged(caches, slot)).transpose()?,
            picks: selection.needed_picks(context).map(|_| &context.carried.picks),
            sinks,
        };
        Ok(device.attend_sparse(&sparse, queries, scratch, out)?)
    }
}

impl<D: Device> Body<D> for Attention<D> {
    fn run(
        &self,
        work: &mut Workspace<D>,
        context: &mut BatchContext<D>,
        input: BodyInput<D>,
    ) -> Result<Output> {
        let Workspace { device, caches, products, buffers, .. } = work;
        let [qkv, bottleneck, latent_queries, scratch @ ..] = buffers;
        let (device, shape) = (&**device, &self.shape);
        let mut inputs = Inputs { keys: input.rows, queries: input.rows };
        products.linear(&self.qkv, input.rows, qkv)?;
        let queries = if let Some(latent) = &self.latent {
            latent.norm.apply_to_heads(device, qkv, 0..shape.value_width())?;
            context.rotate(device, qkv, shape, self.rope)?;
            inputs.queries =
                latent.query_input(device, products, input.rows, &mut scratch[0], bottleneck)?;
            latent.queries(device, products, shape, inputs.queries, scratch, latent_queries)?;
            self.prepare(device, context, latent_queries).map(|()| &*latent_queries)?
        } else {
            self.prepare(device, context, qkv).map(|()| &*qkv)?
        };
        if self.appends {
            device.append(caches.get(self.slot)?, qkv, &context.groups[self.slot.group].batch)?;
        }
        if let Some(selection) = &self.selection {
            selection.run(device, products, caches, context, inputs, scratch)?;
        }

        let [mut attended, expanded, gates] = scratch.each_mut();
        self.attend(device, caches, context, queries, &mut products.scratch, attended)?;
        if let Some(latent) = &self.latent {
            // Where RoPE has rotated columns of the values too, the query's own turn is undone.
            let rope = self.rope.filter(|rope| rope.first < shape.value_width());
            context.rotate(
                device,
                attended,
                shape,
                rope.map(|it| Rope { is_inverse: true, ..it }),
            )?;
            latent.expand(products, attended, expanded)?;
            attended = expanded;
        }
        if let Some(gate) = &self.gate {
            products.linear(gate, input.rows, gates)?;
            device.modulate(attended, gates, Squash::Sigmoid)?;
        }
        products.linear(&self.output, attended, input.update)?;
        Ok(Output::Update)
    }
}
