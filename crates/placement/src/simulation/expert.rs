//! An expert node, and the news that travels to and from it.

use std::collections::VecDeque;

use rand::Rng;
use rand::rngs::SmallRng;

use super::setup::{IDLE_LIMIT, LONGEST_DELAY};
use crate::{Assignment, Placement, Report, ShardId, Usage};

/// A queue that delivers late, but in order.
pub(super) struct DelayQueue<T> {
    /// The items, each with when it was sent and when it is due.
    queue: VecDeque<(u32, u32, T)>,
    pub latest: Option<T>,
    sent_at: u32,
}

impl<T> DelayQueue<T> {
    fn new() -> Self {
        Self { queue: VecDeque::new(), latest: None, sent_at: 0 }
    }

    pub fn send(&mut self, item: T, now: u32, random: &mut SmallRng) {
        let longest = if random.random_bool(0.1) { LONGEST_DELAY } else { 2 };
        self.queue.push_back((now, now + random.random_range(0..=longest), item));
    }

    fn deliver(&mut self, now: u32) -> bool {
        let Some((sent_at, _, item)) = self.queue.pop_front_if(|(_, due, _)| *due <= now) else {
            return false;
        };
        (self.sent_at, self.latest) = (sent_at, Some(item));
        true
    }
}

pub(super) struct Expert {
    pub truth: Report,
    pub usage: Usage,
    pub orders: DelayQueue<Assignment>,
    pub seen_by_router: DelayQueue<Report>,
    pub seen_by_track: DelayQueue<Report>,
    published: Option<(usize, u64, [bool; 2])>,
    /// When the order that the node last obeyed was written.
    pub decided_at: u32,
    pub died_at: Option<u32>,
    pub frozen_until: u32,
    /// The tick until which the node is cut off from the track alone.
    pub cut_off_until: u32,
    pub slow_until: u32,
    /// The ticks until which the node is cut off from etcd, and from every source of shards.
    pub without_etcd_until: u32,
    pub without_sources_until: u32,
    pub acknowledgements: u64,
    last_awake: u32,
    last_heard: u32,
}

impl Expert {
    pub fn new(truth: Report) -> Self {
        Self {
            truth,
            usage: Usage::default(),
            orders: DelayQueue::new(),
            seen_by_router: DelayQueue::new(),
            seen_by_track: DelayQueue::new(),
            published: None,
            decided_at: 0,
            died_at: None,
            frozen_until: 0,
            cut_off_until: 0,
            slow_until: 0,
            acknowledgements: 0,
            without_etcd_until: 0,
            without_sources_until: 0,
            last_awake: 0,
            last_heard: 0,
        }
    }

    pub fn kill(&mut self, now: u32) {
        self.died_at.get_or_insert(now);
    }

    pub fn hears_track(&self, now: u32) -> bool {
        self.died_at.is_none() && now >= self.frozen_until.max(self.cut_off_until)
    }

    pub fn answers_router(&self, now: u32) -> bool {
        now <= self.last_awake + IDLE_LIMIT
    }

    pub fn answers_track(&self, now: u32) -> bool {
        now <= self.last_heard + IDLE_LIMIT && self.seen_by_track.latest.is_some()
    }

    /// Runs one tick, and returns the shards that the node has dropped.
    pub fn tick(&mut self, now: u32, placement: &Placement, random: &mut SmallRng) -> Vec<ShardId> {
        if self.died_at.is_some() || now < self.frozen_until {
            return Vec::new();
        }
        self.last_awake = now;
        if self.hears_track(now) {
            (self.last_heard, self.acknowledgements) = (now, self.acknowledgements + 1);
        }
        let mut dropped = Vec::new();
        if now >= self.without_etcd_until {
            // After a break, a node lists etcd afresh.
            while self.orders.deliver(now) && now == self.without_etcd_until {}
        }
        if let Some(assignment) = &self.orders.latest {
            dropped.extend(self.truth.held.extract_if(.., |id| !assignment.wants(id)));
            (self.truth.stamp, self.decided_at) = (assignment.stamp, self.orders.sent_at);
            self.truth.cannot_load =
                now < self.without_sources_until && !assignment.planned.is_subset(&self.truth.held);
            let has_room = (self.truth.held.len() as u64) < self.truth.memory_bytes;
            if has_room && !self.truth.cannot_load && random.random_bool(0.7) {
                let next = assignment.planned.difference(&self.truth.held).next().copied();
                self.truth.held.extend(next);
            }
        }
        let state = (
            self.truth.held.len(),
            self.truth.stamp,
            [self.truth.draining, self.truth.cannot_load],
        );
        if self.published.replace(state) != Some(state) {
            self.seen_by_router.send(self.truth.clone(), now, random);
            self.seen_by_track.send(self.truth.clone(), now, random);
        }
        while self.seen_by_router.deliver(now) | self.seen_by_track.deliver(now) {}
        if self.truth.draining && self.truth.held.is_empty() && !placement.nodes.is_empty() {
            self.kill(now);
        }
        dropped
    }
}
