//! Finds the expert nodes whose replies are late by more than their help is worth.
//!
//! A node that is paused again and again, or has a bad link, misses no deadline and reports short
//! times for its work. Yet each layer waits for it, however small its share. So the time that its
//! calls spend outside its queue and its compute is compared with another node's, layer by layer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

/// A node is judged after so many calls, or sooner once they have lost so much time.
const TRIAL_CALLS: u32 = 128;
const LEAST_LOST_SECONDS: f64 = 0.25;
/// One call counts for at most this beyond twice the other node's time, so that one pause of a node
/// decides nothing.
const MOST_DELAY_SECONDS: f64 = 0.04;
/// How long a late node is avoided before its next trial: twice as long each time in a row.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MOST_DOUBLINGS: u32 = 4;
/// A node is reported after so many late trials in a row.
const REPORTED_TRIALS: u32 = 3;
/// The weight of one call in a node's usual time on the network.
const CALL_WEIGHT: f64 = 1.0 / 32.0;
/// The number of layers in a row that may go to one node alone, before one is spread to compare the
/// nodes.
const MOST_LONE_LAYERS: u32 = 16;

/// Where a call that counted has spent its time, in seconds.
pub(super) struct Timing {
    pub node: Arc<str>,
    pub network: f64,
    pub compute: f64,
}

#[derive(Default)]
struct Trial {
    calls: u32,
    /// The seconds that the node's calls have spent on the network beyond the other node's.
    lost: f64,
    /// The other node's whole time, which at worst doubles without this one.
    saved: f64,
}

#[derive(Default)]
struct Record {
    usual_network: f64,
    trial: Trial,
    late_trials: u32,
    avoided_until: Duration,
}

#[derive(Default)]
pub(super) struct Lateness {
    records: BTreeMap<Arc<str>, Record>,
    lone_layers: u32,
    has_news: bool,
}

impl Record {
    fn is_reported(&self) -> bool {
        self.late_trials >= REPORTED_TRIALS
    }

    fn note(&mut self, own: &Timing, other: &Timing, now: Duration) {
        let (trial, saved) = (&mut self.trial, other.network + other.compute);
        trial.lost += (own.network - other.network).min(MOST_DELAY_SECONDS + 2.0 * saved);
        (trial.saved, trial.calls) = (trial.saved + saved, trial.calls + 1);
        if trial.lost >= LEAST_LOST_SECONDS && trial.lost > trial.saved && trial.calls > 4 {
            self.avoided_until = now + FIRST_PAUSE * (1 << self.late_trials.min(MOST_DOUBLINGS));
            (self.late_trials, self.trial) = (self.late_trials.saturating_add(1), Trial::default());
        } else if trial.calls >= TRIAL_CALLS {
            (self.late_trials, self.trial) = (0, Trial::default());
        }
    }
}

impl Lateness {
    pub fn note_layer(&mut self, timings: &[Timing], now: Duration) {
        self.lone_layers = if timings.len() > 1 { 0 } else { self.lone_layers.saturating_add(1) };
        for own in timings {
            // The other node is the median by its past, so that luck in this layer cancels out.
            let usual = |it: &&Timing| self.records.get(&it.node).map_or(0.0, |r| r.usual_network);
            let mut others: Vec<_> = timings.iter().filter(|it| it.node != own.node).collect();
            others.sort_by(|a, b| usual(a).total_cmp(&usual(b)));
            let other = others.get(others.len().saturating_sub(1) / 2);
            let record = self.records.entry(own.node.clone()).or_default();
            if let Some(other) = other.filter(|_| now >= record.avoided_until) {
                let was_reported = record.is_reported();
                record.note(own, other, now);
                self.has_news |= record.is_reported() != was_reported;
            }
        }
        for own in timings {
            let usual = &mut self.records.entry(own.node.clone()).or_default().usual_network;
            *usual += CALL_WEIGHT * (own.network - *usual);
        }
    }

    pub fn wants_comparison(&self) -> bool {
        self.lone_layers >= MOST_LONE_LAYERS
    }

    pub fn is_avoided(&self, node: &str, now: Duration) -> bool {
        self.records.get(node).is_some_and(|record| now < record.avoided_until)
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        for (_, record) in self.records.extract_if(.., |id, _| !keep(id)) {
            self.has_news |= record.is_reported();
        }
    }

    pub fn take_news(&mut self) -> Option<BTreeSet<String>> {
        let reported = self.records.iter().filter(|(_, record)| record.is_reported());
        std::mem::take(&mut self.has_news).then(|| reported.map(|(id, _)| id.to_string()).collect())
    }
}
