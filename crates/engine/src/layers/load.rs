//! Builds the parts that a model's spec describes. This is the one list of the kinds of body.

use std::collections::BTreeMap;

use anyhow::Result;
use trackyard_kernels::Device;
use trackyard_model::{BodySpec, NormSpec, PartSpec, TrackSpec};

use super::attention::Attention;
use super::delta::Delta;
use super::feed_forward::{Dense, Moe};
use super::join::Join;
use super::lookups::{LayerEmbedding, Ngram};
use super::part::{Body, NoBody, Part};
use super::residual::{Normalization, Residual, SingleStream};
use super::streams::{Merge, SeveralStreams};
use super::weights::WeightLoader;
use crate::cache::{CacheLayout, CacheSlots};

pub(crate) struct PartLoader<'a, D> {
    pub weights: WeightLoader<'a, D>,
    layout: &'a CacheLayout,
    /// How many of each track's cache slots the parts so far have taken.
    taken_slots: BTreeMap<usize, usize>,
}

enum Source<'a> {
    Norm(&'a NormSpec),
    Part(&'a PartSpec),
}

impl<'a, D: Device> PartLoader<'a, D> {
    pub fn new(weights: WeightLoader<'a, D>, layout: &'a CacheLayout) -> Self {
        Self { weights, layout, taken_slots: BTreeMap::new() }
    }

    /// Loads a track's share of one block, a part at a time. Blocks must be loaded in order.
    pub fn parts(
        &mut self,
        spec: &TrackSpec,
        track: usize,
    ) -> impl Iterator<Item = Result<Part<D>>> {
        let entry = spec.entry_norm.iter().map(Source::Norm);
        let exit = spec.exit_norm.iter().map(Source::Norm);
        entry.chain(spec.parts.iter().map(Source::Part)).chain(exit).map(move |it| match it {
            Source::Norm(spec) => self.norm_part(spec),
            Source::Part(spec) => self.part(spec, track),
        })
    }

    fn norm_part(&self, spec: &NormSpec) -> Result<Part<D>> {
        let post_norm = Some(Normalization::Rms(self.weights.norm(spec)?));
        let residual =
            SingleStream { post_norm, ..SingleStream::plain(self.weights.model.spec.width) };
        Ok(Part { residual: Box::new(residual), body: Box::new(NoBody), caches: Vec::new() })
    }

    fn part(&mut self, spec: &PartSpec, track: usize) -> Result<Part<D>> {
        let taken = self.taken_slots.entry(track).or_default();
        let caches = self.layout.slots(track)[*taken..][..spec.body.caches().len()].to_vec();
        *taken += caches.len();

        let (residual, loader) = (self.residual(spec)?, &mut self.weights);
        let slots = &mut CacheSlots::new(&caches);
        let body: Box<dyn Body<D>> = match &spec.body {
            BodySpec::Attention(spec) => Box::new(Attention::load(loader, spec, slots)?),
            BodySpec::Delta(spec) => Box::new(Delta::load(loader, spec, slots.take()?)?),
            BodySpec::Ngram(spec) => Box::new(Ngram::load(loader, spec, slots.take()?)?),
            BodySpec::LayerEmbedding(spec) => Box::new(LayerEmbedding::load(loader, spec)?),
            BodySpec::Join(spec) => Box::new(Join::load(loader, spec)?),
            BodySpec::Dense(spec) => Box::new(Dense::<D>(loader.mlp(spec)?)),
            BodySpec::Experts(layer) => Box::new(Moe::load(loader, *layer)?),
        };
        Ok(Part { residual, body, caches })
    }

    fn residual(&mut self, spec: &PartSpec) -> Result<Box<dyn Residual<D>>> {
        let (model, loader) = (self.weights.model, &mut self.weights);
        if let Some(streams) = &spec.streams {
            let pre_norm = loader.optional_norm(&spec.pre_norm)?;
            return Ok(Box::new(SeveralStreams { merge: Merge::load(loader, streams)?, pre_norm }));
        }
        let experts = match &spec.body {
            BodySpec::Experts(layer) => Some(&model.spec.experts[layer]),
            _ => None,
        };
        let norm = |spec| anyhow::Ok(loader.optional_norm(spec)?.map(Normalization::Rms));
        let state_scale = spec.state_scale.as_ref().map(|scale| model.load_floats(scale));
        Ok(Box::new(SingleStream {
            width: model.spec.state_width(),
            scale: model.spec.residual_scale,
            pre_norm: norm(&spec.pre_norm)?,
            update_norm: norm(&spec.update_norm)?,
            post_norm: norm(&spec.post_norm)?,
            keeps_state: spec.keeps_state,
            sums_norm: experts.map_or(Ok(None), |it| loader.optional_norm(&it.sums_norm))?,
            has_shared_expert: experts.is_some_and(|experts| experts.shared.is_some()),
            state_scale: state_scale.transpose()?.map(|scale| scale[0]),
        }))
    }
}
