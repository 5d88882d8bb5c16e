//! One look at a node's counters.

use trackyard_cluster::Member;
use trackyard_wire::control::Load;

/// A node's counters, now and at the last look.
pub(super) struct Reading {
    pub member: Member,
    pub before: Load,
    pub now: Load,
}

impl Reading {
    /// Returns how much a counter has grown since the last look.
    pub fn growth(&self, counter: impl Fn(&Load) -> f64) -> f64 {
        (counter(&self.now) - counter(&self.before)).max(0.0)
    }

    /// Returns a counter's rate by the node's own clock, since the node may have missed a look.
    pub fn rate(&self, counter: impl Fn(&Load) -> f64) -> f64 {
        self.growth(counter) / self.growth(|load| load.age_seconds).max(1e-3)
    }
}
