//! The two ends of the forward pass: from tokens to rows, and from rows to logits.

use std::sync::Arc;

use anyhow::Result;
use trackyard_kernels::{Connections, Device, Input, Mixing, Squash};

use crate::layers::{Driver, History, Linear, Merge, MicroBatch, RmsNorm, WeightLoader, Workspace};

/// Logits are made for so many rows at a time. A whole chunk's would outweigh the track's weights.
pub(super) const LOGIT_ROWS: usize = 48;

/// What enters the model for some rows.
#[derive(Clone, Copy, Default)]
pub(crate) struct Inputs<'a> {
    pub embedded: &'a [Input<'a>],
    pub tokens: &'a [History],
    /// The rows' first states, if they are not their embeddings. Only a prediction layer has them.
    pub states: &'a [f32],
}

impl Inputs<'_> {
    /// Splits off the first rows.
    pub fn take(&mut self, rows: usize) -> Option<Self> {
        let state_width = self.states.len() / self.tokens.len().max(1);
        Some(Self {
            states: self.states.split_off(..rows * state_width)?,
            embedded: self.embedded.split_off(..rows)?,
            tokens: self.tokens.split_off(..rows)?,
        })
    }
}

pub(super) struct Vocabulary<D: Device> {
    embedding: Arc<Linear<D>>,
    embedding_scale: f32,
    width: usize,
    streams: usize,
    /// Whether the embedding is apart from the state, since that is wider or a layer reads it.
    keeps_embedding: bool,
    merge: Option<Merge<D>>,
    final_norm: Option<RmsNorm<D>>,
    /// A model with tied weights has no output matrix, and uses the embedding.
    output: Option<Arc<Linear<D>>>,
    logit_cap: Option<f32>,
}

impl<D: Device> Vocabulary<D> {
    /// Loads the weights, except for the two matrices if another vocabulary has them `shared`.
    pub fn load(loader: &mut WeightLoader<D>, shared: Option<&Self>) -> Result<Self> {
        let spec = &loader.model.spec;
        Ok(Self {
            embedding: match shared {
                Some(shared) => shared.embedding.clone(),
                None => loader.linear(&spec.embedding)?.into(),
            },
            embedding_scale: spec.embedding_scale,
            width: spec.width,
            streams: spec.streams,
            keeps_embedding: spec.streams > 1 || spec.keeps_embedding(),
            merge: spec.merge.as_ref().map(|merge| Merge::load(loader, merge)).transpose()?,
            final_norm: loader.optional_norm(&spec.final_norm)?,
            output: match shared {
                Some(shared) => shared.output.clone(),
                None => loader.optional_linear(&spec.output)?.map(Arc::new),
            },
            logit_cap: spec.logit_cap,
        })
    }

    /// Starts a micro-batch's residual streams.
    pub fn embed(&self, device: &D, inputs: Inputs, batch: &mut MicroBatch<D>) -> Result<()> {
        let (table, carried) = (&self.embedding.whole()?.weights, &mut batch.context.carried);
        inputs.tokens.clone_into(&mut carried.tokens);
        let out = if self.keeps_embedding { &mut carried.embedding } else { &mut batch.state };
        device.embed(table, inputs.embedded, self.embedding_scale, out)?;
        if !inputs.states.is_empty() {
            device.upload_rows(inputs.states, self.streams * self.width, &mut batch.state)?;
        } else if self.keeps_embedding {
            device.zeros(inputs.tokens.len(), self.streams * self.width, &mut batch.state)?;
            device.add_mixed(
                &carried.embedding,
                Mixing::Even(1.0),
                self.width,
                &mut batch.state,
            )?;
        }
        Ok(())
    }

    /// Copies these rows of `state` to the host, as a prediction layer reads them: after the final
    /// norm, unless they have several streams.
    pub fn last_states(
        &self,
        driver: &mut Driver<D>,
        state: &D::Rows,
        wanted: &[usize],
    ) -> Result<Vec<f32>> {
        let Driver { work: Workspace { device, .. }, normed, update } = driver;
        device.select(state, wanted, update)?;
        Ok(device.download_rows(match self.final_norm.as_ref().filter(|_| self.streams == 1) {
            Some(norm) => norm.apply(device, update, normed).map(|()| &*normed)?,
            None => update,
        })?)
    }

    /// Returns the logits of these rows of `state`, and the scratch that sampling needs.
    pub fn logits<'a>(
        &self,
        driver: &'a mut Driver<D>,
        state: &D::Rows,
        connections: &mut Connections<D::Rows>,
        wanted: &[usize],
    ) -> Result<(&'a D::Rows, &'a mut D::Scratch)> {
        let Driver { work, normed, update } = driver;
        let (mut rows, mut next) = (update, normed);
        work.device.select(state, wanted, rows)?;
        if let Some(merge) = &self.merge {
            merge.run(work, wanted.len(), rows, connections, next)?;
            (rows, next) = (next, rows);
        }
        if let Some(norm) = &self.final_norm {
            norm.apply(&work.device, rows, next)?;
            rows = next;
        }
        let logits = &mut work.buffers[0];
        work.products.linear(self.output.as_ref().unwrap_or(&self.embedding), rows, logits)?;
        if let Some(cap) = self.logit_cap {
            work.device.squash(logits, 1.0 / cap, Squash::Tanh, cap)?;
        }
        Ok((logits, &mut work.products.scratch))
    }
}
