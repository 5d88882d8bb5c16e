//! What the nodes of a track group tell each other. Every two of them share one stream.
//!
//! The lead sends `Invite` to a node of each rank, and then `Roster` to all. Each follower opens a
//! stream with `Meet` to the followers of lower rank, and says `Ready`. The group lasts until any
//! member drops a stream.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::generation::Failure;

#[derive(Serialize, Deserialize)]
pub enum Message {
    Invite {
        session: u64,
    },
    Accepted {
        kv_pages: u32,
    },
    /// It belongs to another group.
    Taken,
    /// The followers' ids, by rank.
    Roster(Vec<String>),
    Meet {
        session: u64,
        rank: u16,
    },
    Ready,
    /// Before the first state: a GPU's identity and NCCL's address, if the member would use it.
    Offer(Option<([u8; 16], Vec<u8>)>),
    Step(Vec<Stretch>),
    /// One track's rows at a sync point, as little-endian f32.
    State(Bytes),
    /// The last message, where a member knows why its step failed.
    Failed(Failure),
}

/// Consecutive positions of one sequence.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stretch {
    pub first_position: u32,
    pub rows: u32,
    /// How many of the last rows need logits.
    pub scored: u32,
    pub adapter: Option<u32>,
    pub tables: Vec<PageTable>,
}

/// The pages of one sequence, in the layers that share this table.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PageTable {
    /// Pages that came before these, and that a window has left behind.
    pub released: u32,
    pub pages: Vec<u32>,
}
