//! What the nodes of a track group tell each other. Every two of them share one stream.
//!
//! The lead sends `Invite` to a node of each rank, and then `Roster` to all. Each follower opens a
//! stream with `Meet` to the followers of lower rank, and says `Ready`. The group lasts until any
//! member drops a stream.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use trackyard_generation::Failure;

#[derive(Serialize, Deserialize)]
pub enum Message {
    Invite {
        session: u64,
    },
    Accepted(Capacity),
    /// The invited node belongs to another group.
    Taken,
    /// The followers' ids, by rank.
    Roster(Vec<String>),
    Meet {
        session: u64,
        rank: u16,
    },
    Ready,
    /// Sent before the first state, with a GPU's identity and NCCL's address, if the member would
    /// use it.
    Offer(Option<([u8; 16], Vec<u8>)>),
    Step(Step),
    /// One track's rows at a sync point, as little-endian f32.
    State(Bytes),
    /// The last message, where a member knows why its step failed.
    Failed(Failure),
    Wipe(Wipe),
}

/// The size of a KV cache, in pages.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Capacity {
    pub pages: usize,
    /// The number of those pages that may hold a prefix which no sequence uses.
    pub idle_pages: usize,
    /// The number of pages in host memory, for the prefixes that a GPU evicts.
    pub host_pages: usize,
}

impl Capacity {
    /// Returns the capacity of a group that has both members.
    pub fn shared_with(self, other: Self) -> Self {
        Self {
            pages: self.pages.min(other.pages),
            idle_pages: self.idle_pages.min(other.idle_pages),
            host_pages: self.host_pages.min(other.host_pages),
        }
    }
}

/// One forward pass, as the lead has scheduled it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Step {
    /// The copies of KV pages to make, in this order, before the sequences run.
    pub moves: Vec<Move>,
    /// The copies of recurrent states to make likewise. Only the lead has such states.
    pub state_moves: Vec<Move>,
    pub sequences: Vec<StepSequence>,
    /// The most micro-batches that the step's rows are cut into.
    pub micro_batches: u8,
}

/// What sequences have released on a private track.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Wipe {
    pub pages: Vec<u32>,
    pub states: Vec<u32>,
    /// Whether a sequence has ended, whose rows may still be in the working buffers.
    pub buffers: bool,
}

/// A copy between a page of the cache and a slot in host memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Move {
    pub page: u32,
    pub slot: u32,
    pub to_host: bool,
}

/// Consecutive positions of one sequence.
#[derive(Clone, Serialize, Deserialize)]
pub struct StepSequence {
    pub first_position: u32,
    pub rows: u32,
    /// How many of the last rows need logits.
    pub scored: u32,
    pub adapter: Option<u32>,
    pub tables: Vec<PageTable>,
    pub state: Option<StatePlan>,
}

/// Where a sequence finds its recurrent state, and where it leaves it.
#[derive(Clone, Serialize, Deserialize)]
pub struct StatePlan {
    pub start: StateAt,
    /// The states to save for the prefix cache, in order.
    pub snapshots: Vec<StateAt>,
    /// The state after the sequence's rows, before any draft tokens.
    pub end: StateAt,
}

/// The page with the state after so many positions.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StateAt {
    pub page: u32,
    pub position: u32,
}

/// The pages of one sequence, in the layers that share this table.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PageTable {
    /// The number of pages that came before these, and that a window has left behind.
    pub released: u32,
    pub pages: Vec<u32>,
}
