//! The halves of layers that look at earlier positions: attention, and the gated delta rule.

use anyhow::Result;
use trackyard_kernels::{Device, Squash};

use super::weights::{Attention, Delta, Latent, Linear};

/// The buffers of the products.
pub(super) struct Work<D: Device> {
    pub operand: D::Operand,
    /// Queries, keys and values; or a latent; or the logits of the gate or the vocabulary.
    pub projected: D::Rows,
    pub gates: D::Rows,
    /// All query heads' results.
    attended: D::Rows,
    /// Each head in a latent's space, the part of its query that turns, and the two joined.
    absorbed: D::Rows,
    turning: D::Rows,
    queries: D::Rows,
    pub scratch: D::Scratch,
}

pub(super) fn multiply<D: Device>(
    device: &D,
    linear: &Linear<D>,
    input: &D::Rows,
    operand: &mut D::Operand,
    out: &mut D::Rows,
) -> Result<()> {
    device.encode(input, linear.1, operand)?;
    Ok(device.product(&linear.0, operand, out)?)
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
    pub fn new() -> Self {
        let (operand, projected, gates, attended, absorbed, turning, queries, scratch) =
            Default::default();
        Self { operand, projected, gates, attended, absorbed, turning, queries, scratch }
    }

    /// Fills `queries`, with the other buffers but `projected` as scratch.
    fn latent_queries(
        &mut self,
        device: &D,
        (weights, heads, rank): (&Latent<D>, usize, usize),
        input: &D::Rows,
    ) -> Result<()> {
        let mut input = input;
        let Self { operand, attended: plain, absorbed, turning, queries, .. } = self;
        if let Some((matrix, (weight, norm))) = &weights.query_bottleneck {
            multiply(device, matrix, input, operand, plain)?;
            device.rms_norm(plain, weight, *norm, queries)?;
            input = queries;
        }
        multiply(device, &weights.plain_queries, input, operand, plain)?;
        multiply(device, &weights.turning_queries, input, operand, turning)?;
        device.product_by_head((&weights.absorb, rank), plain, operand, absorbed)?;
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
        multiply(device, &weights.qkv, input, &mut self.operand, &mut self.projected)?;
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

        let Self { operand, projected, gates, attended, absorbed, queries, .. } = self;
        let (batch, sinks) = (&mut batches[weights.slot.table], weights.sinks.as_ref());
        if weights.appends {
            device.append(cache, projected, batch)?;
        }
        if let Some(latent) = &weights.latent {
            device.attend(cache, queries, weights.window, sinks, batch, absorbed)?;
            device.product_by_head(
                (&latent.expand, latent.value_width),
                absorbed,
                operand,
                attended,
            )?;
        } else {
            device.attend(cache, projected, weights.window, sinks, batch, attended)?;
        }
        if let Some(gate) = &weights.gate {
            multiply(device, gate, input, operand, gates)?;
            device.modulate(attended, gates, Squash::Sigmoid)?;
        }
        multiply(device, &weights.output, attended, operand, out)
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
        let (Self { operand, projected, gates, attended, .. }, (weight, norm)) =
            (self, &weights.norm);
        multiply(device, &weights.input, input, operand, projected)?;
        multiply(device, &weights.gate, input, operand, gates)?;
        device.recur(cache, projected, &weights.weights, batch, attended)?;
        device.norm_heads(attended, 0..weights.output_width, weight, norm.epsilon)?;
        device.modulate(attended, gates, Squash::Silu)?;
        multiply(device, &weights.output, attended, operand, out)
    }
}
