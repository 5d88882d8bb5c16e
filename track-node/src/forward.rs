//! The one forward pass, for every family and device.

use std::sync::Arc;

use anyhow::{Result, bail};
use trackyard_kernels::{Device, Draw, Gating, Input, Scored, Segment};
use trackyard_model::{FeedForwardSpec, Model, Retention};

use crate::experts::Experts;
use crate::weights::{FeedForward, Weights};

/// The combine's step as a share of the residual's RMS, before rounding down to a power of two.
/// Most rows then fit 16 bits, and the error is far below that of 8-bit weights.
const STEP_SHARE: f32 = 1.0 / 2048.0;

/// A step's buffers. Those without a comment have a row of the residual's width for each token.
struct Buffers<D: Device> {
    batch: D::Batch,
    residual: D::Rows,
    normed: D::Rows,
    update: D::Rows,
    /// The input of the next product.
    operand: D::Operand,
    /// Queries, keys and values; or the logits of the gate or the vocabulary.
    projected: D::Rows,
    /// All query heads' results.
    attended: D::Rows,
    routes: D::Routes,
    sums: D::Sums,
    scratch: D::Scratch,
}

pub(crate) struct Forward<D: Device> {
    device: Arc<D>,
    model: Arc<Model>,
    weights: Weights<D>,
    experts: Experts<D>,
    /// For each layer, its cache and its window.
    caches: Vec<(D::Cache, Option<usize>)>,
    buffers: Buffers<D>,
}

impl<D: Device> Forward<D> {
    pub fn load(
        device: Arc<D>,
        model: Arc<Model>,
        experts: Experts<D>,
        pages: usize,
    ) -> Result<Self> {
        let mut caches = Vec::new();
        for layer in &model.spec.layers {
            let window = match layer.attention.state.retention {
                Retention::Full => None,
                Retention::Window(positions) => Some(positions),
                other => bail!("a track cannot keep {other:?} state"),
            };
            caches.push((device.new_cache(&layer.attention.shape, pages)?, window));
        }
        let weights = Weights::load(&*device, &model)?;
        let (batch, residual, normed, update, operand, projected) = Default::default();
        let (attended, routes, sums, scratch) = Default::default();
        let buffers = Buffers {
            batch,
            residual,
            normed,
            update,
            operand,
            projected,
            attended,
            routes,
            sums,
            scratch,
        };
        Ok(Self { device, model, weights, experts, caches, buffers })
    }

    /// Takes one row for each input through all layers.
    pub fn run(&mut self, inputs: &[Input], segments: &[Segment]) -> Result<()> {
        let (scale, buffers) = (self.model.spec.embedding_scale, &mut self.buffers);
        self.device.set_batch(segments, &mut buffers.batch)?;
        self.device.embed(&self.weights.embedding, inputs, scale, &mut buffers.residual)?;
        for layer in 0..self.weights.layers.len() {
            self.attention(layer)?;
            self.feed_forward(layer, segments)?;
        }
        Ok(())
    }

    /// One draw for each of these rows of the last run.
    pub fn sample(&mut self, rows: &[usize], draws: &[Draw]) -> Result<Vec<Option<Scored>>> {
        let (device, spec, b) = (&*self.device, &self.model.spec, &mut self.buffers);
        let output = self.weights.output.as_ref().unwrap_or(&self.weights.embedding);
        let format = spec.output.as_ref().unwrap_or(&spec.embedding).format;
        device.select(&b.residual, rows, &mut b.update)?;
        device.rms_norm(&b.update, &self.weights.final_norm, spec.norm_epsilon, &mut b.normed)?;
        device.encode(&b.normed, format.encoding(), &mut b.operand)?;
        device.product(output, &b.operand, &mut b.projected)?;
        Ok(device.sample(&b.projected, spec.logit_scale, draws, &mut b.scratch)?)
    }

    /// Waits for a run that nothing was sampled from.
    pub fn finish(&self) -> Result<()> {
        Ok(self.device.finish()?)
    }

    fn attention(&mut self, layer: usize) -> Result<()> {
        let (device, model, b) = (&*self.device, &self.model.spec, &mut self.buffers);
        let (spec, weights) = (&model.layers[layer].attention, &self.weights.layers[layer]);
        let (cache, window) = &mut self.caches[layer];
        device.rms_norm(&b.residual, &weights.attention_norm, model.norm_epsilon, &mut b.normed)?;
        device.encode(&b.normed, spec.qkv.format.encoding(), &mut b.operand)?;
        device.product(&weights.qkv, &b.operand, &mut b.projected)?;
        if let Some(rope) = spec.rope {
            device.rotate(&mut b.projected, &spec.shape, rope, &mut b.batch)?;
        }
        device.append(cache, &b.projected, &b.batch)?;
        device.attend(cache, &b.projected, *window, &mut b.batch, &mut b.attended)?;
        device.encode(&b.attended, spec.output.format.encoding(), &mut b.operand)?;
        device.product(&weights.attention_output, &b.operand, &mut b.update)?;
        Ok(device.add(&mut b.residual, &b.update, model.residual_scale)?)
    }

    fn feed_forward(&mut self, layer: usize, segments: &[Segment]) -> Result<()> {
        let (device, model, b) = (&*self.device, &self.model.spec, &mut self.buffers);
        let (weights, scale) = (&self.weights.layers[layer], model.residual_scale);
        device.rms_norm(
            &b.residual,
            &weights.feed_forward_norm,
            model.norm_epsilon,
            &mut b.normed,
        )?;
        match (&model.layers[layer].feed_forward, &weights.feed_forward) {
            (FeedForwardSpec::Dense(spec), FeedForward::Dense(mlp)) => {
                device.encode(&b.normed, spec.format.encoding(), &mut b.operand)?;
                device.mlp(mlp, &b.operand, &mut b.scratch, &mut b.update)?;
                device.add(&mut b.residual, &b.update, scale)?;
            }
            (FeedForwardSpec::Experts(spec), FeedForward::Gate(gate)) => {
                let gating = Gating { top_k: spec.top_k, step_share: STEP_SHARE / scale };
                device.encode(&b.normed, spec.gate.format.encoding(), &mut b.operand)?;
                device.product(gate, &b.operand, &mut b.projected)?;
                device.gate(&b.projected, &b.residual, gating, &mut b.routes)?;
                if spec.encoding != spec.gate.format.encoding() {
                    device.encode(&b.normed, spec.encoding, &mut b.operand)?;
                }
                let call = (&b.operand, &b.routes);
                self.experts.run(device, (layer, segments), call, &mut b.scratch, &mut b.sums)?;
                device.combine(&mut b.residual, &b.sums, &b.routes, scale)?;
            }
            _ => unreachable!("weights are loaded from the spec"),
        }
        Ok(())
    }
}
