//! What the link costs beside the experts' work, as the calls so far have shown.

use std::time::Duration;

/// The weight that the past keeps with each new measurement.
const MEMORY: f64 = 0.9;
/// A layer with fewer visits of rows to nodes shows the link's latency, and one with more its rate.
const FEW_VISITS: usize = 16;
const MANY_VISITS: usize = 24;

/// A moving average of the seconds for each unit, in which large measurements count most.
#[derive(Default)]
struct Rate {
    seconds: f64,
    units: f64,
}

impl Rate {
    fn note(&mut self, seconds: f64, units: f64) {
        (self.seconds, self.units) = (MEMORY * self.seconds + seconds, MEMORY * self.units + units);
    }

    fn get(&self) -> f64 {
        if self.units > 0.0 { self.seconds / self.units } else { 0.0 }
    }
}

#[derive(Default)]
pub(super) struct CostModel {
    pub ignores_link: bool,
    token: Rate,
    latency: Rate,
    visit: Rate,
    /// The time on the link for each second in the experts, over the same layers as `visit`.
    link_share: Rate,
}

impl CostModel {
    pub fn note_compute(&mut self, time: Duration, cost: f64) {
        self.token.note(time.as_secs_f64(), cost);
    }

    /// Records a finished layer. The times are those of its last reply.
    pub fn note_layer(&mut self, network: Duration, compute: Duration, visits: usize) {
        let seconds = network.as_secs_f64();
        match visits {
            ..FEW_VISITS => self.latency.note(seconds, 1.0),
            MANY_VISITS.. => {
                let transfer = (seconds - self.latency.get()).max(0.0);
                self.visit.note(transfer, visits as f64);
                self.link_share.note(transfer, compute.as_secs_f64());
            }
            _ => {}
        }
    }

    pub fn round_trip_seconds(&self) -> f64 {
        self.latency.get()
    }

    pub fn is_bound_by_link(&self) -> bool {
        self.link_share.get() > 1.0
    }

    /// Returns the time of sending one row to one node, in tokens on a median node.
    pub fn visit_cost(&self) -> f64 {
        let is_known = !self.ignores_link && self.token.get() > 0.0;
        if is_known { self.visit.get() / self.token.get() } else { 0.0 }
    }
}
