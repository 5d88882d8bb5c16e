//! Walks a model's track blocks, and sums the tracks at each sync point.
//!
//! Each track of a block starts from the same state and runs alone. An ordinary model has one
//! track, so nothing is copied or summed.

use std::sync::Arc;

use anyhow::Result;
use prometheus::IntCounter;
use trackyard_kernels::Device;
use trackyard_model::{BlockSpec, Model};

use crate::group::{Group, GroupRank, SyncPoint};
use crate::layers::{Driver, MicroBatch, copy_rows};
use crate::lora::LoraStore;

/// Names one track's share of one block.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TrackId {
    pub block: usize,
    pub track: usize,
}

pub(super) struct Blocks<D: Device> {
    pub device: Arc<D>,
    pub model: Arc<Model>,
    pub rank: GroupRank,
    pub lora: Arc<LoraStore<D>>,
    pub syncs: IntCounter,
}

/// Calls `run` while one of each micro-batch's track states stands in the place of its state.
fn on_track_state<D: Device>(
    batches: &mut [&mut MicroBatch<D>],
    index: usize,
    run: impl FnOnce(&mut [&mut MicroBatch<D>]) -> Result<()>,
) -> Result<()> {
    let swap = |batches: &mut [&mut MicroBatch<D>]| {
        for batch in batches {
            std::mem::swap(&mut batch.state, &mut batch.track_states[index]);
        }
    };
    swap(batches);
    let ran = run(batches);
    swap(batches);
    ran
}

impl<D: Device> Blocks<D> {
    /// Takes the micro-batches' states through all blocks. `run_track` runs one track's parts.
    pub fn run(
        &self,
        driver: &mut Driver<D>,
        mut batches: Vec<&mut MicroBatch<D>>,
        group: &mut dyn Group<D>,
        mut run_track: impl FnMut(&mut Driver<D>, TrackId, &mut [&mut MicroBatch<D>]) -> Result<()>,
    ) -> Result<()> {
        let spec = &self.model.spec;
        // From this block on no cache is written, so only the rows that need logits go on.
        let first_without_cache = spec.blocks_with_state();
        for batch in &mut batches {
            batch.track_states.resize_with(spec.tracks(), Default::default);
        }
        // This is the last block, while its tracks' results have yet to be exchanged and summed.
        let mut previous = None;
        for (index, block) in spec.blocks.iter().enumerate() {
            let own_tracks = self.rank.tracks(block.tracks.len());
            if index == first_without_cache && batches.iter().all(|it| it.scored.is_empty()) {
                break;
            }
            self.sync(&mut batches, previous, block.tracks.len(), group)?;
            if index == first_without_cache {
                batches.retain(|batch| !batch.scored.is_empty());
                for batch in &mut batches {
                    self.keep_scored_rows(driver, batch, !own_tracks.is_empty())?;
                }
            }
            let mut run = |track, batches: &mut [&mut MicroBatch<D>]| {
                run_track(driver, TrackId { block: index, track }, batches)
            };
            previous = None;
            if block.tracks.len() == 1 {
                own_tracks.into_iter().try_for_each(|track| run(track, &mut batches))?;
                continue;
            }
            self.syncs.inc();
            if self.rank.nodes == 1 {
                self.sum_tracks(block, &mut batches, run)?;
                continue;
            }
            for track in own_tracks {
                for batch in &mut batches {
                    let rows = batch.rows();
                    self.copy(rows, &batch.state, &mut batch.track_states[track])?;
                }
                on_track_state(&mut batches, track, |batches| run(track, batches))?;
            }
            previous = Some(block);
        }
        self.sync(&mut batches, previous, 1, group)
    }

    fn copy(&self, rows: usize, from: &D::Rows, to: &mut D::Rows) -> Result<()> {
        copy_rows(&*self.device, rows, self.model.spec.state_width(), from, to)
    }

    /// Runs all tracks of a block on a node that is alone. Each result is added as soon as it is
    /// there, which gives the sum that a group gets, and needs two copies of the state in place of
    /// one for each track.
    fn sum_tracks(
        &self,
        block: &BlockSpec,
        batches: &mut [&mut MicroBatch<D>],
        mut run: impl FnMut(usize, &mut [&mut MicroBatch<D>]) -> Result<()>,
    ) -> Result<()> {
        const INPUT: usize = 0;
        const RESULT: usize = 1;
        for batch in &mut *batches {
            let rows = batch.rows();
            self.copy(rows, &batch.state, &mut batch.track_states[INPUT])?;
            self.device.zeros(rows, self.model.spec.width, &mut batch.state)?;
        }
        for track in 0..block.tracks.len() {
            for batch in &mut *batches {
                let rows = batch.rows();
                let [input, result] = batch.track_states.get_disjoint_mut([INPUT, RESULT])?;
                self.copy(rows, input, result)?;
            }
            on_track_state(batches, RESULT, |batches| run(track, batches))?;
            for batch in &mut *batches {
                self.device.add(&mut batch.state, &batch.track_states[RESULT], block.scale)?;
            }
        }
        Ok(())
    }

    fn keep_scored_rows(
        &self,
        driver: &mut Driver<D>,
        batch: &mut MicroBatch<D>,
        has_state: bool,
    ) -> Result<()> {
        let (device, rows) = (&*self.device, batch.scored.len());
        if rows == batch.rows() {
            return Ok(());
        }
        if has_state {
            device.select(&batch.state, &batch.scored, &mut driver.update)?;
            self.copy(rows, &driver.update, &mut batch.state)?;
        }
        let (carried, spec) = (&mut batch.context.carried, &self.model.spec);
        carried.tokens =
            batch.scored.iter().filter_map(|&row| carried.tokens.get(row).copied()).collect();
        if spec.keeps_embedding() {
            device.select(&carried.embedding, &batch.scored, &mut driver.update)?;
            copy_rows(device, rows, spec.width, &driver.update, &mut carried.embedding)?;
        }
        batch.assign(batch.scored_sequences());
        batch.context.set(device, &self.lora, &batch.sequences)
    }

    /// Brings the state to the nodes that run one of the next block's tracks. It is the sum of the
    /// tracks of `block` if there is one, and otherwise the lead's state.
    fn sync(
        &self,
        batches: &mut [&mut MicroBatch<D>],
        block: Option<&BlockSpec>,
        next_tracks: usize,
        group: &mut dyn Group<D>,
    ) -> Result<()> {
        let (tracks, scale) = block.map_or((1, 1.0), |block| (block.tracks.len(), block.scale));
        let (device, readers) = (&*self.device, next_tracks.min(self.rank.nodes));
        for batch in batches {
            let (rows, width) = (batch.rows(), self.model.spec.width);
            let states = match tracks {
                1 => std::slice::from_mut(&mut batch.state),
                _ => &mut batch.track_states[..tracks],
            };
            if tracks > 1 || readers > 1 {
                group.sync(device, SyncPoint { states, rows, width, readers })?;
            }
            if tracks > 1 && self.rank.rank < readers {
                // The sum is in the order of the tracks, so it does not depend on who ran them.
                device.zeros(rows, width, &mut batch.state)?;
                for result in &batch.track_states[..tracks] {
                    device.add(&mut batch.state, result, scale)?;
                }
            }
        }
        Ok(())
    }
}
