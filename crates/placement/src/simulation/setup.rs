//! The simulation's sizes, its clock, and its tally of what has happened.

use std::time::Duration;

use crate::PROBE_PAUSE;

// Times are in ticks of `PROBE_PAUSE`. Leases and links are shorter than real ones, so that a
// schedule holds many.
pub(super) const LEASE: u32 = 30;
pub(super) const IDLE_LIMIT: u32 = 15;
pub(super) const LONGEST_DELAY: u32 = 12;
pub(super) const FAULTS_END: u32 = 300;
pub(super) const DEADLINE: u32 = 1200;

pub(super) const LAYERS: usize = 2;
pub(super) const EXPERTS: usize = 8;
pub(super) const SHARDS: usize = LAYERS * EXPERTS;

pub(super) fn time(tick: u32) -> Duration {
    tick * PROBE_PAUSE
}

/// How often each thing happened, so that a schedule that tests nothing shows.
#[derive(Default, Debug)]
pub(super) struct Tally {
    pub layers: u64,
    pub failed_layers: u64,
    pub races: u64,
    pub late_replies: u64,
    pub drops: u64,
    pub hot_copies: u64,
}
