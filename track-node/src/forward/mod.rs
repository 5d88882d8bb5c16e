//! The one forward pass, for every family, device and size of group.

mod lane;
mod layers;
mod layerwise;
mod mixers;
mod products;
mod tier;
mod weights;
mod wipe;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use trackyard_kernels::{Device, Draw, Input, Scored};
use trackyard_model::{Model, ModelSpec};
use trackyard_placement::MAX_MICRO_BATCHES;
use trackyard_privacy::Privacy;
use trackyard_service::Heartbeat;
use trackyard_wire::dispatch::MAX_ROWS;
use trackyard_wire::group::{Capacity, Step, StepSequence};

use self::lane::{Lane, cut};
use self::layers::Layers;
pub use self::layerwise::{FeedForward, Layerwise, Watcher};
use self::tier::Tier;
use self::weights::{Loader, Track, Vocabulary};
use self::wipe::Written;
use crate::adapters::Library;
use crate::encoder::Encoder;
use crate::experts::Experts;
use crate::group::{Seat, Session, Syncer};
use crate::metrics::TrackMetrics;
use crate::paging::{Paging, page_layout, state_layouts};

/// Rows of logits at a time: a whole chunk of them would outweigh the track's weights.
const LOGIT_ROWS: usize = 48;

pub(crate) struct Forward<D: Device> {
    pub adapters: Arc<Library<D>>,
    pub heartbeat: Heartbeat,
    /// Only the lead has it.
    pub encoder: Option<Encoder<D>>,
    pub privacy: Privacy,
    seat: Seat,
    syncer: Syncer<D>,
    layers: Layers<D>,
    /// Only the lead has it.
    vocabulary: Option<Vocabulary<D>>,
    /// For each block, this node's tracks.
    blocks: Vec<Vec<Track<D>>>,
    tables: usize,
    tier: Tier,
    state_tier: Tier,
    written: Written,
    /// All that any step has needed.
    lanes: Vec<Lane<D>>,
    metrics: TrackMetrics,
}

impl<D: Device> Forward<D> {
    pub fn load(
        device: Arc<D>,
        model: Arc<Model>,
        (seat, nccl): (Seat, bool),
        experts: Experts<D>,
        (capacity, states): (Capacity, Capacity),
        encoder: Option<Encoder<D>>,
        metrics: TrackMetrics,
    ) -> Result<Self> {
        let (paging, tracks) = (Paging::of(&model.spec)?, model.spec.tracks());
        let mut caches = Vec::new();
        for track in seat.tracks(tracks) {
            let layout = page_layout(&model.spec, track)?;
            for _ in 0..paging.caches {
                caches.push(device.new_cache(layout, capacity.pages)?);
            }
        }
        let layouts = state_layouts(&model.spec, seat.tracks(tracks)).into_iter();
        let state_caches = layouts.map(|layout| device.new_cache(layout, states.pages));
        let state_caches = state_caches.collect::<Result<_, _>>()?;
        let loader = Loader {
            device: &*device,
            model: &model,
            paging: &paging,
            targets: Default::default(),
        };
        let vocabulary = seat.leads().then(|| loader.vocabulary()).transpose()?;
        let (blocks, tables) = (loader.blocks(seat.tracks(tracks))?, paging.windows.len());
        let (targets, parts) = (loader.targets.into_inner(), experts.parts());
        let adapters =
            Library { device: device.clone(), targets, parts, loaded: Default::default() };
        let layers = Layers::new(device, model, experts, caches, state_caches);
        let syncer = Syncer::new(seat, nccl, metrics.sync_seconds.clone());
        Ok(Self {
            adapters: Arc::new(adapters),
            heartbeat: Heartbeat::default(),
            encoder,
            privacy: Privacy::Plain,
            seat,
            syncer,
            layers,
            vocabulary,
            blocks,
            tables,
            tier: Tier::new(capacity.host_pages),
            state_tier: Tier::new(states.host_pages),
            written: Written::within([capacity.pages, states.pages]),
            lanes: Vec::new(),
            metrics,
        })
    }

    pub fn spec(&self) -> &ModelSpec {
        &self.layers.model.spec
    }

    /// How many pay for a step of this size.
    pub fn lanes(&self, rows: usize) -> usize {
        if self.spec().experts.is_empty() {
            1
        } else {
            self.layers.experts.overlap().micro_batches(rows)
        }
    }

    /// A follower has it from the network.
    fn check(&self, Step { sequences: stretches, micro_batches: lanes, .. }: &Step) -> Result<()> {
        let rows: u64 = stretches.iter().map(|stretch| u64::from(stretch.rows)).sum();
        let context = self.layers.model.spec.context_tokens as u64;
        let fits = |s: &StepSequence| {
            (1..=context).contains(&(u64::from(s.first_position) + u64::from(s.rows)))
                && s.scored <= s.rows
                && s.rows > 0
                && s.tables.len() == self.tables
        };
        ensure!(
            (1..=MAX_ROWS as u64).contains(&rows)
                && (1..=MAX_MICRO_BATCHES).contains(&(*lanes).into())
                && stretches.iter().all(fits),
            "the step does not fit the model"
        );
        Ok(())
    }

    /// Takes a step through all blocks, with the rest of the group. Only the lead has inputs.
    pub fn run(&mut self, step: &Step, inputs: &[Input], session: &mut Session) -> Result<()> {
        self.check(step)?;
        if self.privacy.wipes_memory() {
            self.written.note(step);
        }
        self.tier.run(&*self.layers.device, &mut self.layers.caches, &step.moves)?;
        if self.seat.leads() {
            self.state_tier.run(
                &*self.layers.device,
                &mut self.layers.states,
                &step.state_moves,
            )?;
        }
        let mut lanes = std::mem::take(&mut self.lanes);
        let ran = self
            .enter(&mut lanes, step, inputs)
            .and_then(|count| self.run_blocks(lanes[..count].iter_mut().collect(), session));
        lanes.iter_mut().for_each(|lane| lane.passage.loaded.clear());
        self.layers.forget_adapters();
        self.lanes = lanes;
        ran
    }

    /// Returns how many of the lanes are in use.
    fn enter(&self, lanes: &mut Vec<Lane<D>>, step: &Step, mut inputs: &[Input]) -> Result<usize> {
        let (device, spec) = (&*self.layers.device, self.spec());
        let shares = cut(&step.sequences, step.micro_batches.into());
        let count = shares.len();
        lanes.extend((lanes.len()..count).map(|lane| Lane::new(lane, self.tables, spec.tracks())));
        lanes.iter_mut().for_each(|lane| lane.scored.clear());
        for (lane, stretches) in lanes.iter_mut().zip(shares) {
            lane.set(&self.adapters, stretches)?;
            if let Some(Vocabulary { embedding, .. }) = &self.vocabulary {
                let inputs = inputs.split_off(..lane.rows()).context("a row has no input")?;
                device.embed(&embedding.packed, inputs, spec.embedding_scale, &mut lane.state)?;
            }
            self.metrics.tokens.inc_by(lane.rows() as u64);
        }
        Ok(count)
    }

    fn run_blocks(&mut self, mut lanes: Vec<&mut Lane<D>>, session: &mut Session) -> Result<()> {
        let model = self.layers.model.clone();
        let (mut behind, with_state) = ((1, 1.0), model.spec.blocks_with_state());
        for (index, block) in model.spec.blocks.iter().enumerate() {
            if index == with_state && lanes.iter().all(|lane| lane.scored.is_empty()) {
                break;
            }
            self.sync(&mut lanes, behind, block.tracks.len(), session)?;
            if index == with_state {
                lanes.retain(|lane| !lane.scored.is_empty());
                for lane in lanes.iter_mut().filter(|lane| lane.scored.len() < lane.rows()) {
                    if !self.blocks[index].is_empty() {
                        self.layers.narrow(&mut lane.state, &lane.scored)?;
                    }
                    lane.set(&self.adapters, lane.narrowed())?;
                }
            }
            for (track, number) in
                self.blocks[index].iter().zip(self.seat.tracks(block.tracks.len()))
            {
                let mut travellers = Vec::new();
                for lane in &mut lanes {
                    let state = if block.tracks.len() == 1 {
                        &mut lane.state
                    } else {
                        self.layers.copy(lane.rows(), &lane.state, &mut lane.results[number])?;
                        &mut lane.results[number]
                    };
                    travellers.push((&mut lane.passage, state));
                }
                self.layers.run(track, &mut travellers, &self.heartbeat)?;
            }
            behind = (block.tracks.len(), block.scale);
        }
        self.sync(&mut lanes, behind, 1, session)
    }

    /// Brings the state after a block of `tracks` to the nodes that have one of the `next_tracks`.
    fn sync(
        &mut self,
        lanes: &mut [&mut Lane<D>],
        (tracks, scale): (usize, f32),
        next_tracks: usize,
        session: &mut Session,
    ) -> Result<()> {
        let (device, readers) = (&*self.layers.device, next_tracks.min(self.seat.nodes));
        self.metrics.syncs.inc_by((tracks > 1).into());
        for lane in lanes {
            let (rows, width) = (lane.rows(), self.layers.model.spec.width);
            let parts = match tracks {
                1 => std::slice::from_mut(&mut lane.state),
                _ => &mut lane.results[..tracks],
            };
            if self.seat.nodes > 1 && (tracks > 1 || readers > 1) {
                self.syncer.share((device, session), parts, (rows, width), readers)?;
            }
            if tracks > 1 && self.seat.rank < readers {
                // In the order of the tracks, so that the sum does not depend on who ran them.
                device.zeros(rows, width, &mut lane.state)?;
                let mut results = lane.results[..tracks].iter();
                results.try_for_each(|part| device.add(&mut lane.state, part, scale))?;
            }
        }
        Ok(())
    }

    /// One draw for each of the last run's scored rows.
    pub fn sample(&mut self, mut draws: &[Draw]) -> Result<Vec<Option<Scored>>> {
        let Vocabulary { embedding, final_norm, output } =
            self.vocabulary.as_ref().context("only the lead samples")?;
        let (device, scale) = (self.layers.device.clone(), self.layers.model.spec.logit_scale);
        let (output, mut results) = (output.as_ref().unwrap_or(embedding), Vec::new());
        for lane in &self.lanes {
            for rows in lane.scored.chunks(LOGIT_ROWS) {
                self.heartbeat.beat();
                let draws = draws.split_off(..rows.len()).context("a row has no draw")?;
                let (logits, scratch) =
                    self.layers.logits(&lane.state, rows, final_norm, output)?;
                results.extend(device.sample(logits, scale, draws, scratch)?);
            }
        }
        Ok(results)
    }

    /// Gives up any calls to experts, since no step follows at once.
    pub fn rest(&mut self) {
        self.layers.experts.rest();
    }

    /// Waits for a run that nothing was sampled from.
    pub fn finish(&self) -> Result<()> {
        Ok(self.layers.device.finish()?)
    }
}
