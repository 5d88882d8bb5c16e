//! The two ends of the forward pass: from tokens to rows, and from rows to logits.

use anyhow::Result;
use trackyard_kernels::{Device, Input};

use crate::layers::{Driver, Linear, RmsNorm, WeightLoader};

/// Logits are made for so many rows at a time. A whole chunk's would outweigh the track's weights.
pub(super) const LOGIT_ROWS: usize = 48;

pub(super) struct Vocabulary<D: Device> {
    embedding: Linear<D>,
    embedding_scale: f32,
    final_norm: RmsNorm<D>,
    /// A model with tied weights has no output matrix, and uses the embedding.
    output: Option<Linear<D>>,
}

impl<D: Device> Vocabulary<D> {
    pub fn load(loader: &mut WeightLoader<D>) -> Result<Self> {
        let spec = &loader.model.spec;
        Ok(Self {
            embedding: loader.linear(&spec.embedding)?,
            embedding_scale: spec.embedding_scale,
            final_norm: loader.norm(&spec.final_norm)?,
            output: loader.optional_linear(&spec.output)?,
        })
    }

    pub fn embed(&self, device: &D, inputs: &[Input], out: &mut D::Rows) -> Result<()> {
        Ok(device.embed(&self.embedding.whole()?.weights, inputs, self.embedding_scale, out)?)
    }

    /// Returns the logits of these rows of `state`, and the scratch that sampling needs.
    pub fn logits<'a>(
        &self,
        driver: &'a mut Driver<D>,
        state: &D::Rows,
        rows: &[usize],
    ) -> Result<(&'a D::Rows, &'a mut D::Scratch)> {
        let Driver { work, normed, update: selected } = driver;
        let logits = &mut work.buffers[0];
        work.device.select(state, rows, selected)?;
        self.final_norm.apply(&work.device, selected, normed)?;
        work.products.linear(self.output.as_ref().unwrap_or(&self.embedding), normed, logits)?;
        Ok((logits, &mut work.products.scratch))
    }
}
