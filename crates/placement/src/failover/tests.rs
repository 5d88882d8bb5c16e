//! Tests failover against dead, slow and late nodes, on a virtual clock.

use super::*;
use crate::Holder;

const WAIT: Duration = Duration::from_secs(15);
const MS: Duration = Duration::from_millis(1);

/// A track, and nodes that all hold the two experts of one layer.
struct Bench {
    failover: Failover,
    replicas: Replicas,
    now: Duration,
    /// How long each node takes for a call. It is `None` for a dead node.
    times: Vec<Option<Duration>>,
    calls: Vec<usize>,
}

/// Makes a layer with two pairs in each row.
fn new_gather() -> Gather {
    Gather::new((0..).map(|pair| pair / 2).zip(shards()), WAIT)
}

fn shards() -> Vec<ShardId> {
    vec![ShardId::new(0, 0), ShardId::new(0, 1)]
}

impl Bench {
    /// Returns a bench that has been warmed up with calls of 2 ms.
    fn new(nodes: usize) -> Self {
        let held: crate::ShardSet = shards().into_iter().collect();
        let holder = |n: usize| Holder {
            adapters: Default::default(),
            id: n.to_string().into(),
            speed: 1.0,
            draining: false,
            held: held.clone(),
        };
        let (replicas, times) =
            (Replicas::new((0..nodes).map(holder).collect()), vec![Some(2 * MS); nodes]);
        let mut bench =
            Self { failover: Failover::default(), replicas, now: MS, times, calls: vec![0; nodes] };
        bench.layers(10);
        bench
    }

    fn layer(&mut self) -> Result<Duration, ShardId> {
        let (mut gather, start, mut due) = (new_gather(), self.now, Vec::new());
        while !gather.is_done() {
            let heard = |node: usize| self.times[node].map_or(0, |_| self.now.as_millis() as u64);
            if self.now.as_millis().is_multiple_of(PROBE_PAUSE.as_millis()) {
                gather.tick(&mut self.failover, &self.replicas, heard, self.now);
            }
            for action in gather.poll(&mut self.failover, &self.replicas, heard, self.now)? {
                if let Action::Send { call, node, .. } = action {
                    self.calls[node] += 1;
                    due.extend(self.times[node].map(|time| (self.now + time, call)));
                }
            }
            self.now += MS;
            for (_, call) in due.extract_if(.., |(at, _)| *at <= self.now) {
                gather.replied(call, Duration::ZERO, Duration::ZERO, &mut self.failover, self.now);
            }
        }
        Ok(self.now - start)
    }

    /// Runs layers. Returns the time of the longest, and the number of calls that each node got.
    fn layers(&mut self, count: usize) -> (Duration, Vec<usize>) {
        self.calls.fill(0);
        ((0..count).map(|_| self.layer().unwrap()).max().unwrap(), self.calls.clone())
    }
}

#[test]
fn a_dead_node_costs_one_pause_and_is_used_again_when_it_returns() {
    let mut bench = Bench::new(2);
    bench.times[0] = None;
    let (longest, calls) = bench.layers(2000);
    assert!(longest <= 7 * PROBE_PAUSE && calls[0] == 1, "{longest:?} {calls:?}");
    bench.times[0] = Some(2 * MS);
    assert_eq!(bench.layers(10).1, [10, 10]);
}

#[test]
fn silence_is_noticed_long_before_a_large_call_is_due() {
    let mut bench = Bench::new(2);
    bench.times.fill(Some(500 * MS));
    bench.layers(30);
    bench.times[0] = None;
    assert!(bench.layer().unwrap() <= 500 * MS + 7 * PROBE_PAUSE);
}

#[test]
fn a_slow_node_is_raced_and_tried_ever_less_often() {
    let mut bench = Bench::new(2);
    bench.times[0] = Some(900 * MS);
    let (longest, calls) = bench.layers(8000);
    assert!(longest < 90 * MS && (4..=6).contains(&calls[0]), "{longest:?} {calls:?}");
}

#[test]
fn busy_nodes_are_not_dead_and_get_few_retries() {
    let mut bench = Bench::new(2);
    bench.times.fill(Some(3000 * MS));
    let (longest, calls) = bench.layers(100);
    assert!(longest == 3000 * MS && calls.iter().sum::<usize>() <= 204, "{longest:?} {calls:?}");
}

#[test]
fn retries_stay_within_their_budget() {
    let mut bench = Bench::new(3);
    let mut calls = 0;
    // The usual time is kept at nothing, so that every call is overdue.
    for _ in 0..1000 {
        (0..40).for_each(|_| bench.failover.note_reply("", 7.0, Duration::ZERO, false));
        bench.times.fill(Some(100 * MS));
        calls += bench.layers(1).1.iter().sum::<usize>();
    }
    assert!((2100..=2110).contains(&calls), "{calls}");
}

#[test]
fn a_wedged_last_copy_fails_the_step_in_bounded_time() {
    let mut bench = Bench::new(1);
    bench.times[0] = Some(Duration::from_secs(9999));
    assert!(bench.layer().is_err());
    assert!((CALL_LIMIT + WAIT..=2 * CALL_LIMIT + WAIT).contains(&bench.now));
}

#[test]
fn a_draining_node_gets_only_what_no_other_holds() {
    let mut bench = Bench::new(2);
    bench.replicas.nodes[0].draining = true;
    assert_eq!(bench.layers(5).1, [0, 5]);
}

#[test]
fn a_link_counts_as_slow_by_its_rate_and_not_by_its_latency() {
    for (latency, transfer, is_slow) in [(50, 5, false), (1, 30, true)] {
        let mut failover = Failover::default();
        for _ in 0..9 {
            failover.costs.note_layer(latency * MS, MS, 2);
            failover.costs.note_layer((latency + transfer) * MS, 20 * MS, 200);
        }
        assert_eq!(failover.is_bound_by_link(), is_slow);
    }
}

#[test]
fn a_missing_copy_is_waited_for_while_loading_advances() {
    let (mut gather, mut failover) = (new_gather(), Failover::default());
    let mut fails_at = |now: Duration, loading: Duration| {
        gather.note_loading(loading);
        gather.poll(&mut failover, &Replicas::default(), |_| 0, now).is_err()
    };
    assert!((0..100).all(|step| !fails_at(step * WAIT / 2, step * WAIT / 2)));
    assert!(!fails_at(50 * WAIT, 99 * WAIT / 2) && fails_at(51 * WAIT, 99 * WAIT / 2));
}

#[test]
fn a_node_that_is_always_a_little_late_is_avoided_and_reported_until_it_recovers() {
    let mut bench = Bench::new(2);
    bench.times[0] = Some(12 * MS);
    let (start, calls) = (bench.now, bench.layers(20_000).1);
    assert!(bench.now - start < 20_000 * 2 * MS * 21 / 20, "{:?} {calls:?}", bench.now - start);
    assert_eq!(bench.failover.take_late_nodes(), Some(["0".into()].into()));
    bench.times[0] = Some(2 * MS);
    bench.layers(9000);
    assert_eq!(bench.failover.take_late_nodes(), Some([].into()));
    assert_eq!(bench.layers(10).1, [10, 10]);
}

#[test]
fn nodes_that_are_late_by_turns_or_by_little_stay_in_use() {
    for (times, takes_turns) in [([30, 2], true), ([3, 2], false)] {
        let mut bench = Bench::new(2);
        bench.times = times.map(|time| Some(time * MS)).into();
        for _ in 0..2000 {
            assert_eq!(bench.layers(1).1, [1, 1]);
            bench.times.rotate_left(takes_turns.into());
        }
    }
}
