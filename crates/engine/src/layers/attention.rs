//! Attention over a paged KV cache: grouped-query, windowed, or on a latent.

use anyhow::Result;
use trackyard_kernels::{AttentionShape, Device, Rope, Squash};
use trackyard_model::{AttentionSpec, LatentSpec, Retention};

use super::micro_batch::BatchContext;
use super::part::{Body, Output};
use super::products::Products;
use super::residual::BodyInput;
use super::weights::{Linear, RmsNorm, WeightLoader};
use super::workspace::Workspace;
use crate::cache::CacheSlot;

/// The weights of an [`AttentionSpec`] on a device.
pub(super) struct Attention<D: Device> {
    shape: AttentionShape,
    rope: Option<Rope>,
    query_norm: Option<RmsNorm<D>>,
    key_norm: Option<RmsNorm<D>>,
    norms_after_rope: bool,
    qkv: Linear<D>,
    latent: Option<Latent<D>>,
    sinks: Option<D::Vector>,
    gate: Option<Linear<D>>,
    output: Linear<D>,
    slot: CacheSlot,
    /// A layer that reads another layer's cache appends nothing.
    appends: bool,
}

/// The weights of a [`LatentSpec`] on a device.
struct Latent<D: Device> {
    norm: RmsNorm<D>,
    query_bottleneck: Option<(Linear<D>, RmsNorm<D>)>,
    nope_queries: Linear<D>,
    rope_queries: Linear<D>,
    absorb: Linear<D>,
    expand: Linear<D>,
    value_width: usize,
}

impl<D: Device> Latent<D> {
    fn load(loader: &mut WeightLoader<D>, spec: &LatentSpec) -> Result<Self> {
        let query_bottleneck = match &spec.query_bottleneck {
            Some((matrix, norm)) => Some((loader.linear(matrix)?, loader.norm(norm)?)),
            None => None,
        };
        Ok(Self {
            norm: loader.norm(&spec.norm)?,
            query_bottleneck,
            nope_queries: loader.linear(&spec.nope_queries)?,
            rope_queries: loader.linear(&spec.rope_queries)?,
            absorb: loader.linear(&spec.absorb)?,
            expand: loader.linear(&spec.expand)?,
            value_width: spec.expand.parts[0].outputs(),
        })
    }

    /// Makes each head's query in the latent's space, followed by its part that gets RoPE.
    fn queries(
        &self,
        device: &D,
        products: &mut Products<D>,
        shape: &AttentionShape,
        input: &D::Rows,
        scratch: &mut [D::Rows; 3],
        queries: &mut D::Rows,
    ) -> Result<()> {
        let [nope, absorbed, rope] = scratch;
        let mut bottleneck = None;
        if let Some((matrix, norm)) = &self.query_bottleneck {
            products.linear(matrix, input, nope)?;
            norm.apply(device, nope, queries)?;
            bottleneck = Some(&*queries);
        }
        let input = bottleneck.unwrap_or(input);
        products.linear(&self.nope_queries, input, nope)?;
        products.linear(&self.rope_queries, input, rope)?;
        products.by_head(&self.absorb, shape.value_width(), nope, absorbed)?;
        Ok(device.join_heads([absorbed, rope], shape.heads, queries)?)
    }
}

impl<D: Device> Attention<D> {
    pub fn load(
        loader: &mut WeightLoader<D>,
        spec: &AttentionSpec,
        slot: CacheSlot,
    ) -> Result<Self> {
        Ok(Self {
            shape: spec.shape,
            rope: spec.rope,
            query_norm: loader.optional_norm(&spec.query_norm)?,
            key_norm: loader.optional_norm(&spec.key_norm)?,
            norms_after_rope: spec.norms_after_rope,
            qkv: loader.linear(&spec.qkv)?,
            latent: spec.latent.as_ref().map(|spec| Latent::load(loader, spec)).transpose()?,
            sinks: loader.optional_vector(&spec.sinks)?,
            gate: loader.optional_linear(&spec.gate)?,
            output: loader.linear(&spec.output)?,
            slot,
            appends: spec.shares_cache.is_none(),
        })
    }

    fn norm_heads(&self, device: &D, qkv: &mut D::Rows) -> Result<()> {
        let (queries, keys) = (self.shape.query_width(), self.shape.kv_width());
        let norms = [(&self.query_norm, 0..queries), (&self.key_norm, queries..queries + keys)];
        for (norm, columns) in norms {
            if let Some(norm) = norm {
                norm.apply_to_heads(device, qkv, columns)?;
            }
        }
        Ok(())
    }

    fn rotate(&self, device: &D, context: &mut BatchContext<D>, rows: &mut D::Rows) -> Result<()> {
        let Some(rope) = self.rope else { return Ok(()) };
        // A batch keeps its angles, and all groups have the same positions, so one group serves
        // all.
        Ok(device.rotate(rows, &self.shape, rope, &mut context.groups[0].batch)?)
    }
}

impl<D: Device> Body<D> for Attention<D> {
    fn run(
        &self,
        work: &mut Workspace<D>,
        context: &mut BatchContext<D>,
        input: &BodyInput<D>,
        update: &mut D::Rows,
    ) -> Result<Output> {
        let Workspace { device, caches, products, buffers, .. } = work;
        let [qkv, gates, queries, scratch @ ..] = buffers;
        let (device, shape, input) = (&**device, &self.shape, input.rows);
        products.linear(&self.qkv, input, qkv)?;
        if let Some(latent) = &self.latent {
            latent.norm.apply_to_heads(device, qkv, 0..shape.value_width())?;
            latent.queries(device, products, shape, input, scratch, queries)?;
            self.rotate(device, context, queries)?;
        }
        if self.norms_after_rope {
            self.rotate(device, context, qkv)?;
            self.norm_heads(device, qkv)?;
        } else {
            self.norm_heads(device, qkv)?;
            self.rotate(device, context, qkv)?;
        }

        let (cache, batch) = (caches.get(self.slot)?, &mut context.groups[self.slot.group].batch);
        if self.appends {
            device.append(cache, qkv, batch)?;
        }
        let window = match self.slot.retention {
            Retention::Window(size) => Some(size),
            _ => None,
        };
        let ([attended, in_latent, _], sinks) = (scratch, self.sinks.as_ref());
        if let Some(latent) = &self.latent {
            device.attend(cache, queries, window, sinks, batch, in_latent)?;
            products.by_head(&latent.expand, latent.value_width, in_latent, attended)?;
        } else {
            device.attend(cache, qkv, window, sinks, batch, attended)?;
        }
        if let Some(gate) = &self.gate {
            products.linear(gate, input, gates)?;
            device.modulate(attended, gates, Squash::Sigmoid)?;
        }
        products.linear(&self.output, attended, update)?;
        Ok(Output::Update)
    }
}
