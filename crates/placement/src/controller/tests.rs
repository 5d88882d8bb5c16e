//! Tests the controller's decisions, with nodes that obey at once and a virtual clock.

use super::*;

const LEASE: Duration = Duration::from_secs(5);

struct Cluster {
    controller: Controller,
    placement: Placement,
    view: ClusterView,
    now: Duration,
}

impl Cluster {
    /// Returns a settled cluster with eight shards at one replica.
    fn new(ids: &[&str]) -> Self {
        let shards = (0..8).map(|expert| (ShardId::new(0, expert), 1)).collect();

        let mut cluster = Self {
            controller: Controller::new(shards, 1, LEASE, 0),
            placement: Placement::default(),
            view: ClusterView::default(),
            now: Duration::ZERO,
        };
        ids.iter().for_each(|id| cluster.join(id));
        cluster.settle();
        cluster
    }

    fn join(&mut self, id: &str) {
        self.view.experts.push(Report { id: id.into(), memory_bytes: 100, ..Report::default() });
    }

    /// Lets time pass. Returns how many shards each node should hold, if the controller decides.
    fn decide(&mut self, later: Duration) -> Option<Vec<usize>> {
        self.now += later;
        self.placement = self.controller.decide(&self.placement, &self.view, self.now)?;
        Some(self.placement.nodes.values().map(|a| a.planned.union(&a.kept).count()).collect())
    }

    fn settle(&mut self) -> Vec<usize> {
        for _ in 0..5 {
            self.decide(Duration::ZERO).unwrap();
            for report in &mut self.view.experts {
                let assignment = &self.placement.nodes[&report.id];
                let kept = assignment.kept.intersection(&report.held);
                report.held = assignment.planned.iter().chain(kept).copied().collect();
                report.stamp = assignment.stamp;
            }
        }
        self.decide(Duration::ZERO).unwrap()
    }
}

#[test]
fn a_silent_node_keeps_its_shards_for_one_lease() {
    let mut cluster = Cluster::new(&["a", "b"]);
    let (before, b) = (cluster.placement.clone(), cluster.view.experts.pop().unwrap());
    assert_eq!(cluster.decide(Duration::ZERO), None);
    cluster.view.experts.push(b);
    assert!(cluster.decide(LEASE / 2).is_some() && cluster.placement == before);
    cluster.view.experts.pop();
    assert_eq!(
        [LEASE, LEASE / 2, LEASE / 2].map(|t| cluster.decide(t)),
        [None, None, Some(vec![8])]
    );
}

#[test]
fn a_lost_placement_is_rebuilt_after_a_lease_from_what_nodes_hold() {
    let mut cluster = Cluster::new(&["a", "b"]);
    cluster.placement = Placement::default();
    assert!(cluster.decide(Duration::ZERO).is_none() && cluster.decide(LEASE).is_some());
    let kept = |report: &Report| cluster.placement.nodes[&report.id].planned == report.held;
    assert!(cluster.view.experts.iter().all(kept));
}

#[test]
fn a_restarted_node_is_given_what_it_has_cached() {
    let mut cluster = Cluster::new(&["a", "b", "c"]);
    let cached = cluster.view.experts[1].held.clone();
    cluster.join("d");
    cluster.view.experts[3].cached = cached.clone();
    assert!(cluster.decide(Duration::ZERO).is_none());
    cluster.view.experts.remove(1);
    assert!(cluster.decide(LEASE / 4).is_none() && cluster.decide(LEASE).is_some());
    assert_eq!(cluster.placement.nodes["d"].planned, cached);
}

#[test]
fn an_old_copy_stays_until_its_replacement_is_loaded_confirmed_and_reached() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.view.tracks = vec![["a".into()].into()];
    cluster.join("b");
    assert_eq!(cluster.decide(Duration::ZERO).unwrap(), [8, 4]);
    let Assignment { planned, stamp, .. } = cluster.placement.nodes["b"].clone();
    cluster.view.experts[1].held = planned;
    cluster.view.tracks[0].insert("b".into());
    assert_eq!(cluster.decide(Duration::ZERO).unwrap(), [8, 4]);
    cluster.view.experts[1].stamp = stamp;
    cluster.view.tracks.push(["a".into()].into());
    assert_eq!(cluster.decide(Duration::ZERO).unwrap(), [8, 4]);
    cluster.view.experts[1].stamp = cluster.placement.nodes["b"].stamp;
    assert_eq!(cluster.decide(Duration::ZERO).unwrap(), [8, 4]);
    cluster.view.tracks.pop();
    assert_eq!(cluster.decide(Duration::ZERO).unwrap(), [4, 4]);
}

#[test]
fn a_draining_node_hands_over_but_keeps_what_has_nowhere_to_go() {
    let mut cluster = Cluster::new(&["a", "b"]);
    cluster.view.experts[0].draining = true;
    cluster.view.experts[1].memory_bytes = 7;
    assert_eq!(cluster.settle(), [1, 7]);
}

#[test]
fn a_node_that_no_track_reaches_is_replaced_unless_all_are() {
    let mut cluster = Cluster::new(&["a", "b"]);
    cluster.view.tracks = vec![BTreeSet::new()];
    assert_eq!([LEASE, LEASE].map(|later| cluster.decide(later).unwrap()), [[4, 4], [4, 4]]);
    cluster.view.tracks[0].insert("b".into());
    assert_eq!(cluster.settle(), [0, 8]);
    cluster.view.tracks[0].insert("a".into());
    assert_eq!(cluster.settle(), [4, 4]);
}

#[test]
fn shards_leave_a_node_that_does_not_load_them_if_another_can() {
    for (cannot_load, room, expected) in [(true, 8, [8, 0]), (false, 8, [8, 0]), (true, 6, [6, 2])]
    {
        let mut cluster = Cluster::new(&[]);
        ["a", "b"].iter().for_each(|id| cluster.join(id));
        cluster.view.experts[0].memory_bytes = room;
        cluster.decide(Duration::ZERO);
        for later in [Duration::ZERO, LEASE] {
            let [a, b] = &mut cluster.view.experts[..] else { panic!() };
            let stamp = |id: &str| cluster.placement.nodes[id].stamp;
            (a.stamp, b.stamp) = (stamp("a"), if cannot_load { stamp("b") } else { 0 });
            b.cannot_load = cannot_load;
            cluster.decide(later);
        }
        assert_eq!(["a", "b"].map(|id| cluster.placement.nodes[id].planned.len()), expected);
    }
}

#[test]
fn a_lost_last_copy_is_replaced_at_once_and_its_node_gets_its_shards_back() {
    let mut cluster = Cluster::new(&["a", "b"]);
    cluster.view.tracks = vec![["a".into(), "b".into()].into()];
    let b = cluster.view.experts.pop().unwrap();
    assert_eq!(cluster.decide(Duration::ZERO), None, "a track still reaches it");
    cluster.view.tracks[0].remove("b");
    assert_eq!(cluster.decide(Duration::ZERO), Some(vec![8]));
    cluster.view.experts.push(b);
    cluster.decide(Duration::ZERO).unwrap();
    let has_its_own = |report: &Report| cluster.placement.nodes[&report.id].planned == report.held;
    assert!(cluster.view.experts.iter().all(has_its_own));
}

#[test]
fn a_late_node_keeps_its_shards_while_others_with_room_get_copies_of_them() {
    for (room, copies) in [(8, [8, 4]), (7, [4, 4])] {
        let mut cluster = Cluster::new(&["a", "b"]);
        cluster.view.experts[0].memory_bytes = room;
        cluster.view.late.insert("b".into());
        assert_eq!(cluster.settle(), copies);
        let held = cluster.view.experts[1].held.clone();
        cluster.view.late.clear();
        assert_eq!(cluster.settle(), [4, 4]);
        assert!(cluster.view.experts[1].held.intersection(&held).count() > 0);
    }
}

#[test]
fn nodes_that_return_one_by_one_are_given_what_only_their_caches_have() {
    for sizes in [[3, 3, 2], [1, 1, 6], [6, 1, 1]] {
        let mut cluster = Cluster::new(&[]);
        let mut shards = (0..8).map(|expert| ShardId::new(0, expert));
        for (id, size) in ["a", "b", "c"].into_iter().zip(sizes) {
            cluster.join(id);
            let cached: ShardSet = shards.by_ref().take(size).collect();
            cluster.view.experts.last_mut().unwrap().cached = cached.clone();
            cluster.decide(Duration::ZERO);
            cluster.decide(LEASE).unwrap();
            let assignment = &cluster.placement.nodes[id];
            assert!(cached.is_subset(&assignment.planned), "{id} of {sizes:?}");
            // The checkpoint is out of reach, so nothing else is loaded.
            let report = cluster.view.experts.last_mut().unwrap();
            (report.held, report.stamp) = (std::mem::take(&mut report.cached), assignment.stamp);
        }
    }
}
