//! Track groups: the nodes that run one sequence together.
//!
//! A node takes a rank from the cluster's records, and loads that rank's tracks. Each node of rank
//! 0 leads: it invites one node of every other rank, and does so again whenever one is lost.

mod follow;
mod lead;
mod messages;
mod rank;
mod session;
mod sync;

pub(crate) use self::follow::Joiner;
pub(crate) use self::lead::{CurrentSession, Lead};
pub(crate) use self::rank::{take_rank, track_peers, until_surplus};
pub(crate) use self::session::Session;
pub(crate) use self::sync::Syncer;
