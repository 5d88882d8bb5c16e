//! The engine's view of a track group: the nodes that run one sequence together.

use std::ops::Range;

use anyhow::Result;
use bytes::Bytes;
use trackyard_experts::is_device_lost;
use trackyard_generation::Failure;
use trackyard_kernels::Device;
use trackyard_model::even_share;

use crate::step::{Capacity, PageCopy, Step, Wipe};

/// A node's place in its track group.
#[derive(Clone, Copy)]
pub struct GroupRank {
    pub rank: usize,
    pub nodes: usize,
}

impl GroupRank {
    pub const ALONE: Self = Self { rank: 0, nodes: 1 };

    /// Returns whether this node is the lead, which schedules and samples for its group.
    pub fn leads(self) -> bool {
        self.rank == 0
    }

    /// Returns the tracks that this node runs of a block with `count` tracks.
    pub fn tracks(self, count: usize) -> Range<usize> {
        even_share(count, self.nodes, self.rank)
    }
}

/// One micro-batch at the end of a track block.
pub struct SyncPoint<'a, D: Device> {
    /// Each track's result. A node has only those of its own tracks so far.
    pub states: &'a mut [D::Rows],
    pub rows: usize,
    pub width: usize,
    /// The members below this rank need all results, since they run the next block.
    pub readers: usize,
}

/// Connects an engine with the other members of its track group.
pub trait Group<D: Device> {
    /// Identifies this meeting of members. The caches start empty whenever it changes.
    fn id(&self) -> u64;
    /// Returns the capacity that all members have in a pool, given this node's own.
    fn capacity(&self, pool: usize, own: Capacity) -> Capacity;
    /// Has the followers run a step along with the lead.
    fn announce(&mut self, step: &Step) -> Result<()>;
    fn announce_wipe(&mut self, wipe: &Wipe) -> Result<()>;
    /// Returns whether all followers can copy pages, which those of an earlier release cannot.
    fn copies_pages(&self) -> bool {
        true
    }
    /// Returns each follower's part of a page.
    fn export_page(&mut self, copy: &PageCopy) -> Result<Vec<Bytes>>;
    /// Gives each follower its part of a page.
    fn import_page(&mut self, copy: &PageCopy, parts: Vec<Bytes>) -> Result<()>;
    /// Sends a follower's part of a page to its lead.
    fn hand_in(&mut self, part: Bytes) -> Result<()>;
    /// Sends this node's results to the readers, and receives the others if it is a reader.
    fn sync(&mut self, device: &D, point: SyncPoint<D>) -> Result<()>;
    /// Tells the other members why a step has failed, and ends the group.
    fn abort(&mut self, failure: &Failure);
}

/// The group of a node that runs all tracks itself. It outlives a failed step.
pub struct Alone;

impl<D: Device> Group<D> for Alone {
    fn id(&self) -> u64 {
        0
    }

    fn capacity(&self, _: usize, own: Capacity) -> Capacity {
        own
    }

    fn announce(&mut self, _: &Step) -> Result<()> {
        Ok(())
    }

    fn announce_wipe(&mut self, _: &Wipe) -> Result<()> {
        Ok(())
    }

    fn export_page(&mut self, _: &PageCopy) -> Result<Vec<Bytes>> {
        Ok(Vec::new())
    }

    fn import_page(&mut self, _: &PageCopy, _: Vec<Bytes>) -> Result<()> {
        Ok(())
    }

    fn hand_in(&mut self, _: Bytes) -> Result<()> {
        Ok(())
    }

    fn sync(&mut self, _: &D, _: SyncPoint<D>) -> Result<()> {
        Ok(())
    }

    fn abort(&mut self, _: &Failure) {}
}

/// Ends the group over a failed step, and returns what to tell clients. A lost device stays an
/// error, since it must end the node.
pub(crate) fn abort<D: Device>(group: &mut dyn Group<D>, error: anyhow::Error) -> Result<Failure> {
    if is_device_lost(&*error) {
        return Err(error);
    }
    tracing::warn!("a step failed: {error}");
    let failure = error.downcast().unwrap_or_else(|error| Failure::Internal(error.to_string()));
    group.abort(&failure);
    Ok(failure)
}
