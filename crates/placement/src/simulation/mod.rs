//! The controller and failover in a cluster without I/O, under seeded schedules of faults.

mod expert;
mod setup;
mod track;

use std::collections::{BTreeMap, BTreeSet};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use self::setup::{DEADLINE, EXPERTS, FAULTS_END, IDLE_LIMIT, LEASE, SHARDS, Tally, time};
use self::{expert::Expert, track::Track};
use crate::{ClusterView, Controller, Placement, Report, ShardId};

const SEEDS: u64 = 3000;

struct World {
    random: SmallRng,
    now: u32,
    replicas: usize,
    experts: Vec<Expert>,
    track: Track,
    controller: Controller,
    placement: Placement,
    etcd_back_at: u32,
}

fn controller(replicas: usize, random: &mut SmallRng) -> Controller {
    let shards = (0..SHARDS).map(|i| (ShardId::new(i / EXPERTS, i % EXPERTS), 1)).collect();
    Controller::new(shards, replicas, time(LEASE), random.random::<u64>() / 2)
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let replicas = random.random_range(1..=3);
        let controller = controller(replicas, &mut random);

        let mut world = Self {
            random,
            now: 0,
            replicas,
            experts: Vec::new(),
            track: Track::default(),
            controller,
            placement: Placement::default(),
            etcd_back_at: 0,
        };
        (0..world.random.random_range(1..6)).for_each(|_| world.start_expert(None));
        world
    }

    fn start_expert(&mut self, restarted: Option<usize>) {
        let random = &mut self.random;
        let fresh = Report {
            host: random.random_range(0..4).to_string(),
            zone: random.random_range(0..2).to_string(),
            preemptible: random.random_bool(0.2),
            memory_bytes: random.random_range(2..=SHARDS as u64 + 4),
            ..Report::default()
        };
        let old = restarted.map(|index| &self.experts[index].truth);
        let report = old.map_or(fresh, |old| Report { cached: old.held.clone(), ..old.clone() });
        let (id, held) = (format!("{:02}", self.experts.len()), Default::default());
        self.experts.push(Expert::new(Report { id, held, draining: false, stamp: 0, ..report }));
    }

    fn inject_fault(&mut self) {
        let victim = self.random.random_range(0..self.experts.len());
        let (now, until) = (self.now, self.now + self.random.random_range(2..3 * LEASE));
        let expert = &mut self.experts[victim];
        match self.random.random_range(0..14) {
            0 => expert.kill(now),
            1 => {
                expert.kill(now);
                self.start_expert(Some(victim));
            }
            2 => expert.frozen_until = until,
            3 => expert.cut_off_until = until,
            4 => expert.slow_until = until,
            5 => expert.truth.draining = true,
            6 => self.controller = controller(self.replicas, &mut self.random),
            7 => self.etcd_back_at = until,
            8 => {
                (self.etcd_back_at, self.placement) = (until, Placement::default());
                self.controller = controller(self.replicas, &mut self.random);
            }
            9 => self.track.hot_expert = self.random.random_range(0..EXPERTS),
            10 => expert.without_etcd_until = until,
            11 => expert.without_sources_until = until,
            _ => self.start_expert(None),
        }
    }

    fn control(&mut self) {
        let linked = || self.experts.iter().filter(|expert| expert.answers_router(self.now));
        if self.now.is_multiple_of(20) && self.now < FAULTS_END {
            let usages = linked().map(|expert| (expert.truth.id.clone(), expert.usage.clone()));
            self.controller.observe(usages.collect(), time(self.now));
        }
        let reached = self.experts.iter().filter(|expert| expert.answers_track(self.now));
        let alive =
            self.experts.iter().filter(|e| e.died_at.is_none_or(|at| self.now < at + LEASE));
        let view = ClusterView {
            experts: linked().filter_map(|expert| expert.seen_by_router.latest.clone()).collect(),
            registered: alive.map(|expert| expert.truth.id.clone()).collect(),
            tracks: vec![reached.map(|expert| expert.truth.id.clone()).collect()],
            late: self
                .experts
                .iter()
                .filter(|e| self.now < e.slow_until)
                .map(|e| e.truth.id.clone())
                .collect(),
        };
        if let Some(next) = self.controller.decide(&self.placement, &view, time(self.now)) {
            for expert in &mut self.experts {
                let assignment = next.nodes.get(&expert.truth.id).cloned();
                assignment
                    .into_iter()
                    .for_each(|a| expert.orders.send(a, self.now, &mut self.random));
            }
            self.placement = next;
        }
    }

    fn tick(&mut self, tally: &mut Tally) {
        self.now += 1;
        if self.now < FAULTS_END && self.random.random_bool(0.04) {
            self.inject_fault();
        }
        if self.now >= self.etcd_back_at && self.random.random_bool(0.25) {
            self.control();
        }
        for index in 0..self.experts.len() {
            for shard in self.experts[index].tick(self.now, &self.placement, &mut self.random) {
                // A node that has died since the decision is a fault, not the move's doing.
                let witness = |expert: &Expert| {
                    expert.truth.held.contains(&shard)
                        && expert
                            .died_at
                            .is_none_or(|at| self.experts[index].decided_at <= at + IDLE_LIMIT)
                };
                assert!(self.experts.iter().any(witness), "a move took the last copy of {shard}");
                tally.drops += 1;
            }
        }
        self.track.tick(&mut self.experts, self.now, &mut self.random, tally);
    }

    fn staying(&self) -> impl Iterator<Item = &Report> {
        self.experts.iter().filter(|e| e.died_at.is_none() && !e.truth.draining).map(|e| &e.truth)
    }

    /// Returns whether every node holds just its plan, and the plan has all the copies that there
    /// is room for.
    fn has_converged(&self) -> bool {
        let mut copies = BTreeMap::<ShardId, usize>::new();
        self.staying()
            .flat_map(|r| r.held.iter())
            .for_each(|id| *copies.entry(*id).or_default() += 1);
        let is_settled = |report: &Report| {
            let assignment = self.placement.nodes.get(&report.id);
            assignment
                .is_some_and(|a| a.planned == report.held && a.kept.is_empty() && !a.keeps_all)
        };
        let lacking = copies.iter().filter(|(_, count)| **count < self.replicas).map(|(id, _)| *id);
        let lacking: BTreeSet<_> = lacking.collect();
        let has_no_room =
            |r: &Report| r.held.len() as u64 == r.memory_bytes || lacking.is_subset(&r.held);
        copies.len() == SHARDS
            && self.staying().all(|report| is_settled(report) && has_no_room(report))
            && self.experts.iter().all(|expert| expert.died_at.is_some() || !expert.truth.draining)
    }
}

fn run(seed: u64, tally: &mut Tally) {
    let mut world = World::new(seed);
    while world.now < FAULTS_END + 7 * LEASE {
        world.tick(tally);
    }
    while world.staying().map(|report| report.memory_bytes).sum::<u64>() < SHARDS as u64 {
        world.start_expert(None);
    }
    let mut calm = 0;
    while calm < 2 * LEASE {
        assert!(world.now < DEADLINE, "no convergence: {:#?}", world.placement);
        let before = world.placement.clone();
        world.tick(tally);
        calm = if world.placement == before && world.has_converged() { calm + 1 } else { 0 };
    }
    let copies: usize = world.staying().map(|report| report.held.len()).sum();
    let stable = world.staying().all(|report| !report.preemptible);
    tally.hot_copies += u64::from(stable && copies > SHARDS * world.replicas);

    let (layers, failed) = (tally.layers, tally.failed_layers);
    (0..LEASE).for_each(|_| world.tick(tally));
    assert!(tally.layers > layers && tally.failed_layers == failed, "the calm cluster fails");
}

#[test]
fn every_schedule_counts_each_pair_once_keeps_last_copies_and_converges() {
    let mut tally = Tally::default();
    for seed in 0..SEEDS {
        let ran = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(seed, &mut tally)));
        assert!(ran.is_ok(), "with seed {seed}");
    }
    let Tally { layers, failed_layers, races, late_replies, drops, hot_copies } = tally;
    let counts = [layers, failed_layers, races, late_replies, drops, hot_copies];
    assert!(counts.iter().all(|&count| count > SEEDS / 50), "{tally:?}");
}
