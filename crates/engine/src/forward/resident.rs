//! The forward pass for serving, with all of a node's weights on its device.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use trackyard_kernels::{Device, Draw, Scored};
use trackyard_metrics::Metrics;
use trackyard_model::{Model, Retention};
use trackyard_privacy::Privacy;

use super::blocks::{Blocks, TrackId};
use super::vocabulary::{Inputs, LOGIT_ROWS, Vocabulary};
use crate::cache::{CacheStore, Lending};
use crate::encoder::Encoder;
use crate::executor::{Divider, Executor, ExpertsAt, LocalShards, with_copies};
use crate::group::Group;
use crate::heartbeat::Heartbeat;
use crate::layers::{Driver, MicroBatch, Part, PartLoader, WeightLoader, Workspace};
use crate::lora::LoraStore;
use crate::memory::MemoryPlan;
use crate::metrics::EngineMetrics;
use crate::step::{MAX_STEP_ROWS, PageCopy, SequenceCache, Step, StepSequence, Wipe};

pub struct Forward<D: Device> {
    pub metrics: EngineMetrics,
    pub(crate) heartbeat: Heartbeat,
    pub(crate) privacy: Privacy,
    /// Only the lead has the encoder and the vocabulary.
    pub(crate) encoder: Option<Encoder<D>>,
    vocabulary: Option<Vocabulary<D>>,
    blocks: Blocks<D>,
    parts: BTreeMap<TrackId, Vec<Part<D>>>,
    driver: Driver<D>,
    /// Only beside an expert cache are the caches smaller than their capacities.
    lending: Option<Lending>,
    /// Whether caches have failed to grow, so that moves which the scheduler counts on have not run.
    pub(crate) has_lost_moves: bool,
    /// The micro-batches are kept from step to step, for their buffers.
    batches: Vec<MicroBatch<D>>,
}

impl<D: Device> Forward<D> {
    /// Loads the weights and allocates the caches of the plan's rank. The nearest of the
    /// `executors` must come first.
    pub fn load(
        device: Arc<D>,
        model: Arc<Model>,
        plan: &MemoryPlan,
        executors: Vec<Box<dyn Executor<D>>>,
        metrics: &Metrics,
        heartbeat: Heartbeat,
    ) -> Result<Self> {
        Self::load_sharing(device, model, plan, executors, metrics, heartbeat, None)
    }

    /// Loads a model that drafts for this one, with all its experts on the same device.
    pub(crate) fn load_drafter(&self, model: Arc<Model>, plan: &MemoryPlan) -> Result<Self> {
        let (device, metrics) = (self.blocks.device.clone(), &Metrics::unregistered());
        let executors = ExpertsAt::Track.load(&device, &model, 0..model.spec.tracks(), metrics)?;
        let shared = self.vocabulary.as_ref().filter(|_| model.spec.is_prediction_layer());
        Self::load_sharing(device, model, plan, executors, metrics, self.heartbeat.clone(), shared)
    }

    fn load_sharing(
        device: Arc<D>,
        model: Arc<Model>,
        plan: &MemoryPlan,
        executors: Vec<Box<dyn Executor<D>>>,
        metrics: &Metrics,
        heartbeat: Heartbeat,
        shared: Option<&Vocabulary<D>>,
    ) -> Result<Self> {
        let MemoryPlan { rank, options, sizes, capacities, .. } = plan;
        let metrics = EngineMetrics::new(metrics)?;
        let kv_pages = capacities[sizes.kv_pools()].iter().map(|pool| pool.pages as i64);
        metrics.kv_pages.set(kv_pages.sum());
        metrics.kv_page_bytes.set(sizes.page_bytes[0] as i64);
        metrics.states.set(sizes.demand.state_pool().map_or(0, |it| capacities[it].pages) as i64);

        let encoder = model.spec.encoder.as_ref().filter(|_| rank.leads());
        let load_encoder = |spec| Encoder::load(device.clone(), &model, spec, plan.chunk_tokens());
        let encoder = encoder.map(load_encoder).transpose()?;
        let mut caches = CacheStore::new(sizes.layout.clone(), capacities);
        let lending = Lending::new(plan);
        lending.iter().try_for_each(|lending| caches.resize(&*device, &lending.pages))?;
        caches.allocate_all(&*device)?;

        let mut loader = PartLoader::new(WeightLoader::new(&*device, &model), &sizes.layout);
        let vocabulary =
            rank.leads().then(|| Vocabulary::load(&mut loader.weights, shared)).transpose()?;
        let mut parts = BTreeMap::new();
        for (block, spec) in model.spec.blocks.iter().enumerate() {
            for track in rank.tracks(spec.tracks.len()) {
                let own = loader.parts(&spec.tracks[track], track).collect::<Result<_>>()?;
                parts.insert(TrackId { block, track }, own);
            }
        }

        let mut executors =
            Divider::new(with_copies(&device, &model.spec, plan, &metrics, executors)?);
        lending.iter().for_each(|lending| executors.leave_room(lending.bytes(&lending.pages)));
        let local_experts =
            executors.local_shards().into_iter().filter_map(|it| it.lora_parts).collect();
        let lora =
            LoraStore::new(device.clone(), loader.weights.lora_targets, local_experts).into();
        let driver = Driver::new(Workspace::new(device.clone(), caches, executors));
        Ok(Self {
            blocks: Blocks { device, model, rank: *rank, lora, syncs: metrics.syncs.clone() },
            metrics,
            heartbeat,
            privacy: options.privacy,
            encoder,
            vocabulary,
            parts,
            driver,
            lending,
            has_lost_moves: false,
            batches: Vec::new(),
        })
    }

    pub fn model(&self) -> &Arc<Model> {
        &self.blocks.model
    }

    pub fn lora(&self) -> &Arc<LoraStore<D>> {
        &self.blocks.lora
    }

    pub fn local_shards(&self) -> Vec<LocalShards> {
        self.driver.work.executors.local_shards()
    }

    /// Returns the number of micro-batches that gives a step of this size its best time.
    pub(crate) fn micro_batches(&self, rows: usize) -> usize {
        let has_experts = !self.model().spec.experts.is_empty();
        if has_experts { self.driver.work.executors.micro_batches(rows) } else { 1 }
    }

    /// Returns the time that a step waits for the network, however few rows it has.
    pub(crate) fn round_trip_seconds(&self) -> f64 {
        let layers = self.model().spec.experts.keys().filter(|layer| layer.track == 0);
        layers.count() as f64 * self.driver.work.executors.round_trip_seconds()
    }

    /// Validates a step, since a follower receives it from the network.
    fn check(&self, step: &Step) -> Result<()> {
        let context = self.model().spec.context_tokens as u64;
        let groups = self.driver.work.caches.groups();
        let fits = |sequence: &StepSequence| {
            let &StepSequence { first_position, rows, scored, ref caches, .. } = sequence;
            let has_states = caches.iter().map(|it| matches!(it, SequenceCache::State(_)));
            rows > 0
                && scored <= rows
                && u64::from(first_position) + u64::from(rows) <= context
                && has_states.eq(groups.iter().map(|it| it.retention == Retention::Snapshot))
        };
        ensure!(
            (1..=MAX_STEP_ROWS).contains(&step.rows())
                && step.micro_batches > 0
                && step.sequences.iter().all(fits),
            "the step does not fit the model"
        );
        Ok(())
    }

    /// Takes back from the expert cache what the pages below each pool's end need.
    fn grow_caches(&mut self, ends: impl FnOnce(&CacheStore<D>) -> Vec<usize>) -> Result<()> {
        let (Some(lending), work) = (&mut self.lending, &mut self.driver.work) else {
            return Ok(());
        };
        let pages = lending.grown(&ends(&work.caches));
        if pages != lending.pages {
            work.executors.leave_room(lending.bytes(&pages));
            let resized = work.caches.resize(&work.device, &pages);
            resized.inspect_err(|_| self.has_lost_moves = true)?;
            lending.pages = pages;
        }
        Ok(())
    }

    /// Lends the expert cache what lies well above each pool's end.
    pub(crate) fn trim_caches(&mut self, ends: impl FnOnce() -> Vec<usize>) {
        let (Some(lending), work) = (&mut self.lending, &mut self.driver.work) else { return };
        let pages = lending.trimmed(&ends());
        if pages != lending.pages {
            lending.pages = pages;
            // Caches that find no room to shrink in are still large enough, so no request fails.
            match work.caches.resize(&work.device, &lending.pages) {
                Ok(()) => work.executors.leave_room(lending.bytes(&lending.pages)),
                Err(cause) => tracing::warn!("the KV cache keeps its size: {cause:#}"),
            }
        }
    }

    fn grow_for_copy(&mut self, copy: &PageCopy) -> Result<()> {
        self.grow_caches(|caches| {
            let mut ends = caches.page_ends(&copy.moves, &[]);
            ends.get_mut(copy.pool)
                .into_iter()
                .for_each(|end| *end = (copy.page as usize + 1).max(*end));
            ends
        })
    }

    /// Takes a step through all blocks, with the rest of the group. Only the lead has `inputs`.
    pub(crate) fn run(
        &mut self,
        step: &Step,
        inputs: Inputs,
        group: &mut dyn Group<D>,
    ) -> Result<()> {
        self.check(step)?;
        self.grow_caches(|caches| caches.page_ends(&step.moves, &step.sequences))?;
        let caches = &mut self.driver.work.caches;
        if self.privacy.wipes_memory() {
            caches.note_written(step);
        }
        caches.run_moves(&self.blocks.device, &step.moves)?;
        let ran = self.embed(step, inputs).and_then(|count| {
            let batches = self.batches[..count].iter_mut().collect();
            self.blocks.run(&mut self.driver, batches, group, |driver, track, batches| {
                driver.run(&self.parts[&track], batches, &mut self.heartbeat)
            })
        });
        // These handles would otherwise keep a removed adapter loaded.
        if ran.is_err() || self.vocabulary.is_none() {
            self.batches.iter_mut().for_each(|batch| batch.context.adapters.clear());
        }
        self.driver.work.products.adapters.clear();
        ran
    }

    /// Cuts a step into micro-batches, and embeds their inputs. Returns how many there are.
    fn embed(&mut self, step: &Step, mut inputs: Inputs) -> Result<usize> {
        let (device, shares) = (&*self.blocks.device, step.split());
        let count = shares.len();
        self.batches.resize_with(count.max(self.batches.len()), MicroBatch::default);
        self.batches.iter_mut().for_each(|batch| batch.scored.clear());
        for (batch, sequences) in self.batches.iter_mut().zip(shares) {
            batch.assign(sequences);
            batch.context.set(device, &self.blocks.lora, &batch.sequences)?;
            if let Some(vocabulary) = &self.vocabulary {
                let inputs = inputs.take(batch.rows()).context("a row has no input")?;
                vocabulary.embed(device, inputs, batch)?;
            }
            self.metrics.tokens.inc_by(batch.rows() as u64);
        }
        Ok(count)
    }

    /// Returns the last states of the last run's scored rows.
    pub(crate) fn last_states(&mut self) -> Result<Vec<f32>> {
        let vocabulary = self.vocabulary.as_ref().context("only the lead has the last states")?;
        let mut states = Vec::new();
        for batch in self.batches.iter().filter(|batch| !batch.scored.is_empty()) {
            states.extend(vocabulary.last_states(&mut self.driver, &batch.state, &batch.scored)?);
        }
        Ok(states)
    }

    /// Samples those of the last run's scored rows that have a draw. A row that is not finite gives
    /// `None`.
    pub(crate) fn sample(&mut self, draws: Vec<Option<Draw>>) -> Result<Vec<Option<Scored>>> {
        let mut draws = draws.into_iter();
        let vocabulary = self.vocabulary.as_ref().context("only the lead samples")?;
        let Blocks { device, model, .. } = &self.blocks;
        let mut results = Vec::new();
        for MicroBatch { scored, state, kept, context, .. } in &mut self.batches {
            // An adapter may change the last merge of several streams. This is its last use in a step.
            let adapters = std::mem::take(&mut context.adapters);
            let own = scored.iter().zip(&mut draws).filter_map(|(&row, draw)| Some((row, draw?)));
            let (rows, own): (Vec<_>, Vec<_>) = own.unzip();
            for (rows, draws) in rows.chunks(LOGIT_ROWS).zip(own.chunks(LOGIT_ROWS)) {
                let own = rows.iter().filter_map(|&row| adapters.get(row).cloned());
                self.driver.work.products.adapters = own.collect();
                self.heartbeat.beat();
                let (logits, scratch) =
                    vocabulary.logits(&mut self.driver, state, &mut kept.connections, rows)?;
                results.extend(device.sample(logits, model.spec.logit_scale, draws, scratch)?);
            }
        }
        self.driver.work.products.adapters.clear();
        Ok(results)
    }

    /// Gives up any calls to experts, since no step follows at once.
    pub(crate) fn rest(&mut self) {
        self.driver.work.executors.rest();
    }

    /// Waits for the device, which may not have finished a run that nothing was sampled from.
    pub(crate) fn finish(&self) -> Result<()> {
        Ok(self.blocks.device.finish()?)
    }

    pub(crate) fn wipe(&mut self, wipe: &Wipe) -> Result<()> {
        self.driver.work.caches.wipe(&self.blocks.device, &wipe.pages)?;
        // The allocators zero buffers as they are freed, and they grow again in the next step.
        if wipe.buffers {
            self.batches = Vec::new();
            self.driver.free_buffers();
        }
        Ok(())
    }

    pub(crate) fn export_page(&mut self, copy: &PageCopy) -> Result<Vec<u8>> {
        self.grow_for_copy(copy)?;
        self.driver.work.caches.export_page(&self.blocks.device, copy)
    }

    pub(crate) fn import_page(&mut self, copy: &PageCopy, bytes: &[u8]) -> Result<()> {
        self.grow_for_copy(copy)?;
        self.driver.work.caches.import_page(&self.blocks.device, copy, bytes)
    }

    /// Wipes everything in private mode, since a group that has ended does not say what it held.
    pub(crate) fn wipe_all(&mut self) -> Result<()> {
        if !self.privacy.wipes_memory() {
            return Ok(());
        }
        self.wipe(&Wipe { pages: self.driver.work.caches.written(), buffers: true })
    }
}
