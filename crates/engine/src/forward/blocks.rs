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
            for track in own_tracks {
                let id = TrackId { block: index, track };
                if block.tracks.len() == 1 {
                    run_track(driver, id, &mut batches)?;
                    continue;
                }
                batches.iter_mut().try_for_each(|batch| self.enter_track(batch, track))?;
                run_track(driver, id, &mut batches)?;
                for batch in &mut batches {
                    std::mem::swap(&mut batch.state, &mut batch.track_states[track]);
                }
            }
            previous = Some(block);
        }
        self.sync(&mut batches, previous, 1, group)
    }

    /// Puts the track's own copy of the state in its place, until the two are swapped back.
    fn enter_track(&self, batch: &mut MicroBatch<D>, track: usize) -> Result<()> {
        let (rows, spec) = (batch.rows(), &self.model.spec);
        let copy = &mut batch.track_states[track];
        copy_rows(&*self.device, rows, spec.width, &batch.state, copy)?;
        std::mem::swap(&mut batch.state, copy);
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
            copy_rows(device, rows, self.model.spec.width, &driver.update, &mut batch.state)?;
        }
        batch.assign(batch.scored_sequences());
        batch.context.set(device, &self.lora, &batch.sequences)
    }

    /// Brings the state after a block to the nodes that run one of the next block's tracks.
    /// Without a block, the state is the lead's embedding.
    fn sync(
        &self,
        batches: &mut [&mut MicroBatch<D>],
        block: Option<&BlockSpec>,
        next_tracks: usize,
        group: &mut dyn Group<D>,
    ) -> Result<()> {
        let (tracks, scale) = block.map_or((1, 1.0), |block| (block.tracks.len(), block.scale));
        let (device, readers) = (&*self.device, next_tracks.min(self.rank.nodes));
        self.syncs.inc_by((tracks > 1).into());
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
