//! Gets each pair of token and expert answered exactly once, whatever the nodes do.
//!
//! A call that is overdue is not given up: its pairs are sent to other replicas as well. A reply
//! is a sum, so it counts whole or not at all, and the first to arrive cancels its rivals.

mod costs;
mod health;
mod lateness;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use self::health::Failover;
use self::health::Overdue;
use self::lateness::Timing;
use crate::replicas::{Demand, Pair, Share, choose};
use crate::{Replicas, ShardId, WeightsId};

/// How often a node that owes a reply is asked for a sign of life.
pub const PROBE_PAUSE: Duration = Duration::from_millis(15);
/// The number of unanswered probes in a row that makes a node silent. They are counted, not timed,
/// since it may be the track that stalls.
const SILENT_PROBES: u32 = 5;
/// A node whose worker is stuck still acknowledges packets, so a call needs its own limit.
const CALL_LIMIT: Duration = Duration::from_secs(60);
/// The pause before a node that failed a call is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Up to this many pairs, the bytes that a spread layer adds to the link hardly count.
const SMALL_LAYER_PAIRS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId(u32);

/// What a [`Gather`] asks its caller to do. Nodes are indices of the [`Replicas`] that were polled
/// with.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Send these pairs, which are in order, to a node. `again` says that some were sent before.
    Send { call: CallId, node: usize, pairs: Vec<usize>, again: bool },
    /// Drop a call, since its reply would not count.
    Cancel(CallId),
    /// Send something that the node's network thread acknowledges.
    Probe(usize),
}

struct Call {
    node: Arc<str>,
    pairs: Vec<usize>,
    /// The call's predicted time, in tokens on a median node. `queued_cost` adds the calls ahead of
    /// it.
    cost: f64,
    queued_cost: f64,
    sent_at: Duration,
    heard: Option<u64>,
    unanswered_probes: u32,
    overdue: Option<Overdue>,
}

/// The dispatch of one layer of one step, until every token-expert pair has been counted.
#[derive(Default)]
pub struct Gather {
    /// Each pair's shard and row.
    shards: Vec<ShardId>,
    rows: Vec<usize>,
    /// The adapter of each row. This is empty if no row has one.
    adapters: Vec<Option<u32>>,
    /// The number of the track's other layers whose calls may be in the nodes' queues.
    ahead: usize,
    /// The number of rows sent so far, counting a row once for each node that it visits.
    visits: usize,
    counted: Vec<bool>,
    uncounted: usize,
    calls: BTreeMap<CallId, Call>,
    issued: u32,
    cancelled: Vec<CallId>,
    timings: Vec<Timing>,
    /// When each node last failed a call.
    failures: BTreeMap<Arc<str>, Duration>,
    /// The time since which some pair has found no node, or has been let down by one.
    stuck_since: Option<Duration>,
    wait: Duration,
}

impl Gather {
    /// Starts a layer. Each pair is a row and a shard, in order of row. A pair may be without a
    /// working replica for `wait`, counted from the latest advance of any loading.
    pub fn new(pairs: impl IntoIterator<Item = (usize, ShardId)>, wait: Duration) -> Self {
        let (rows, shards): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        let (counted, uncounted) = (vec![false; shards.len()], shards.len());
        Self { shards, rows, counted, uncounted, wait, ..Self::default() }
    }

    /// Says how many of the track's other layers may have calls ahead of this one's.
    pub fn behind(self, ahead: usize) -> Self {
        Self { ahead, ..self }
    }

    pub fn with_adapters(self, adapters: Vec<Option<u32>>) -> Self {
        Self { adapters, ..self }
    }

    fn weights_of(&self, pair: usize) -> WeightsId {
        let adapter = self.adapters.get(self.rows[pair]).copied().flatten();
        WeightsId { shard: self.shards[pair], adapter }
    }

    /// Returns whether a pair can be run only without its adapter. Waiting would hold up the other
    /// rows.
    pub fn lacks_part(&self, replicas: &Replicas) -> bool {
        let pairs = 0..if self.adapters.is_empty() { 0 } else { self.shards.len() };
        pairs
            .filter(|&pair| !self.counted[pair])
            .any(|pair| replicas.lacks_part(self.weights_of(pair)))
    }

    pub fn is_done(&self) -> bool {
        self.uncounted == 0
    }

    /// Records a reply. If it counts, returns its time on the network, which is all but that in
    /// queues and in compute.
    pub fn replied(
        &mut self,
        id: CallId,
        queued: Duration,
        compute: Duration,
        failover: &mut Failover,
        now: Duration,
    ) -> Option<Duration> {
        let call = self.calls.remove(&id)?;
        let took = now - call.sent_at;
        failover.note_reply(&call.node, call.queued_cost, took, call.overdue.is_none());
        failover.costs.note_compute(compute, call.cost);
        call.pairs.iter().for_each(|&pair| self.counted[pair] = true);
        self.uncounted -= call.pairs.len();
        let is_rival = |_: &CallId, other: &mut Call| other.pairs.iter().any(|&p| self.counted[p]);
        for (id, rival) in self.calls.extract_if(.., is_rival) {
            if rival.overdue.is_some() {
                failover.note_loss(&rival.node, now);
                // The rival was raced as slow before it could be found silent.
                if let Some(heard) = rival.heard.filter(|_| rival.unanswered_probes > 0) {
                    failover.note_silence(&rival.node, heard);
                }
            }
            self.cancelled.push(id);
        }
        let network = took.saturating_sub(queued + compute);
        let [network_seconds, compute_seconds] = [network, compute].map(|it| it.as_secs_f64());
        self.timings.push(Timing {
            node: call.node,
            network: network_seconds,
            compute: compute_seconds,
        });
        if self.is_done() {
            // Large calls queue for the track's own link, which is no node's fault.
            if self.shards.len() <= SMALL_LAYER_PAIRS || !failover.is_bound_by_link() {
                failover.lateness.note_layer(&self.timings, now);
            }
            failover.costs.note_layer(network, compute, self.visits);
        }
        Some(network)
    }

    /// Records that some node's loading advanced at that time, so a missing copy may be on its way.
    pub fn note_loading(&mut self, at: Duration) {
        self.stuck_since = self.stuck_since.map(|since| since.max(at));
    }

    /// Records that a node refused the call, or that its link broke.
    pub fn failed(&mut self, id: CallId, now: Duration) {
        if let Some(call) = self.calls.remove(&id) {
            self.failures.insert(call.node, now);
            self.stuck_since.get_or_insert(now);
        }
    }

    /// Finds overdue calls, and probes their nodes. Call this every [`PROBE_PAUSE`], and then poll.
    /// `heard` counts a node's acknowledgements.
    pub fn tick(
        &mut self,
        failover: &mut Failover,
        replicas: &Replicas,
        heard: impl Fn(usize) -> u64,
        now: Duration,
    ) -> Vec<Action> {
        let (mut actions, mut lost) = (Vec::new(), Vec::new());
        for (&id, call) in &mut self.calls {
            let elapsed = now - call.sent_at;
            let Some(node) = replicas.index_of(&call.node).filter(|_| elapsed < CALL_LIMIT) else {
                failover.note_loss(&call.node, now);
                lost.push(id);
                continue;
            };
            let count = heard(node);
            let is_quiet = call.heard.replace(count) == Some(count);
            call.unanswered_probes = if is_quiet { call.unanswered_probes + 1 } else { 0 };
            call.overdue = if call.unanswered_probes >= SILENT_PROBES {
                failover.note_silence(&call.node, count);
                Some(Overdue::Silent)
            } else {
                (elapsed > failover.patience(call.queued_cost)).then_some(Overdue::Slow)
            };
            if elapsed >= PROBE_PAUSE / 2 {
                actions.push(Action::Probe(node));
            }
        }
        for id in lost {
            self.failed(id, now);
            self.cancelled.push(id);
        }
        actions
    }

    /// Returns the calls to send and to cancel. Call this at first, and after anything has
    /// happened. Fails with a shard that has no working replica once the wait is over.
    pub fn poll(
        &mut self,
        failover: &mut Failover,
        replicas: &Replicas,
        heard: impl Fn(usize) -> u64,
        now: Duration,
    ) -> Result<Vec<Action>, ShardId> {
        let mut actions: Vec<_> = self.cancelled.drain(..).map(Action::Cancel).collect();
        let mut unsent = self.pairs_without(|_| true);
        if unsent.is_empty() && self.calls.values().all(|call| call.overdue.is_none()) {
            return Ok(actions);
        }

        let has_waited = self.stuck_since.is_some_and(|since| now >= since + self.wait);
        let standing = |(index, node): (usize, &crate::Holder)| {
            let failed_at = self.failures.get(&node.id);
            let is_barred = failed_at.is_some_and(|&at| has_waited || now < at + RETRY_PAUSE);
            (!is_barred).then(|| failover.standing(node, || heard(index), now))
        };
        let mut standings: Vec<_> = replicas.nodes.iter().enumerate().map(standing).collect();
        let has_holder = |weights, standings: &[Option<_>]| {
            replicas.holders_of(weights).any(|node| standings[node].is_some())
        };
        let without_holder =
            unsent.extract_if(.., |pair| !has_holder(self.weights_of(*pair), &standings));
        if let Some(pair) = without_holder.last() {
            if now >= *self.stuck_since.get_or_insert(now) + self.wait {
                return Err(self.shards[pair]);
            }
        } else if self.failures.is_empty() {
            self.stuck_since = None;
        }
        if self.issued == 0 {
            failover.note_step();
        }
        // The choice by load spreads a layer, which shows whether one node is always late.
        let compares =
            failover.lateness.wants_comparison() && self.shards.len() <= SMALL_LAYER_PAIRS;
        let visit_cost = if compares { 0.0 } else { failover.costs.visit_cost() };
        self.send(&unsent, replicas, visit_cost, &standings, now, &mut actions);

        // Overdue calls are raced by nodes that show no sign of trouble.
        let overdue = self.calls.iter().filter_map(|(&id, call)| Some((id, call.overdue?)));
        let overdue: Vec<_> = overdue.collect();
        for (node, standing) in replicas.nodes.iter().zip(&mut standings) {
            let is_late = overdue.iter().any(|(id, _)| self.calls[id].node == node.id);
            standing.take_if(|standing| is_late || standing.is_silent);
        }
        for (id, cause) in overdue {
            let mut pairs = self.pairs_without(|call| call.overdue.is_none());
            pairs.retain(|pair| self.calls[&id].pairs.binary_search(pair).is_ok());
            // Unless all have another replica, the call must be waited for anyway.
            let can_race = pairs.iter().all(|&pair| has_holder(self.weights_of(pair), &standings));
            if can_race && !pairs.is_empty() && failover.may_retry(cause) {
                self.send(&pairs, replicas, visit_cost, &standings, now, &mut actions);
            }
        }
        Ok(actions)
    }

    /// Returns the uncounted pairs that are in no call of this kind.
    fn pairs_without(&self, kind: impl Fn(&Call) -> bool) -> Vec<usize> {
        let mut covered = self.counted.clone();
        for call in self.calls.values().filter(|call| kind(call)) {
            call.pairs.iter().for_each(|&pair| covered[pair] = true);
        }
        (0..covered.len()).filter(|&pair| !covered[pair]).collect()
    }

    /// Makes calls that take each pair to one of its holders with the best standing.
    fn send(
        &mut self,
        pairs: &[usize],
        replicas: &Replicas,
        visit_cost: f64,
        standings: &[Option<impl Ord + Copy>],
        now: Duration,
        actions: &mut Vec<Action>,
    ) {
        let again = self.issued > 0;
        let (mut by_shard, mut demands, mut wanted) = (BTreeMap::new(), Vec::new(), Vec::new());
        for &pair in pairs {
            // Rows stay together, and read the expert once, if all its copies have their adapters.
            let weights @ WeightsId { shard, adapter } = self.weights_of(pair);
            let narrows_holders =
                |_: &u32| replicas.holders_of(weights).count() < replicas.holders(shard).len();
            let demand =
                *by_shard.entry((shard, adapter.filter(narrows_holders))).or_insert_with(|| {
                    let holders = replicas.holders_of(weights);
                    let best = holders.clone().filter_map(|node| standings[node]).min();
                    let holders = holders.filter(|&node| standings[node] == best).collect();
                    demands.push(Demand { tokens: 0, holders });
                    demands.len() - 1
                });
            demands[demand].tokens += 1;
            wanted.push(Pair { row: self.rows[pair], demand });
        }
        let speeds: Vec<_> = replicas.nodes.iter().map(|node| node.speed).collect();
        let shares = choose(&wanted, &demands, &speeds, visit_cost).into_iter().enumerate();
        for (node, Share { pairs: own, rows, cost }) in shares.filter(|(_, share)| share.rows > 0) {
            let pairs: Vec<_> = own.into_iter().map(|index| pairs[index]).collect();
            self.visits += rows;
            self.issued += 1;
            let call = Call {
                node: replicas.nodes[node].id.clone(),
                pairs: pairs.clone(),
                cost,
                queued_cost: cost * (1 + self.ahead) as f64,
                sent_at: now,
                heard: None,
                unanswered_probes: 0,
                overdue: None,
            };
            self.calls.insert(CallId(self.issued), call);
            actions.push(Action::Send { call: CallId(self.issued), node, pairs, again });
        }
    }
}
