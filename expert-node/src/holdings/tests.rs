//! Tests the decisions to load and drop shards, on a virtual clock.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

const SHARDS: usize = 12;
const BYTES: u64 = 10;
const START: Duration = Duration::ZERO;

fn id(expert: usize) -> ShardId {
    ShardId::new(0, expert)
}

fn set(experts: &[usize]) -> ShardSet {
    experts.iter().copied().map(id).collect()
}

fn plan(experts: &[usize]) -> Assignment {
    Assignment { planned: set(experts), kept: set(&[]), keeps_all: false, stamp: 1, speed: 1.0 }
}

/// Stands for the token counts of shards that no track uses.
fn idle(_: ShardId) -> Option<u64> {
    Some(0)
}

fn empty() -> Holdings {
    Holdings::new((0..SHARDS).map(|expert| (id(expert), BYTES)).collect())
}

/// Returns a node that has been given these shards, and has loaded none.
fn assigned(experts: &[usize]) -> Holdings {
    let mut holdings = empty();
    holdings.obey(Some(&plan(experts)), idle, START);
    holdings
}

/// Begins every load that is due and fits, and returns the shards in that order.
fn begin_all(holdings: &mut Holdings, limit_bytes: u64, now: Duration) -> Vec<ShardId> {
    let mut queue = holdings.missing(|_| 1, now);
    std::iter::from_fn(|| holdings.begin_load(&mut queue, limit_bytes, 0)).collect()
}

/// Returns a node that offers these shards.
fn holding(experts: &[usize]) -> Holdings {
    let mut holdings = assigned(experts);
    begin_all(&mut holdings, u64::MAX, START).into_iter().for_each(|id| holdings.loaded(id));
    holdings
}

#[test]
fn a_shard_takes_memory_while_it_loads_and_is_offered_only_afterwards() {
    let mut holdings = assigned(&[3]);
    assert_eq!(begin_all(&mut holdings, BYTES, START), [id(3)]);
    assert_eq!((holdings.used_bytes(), holdings.offered().len()), (BYTES, 0));
    assert!(holdings.missing(|_| 0, START).is_empty() && !holdings.is_settled());
    holdings.loaded(id(3));
    assert!(*holdings.offered() == set(&[3]) && holdings.is_settled());
}

#[test]
fn the_rarest_shards_load_first_and_those_that_failed_last() {
    let mut holdings = assigned(&[0]);
    begin_all(&mut holdings, BYTES, START);
    holdings.load_failed(id(0), "gone".into(), 0, START);
    holdings.obey(Some(&plan(&[0, 1, 2, 3])), idle, START);
    let copies = |shard: ShardId| [0, 2, 0, 1][usize::from(shard.expert)];
    assert_eq!(holdings.missing(copies, RETRY_PAUSE / 2), [1, 3, 2].map(id));
    assert_eq!(holdings.missing(copies, RETRY_PAUSE), [0, 1, 3, 2].map(id));
}

#[test]
fn a_shard_that_does_not_fit_holds_up_no_smaller_one() {
    let mut holdings = Holdings::new([(id(0), 30), (id(1), 10), (id(2), 10), (id(3), 10)].into());
    holdings.obey(Some(&plan(&[0, 1, 2, 3])), idle, START);
    assert_eq!(begin_all(&mut holdings, 25, START), [1, 2].map(id));
}

#[test]
fn a_missing_record_drops_nothing_and_an_unknown_shard_is_ignored() {
    let mut holdings = holding(&[1, SHARDS]);
    holdings.obey(None, idle, START);
    assert!(*holdings.offered() == set(&[1]) && holdings.is_settled());
}

#[test]
fn old_copies_are_kept_when_the_assignment_says_so_but_never_loaded() {
    let mut holdings = holding(&[0, 1]);
    holdings.obey(Some(&Assignment { keeps_all: true, ..plan(&[]) }), idle, START);
    assert_eq!(*holdings.offered(), set(&[0, 1]));
    holdings.obey(Some(&Assignment { kept: set(&[1, 2]), ..plan(&[]) }), idle, START);
    assert_eq!(*holdings.offered(), set(&[1]));
    assert!(holdings.missing(|_| 0, START).is_empty());
}

#[test]
fn a_withdrawn_shard_keeps_its_memory_until_tracks_stop_using_it() {
    let mut holdings = holding(&[0]);
    holdings.obey(Some(&plan(&[1])), |_| Some(5), START);
    assert!(holdings.offered().is_empty());
    for (now, tokens) in [(QUIET / 2, 5), (QUIET, 6), (3 * QUIET / 2, 6)] {
        assert!(holdings.take_unused(|_| Some(tokens), now).is_empty(), "at {now:?}");
        assert!(begin_all(&mut holdings, BYTES, now).is_empty());
    }
    assert_eq!(holdings.take_unused(|_| Some(6), 2 * QUIET), [id(0)]);
    assert_eq!(begin_all(&mut holdings, BYTES, 2 * QUIET), [id(1)]);
}

#[test]
fn a_withdrawn_shard_that_is_wanted_again_needs_no_load() {
    let mut holdings = holding(&[0]);
    holdings.obey(Some(&plan(&[])), idle, START);
    holdings.obey(Some(&plan(&[0])), idle, START);
    assert!(holdings.is_settled() && holdings.take_unused(idle, 9 * QUIET).is_empty());
}

#[test]
fn a_failed_load_frees_its_memory_and_is_forgotten_with_its_plan() {
    let mut holdings = assigned(&[0]);
    begin_all(&mut holdings, BYTES, START);
    holdings.load_failed(id(0), "gone".into(), 0, START);
    assert_eq!((holdings.used_bytes(), holdings.trouble()), (0, Some("gone")));
    assert!(holdings.waiting_for(true).unwrap().contains("(gone)"));
    holdings.obey(Some(&plan(&[])), idle, START);
    assert!(holdings.trouble().is_none() && holdings.is_settled());
}

#[test]
fn a_node_is_ready_with_its_first_shards_and_stays_so_while_it_gets_more() {
    assert!(empty().waiting_for(false).unwrap().contains("the controller"));
    assert_eq!(assigned(&[0]).waiting_for(false).unwrap(), "its shards to load");
    assert_eq!(assigned(&[0]).waiting_for(true), None);
    assert_eq!(holding(&[0]).waiting_for(false), None);
}

#[test]
fn reading_a_bad_copy_again_and_again_is_no_progress_but_an_outage_is_forgiven() {
    for (read_bytes, advancing_attempts) in [(1, MAX_FUTILE_READS), (0, 9)] {
        let mut holdings = assigned(&[0]);
        for attempt in 0..9 {
            let now = attempt * RETRY_PAUSE;
            assert_eq!(begin_all(&mut holdings, BYTES, now), [id(0)]);
            assert_eq!(holdings.is_advancing(), attempt < advancing_attempts);
            holdings.load_failed(id(0), "bad".into(), read_bytes, now);
        }
        holdings.obey(Some(&plan(&[0, 1])), idle, 9 * RETRY_PAUSE);
        begin_all(&mut holdings, 2 * BYTES, 9 * RETRY_PAUSE);
        assert!(holdings.is_advancing(), "another shard may yet load");
    }
}

/// A node under random assignments, failures and traffic, with its own account of the device.
struct Simulation {
    random: StdRng,
    holdings: Holdings,
    limit_bytes: u64,
    now: Duration,
    assignment: Assignment,
    loading: Vec<ShardId>,
    loaded: ShardSet,
    tokens: [u64; SHARDS],
    used_at: [Option<Duration>; SHARDS],
    drops: usize,
}

/// Returns the size of a shard in the simulation, where sizes differ.
fn size(shard: &ShardId) -> u64 {
    1 + u64::from(shard.expert % 3)
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        Self {
            holdings: Holdings::new((0..SHARDS).map(id).map(|it| (it, size(&it))).collect()),
            limit_bytes: random.random_range(3..20),
            random,
            now: START,
            assignment: plan(&[]),
            loading: Vec::new(),
            loaded: set(&[]),
            tokens: [0; SHARDS],
            used_at: [None; SHARDS],
            drops: 0,
        }
    }

    /// Makes a random assignment that fits the node's memory.
    fn reassign(&mut self) {
        self.assignment = plan(&[]);
        let mut free_bytes = self.limit_bytes;
        for shard in (0..SHARDS).map(id) {
            if size(&shard) <= free_bytes && self.random.random_bool(0.4) {
                free_bytes -= size(&shard);
                let Assignment { planned, kept, .. } = &mut self.assignment;
                if self.random.random_bool(0.8) { planned } else { kept }.insert(shard);
            }
        }
    }

    /// Runs one round. Unless it is calm, the assignment may change, loads may fail, and tracks
    /// may call any loaded shard.
    fn round(&mut self, is_calm: bool) {
        self.now += QUIET.mul_f64(self.random.random_range(0.1..0.9));
        if !is_calm && self.random.random_bool(0.2) {
            self.reassign();
        }
        for expert in self.loaded.iter().map(|shard| usize::from(shard.expert)) {
            if !is_calm && self.random.random_bool(0.3) {
                self.tokens[expert] += 1;
                self.used_at[expert] = Some(self.now);
            }
        }
        let tokens = |shard: ShardId| Some(self.tokens[usize::from(shard.expert)]);
        self.holdings.obey(Some(&self.assignment), tokens, self.now);
        let wanted = self.loaded.iter().filter(|shard| self.assignment.wants(shard));
        assert!(wanted.eq(self.holdings.offered().iter()));

        for shard in self.holdings.take_unused(tokens, self.now) {
            assert!(self.loaded.remove(&shard) && !self.assignment.wants(&shard));
            assert!(
                self.used_at[usize::from(shard.expert)].is_none_or(|at| at + QUIET <= self.now)
            );
            self.drops += 1;
        }
        for shard in begin_all(&mut self.holdings, self.limit_bytes, self.now) {
            assert!(self.assignment.planned.contains(&shard));
            assert!(!self.loaded.contains(&shard) && !self.loading.contains(&shard));
            self.loading.push(shard);
        }
        let used_bytes: u64 = self.loaded.iter().chain(&self.loading).map(size).sum();
        assert!(used_bytes == self.holdings.used_bytes() && used_bytes <= self.limit_bytes);

        for shard in std::mem::take(&mut self.loading) {
            match if is_calm { 0 } else { self.random.random_range(0..3) } {
                0 => {
                    self.holdings.loaded(shard);
                    self.loaded.insert(shard);
                }
                1 => self.holdings.load_failed(shard, "gone".into(), 0, self.now),
                _ => self.loading.push(shard),
            }
        }
    }
}

#[test]
fn any_schedule_stays_within_memory_drops_only_unused_shards_and_settles() {
    let mut drops = 0;
    for seed in 0..200 {
        println!("seed {seed}");
        let mut node = Simulation::new(seed);
        (0..60).for_each(|_| node.round(false));
        (0..50).for_each(|_| node.round(true));
        assert!(node.holdings.is_settled() && node.holdings.trouble().is_none());
        assert!(node.assignment.planned.is_subset(&node.loaded));
        assert_eq!(*node.holdings.offered(), node.loaded);
        drops += node.drops;
    }
    assert!(drops > 500, "the schedules dropped only {drops} shards");
}
