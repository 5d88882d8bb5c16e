//! Track groups: the nodes that run one sequence together.
//!
//! A node takes a rank from the cluster's records, and loads that rank's tracks. Each node of rank
//! 0 leads: it invites one node of every other rank, and does so again whenever one is lost.

mod follow;
mod lead;
mod rank;
mod session;
mod sync;

use std::ops::Range;

use trackyard_cluster::{Node, Peers, Role};
use trackyard_model::dealt;

pub(crate) use self::follow::Follower;
pub(crate) use self::lead::{Current, keep_group};
pub(crate) use self::rank::{take_rank, until_surplus};
pub(crate) use self::session::{Order, Session};
pub(crate) use self::sync::Syncer;

/// For a group to form once its lead has found a node of each rank.
const MEETING_LIMIT: std::time::Duration = std::time::Duration::from_secs(5);

/// Links to the other track nodes, where groups need them.
pub(crate) fn track_peers(node: &Node, nodes: usize) -> Peers {
    Peers::new(node, if nodes > 1 { &[Role::Track] } else { &[] })
}

/// A node's place in its group.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub rank: usize,
    pub nodes: usize,
}

impl Seat {
    pub const ALONE: Self = Self { rank: 0, nodes: 1 };

    pub fn leads(self) -> bool {
        self.rank == 0
    }

    /// Its share of a block with this many tracks.
    pub fn tracks(self, count: usize) -> Range<usize> {
        dealt(count, self.nodes, self.rank)
    }
}
