//! The layer parts of the image encoder.
//!
//! Its attention looks ahead too, so every row's keys must be cached before any row attends. A
//! layer is therefore three parts: the projections, attention, and the feed-forward.

use anyhow::Result;
use trackyard_kernels::{Device, Squash};
use trackyard_model::{EncoderLayerSpec, EncoderSpec, Slice};

use crate::cache::CacheSlot;
use crate::layers::{
    BatchContext, Body, BodyInput, Linear, Normalization, Output, Part, SingleStream, WeightLoader,
    Workspace,
};

/// A band's context has a batch in which rows see the whole tile, and one in which they see their
/// own window.
pub(super) const GLOBAL: usize = 0;
pub(super) const WINDOWED: usize = 1;

/// Caches the keys and values, and saves the queries for [`Attend`].
struct Project<D: Device> {
    qkv: Linear<D>,
    slot: CacheSlot,
}

impl<D: Device> Body<D> for Project<D> {
    fn run(
        &self,
        work: &mut Workspace<D>,
        context: &mut BatchContext<D>,
        input: BodyInput<D>,
    ) -> Result<Output> {
        work.products.linear(&self.qkv, input.rows, &mut context.carried.qkv)?;
        let cache = work.caches.get(self.slot)?;
        work.device.append(cache, &context.carried.qkv, &context.groups[GLOBAL].batch)?;
        Ok(Output::Nothing)
    }
}

struct Attend<D: Device> {
    output: Linear<D>,
    slot: CacheSlot,
    /// This is [`GLOBAL`] or [`WINDOWED`].
    batch: usize,
    width: usize,
}

impl<D: Device> Body<D> for Attend<D> {
    fn run(
        &self,
        work: &mut Workspace<D>,
        context: &mut BatchContext<D>,
        input: BodyInput<D>,
    ) -> Result<Output> {
        let Workspace { device, caches, products, buffers: [attended, some, all, ..], .. } = work;
        let (cache, rows) = (caches.get(self.slot)?, context.rows());
        let (qkv, group) = (&context.carried.qkv, &mut context.groups[self.batch]);
        let copies = group.rows / rows;
        if copies == 1 {
            device.attend(cache, qkv, None, None, &mut group.batch, attended)?;
        } else {
            // Registers are in every window. They attend in each, and are merged by their mean.
            let repeated: Vec<_> = (0..group.rows).map(|copy| copy % rows).collect();
            device.select(qkv, &repeated, some)?;
            device.attend(cache, some, None, None, &mut group.batch, all)?;
            device.zeros(rows, self.width, attended)?;
            for copy in 0..copies {
                device.select(all, &Vec::from_iter(copy * rows..(copy + 1) * rows), some)?;
                device.add(attended, some, 1.0 / copies as f32)?;
            }
        }
        products.linear(&self.output, attended, input.update)?;
        Ok(Output::Update)
    }
}

struct GeluMlp<D: Device> {
    up: Linear<D>,
    down: Linear<D>,
}

impl<D: Device> Body<D> for GeluMlp<D> {
    fn run(
        &self,
        work: &mut Workspace<D>,
        _: &mut BatchContext<D>,
        input: BodyInput<D>,
    ) -> Result<Output> {
        let inner = &mut work.buffers[0];
        work.products.linear(&self.up, input.rows, inner)?;
        work.device.squash(inner, 1.0, Squash::Gelu, 1.0)?;
        work.products.linear(&self.down, inner, input.update)?;
        Ok(Output::Update)
    }
}

pub(super) fn load_norm<D: Device>(
    loader: &WeightLoader<D>,
    slices: &[Slice; 2],
    epsilon: f32,
) -> Result<Normalization<D>> {
    let weight_and_bias = [loader.vector(&slices[0])?, loader.vector(&slices[1])?];
    Ok(Normalization::Layer { weight_and_bias, epsilon })
}

pub(super) fn load_layer<D: Device>(
    loader: &mut WeightLoader<D>,
    encoder: &EncoderSpec,
    spec: &EncoderLayerSpec,
    slot: CacheSlot,
) -> Result<[Part<D>; 3]> {
    let width = encoder.shape.query_width();
    let part = |pre_norm, body: Box<dyn Body<D>>, caches: &[CacheSlot]| {
        let residual = Box::new(SingleStream { pre_norm, ..SingleStream::plain(width) });
        Part { residual, body, caches: caches.into() }
    };
    let [qkv, output, up, down] = &spec.matrices;
    let project = Project::<D> { qkv: loader.linear(qkv)?, slot };
    let batch = if spec.is_global { GLOBAL } else { WINDOWED };
    let attend = Attend::<D> { output: loader.linear(output)?, slot, batch, width };
    let mlp = GeluMlp::<D> { up: loader.linear(up)?, down: loader.linear(down)? };
    let norm = |index: usize| load_norm(loader, &spec.norms[index], encoder.epsilon);
    Ok([
        part(Some(norm(0)?), Box::new(project), &[slot]),
        part(None, Box::new(attend), &[slot]),
        part(Some(norm(1)?), Box::new(mlp), &[]),
    ])
}
