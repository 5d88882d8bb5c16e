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
    /// Asks a follower for its `Part` of a page. This and what follows need version 2.
    Export(PageCopy),
    Part(Bytes),
    Import(PageCopy, Bytes),
}

/// A KV page whose bytes are copied out of the cache or into it.
#[derive(Clone, Serialize, Deserialize)]
pub struct PageCopy {
    /// The copies of KV pages to make first.
    pub moves: Vec<Move>,
    /// The page, or `None` for a recurrent state, of which a follower has no part.
    pub page: Option<u32>,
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks that a message encodes to `expected`, and that those bytes decode to it again.
    fn check(message: &Message, expected: &[u8]) {
        assert_eq!(postcard::to_stdvec(message).unwrap(), expected);
        let decoded: Message = postcard::from_bytes(expected).unwrap();
        assert_eq!(postcard::to_stdvec(&decoded).unwrap(), expected);
    }

    #[test]
    fn the_layout_of_a_step_in_version_1_is_fixed() {
        let state = StatePlan {
            start: StateAt { page: 11, position: 12 },
            snapshots: vec![StateAt { page: 13, position: 14 }],
            end: StateAt { page: 15, position: 16 },
        };
        let sequence = StepSequence {
            first_position: 300,
            rows: 5,
            scored: 6,
            adapter: Some(7),
            tables: vec![PageTable { released: 8, pages: vec![9, 10] }],
            state: Some(state),
        };
        let step = Step {
            moves: vec![Move { page: 1, slot: 2, to_host: true }],
            state_moves: vec![Move { page: 3, slot: 4, to_host: false }],
            sequences: vec![sequence],
            micro_batches: 200,
        };
        let expected: [&[u8]; 7] = [
            &[7],                            // The variant.
            &[1, 1, 2, 1],                   // `moves`
            &[1, 3, 4, 0],                   // `state_moves`
            &[1, 172, 2, 5, 6, 1, 7],        // One sequence, up to its adapter.
            &[1, 8, 2, 9, 10],               // `tables`
            &[1, 11, 12, 1, 13, 14, 15, 16], // `state`
            &[200],                          // `micro_batches`
        ];
        check(&Message::Step(step), &expected.concat());
    }

    #[test]
    fn the_layouts_of_a_wipe_and_an_acceptance_in_version_1_are_fixed() {
        let wipe = Wipe { pages: vec![3, 300], states: vec![4], buffers: true };
        check(&Message::Wipe(wipe), &[10, 2, 3, 172, 2, 1, 4, 1]);
        let capacity = Capacity { pages: 300, idle_pages: 2, host_pages: 3 };
        check(&Message::Accepted(capacity), &[1, 172, 2, 2, 3]);
    }
}
