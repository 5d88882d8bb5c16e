//! The forward pass in another order: all sequences go through one part of a layer before the next
//! is loaded. So a model of any size can be measured, with the bits that it would be served with.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use trackyard_experts::Shards;
use trackyard_kernels::{Device, Input, PAGE_TOKENS, PageFormat, Pair, Segment};
use trackyard_metrics::Metrics;
use trackyard_model::{BodySpec, Model, NormSpec, PartSpec, TrackSpec};

use super::lane::{Lane, Passage};
use super::layers::Layers;
use super::weights::{Body, Counts, Loader, Part, Vocabulary};
use crate::experts::Experts;
use crate::paging::{Paging, Slot};

/// What a feed-forward layer did with one sequence. Floats are row by row.
pub struct FeedForward {
    pub inputs: Vec<f32>,
    /// For a dense layer, each row with expert 0.
    pub pairs: Vec<Pair>,
    /// Its track's state afterwards, which the pass goes on with.
    pub state: Vec<f32>,
}

/// Takes a layer's place among [`trackyard_model::ModelSpec::feed_forwards`], and all sequences.
pub type Watcher<'a> = &'a mut dyn FnMut(usize, &mut [FeedForward]) -> Result<()>;

/// Sequences that have been through all layers.
pub struct Layerwise<D: Device> {
    layers: Layers<D>,
    vocabulary: Vocabulary<D>,
    states: Vec<D::Rows>,
}

struct Pass<'a, D: Device> {
    loader: Loader<'a, D>,
    layers: Layers<D>,
    shards: Arc<Shards<D>>,
    passage: Passage<D>,
    segments: Vec<Segment>,
    /// By track and attention layer, those that a later layer reads.
    shared: BTreeMap<(usize, usize), D::Cache>,
    feed_forwards: usize,
    watcher: Option<Watcher<'a>>,
}

impl<D: Device> Pass<'_, D> {
    fn enter(&mut self, sequence: usize) -> Result<()> {
        self.passage.adapters = vec![None; self.segments[sequence].rows];
        Ok(self
            .loader
            .device
            .set_batch(&self.segments[sequence..=sequence], &mut self.passage.batches[0])?)
    }

    fn pairs(&self, part: &Part<D>) -> Result<Vec<Pair>> {
        if let Body::Dense(_) = part.body {
            let rows = 0..self.passage.adapters.len() as u32;
            return Ok(rows.map(|row| Pair { row, expert: 0, weight: 1.0 }).collect());
        }
        let nothing = Default::default();
        Ok(self.loader.device.download_call(&nothing, &self.passage.routes)?.1.into_owned().pairs)
    }

    fn run_part(&mut self, part: &Part<D>, states: &mut [D::Rows]) -> Result<Vec<FeedForward>> {
        let (device, mut seen, mut normed) = (self.loader.device, Vec::new(), Default::default());
        let is_watched =
            self.watcher.is_some() && matches!(part.body, Body::Dense(_) | Body::Experts(_));
        for (sequence, state) in states.iter_mut().enumerate() {
            self.enter(sequence)?;
            let inputs = match &part.pre_norm {
                _ if !is_watched => None,
                Some((weight, norm)) => {
                    device.rms_norm(state, weight, *norm, &mut normed)?;
                    Some(device.download_rows(&normed)?)
                }
                None => Some(device.download_rows(state)?),
            };
            let lane = &mut (&mut self.passage, &mut *state);
            self.layers.begin_part(part, lane).and_then(|()| self.layers.end_part(part, lane))?;
            if let Some(inputs) = inputs {
                seen.push(FeedForward {
                    inputs,
                    pairs: self.pairs(part)?,
                    state: device.download_rows(state)?,
                });
            }
        }
        Ok(seen)
    }

    fn load_and_run(
        &mut self,
        spec: &PartSpec,
        (track, counts): (usize, &mut Counts),
        states: &mut [D::Rows],
    ) -> Result<Vec<FeedForward>> {
        let (device, model, layer) = (self.loader.device, self.loader.model, counts.attentions);
        let mut part = self.loader.part(spec, counts)?;
        match (&spec.body, &mut part.body) {
            (BodySpec::Attention(spec), Body::Attention(weights)) => {
                let owner = spec.shares_cache.unwrap_or(layer);
                let pages = self.segments.iter().map(|segment| segment.pages.len()).sum();
                let new = || device.new_cache(PageFormat::attention(spec.shape), pages);
                self.layers.caches =
                    vec![self.shared.remove(&(track, owner)).map_or_else(new, Ok)?];
                weights.slot = Slot { table: 0, cache: 0 };
                let seen = self.run_part(&part, states);
                let is_shared =
                    model.spec.attentions(track).any(|it| it.shares_cache == Some(owner));
                self.shared.extend(
                    self.layers
                        .caches
                        .pop()
                        .filter(|_| is_shared)
                        .map(|cache| ((track, owner), cache)),
                );
                seen
            }
            (BodySpec::Delta(spec), Body::Delta(weights)) => {
                (self.layers.states, weights.cache) =
                    (vec![device.new_cache(PageFormat::recurrent(spec.shape), 1)?], 0);
                self.run_part(&part, states)
            }
            (&BodySpec::Experts(layer), _) => {
                let mut experts = 0..model.spec.experts[&layer].experts.len();
                experts.clone().try_for_each(|expert| self.shards.load(model, layer, expert))?;
                let seen = self.run_part(&part, states);
                experts.try_for_each(|expert| self.shards.unload(layer, expert))?;
                seen
            }
            _ => self.run_part(&part, states),
        }
    }

    fn normalize(&mut self, norm: &Option<NormSpec>, states: &mut [D::Rows]) -> Result<()> {
        let norm = self.loader.any_norm(norm)?;
        for (sequence, state) in states.iter_mut().enumerate() {
            self.enter(sequence)?;
            self.layers.normalize(&mut (&mut self.passage, state), &norm)?;
        }
        Ok(())
    }

    fn run_track(
        &mut self,
        spec: &TrackSpec,
        (track, counts): (usize, &mut Counts),
        states: &mut [D::Rows],
    ) -> Result<()> {
        self.normalize(&spec.entry_norm, states)?;
        for part in &spec.parts {
            let mut seen = self.load_and_run(part, (track, counts), states)?;
            let Some(watcher) = self.watcher.as_mut().filter(|_| !seen.is_empty()) else {
                continue;
            };
            watcher(self.feed_forwards, &mut seen)?;
            self.feed_forwards += 1;
            for (seen, state) in seen.iter().zip(&mut *states) {
                self.loader.device.upload_rows(&seen.state, self.loader.model.spec.width, state)?;
            }
        }
        self.normalize(&spec.exit_norm, states)
    }

    /// For each sequence, its rows after `fill` has had them as zeros.
    fn new_states(
        &self,
        mut fill: impl FnMut(usize, &mut D::Rows) -> trackyard_kernels::Result<()>,
    ) -> Result<Vec<D::Rows>> {
        let state = |(sequence, segment): (usize, &Segment)| {
            let mut state = Default::default();
            self.loader.device.zeros(segment.rows, self.loader.model.spec.width, &mut state)?;
            Ok(fill(sequence, &mut state).map(|()| state)?)
        };
        self.segments.iter().enumerate().map(state).collect()
    }

    fn run(&mut self, mut states: Vec<D::Rows>) -> Result<Vec<D::Rows>> {
        let (device, spec) = (self.loader.device, &self.loader.model.spec);
        let mut counts: Vec<_> = (0..spec.tracks()).map(|_| Counts::default()).collect();
        for block in &spec.blocks {
            if let [only] = &block.tracks[..] {
                self.run_track(only, (0, &mut counts[0]), &mut states)?;
                continue;
            }
            let mut sums = self.new_states(|_, _| Ok(()))?;
            for (share, track) in block.tracks.iter().zip(counts.iter_mut().enumerate()) {
                let mut own = self.new_states(|at, state| device.add(state, &states[at], 1.0))?;
                self.run_track(share, track, &mut own)?;
                sums.iter_mut()
                    .zip(&own)
                    .try_for_each(|(sum, own)| device.add(sum, own, block.scale))?;
            }
            states = sums;
        }
        Ok(states)
    }
}

fn segments(sequences: &[Vec<u32>]) -> Vec<Segment> {
    let mut pages = 0..;
    let segment = |tokens: &Vec<u32>| {
        let own = pages.by_ref().take(tokens.len().div_ceil(PAGE_TOKENS));
        Segment::new(0, tokens.len(), own.collect())
    };
    sequences.iter().map(segment).collect()
}

impl<D: Device> Layerwise<D> {
    pub fn run(
        device: &Arc<D>,
        model: &Arc<Model>,
        sequences: &[Vec<u32>],
        watcher: Option<Watcher>,
    ) -> Result<Self> {
        let (spec, paging) = (&model.spec, Paging::of(&model.spec)?);
        let shards = Shards::new(device.clone(), spec, &Metrics::new(&Default::default(), ""))?;
        let experts = Experts::Local(shards.clone());
        let mut pass = Pass {
            loader: Loader {
                device: &**device,
                model,
                paging: &paging,
                targets: Default::default(),
            },
            layers: Layers::new(device.clone(), model.clone(), experts, Vec::new(), Vec::new()),
            shards,
            passage: Lane::new(0, 1, 0).passage,
            segments: segments(sequences),
            shared: BTreeMap::new(),
            feed_forwards: 0,
            watcher: watcher.map(|watcher| watcher as _),
        };
        let vocabulary = pass.loader.vocabulary()?;
        let states = pass.new_states(|sequence, state| {
            let inputs: Vec<_> = sequences[sequence].iter().copied().map(Input::Token).collect();
            device.embed(&vocabulary.embedding.packed, &inputs, spec.embedding_scale, state)
        })?;
        Ok(Self { states: pass.run(states)?, layers: pass.layers, vocabulary })
    }

    /// The log-probabilities of every token, after each of these positions.
    pub fn logprobs(&mut self, sequence: usize, positions: Range<usize>) -> Result<Vec<Vec<f32>>> {
        let (device, model) = (self.layers.device.clone(), self.layers.model.clone());
        let (Vocabulary { embedding, final_norm, output }, mut rows) =
            (&self.vocabulary, Vec::new());
        let state = self.states.get(sequence).context("there is no such sequence")?;
        for positions in positions.collect::<Vec<_>>().chunks(super::LOGIT_ROWS) {
            let output = output.as_ref().unwrap_or(embedding);
            let logits = device
                .download_rows(self.layers.logits(state, positions, final_norm, output)?.0)?;
            rows.extend(
                logits
                    .chunks(model.spec.vocab_size)
                    .map(|row| log_softmax(row, model.spec.logit_scale)),
            );
        }
        Ok(rows)
    }
}

fn log_softmax(logits: &[f32], scale: f32) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let shifted = logits.iter().map(|logit| (logit - largest) * scale);
    let total = shifted.clone().map(|logit| f64::from(logit.exp())).sum::<f64>().ln() as f32;
    shifted.map(|logit| logit - total).collect()
}
