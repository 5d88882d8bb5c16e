//! The one forward pass, for every family, device and size of group.

mod layers;
mod weights;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use trackyard_kernels::{Device, Draw, Input, Scored};
use trackyard_model::Model;
use trackyard_wire::dispatch::MAX_ROWS;
use trackyard_wire::group::Stretch;

use self::layers::Layers;
use self::weights::{Loader, Track, Vocabulary};
use crate::experts::Experts;
use crate::group::{Seat, Session, Syncer};
use crate::metrics::TrackMetrics;
use crate::paging::{Paging, cache_shape};

pub(crate) struct Forward<D: Device> {
    seat: Seat,
    syncer: Syncer<D>,
    layers: Layers<D>,
    /// Only the lead has it.
    vocabulary: Option<Vocabulary<D>>,
    /// For each block, this node's tracks.
    blocks: Vec<Vec<Track<D>>>,
    tables: usize,
    state: D::Rows,
    /// For each track of the model, its state at the end of a block of several.
    results: Vec<D::Rows>,
    /// The rows of `state` that need logits.
    scored: Vec<usize>,
    metrics: TrackMetrics,
}

/// Only the rows that need logits.
fn narrowed(stretches: &[Stretch]) -> Vec<Stretch> {
    let narrow = |s: &Stretch| Stretch {
        first_position: s.first_position + s.rows - s.scored,
        rows: s.scored,
        ..s.clone()
    };
    stretches.iter().filter(|stretch| stretch.scored > 0).map(narrow).collect()
}

impl<D: Device> Forward<D> {
    pub fn load(
        device: Arc<D>,
        model: Arc<Model>,
        (seat, nccl): (Seat, bool),
        experts: Experts<D>,
        pages: usize,
        metrics: TrackMetrics,
    ) -> Result<Self> {
        let (paging, tracks) = (Paging::of(&model.spec)?, model.spec.tracks());
        let mut caches = Vec::new();
        for track in seat.tracks(tracks) {
            let shape = cache_shape(&model.spec, track)?;
            for _ in 0..paging.caches {
                caches.push(device.new_cache(&shape, pages)?);
            }
        }
        let loader = Loader { device: &*device, model: &model, paging: &paging };
        let vocabulary = seat.leads().then(|| loader.vocabulary()).transpose()?;
        let (blocks, tables) = (loader.blocks(seat.tracks(tracks))?, paging.windows.len());
        let results = (0..tracks).map(|_| Default::default()).collect();
        let (layers, (state, scored)) =
            (Layers::new(device, model, experts, caches, tables), Default::default());
        let syncer = Syncer::new(seat, nccl, metrics.sync_seconds.clone());
        Ok(Self {
            seat,
            syncer,
            layers,
            vocabulary,
            blocks,
            tables,
            state,
            results,
            scored,
            metrics,
        })
    }

    /// A follower has these from the network.
    fn check(&self, stretches: &[Stretch]) -> Result<()> {
        let rows: u64 = stretches.iter().map(|stretch| u64::from(stretch.rows)).sum();
        let context = self.layers.model.spec.context_tokens as u64;
        let fits = |s: &Stretch| {
            (1..=context).contains(&(u64::from(s.first_position) + u64::from(s.rows)))
                && s.scored <= s.rows
                && s.rows > 0
                && s.tables.len() == self.tables
        };
        ensure!(
            rows <= MAX_ROWS as u64 && stretches.iter().all(fits),
            "the step does not fit the model"
        );
        Ok(())
    }

    /// Takes the stretches through all blocks, with the rest of the group. Only the lead has inputs.
    pub fn run(
        &mut self,
        stretches: &[Stretch],
        inputs: &[Input],
        session: &mut Session,
    ) -> Result<()> {
        self.check(stretches)?;
        let model = self.layers.model.clone();
        self.layers.set_rows(stretches)?;
        if let Some(Vocabulary { embedding, .. }) = &self.vocabulary {
            self.layers.device.embed(
                &embedding.0,
                inputs,
                model.spec.embedding_scale,
                &mut self.state,
            )?;
        }
        let ends = stretches.iter().scan(0, |end, stretch| {
            *end += stretch.rows as usize;
            Some(*end - stretch.scored as usize..*end)
        });
        self.scored = ends.flatten().collect();
        self.metrics.tokens.inc_by(self.layers.rows() as u64);

        let (mut behind, with_state) = ((1, 1.0), model.spec.blocks_with_state());
        for (index, block) in model.spec.blocks.iter().enumerate() {
            let narrows = index == with_state && self.scored.len() < self.layers.rows();
            if narrows && self.scored.is_empty() {
                break;
            }
            self.sync(behind, block.tracks.len(), session)?;
            if narrows {
                self.layers.set_rows(&narrowed(stretches))?;
                if !self.blocks[index].is_empty() {
                    self.layers.narrow(&mut self.state, &self.scored)?;
                }
                self.scored = (0..self.scored.len()).collect();
            }
            for (track, result) in self.blocks[index]
                .iter()
                .zip(&mut self.results[self.seat.tracks(block.tracks.len())])
            {
                if block.tracks.len() == 1 {
                    self.layers.run(track, &mut self.state)?;
                } else {
                    self.layers.copy(&self.state, result)?;
                    self.layers.run(track, result)?;
                }
            }
            behind = (block.tracks.len(), block.scale);
        }
        self.sync(behind, 1, session)
    }

    /// Brings the state after a block of `tracks` to the nodes that have one of the `next_tracks`.
    fn sync(
        &mut self,
        (tracks, scale): (usize, f32),
        next_tracks: usize,
        session: &mut Session,
    ) -> Result<()> {
        let (device, readers) = (&*self.layers.device, next_tracks.min(self.seat.nodes));
        let parts = if tracks == 1 {
            std::slice::from_mut(&mut self.state)
        } else {
            &mut self.results[..tracks]
        };
        if self.seat.nodes > 1 && (tracks > 1 || readers > 1) {
            let shape = (self.layers.rows(), self.layers.model.spec.width);
            self.syncer.share((device, session), parts, shape, readers)?;
        }
        if tracks > 1 {
            self.metrics.syncs.inc();
        }
        if tracks > 1 && self.seat.rank < readers {
            // In the order of the tracks, so that the sum does not depend on who ran them.
            self.layers.clear(&mut self.state)?;
            self.results[..tracks]
                .iter()
                .try_for_each(|part| device.add(&mut self.state, part, scale))?;
        }
        Ok(())
    }

    /// One draw for each of these of the last run's scored rows.
    pub fn sample(&mut self, scored: Range<usize>, draws: &[Draw]) -> Result<Vec<Option<Scored>>> {
        let Vocabulary { embedding, final_norm, output } =
            self.vocabulary.as_ref().context("only the lead samples")?;
        let (device, scale) = (self.layers.device.clone(), self.layers.model.spec.logit_scale);
        let output = output.as_ref().unwrap_or(embedding);
        let (logits, scratch) =
            self.layers.logits(&self.state, &self.scored[scored], final_norm, output)?;
        Ok(device.sample(logits, scale, draws, scratch)?)
    }

    /// Waits for a run that nothing was sampled from.
    pub fn finish(&self) -> Result<()> {
        Ok(self.layers.device.finish()?)
    }
}
