//! Takes a cluster from what its nodes hold to the plan, without ever dropping a last copy.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::traffic::Traffic;
use crate::{Node, Policy, ShardId, ShardSet, Usage, plan};

/// The share of the planned bytes that may move in one round. The next round waits until they have
/// arrived.
const MOVE_SHARE: f64 = 0.1;

/// The shards that one expert node is told to hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub planned: ShardSet,
    /// Old copies that the node must not drop yet, and need not load.
    pub kept: ShardSet,
    /// Whether the node must keep all that it holds. This is set in its first assignment, since it
    /// may hold more than is known, from assignments that were forgotten.
    pub keeps_all: bool,
    /// A number that changes with the three fields above. A node's record repeats the stamp that it
    /// has obeyed, and until then the node may be about to drop anything.
    pub stamp: u64,
    /// The node's speed, as a multiple of the median node's.
    pub speed: f64,
}

impl Assignment {
    /// Returns whether the node may hold the shard now.
    pub fn wants(&self, shard: &ShardId) -> bool {
        self.keeps_all || self.planned.contains(shard) || self.kept.contains(shard)
    }
}

/// The assignment of every expert node, by id.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub nodes: BTreeMap<String, Assignment>,
}

impl Placement {
    /// Returns a node's relative speed, or 1 if the record has no believable one.
    pub fn speed(&self, node: &str) -> f64 {
        self.nodes.get(node).map(|a| a.speed).filter(|s| (1e-3..1e3).contains(s)).unwrap_or(1.0)
    }
}

/// What an expert node says of itself.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub id: String,
    pub host: String,
    pub zone: String,
    pub preemptible: bool,
    pub memory_bytes: u64,
    pub draining: bool,
    /// Whether the node finds no source for some shard.
    pub cannot_load: bool,
    pub held: ShardSet,
    /// The shards that the node found in its disk cache at its start, and has yet to load.
    pub cached: ShardSet,
    pub stamp: u64,
}

/// What the controller knows of the cluster when it decides.
#[derive(Clone, Debug, Default)]
pub struct ClusterView {
    /// The expert nodes that answer.
    pub experts: Vec<Report>,
    /// The expert nodes that have a record, whether or not they answer.
    pub registered: Vec<String>,
    /// For each track, the expert nodes that it reaches.
    pub tracks: Vec<BTreeSet<String>>,
    /// The expert nodes whose replies some track keeps getting late.
    pub late: BTreeSet<String>,
}

/// The placement decisions of one elected router, for one term.
pub struct Controller {
    shards: BTreeMap<ShardId, u64>,
    replicas: usize,
    lease: Duration,
    traffic: Traffic,
    round_is_due: bool,
    last_stamp: u64,
    /// Nodes that do not answer, or that have come with a cache, and since when.
    awaited: BTreeMap<String, Duration>,
    /// Nodes of the placement that have answered in this term.
    met: BTreeSet<String>,
    /// Nodes that answer the controller and no track, and since when.
    cut_off: BTreeMap<String, Duration>,
    /// Nodes that cannot load or have not obeyed: with which stamp, and since when.
    lagging: BTreeMap<String, (u64, Duration)>,
    /// Nodes that have lagged for a lease, and until when they are spared new shards.
    stuck: BTreeMap<String, Duration>,
    /// The time since which plans have been put off.
    waiting_since: Option<Duration>,
}

/// Makes `since` hold exactly `ids`. Those that it had keep their times, and new ones get `now`.
fn keep_first_times<'a>(
    since: &mut BTreeMap<String, Duration>,
    ids: impl Iterator<Item = &'a String>,
    now: Duration,
) {
    *since = ids.map(|id| (id.clone(), since.get(id).copied().unwrap_or(now))).collect();
}

impl Controller {
    /// Starts a term. Stamps count on from `seed`, which no other term may come near.
    pub fn new(
        shards: BTreeMap<ShardId, u64>,
        replicas: usize,
        lease: Duration,
        seed: u64,
    ) -> Self {
        Self {
            shards,
            replicas,
            lease,
            traffic: Traffic::default(),
            round_is_due: false,
            last_stamp: seed,
            awaited: BTreeMap::new(),
            met: BTreeSet::new(),
            cut_off: BTreeMap::new(),
            lagging: BTreeMap::new(),
            stuck: BTreeMap::new(),
            waiting_since: None,
        }
    }

    /// Starts a round: the next plan may follow the traffic.
    pub fn observe(&mut self, usages: Vec<(String, Usage)>, now: Duration) {
        self.traffic.record(usages, self.shards.len(), now);
        self.round_is_due = true;
    }

    /// Returns whether time alone may change the next decision.
    pub fn is_waiting(&self, now: Duration) -> bool {
        let in_grace = |since: &Duration| now < *since + 2 * self.lease;
        let is_watched = !self.lagging.is_empty() || !self.stuck.is_empty();
        is_watched || self.waiting_since.is_some() || self.cut_off.values().any(in_grace)
    }

    /// Returns whether to put off planning. It may only be etcd or this router that was away, and
    /// nodes that start together should be planned together. So a missing node, or a missing
    /// placement, gets one lease to turn up.
    fn must_wait(&mut self, current: &Placement, view: &ClusterView, now: Duration) -> bool {
        let live: BTreeSet<_> = view.experts.iter().map(|report| &report.id).collect();
        let placed = current.nodes.iter().filter(|(_, a)| !a.planned.is_empty()).map(|(id, _)| id);
        let expected = placed.chain(&view.registered);
        // A node with a cache has been restarted, and its former self may still seem to answer.
        let is_back = |r: &&Report| !r.cached.is_empty() && !current.nodes.contains_key(&r.id);
        let restarted = view.experts.iter().filter(is_back).map(|report| &report.id);
        keep_first_times(
            &mut self.awaited,
            expected.filter(|id| !live.contains(id)).chain(restarted),
            now,
        );
        self.met.retain(|id| current.nodes.contains_key(id));
        self.met.extend(live.iter().copied().cloned());
        self.traffic.retain_nodes(|id| view.experts.iter().any(|report| report.id == id));

        let since = *self.waiting_since.get_or_insert(now);
        let is_lost = current.nodes.is_empty() && view.experts.iter().any(|r| !r.held.is_empty());
        let in_grace = |since: &Duration| now < *since + self.lease;
        let waits = (is_lost && in_grace(&since)) || self.awaited.values().any(in_grace);
        // One loss after another must not put off repairs for ever.
        if waits && now < since + 2 * self.lease && !self.has_lost_last_copy(current, view) {
            return true;
        }
        self.waiting_since = None;
        false
    }

    /// Returns whether a node that neither this router nor any track reaches any more had a shard's
    /// only copy. Streams then stand still, which is worse than copies that prove needless.
    fn has_lost_last_copy(&self, current: &Placement, view: &ClusterView) -> bool {
        let is_lost = |id: &String| {
            self.met.contains(id)
                && view.experts.iter().all(|report| report.id != *id)
                && view.tracks.iter().all(|links| !links.contains(id))
        };
        let lost = current.nodes.iter().filter(|(id, _)| is_lost(id));
        let mut shards = lost.flat_map(|(_, assignment)| assignment.planned.iter());
        !view.experts.is_empty()
            && !view.tracks.is_empty()
            && shards.any(|id| view.experts.iter().all(|report| !report.held.contains(id)))
    }

    /// Returns the late nodes that tracks could not avoid, since no other has some of their shards.
    /// They are left out of the plan if the others can hold the model, and keep their copies
    /// meanwhile.
    fn on_standby(&self, current: &Placement, view: &ClusterView) -> BTreeSet<String> {
        let staying = view.experts.iter().filter(|report| !report.draining);
        let (late, prompt): (Vec<_>, Vec<_>) = staying.partition(|r| view.late.contains(&r.id));
        let largest = self.shards.values().copied().max().unwrap_or(1).max(1);
        let able = prompt.iter().filter(|report| !self.stuck.contains_key(&report.id));
        let room = able.map(|r| r.memory_bytes / largest * largest).fold(0, u64::saturating_add);
        let plan_of = |report: &Report| current.nodes.get(&report.id).map(|a| &a.planned);
        let is_sole =
            |id: &ShardId| prompt.iter().filter_map(|r| plan_of(r)).all(|plan| !plan.contains(id));
        let is_due = |plan: &ShardSet| plan.is_empty() || plan.iter().any(is_sole);
        let fits = room >= self.shards.values().sum();
        let due = late.into_iter().filter(|report| fits && plan_of(report).is_some_and(is_due));
        due.map(|report| report.id.clone()).collect()
    }

    /// Finds the nodes that do not follow their assignments. A node may answer and yet be cut off
    /// from etcd, or from the checkpoint.
    fn note_stuck(&mut self, current: &Placement, view: &ClusterView, now: Duration) {
        let lags = |r: &&Report| {
            r.cannot_load || current.nodes.get(&r.id).is_some_and(|a| a.stamp != r.stamp)
        };
        let lagging = view.experts.iter().filter(lags).map(|report| {
            let before = self.lagging.get(&report.id);
            let before = before.filter(|(stamp, _)| report.cannot_load || *stamp == report.stamp);
            (report.id.clone(), (report.stamp, before.map_or(now, |&(_, since)| since)))
        });
        self.lagging = lagging.collect();
        self.stuck.retain(|_, until| now < *until);
        let overdue = self.lagging.iter().filter(|(_, (_, since))| now >= *since + self.lease);
        self.stuck.extend(overdue.map(|(id, _)| (id.clone(), now + 3 * self.lease)));
    }

    /// Returns the next placement, which must replace `current` and no later one. Returns `None`
    /// while planning is put off.
    pub fn decide(
        &mut self,
        current: &Placement,
        view: &ClusterView,
        now: Duration,
    ) -> Option<Placement> {
        let ids = view.experts.iter().map(|report| &report.id);
        let unreached = |id: &&String| view.tracks.iter().all(|links| !links.contains(*id));
        keep_first_times(
            &mut self.cut_off,
            ids.filter(|_| !view.tracks.is_empty()).filter(unreached),
            now,
        );
        self.note_stuck(current, view, now);
        if self.must_wait(current, view, now) {
            return None;
        }
        let standby = self.on_standby(current, view);
        let plans = self.plan(current, view, &standby, now);
        let speeds = view.experts.iter().map(|report| self.speed(current, &report.id));
        let speeds: Vec<_> = speeds.collect();
        let kept = self.old_copies_needed(current, view, &plans, &standby);

        let mut next = Placement::default();
        for (((report, planned), kept), speed) in
            view.experts.iter().zip(plans).zip(kept).zip(speeds)
        {
            let before = current.nodes.get(&report.id);
            let keeps_all = before.is_none_or(|a| a.keeps_all && a.stamp != report.stamp);
            let same = before
                .filter(|a| (&a.planned, &a.kept, a.keeps_all) == (&planned, &kept, keeps_all));
            self.last_stamp += u64::from(same.is_none());
            let stamp = same.map_or(self.last_stamp, |same| same.stamp);
            next.nodes
                .insert(report.id.clone(), Assignment { planned, kept, keeps_all, stamp, speed });
        }
        Some(next)
    }

    fn speed(&self, current: &Placement, id: &str) -> f64 {
        self.traffic.speed(id).unwrap_or_else(|| current.speed(id))
    }

    /// Returns the planned shards of each expert node. One that is leaving or on standby gets
    /// nothing.
    fn plan(
        &mut self,
        current: &Placement,
        view: &ClusterView,
        standby: &BTreeSet<String>,
        now: Duration,
    ) -> Vec<ShardSet> {
        let is_cut_off =
            |id: &String| self.cut_off.get(id).is_some_and(|&since| now >= since + self.lease);
        // If no node is reached, it is the tracks that are cut off.
        let blames_nodes = view.experts.iter().any(|r| !r.draining && !is_cut_off(&r.id));
        let stays = |r: &Report| {
            !(r.draining || standby.contains(&r.id) || blames_nodes && is_cut_off(&r.id))
        };
        let stays: Vec<bool> = view.experts.iter().map(stays).collect();
        let node = |report: &Report| Node {
            host: report.host.clone(),
            zone: report.zone.clone(),
            preemptible: report.preemptible,
            memory_bytes: report.memory_bytes,
            speed: self.speed(current, &report.id),
            is_stuck: self.stuck.contains_key(&report.id),
            planned: match current.nodes.get(&report.id).filter(|a| !a.planned.is_empty()) {
                Some(assignment) => assignment.planned.clone(),
                None => report.held.union(&report.cached).copied().collect(),
            },
            held: report.held.clone(),
            cached: report.cached.clone(),
        };
        let staying = view.experts.iter().zip(&stays).filter(|(_, stays)| **stays);
        let nodes: Vec<_> = staying.map(|(report, _)| node(report)).collect();

        let at_rest = nodes.iter().all(|node| node.planned.is_subset(&node.held));
        let follows = at_rest && std::mem::take(&mut self.round_is_due);
        let move_share = if follows { MOVE_SHARE } else { 0.0 };
        let policy = Policy { replicas: self.replicas, move_share };
        let mut plans = plan(&self.traffic.weigh(&self.shards), &nodes, policy).into_iter();
        stays
            .iter()
            .map(|stays| stays.then(|| plans.next()).flatten().unwrap_or_default())
            .collect()
    }

    /// Returns, for each expert node, what it holds beyond its plan and must not drop yet.
    ///
    /// A copy goes once all its replacements are in use. A node that needs the room for its own
    /// plan waits for one replacement only.
    fn old_copies_needed(
        &self,
        current: &Placement,
        view: &ClusterView,
        plans: &[ShardSet],
        standby: &BTreeSet<String>,
    ) -> Vec<ShardSet> {
        let (mut in_use, mut arriving, mut staying) = <(ShardSet, ShardSet, ShardSet)>::default();
        for (report, planned) in view.experts.iter().zip(plans) {
            let assignment = current.nodes.get(&report.id);
            let obeys = assignment.is_some_and(|a| a.stamp == report.stamp);
            let is_trusted = obeys && view.tracks.iter().all(|links| links.contains(&report.id));
            let stays = |id: &&ShardId| assignment.is_none_or(|a| a.wants(id));
            staying.extend(report.held.iter().filter(stays));
            for id in planned.iter() {
                let is_used = is_trusted && report.held.contains(id);
                if is_used { &mut in_use } else { &mut arriving }.insert(*id);
            }
        }
        let for_node = |(report, planned): (&Report, &ShardSet)| {
            let mut old = report.held.clone();
            if let Some(assignment) = current.nodes.get(&report.id) {
                // A copy that was let go is called back only if it has become the last.
                old.retain(|id| assignment.wants(id) || !staying.contains(id));
                // The node may have loaded more than its record shows yet.
                old.extend(assignment.planned.iter());
                old.extend(assignment.kept.iter().filter(|_| assignment.stamp != report.stamp));
            }
            // Calls to a node on standby show when it has recovered.
            let keeps = standby.contains(&report.id);
            let is_needed = |id: &&ShardId| keeps || !in_use.contains(id) || arriving.contains(id);
            let old = old.difference(planned).filter(|id| self.shards.contains_key(id));
            let mut kept: ShardSet = old.filter(is_needed).copied().collect();
            let bytes: u64 = planned.union(&kept).filter_map(|id| self.shards.get(id)).sum();
            if bytes > report.memory_bytes {
                kept.retain(|id| !in_use.contains(id));
            }
            kept
        };
        view.experts.iter().zip(plans).map(for_node).collect()
    }
}

#[cfg(test)]
mod tests;
