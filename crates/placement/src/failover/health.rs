//! What a track remembers of the expert nodes from layer to layer, and its budget for retries.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::costs::CostModel;
use super::lateness::Lateness;
use crate::Holder;

/// A call is slow after this time plus `PATIENCE_FACTOR` times what calls of its size take on any
/// node. An overload slows them all, and so makes none overdue for long.
const LEAST_PATIENCE: Duration = Duration::from_millis(50);
const PATIENCE_FACTOR: u32 = 4;
/// The time after which a call is slow, if no call of its size has been seen.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
/// How long a node that has lost a race is avoided: twice as long each time in a row.
const FIRST_PENALTY: Duration = Duration::from_secs(1);
const LONGEST_PENALTY: Duration = Duration::from_secs(16);

/// One call may be raced for so many layers dispatched.
const LAYERS_PER_RETRY: u32 = 10;
/// The number of retries that can be saved up. Half are kept for silent nodes, which cannot be
/// waited out.
const SAVED_RETRIES: u32 = 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Overdue {
    /// The node acknowledges nothing: it is dead, frozen or cut off.
    Silent,
    Slow,
}

/// A node's health, in which less is better. A node of a worse standing gets only the pairs that no
/// better one can take.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Standing {
    pub is_silent: bool,
    is_slow: bool,
    is_draining: bool,
}

#[derive(Default)]
struct Trouble {
    /// The node's count of acknowledgements when it fell silent.
    silent_at: Option<u64>,
    penalty: Duration,
    avoided_until: Duration,
}

/// A track's memory of the expert nodes' health and of the link's cost, which outlasts each layer.
#[derive(Default)]
pub struct Failover {
    troubles: BTreeMap<Arc<str>, Trouble>,
    /// The usual time of a call, by the base-two logarithm of its cost.
    usual_times: BTreeMap<u32, Duration>,
    /// The number of layers until the retry budget is whole again.
    debt: u32,
    pub(super) costs: CostModel,
    pub(super) lateness: Lateness,
}

fn size_class(cost: f64) -> u32 {
    cost.log2() as u32
}

impl Failover {
    /// Starts with no history. With `ignores_link`, replicas are chosen by load alone.
    pub fn new(ignores_link: bool) -> Self {
        let mut failover = Self::default();
        failover.costs.ignores_link = ignores_link;
        failover
    }

    /// Returns whether recent large calls took longer on the link than in their experts.
    pub fn is_bound_by_link(&self) -> bool {
        self.costs.is_bound_by_link()
    }

    /// Returns the time that recent small calls have spent on the link.
    pub fn round_trip_seconds(&self) -> f64 {
        self.costs.round_trip_seconds()
    }

    /// Forgets the nodes that are gone.
    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.troubles.retain(|id, _| keep(id));
        self.lateness.retain(keep);
    }

    /// Returns the nodes whose replies have stayed late, if they have changed since the last call.
    pub fn take_late_nodes(&mut self) -> Option<BTreeSet<String>> {
        self.lateness.take_news()
    }

    pub(super) fn note_step(&mut self) {
        self.debt = self.debt.saturating_sub(1);
    }

    pub(super) fn may_retry(&mut self, cause: Overdue) -> bool {
        let retries = if cause == Overdue::Silent { SAVED_RETRIES } else { SAVED_RETRIES / 2 };
        let may = self.debt + LAYERS_PER_RETRY <= retries * LAYERS_PER_RETRY;
        self.debt += if may { LAYERS_PER_RETRY } else { 0 };
        may
    }

    pub(super) fn patience(&self, cost: f64) -> Duration {
        let usual = self.usual_times.get(&size_class(cost));
        usual.map_or(FIRST_PATIENCE, |usual| LEAST_PATIENCE + PATIENCE_FACTOR * *usual)
    }

    pub(super) fn note_reply(&mut self, node: &str, cost: f64, took: Duration, in_time: bool) {
        let usual = self.usual_times.entry(size_class(cost)).or_insert(took);
        *usual = (7 * *usual + took) / 8;
        if in_time && let Some(trouble) = self.troubles.get_mut(node) {
            trouble.penalty = Duration::ZERO;
        }
    }

    pub(super) fn note_silence(&mut self, node: &Arc<str>, heard: u64) {
        self.troubles.entry(node.clone()).or_default().silent_at = Some(heard);
    }

    pub(super) fn note_loss(&mut self, node: &Arc<str>, now: Duration) {
        let trouble = self.troubles.entry(node.clone()).or_default();
        trouble.penalty = (2 * trouble.penalty).clamp(FIRST_PENALTY, LONGEST_PENALTY);
        trouble.avoided_until = now + trouble.penalty;
    }

    pub(super) fn standing(
        &mut self,
        node: &Holder,
        heard: impl Fn() -> u64,
        now: Duration,
    ) -> Standing {
        let is_slow = self.lateness.is_avoided(&node.id, now);
        let mut standing = Standing { is_silent: false, is_slow, is_draining: node.draining };
        if let Some(trouble) = self.troubles.get_mut(&node.id) {
            trouble.silent_at.take_if(|count| *count != heard());
            standing.is_silent = trouble.silent_at.is_some();
            standing.is_slow |= now < trouble.avoided_until;
        }
        standing
    }
}
