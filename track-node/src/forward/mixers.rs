//! The halves of layers that look at earlier positions: attention, and the gated delta rule.

use std::sync::Arc;

use anyhow::Result;
use trackyard_kernels::{Device, Squash};

use super::products::Products;
use super::weights::{Attention, Delta, Latent};

/// The buffers of the products.
pub(super) struct Work<D: Device> {
    pub products: Products<D>,
    /// Queries, keys and values; or a latent; or the logits of the gate or the vocabulary.
    pub projected: D::Rows,
    pub gates: D::Rows,
    /// All query heads' results.
    attended: D::Rows,
    /// Each head in a latent's space, the part of its query that turns, and the two joined.
    absorbed: D::Rows,
    turning: D::Rows,
    queries: D::Rows,
}

fn norm_heads<D: Device>(device: &D, weights: &Attention<D>, qkv: &mut D::Rows) -> Result<()> {
    let (queries, keys) = (weights.shape.query_width(), weights.shape.kv_width());
    let norms = [(&weights.query_norm, 0..queries), (&weights.key_norm, queries..queries + keys)];
    for (norm, columns) in norms {
        if let Some((weight, norm)) = norm {
            device.norm_heads(qkv, columns, weight, norm.epsilon)?;
        }
    }
    Ok(())
}

impl<D: Device> Work<D> {
    pub fn new(device: Arc<D>) -> Self {
        let (projected, gates, attended, absorbed, turning, queries) = Default::default();
        let products = Products::new(device);
        Self { products, projected, gates, attended, absorbed, turning, queries }
    }

    /// Fills `queries`, with the other buffers but `projected` as scratch.
    fn latent_queries(
        &mut self,
        device: &D,
        (weights, heads, rank): (&Latent<D>, usize, usize),
        input: &D::Rows,
    ) -> Result<()> {
        let mut input = input;
        let Self { products, attended: plain, absorbed, turning, queries, .. } = self;
        if let Some((matrix, (weight, norm))) = &weights.query_bottleneck {
            products.multiply(matrix, input, plain)?;
            device.rms_norm(plain, weight, *norm, queries)?;
            input = queries;
        }
        products.multiply(&weights.nope_queries, input, plain)?;
        products.multiply(&weights.rope_queries, input, turning)?;
        products.by_head((&weights.absorb, rank), plain, absorbed)?;
        Ok(device.join_heads([absorbed, turning], heads, queries)?)
    }

    pub fn attend(
        &mut self,
        device: &D,
        weights: &Attention<D>,
        input: &D::Rows,
        cache: &mut D::Cache,
        batches: &mut [D::Batch],
        out: &mut D::Rows,
    ) -> Result<()> {
        let shape = &weights.shape;
        // Every table has the same positions, and a batch keeps its angles.
        let mut rotate = |rows: &mut D::Rows| {
            weights.rope.map_or(Ok(()), |rope| device.rotate(rows, shape, rope, &mut batches[0]))
        };
        self.products.multiply(&weights.qkv, input, &mut self.projected)?;
        if let Some(latent) = &weights.latent {
            let (rank, (weight, norm)) = (shape.value_width(), &latent.norm);
            device.norm_heads(&mut self.projected, 0..rank, weight, norm.epsilon)?;
            self.latent_queries(device, (latent, shape.heads, rank), input)?;
            rotate(&mut self.queries)?;
        }
        if weights.norms_last {
            rotate(&mut self.projected)?;
            norm_heads(device, weights, &mut self.projected)?;
        } else {
            norm_heads(device, weights, &mut self.projected)?;
            rotate(&mut self.projected)?;
        }

        let Self { products, projected, gates, attended, absorbed, queries, .. } = self;
        let (batch, sinks) = (&mut batches[weights.slot.table], weights.sinks.as_ref());
        if weights.appends {
            device.append(cache, projected, batch)?;
        }
        if let Some(latent) = &weights.latent {
            device.attend(cache, queries, weights.window, sinks, batch, absorbed)?;
            products.by_head((&latent.expand, latent.value_width), absorbed, attended)?;
        } else {
            device.attend(cache, projected, weights.window, sinks, batch, attended)?;
        }
        if let Some(gate) = &weights.gate {
            products.multiply(gate, input, gates)?;
            device.modulate(attended, gates, Squash::Sigmoid)?;
        }
        products.multiply(&weights.output, attended, out)
    }

    pub fn recur(
        &mut self,
        device: &D,
        weights: &Delta<D>,
        input: &D::Rows,
        cache: &mut D::Cache,
        batch: &D::Batch,
        out: &mut D::Rows,
    ) -> Result<()> {
        let (Self { products, projected, gates, attended, .. }, (weight, norm)) =
            (self, &weights.norm);
        products.multiply(&weights.input, input, projected)?;
        products.multiply(&weights.gate, input, gates)?;
        device.recur(cache, projected, &weights.weights, batch, attended)?;
        device.norm_heads(attended, 0..weights.output_width, weight, norm.epsilon)?;
        device.modulate(attended, gates, Squash::Silu)?;
        products.multiply(&weights.output, attended, out)
    }
}
