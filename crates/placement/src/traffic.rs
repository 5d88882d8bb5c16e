//! What the expert nodes' counters say of the traffic, and of the nodes' speeds.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Shard, ShardId};

/// Counts halve in this many rounds, but only as fast as this many new tokens per shard arrive. So
/// an idle cluster remembers its traffic.
const HALF_LIFE_ROUNDS: f64 = 2.0;
const HALF_LIFE_TOKENS: f64 = 500.0;
/// With fewer tokens per shard, the counts are mostly noise.
const LEAST_TOKENS: f64 = 200.0;
/// The rate of every shard until the traffic is known. It is too low to pay for any move.
const IDLE_TOKENS_PER_SECOND: f64 = 1e-3;

/// A node's speed is known after so much busy time, and its past halves in
/// `HALF_LIFE_BUSY_SECONDS`.
const LEAST_BUSY_SECONDS: f64 = 2.0;
const HALF_LIFE_BUSY_SECONDS: f64 = 20.0;
/// Equal machines differ by less than this factor, so nodes within it count as equal.
const SPEED_NOISE: f64 = 1.5;
/// The limit on the ratio of speeds, so that a slow node keeps enough work to show when it has
/// recovered.
const SPEED_LIMIT: f64 = 32.0;

/// An expert node's counters, since its start.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub tokens: BTreeMap<ShardId, u64>,
    /// The work done, in any unit that all nodes share.
    pub work: f64,
    pub busy_seconds: f64,
}

struct Meter {
    last: Usage,
    work: f64,
    busy_seconds: f64,
    speed: f64,
}

#[derive(Default)]
pub(crate) struct Traffic {
    tokens: BTreeMap<ShardId, f64>,
    seconds: f64,
    last_round: Option<Duration>,
    meters: BTreeMap<String, Meter>,
}

impl Traffic {
    pub fn record(&mut self, usages: Vec<(String, Usage)>, shards: usize, now: Duration) {
        let mut fresh = BTreeMap::<ShardId, f64>::new();
        for (id, usage) in usages {
            let first = || Meter { last: usage.clone(), work: 0.0, busy_seconds: 0.0, speed: 1.0 };
            let meter = self.meters.entry(id).or_insert_with(first);
            for (shard, count) in &usage.tokens {
                let before = meter.last.tokens.get(shard).copied().unwrap_or(0);
                *fresh.entry(*shard).or_default() += count.saturating_sub(before) as f64;
            }
            let busy_seconds = (usage.busy_seconds - meter.last.busy_seconds).max(0.0);
            let kept = 0.5_f64.powf(busy_seconds / HALF_LIFE_BUSY_SECONDS);
            meter.work = kept * meter.work + (usage.work - meter.last.work).max(0.0);
            meter.busy_seconds = kept * meter.busy_seconds + busy_seconds;
            meter.last = usage;
        }
        let halvings = fresh.values().sum::<f64>() / shards.max(1) as f64 / HALF_LIFE_TOKENS;
        let kept = 0.5_f64.powf(halvings.min(1.0 / HALF_LIFE_ROUNDS));
        self.tokens.values_mut().for_each(|tokens| *tokens *= kept);
        fresh.into_iter().for_each(|(id, tokens)| *self.tokens.entry(id).or_default() += tokens);
        let round = now - self.last_round.replace(now).unwrap_or(now);
        self.seconds = kept * self.seconds + round.as_secs_f64();
        self.compare_speeds();
    }

    fn compare_speeds(&mut self) {
        let known = |meter: &&mut Meter| meter.busy_seconds >= LEAST_BUSY_SECONDS;
        let measured = |meter: &Meter| (meter.work / meter.busy_seconds).max(f64::MIN_POSITIVE);
        let mut meters: Vec<_> = self.meters.values_mut().filter(known).collect();
        meters.sort_by(|a, b| measured(a).total_cmp(&measured(b)));
        let Some(median) = meters.get(meters.len() / 2).map(|meter| measured(meter)) else {
            return;
        };
        let apart = |a: f64, b: f64, factor: f64| a > factor * b || b > factor * a;
        for meter in meters {
            let speed = (measured(meter) / median).clamp(1.0 / SPEED_LIMIT, SPEED_LIMIT);
            if !apart(speed, 1.0, SPEED_NOISE.sqrt()) {
                meter.speed = 1.0;
            } else if apart(speed, meter.speed, SPEED_NOISE) {
                meter.speed = speed;
            }
        }
    }

    pub fn retain_nodes(&mut self, keep: impl Fn(&str) -> bool) {
        self.meters.retain(|id, _| keep(id));
    }

    /// Returns a node's speed as a multiple of the median node's, once it is known.
    pub fn speed(&self, node: &str) -> Option<f64> {
        let meter = self.meters.get(node)?;
        (meter.busy_seconds >= LEAST_BUSY_SECONDS).then_some(meter.speed)
    }

    /// Returns the shards with their rates of tokens. All count alike until enough is known.
    pub fn weigh(&self, shards: &BTreeMap<ShardId, u64>) -> Vec<Shard> {
        let known = self.tokens.values().sum::<f64>() >= LEAST_TOKENS * shards.len() as f64;
        let weighed = |(&id, &bytes)| {
            // One token is added, so that even an unused shard has a place in the order.
            let rate = (self.tokens.get(&id).unwrap_or(&0.0) + 1.0) / self.seconds.max(1e-3);
            Shard {
                id,
                bytes,
                tokens_per_second: if known { rate } else { IDLE_TOKENS_PER_SECOND },
            }
        };
        shards.iter().map(weighed).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn counts_follow_new_traffic_and_outlast_idleness() {
        let ids = [ShardId::new(0, 0), ShardId::new(0, 1)];
        let shards = ids.map(|id| (id, 1)).into();
        let (mut traffic, mut usage, mut now) = (Traffic::default(), Usage::default(), SECOND);
        let mut rates_after = |rounds: usize, tokens: [u64; 2]| {
            for _ in 0..rounds {
                ids.iter()
                    .zip(tokens)
                    .for_each(|(id, n)| *usage.tokens.entry(*id).or_default() += n);
                now += SECOND;
                traffic.record(vec![("a".into(), usage.clone())], 2, now);
            }
            let weighed = traffic.weigh(&shards);
            [0, 1].map(|index| weighed[index].tokens_per_second)
        };
        assert_eq!(rates_after(3, [90, 10]), [IDLE_TOKENS_PER_SECOND; 2]);
        let [hot, cold] = rates_after(20, [900, 100]);
        assert!((hot - 900.0).abs() < 9.0 && (cold - 100.0).abs() < 2.0);
        let [old, new] = rates_after(8, [100, 900]);
        assert!(old < 160.0 && new > 840.0);
        let idle = rates_after(1000, [0, 0]);
        assert!(idle[1] < 5.0 && (idle[1] / idle[0] - new / old).abs() < 1e-6);
    }

    #[test]
    fn only_a_real_difference_in_speed_counts() {
        let mut traffic = Traffic::default();
        let speeds = [("a", 100.0), ("b", 120.0), ("c", 80.0), ("d", 25.0), ("e", 400.0)];
        for round in 0..5 {
            let usage = |(id, speed): (&str, f64)| {
                let busy_seconds = f64::from(round);
                (id.into(), Usage { work: speed * busy_seconds, busy_seconds, ..Usage::default() })
            };
            traffic.record(speeds.map(usage).into(), 1, round * SECOND);
            assert_eq!(traffic.speed("a").is_some(), round > 2);
        }
        let percent = speeds.map(|(id, _)| (100.0 * traffic.speed(id).unwrap()).round());
        assert_eq!(percent, [100.0, 100.0, 100.0, 25.0, 400.0]);
    }
}
