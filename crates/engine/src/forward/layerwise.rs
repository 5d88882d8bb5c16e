//! The forward pass with one layer part in memory at a time.
//!
//! All sequences go through a part before the next is loaded. So a model of any size can be
//! measured, with the bits that it would be served with.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use trackyard_experts::Shards;
use trackyard_kernels::{Device, Input, KvFormat, PAGE_TOKENS, Pair};
use trackyard_metrics::Metrics;
use trackyard_model::{Model, Retention};

use super::blocks::Blocks;
use super::vocabulary::{Inputs, LOGIT_ROWS, Vocabulary};
use crate::cache::{CacheGroup, CacheLayout, CacheStore};
use crate::executor::{Divider, ThisDevice};
use crate::group::{Alone, GroupRank};
use crate::layers::{
    BatchContext, Driver, History, MicroBatch, Observer, Part, PartLoader, WeightLoader, Workspace,
};
use crate::lora::LoraStore;
use crate::metrics::EngineMetrics;
use crate::step::{Capacity, PageTable, SequenceCache, StateAt, StatePlan, StepSequence};

/// What a feed-forward layer did with one sequence. The floats are row by row.
pub struct FeedForward {
    pub inputs: Vec<f32>,
    /// The gate's choices. A dense layer pairs each row with expert 0.
    pub pairs: Vec<Pair>,
    /// The track's state after the layer. The pass goes on with what a watcher leaves here.
    pub state: Vec<f32>,
}

/// Gets a layer's index in [`trackyard_model::ModelSpec::feed_forwards`], and all its sequences.
pub type Watcher<'a> = &'a mut dyn FnMut(usize, &mut [FeedForward]) -> Result<()>;

/// Sequences that have been through all layers.
pub struct Layerwise<D: Device> {
    model: Arc<Model>,
    driver: Driver<D>,
    vocabulary: Vocabulary<D>,
    states: Vec<D::Rows>,
}

/// Copies what a feed-forward part does to the host, if `is_on`.
struct Recorder<'a, D> {
    device: &'a D,
    width: usize,
    is_on: bool,
    inputs: Vec<f32>,
    seen: Vec<FeedForward>,
}

impl<D: Device> Observer<D> for Recorder<'_, D> {
    fn before(&mut self, part: &Part<D>, input: &D::Rows) -> Result<()> {
        if self.is_on && part.body.is_feed_forward() {
            self.inputs = self.device.download_rows(input)?;
        }
        Ok(())
    }

    fn after(&mut self, part: &Part<D>, state: &D::Rows, routes: Option<&D::Routes>) -> Result<()> {
        if !(self.is_on && part.body.is_feed_forward()) {
            return Ok(());
        }
        let inputs = std::mem::take(&mut self.inputs);
        let rows = 0..(inputs.len() / self.width) as u32;
        let pairs = match routes {
            Some(routes) => self.device.download_call(&Default::default(), routes)?.1.pairs.clone(),
            None => rows.map(|row| Pair { row, expert: 0, weight: 1.0 }).collect(),
        };
        self.seen.push(FeedForward { inputs, pairs, state: self.device.download_rows(state)? });
        Ok(())
    }
}

/// Gives a whole sequence pages of its own, and counts them in `capacities`.
fn allot(tokens: usize, layout: &CacheLayout, capacities: &mut [Capacity]) -> StepSequence {
    let rows = tokens as u32;
    let cache = |group: &CacheGroup| {
        let taken = &mut capacities[group.pool].pages;
        // Sequences run one after the other from an empty state, so one page serves them all.
        if group.retention == Retention::Snapshot {
            *taken = 1;
            let [start, end] = [0, rows].map(|position| StateAt { page: 0, position });
            return SequenceCache::State(StatePlan { start, snapshots: Vec::new(), end });
        }
        let first = *taken;
        *taken = first + tokens.div_ceil(PAGE_TOKENS);
        SequenceCache::Table(PageTable {
            released: 0,
            pages: (first as u32..*taken as u32).collect(),
        })
    };
    let caches = layout.groups.iter().map(cache).collect();
    StepSequence { first_position: 0, rows, scored: rows, adapter: None, caches }
}

/// Runs one part at a time, each with its caches and its experts loaded only meanwhile.
struct PartRunner<'a, 'w, D: Device> {
    blocks: &'a Blocks<D>,
    shards: Arc<Shards<D>>,
    /// The sequences take turns with one context, since it has buffers of the device.
    context: BatchContext<D>,
    watcher: Option<Watcher<'w>>,
    feed_forwards: usize,
}

impl<D: Device> PartRunner<'_, '_, D> {
    /// Lends the context to a batch or takes it back. What the batch carries stays with it.
    fn swap_context(&mut self, batch: &mut MicroBatch<D>) {
        std::mem::swap(&mut self.context, &mut batch.context);
        std::mem::swap(&mut self.context.carried, &mut batch.context.carried);
    }

    fn run(
        &mut self,
        driver: &mut Driver<D>,
        part: Part<D>,
        batches: &mut [&mut MicroBatch<D>],
    ) -> Result<()> {
        let Blocks { device, model, lora, .. } = self.blocks;
        let (device, width) = (&**device, model.spec.width);
        let experts = part.body.routed_experts().into_iter().flat_map(|layer| {
            (0..model.spec.experts[&layer].experts.len()).map(move |expert| (layer, expert))
        });
        for (layer, expert) in experts.clone() {
            self.shards.load(model, layer, expert)?;
        }
        part.caches.iter().try_for_each(|slot| driver.work.caches.allocate(device, slot.cache))?;

        let is_on = self.watcher.is_some();
        let mut recorder = Recorder { device, width, is_on, inputs: Vec::new(), seen: Vec::new() };
        for batch in &mut *batches {
            self.context.set(device, lora, &batch.sequences)?;
            self.swap_context(batch);
            driver.run(std::slice::from_ref(&part), &mut [batch], &mut recorder)?;
            self.swap_context(batch);
        }

        part.caches.iter().for_each(|slot| driver.work.caches.free_unless_shared(slot.cache));
        for (layer, expert) in experts {
            self.shards.unload(layer, expert)?;
        }
        drop(part);
        let mut seen = recorder.seen;
        if let Some(watcher) = self.watcher.as_mut().filter(|_| !seen.is_empty()) {
            watcher(self.feed_forwards, &mut seen)?;
            self.feed_forwards += 1;
            for (seen, batch) in seen.iter().zip(batches) {
                device.upload_rows(&seen.state, model.spec.state_width(), &mut batch.state)?;
            }
        }
        Ok(())
    }
}

impl<D: Device> Layerwise<D> {
    pub fn run(
        device: &Arc<D>,
        model: &Arc<Model>,
        sequences: &[Vec<u32>],
        kv_format: KvFormat,
        watcher: Option<Watcher>,
    ) -> Result<Self> {
        let (spec, metrics) = (&model.spec, Metrics::unregistered());
        let layout = CacheLayout::of(spec, 0..spec.tracks(), kv_format)?;
        let mut loader = PartLoader::new(WeightLoader::new(&**device, model), &layout);
        let vocabulary = Vocabulary::load(&mut loader.weights, None)?;

        let mut capacities = vec![Capacity::default(); layout.page_bytes(&**device).len()];
        let mut batches = Vec::new();
        for tokens in sequences {
            let mut batch = MicroBatch::default();
            batch.assign(vec![allot(tokens.len(), &layout, &mut capacities)]);
            let inputs: Vec<_> = tokens.iter().copied().map(Input::Token).collect();
            let histories: Vec<_> = History::of_each(&[], tokens.iter().copied()).collect();
            vocabulary.embed(
                device,
                Inputs { embedded: &inputs, tokens: &histories, states: &[] },
                &mut batch,
            )?;
            batches.push(batch);
        }

        let shards = Shards::new(device.clone(), spec, &metrics)?;
        let executors = Divider::new(vec![Box::new(ThisDevice::new(shards.clone()))]);
        let caches = CacheStore::new(layout.clone(), &capacities);
        let mut driver = Driver::new(Workspace::new(device.clone(), caches, executors));
        let blocks = &Blocks {
            device: device.clone(),
            model: model.clone(),
            rank: GroupRank::ALONE,
            lora: LoraStore::new(device.clone(), Vec::new(), Vec::new()).into(),
            syncs: EngineMetrics::new(&metrics)?.syncs,
        };
        let context = BatchContext::default();
        let mut runner = PartRunner { blocks, shards, context, watcher, feed_forwards: 0 };
        blocks.run(
            &mut driver,
            batches.iter_mut().collect(),
            &mut Alone,
            |driver, id, batches| {
                let mut parts = loader.parts(&spec.blocks[id.block].tracks[id.track], id.track);
                parts.try_for_each(|part| runner.run(driver, part?, batches))
            },
        )?;
        let states = batches.into_iter().map(|batch| batch.state).collect();
        Ok(Self { model: model.clone(), driver, vocabulary, states })
    }

    /// Returns the log-probabilities of every token, after each of these positions.
    pub fn logprobs(&mut self, sequence: usize, positions: Range<usize>) -> Result<Vec<Vec<f32>>> {
        let (device, spec) = (self.driver.work.device.clone(), &self.model.spec);
        let state = self.states.get(sequence).context("there is no such sequence")?;
        let mut rows = Vec::new();
        for positions in positions.collect::<Vec<_>>().chunks(LOGIT_ROWS) {
            let (logits, _) = self.vocabulary.logits(
                &mut self.driver,
                state,
                &mut Default::default(),
                positions,
            )?;
            let logits = device.download_rows(logits)?;
            rows.extend(logits.chunks(spec.vocab_size).map(|it| log_softmax(it, spec.logit_scale)));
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
