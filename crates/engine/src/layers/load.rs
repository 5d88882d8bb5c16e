//! Builds the parts that a model's spec describes. This is the one list of the kinds of body.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use trackyard_kernels::Device;
use trackyard_model::{BodySpec, NormSpec, PartSpec, TrackSpec};

use super::attention::Attention;
use super::delta::Delta;
use super::feed_forward::{Dense, Moe};
use super::part::{Body, NoBody, Part};
use super::residual::{Normalization, SingleStream};
use super::weights::WeightLoader;
use crate::cache::CacheLayout;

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

        let loader = &mut self.weights;
        let norm = |spec| anyhow::Ok(loader.optional_norm(spec)?.map(Normalization::Rms));
        let residual = SingleStream {
            width: loader.model.spec.width,
            scale: loader.model.spec.residual_scale,
            pre_norm: norm(&spec.pre_norm)?,
            update_norm: norm(&spec.update_norm)?,
            post_norm: norm(&spec.post_norm)?,
            keeps_state: spec.keeps_state,
        };
        let body: Box<dyn Body<D>> = match &spec.body {
            BodySpec::Attention(spec) => Box::new(Attention::load(loader, spec, caches[0])?),
            BodySpec::Delta(spec) => Box::new(Delta::load(loader, spec, caches[0])?),
            BodySpec::Dense(spec) => Box::new(Dense::<D>(loader.mlp(spec)?)),
            BodySpec::Experts(layer) => {
                let moe = Moe::load(loader, *layer)?;
                ensure!(
                    residual.adds_directly() || !moe.has_shared_expert(),
                    "a shared expert's output cannot have a norm"
                );
                Box::new(moe)
            }
        };
        Ok(Part { residual: Box::new(residual), body, caches })
    }
}
