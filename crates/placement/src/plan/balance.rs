//! What a plan does for speed: a share for every node, and moves that follow the traffic.

use std::cmp::Reverse;

use super::layout::{Layout, least};

/// A node with less than this part of the fullest one's share is given the rest of its own.
const UNDERUSED: f64 = 0.9;
/// An expert is hot if a copy of it has this many times the work of its layer's mean copy.
const HOT: f64 = 1.25;
/// What another expert must beat a hot one by, to take its further copy.
const INCUMBENCY: f64 = 1.25;
/// A layer gets one further copy for each node, and at most one for this many experts.
const EXPERTS_PER_FURTHER_COPY: usize = 4;
/// Copying a shard costs about what 300 tokens through it do, and should pay within two minutes.
const LEAST_GAIN_TOKENS_PER_SECOND: f64 = 300.0 / 120.0;
/// The least gain that is worth a move, as a share of a layer's time. Less is the noise of the
/// counts.
const LEAST_GAIN_SHARE: f64 = 0.015;
/// The tolerance that tells a gain from a rounding error.
const SLACK: f64 = 1e-9;

/// A copy that goes from the busiest node to `to`, and maybe one that comes back.
struct Move {
    shard: usize,
    to: usize,
    back: Option<usize>,
}

/// The terms on which an underused node takes a copy.
#[derive(Clone, Copy)]
struct Terms {
    /// The total time that the node may reach, with the part `rounding` of the new copy counted.
    fair: f64,
    rounding: f64,
    /// The work of a byte in the mean copy.
    mean_heat: f64,
    /// The node's time for the layer must stay under this multiple of the giver's.
    margin: f64,
}

impl Layout<'_> {
    /// Returns the number of copies that each shard should have: `replicas`, and more for the
    /// hottest.
    pub fn copies_deserved(&self) -> Vec<usize> {
        let mut copies = vec![self.replicas; self.shards.len()];
        let work = |s: usize| self.shards[s].bytes as f64 * self.shards[s].tokens_per_second;
        for layer in &self.layers {
            let mean = layer.clone().map(work).sum::<f64>() / (layer.len() * self.replicas) as f64;
            for _ in 0..self.nodes.len().min(layer.len() / EXPERTS_PER_FURTHER_COPY) {
                let claims = layer.clone().filter(|&s| copies[s] < self.nodes.len()).map(|s| {
                    let has_it = self.holders[s].len() > copies[s] && work(s) > mean;
                    let favour = if has_it { INCUMBENCY } else { 1.0 };
                    (-favour * work(s) / copies[s] as f64, s)
                });
                let Some(hottest) = least(claims.filter(|(claim, _)| -claim > HOT * mean)) else {
                    break;
                };
                copies[hottest] += 1;
            }
        }
        copies
    }

    /// Fills underused nodes, such as new ones, by moves that slow no layer down.
    pub fn give_shares(&mut self) {
        let times: Vec<f64> = (0..self.nodes.len()).map(|n| self.total_time(n, 0.0)).collect();
        let fair = (0..self.layers.len()).map(|layer| self.ideal_time(layer)).sum::<f64>();
        // A node that has its bytes and only lacks traffic is a matter for `follow_traffic`.
        let fair_bytes = self.planned_bytes.iter().sum::<u64>() as f64 / self.nodes.len() as f64;
        let parts = |node: usize| {
            let bytes = self.planned_bytes[node] as f64 / self.weights[node];
            (times[node] / fair, bytes / fair_bytes)
        };
        let all = 0..self.nodes.len();
        let fullest =
            all.clone().map(parts).map(|(time, bytes)| time.min(bytes)).fold(1.0, f64::max);
        let bar = (UNDERUSED * fullest).min(1.0);
        let underused: Vec<_> =
            all.filter(|&node| parts(node).0 < bar && parts(node).1 < bar).collect();
        // Shares are rounded to the nearest copy, and then up where that has left too much behind.
        for (rounding, &to) in
            [0.5, 0.0].iter().flat_map(|&r| underused.iter().map(move |to| (r, to)))
        {
            let gives = |from: usize| times[to] < UNDERUSED * times[from];
            // The moves that even a layer out come first, then those that only even out the totals.
            for margin in [1.0 - SLACK, 1.0 + SLACK] {
                let mut layers: Vec<usize> = (0..self.layers.len()).collect();
                layers.sort_by_cached_key(|&layer| Reverse(self.slowest_time(layer).to_bits()));
                while !layers.is_empty() {
                    layers.retain(|&layer| {
                        self.give_one(
                            layer,
                            to,
                            Terms { fair, mean_heat: fair / fair_bytes, rounding, margin },
                            gives,
                        )
                    });
                }
            }
        }
    }

    fn slowest_time(&self, layer: usize) -> f32 {
        (0..self.nodes.len()).map(|node| self.time(layer, node, 0.0)).fold(0.0, f64::max) as f32
    }

    fn give_one(
        &mut self,
        layer: usize,
        to: usize,
        Terms { fair, mean_heat, rounding, margin }: Terms,
        gives: impl Fn(usize) -> bool,
    ) -> bool {
        let offers = self.copies_in(layer).filter(|&(shard, from)| {
            let work = self.work[shard];
            gives(from)
                && self.time(layer, to, work) < margin * self.time(layer, from, 0.0)
                && self.total_time(to, rounding * work) < (1.0 - SLACK) * fair
                && self.total_time(to, work) < (1.0 - SLACK) * self.total_time(from, 0.0)
                && self.may_move(shard, from, to)
        });
        // Hot and cold copies take turns, so that the node gets its share of bytes and of work.
        let lead =
            self.total_time(to, 0.0) * self.weights[to] - mean_heat * self.planned_bytes[to] as f64;
        let widens_lead = |shard: usize| {
            let excess = self.work[shard] - mean_heat * self.shards[shard].bytes as f64;
            excess * lead.signum() > 1e-6 * self.work[shard] && lead.abs() > self.work[shard]
        };
        // A copy that is not loaded yet is free to move.
        let found = least(offers.map(|(shard, from)| {
            let times = [self.time(layer, from, 0.0), self.total_time(from, 0.0)];
            (
                (widens_lead(shard), times.map(|time| -time as f32), self.is_loaded(shard, from)),
                (shard, from),
            )
        }));
        found.inspect(|&(shard, from)| self.relocate(shard, from, to)).is_some()
    }

    /// Copies and moves shards to follow the traffic. Layers take turns, so that a small budget
    /// goes to the first and best step of each.
    pub fn follow_traffic(&mut self, deserved: &[usize], move_share: f64) {
        let mut budget = move_share * self.planned_bytes.iter().sum::<u64>() as f64;
        let mut layers: Vec<usize> = (0..self.layers.len()).collect();
        while !layers.is_empty() {
            layers.retain(|&layer| {
                let step = || self.copy_hottest(layer, deserved).or_else(|| self.relieve(layer));
                let copied = (budget > 0.0).then(step).flatten();
                copied.inspect(|&bytes| budget -= bytes as f64).is_some()
            });
        }
    }

    /// Returns the time that must come off a layer's busiest node, to be worth copying so many
    /// bytes.
    fn price(&self, ideal_time: f64, bytes: u64) -> f64 {
        // With more copies, the choice in each step evens out more by itself.
        let noise = LEAST_GAIN_SHARE * self.replicas.pow(2) as f64 * ideal_time;
        noise.max(LEAST_GAIN_TOKENS_PER_SECOND * bytes as f64)
    }

    /// Adds a copy of the layer's hottest shard that is owed one. Returns the bytes copied.
    fn copy_hottest(&mut self, layer: usize, deserved: &[usize]) -> Option<u64> {
        let ideal_time = self.ideal_time(layer);
        let owed = self.layers[layer].clone().filter(|&shard| {
            let copies = self.holders[shard].len();
            let relief = self.work[shard] / (copies + 1) as f64;
            (self.replicas..deserved[shard]).contains(&copies)
                && relief > self.price(ideal_time, self.shards[shard].bytes)
        });
        let shard = least(owed.map(|shard| (-self.work[shard], shard)))?;
        let node = self.best_node(shard, None)?;
        self.add(shard, node);
        self.share_among(shard, self.holders[shard].len());
        Some(self.shards[shard].bytes)
    }

    /// Takes work off the layer's busiest node. Returns the bytes copied.
    fn relieve(&mut self, layer: usize) -> Option<u64> {
        let (nodes, ideal_time) = (0..self.nodes.len(), self.ideal_time(layer));
        let from = least(nodes.clone().map(|node| (-self.time(layer, node, 0.0), node)))?;
        let bytes = |Move { shard, back, .. }: &Move| {
            self.shards[*shard].bytes + back.map_or(0, |back| self.shards[back].bytes)
        };
        let own = self.layers[layer].clone().filter(|shard| self.holders[*shard].contains(&from));
        let candidates = own.flat_map(|shard| {
            let swaps = self.copies_in(layer).map(|(back, to)| (to, Some(back)));
            let all = nodes.clone().map(|to| (to, None)).chain(swaps);
            all.map(move |(to, back)| Move { shard, to, back })
        });
        let paying = candidates.filter_map(|candidate| {
            let Move { shard, to, back } = candidate;
            let work = self.work[shard] - back.map_or(0.0, |back| self.work[back]);
            let after = self.time(layer, from, -work).max(self.time(layer, to, work));
            let gain = self.time(layer, from, 0.0) - after;
            let pays = gain > self.price(ideal_time, bytes(&candidate))
                && self.may_move(shard, from, to)
                && back.is_none_or(|back| self.may_move(back, to, from));
            let rank = || (-gain / bytes(&candidate) as f64, self.total_time(to, 0.0));
            pays.then(rank).map(|rank| (rank, (candidate, after)))
        });
        let (best, after) = least(paying)?;
        // The layer gains only once the nodes that are nearly as busy have been relieved as well.
        let (gain, copied) = (self.time(layer, from, 0.0) - after, bytes(&best));
        let excess: f64 = nodes.map(|node| (self.time(layer, node, 0.0) - after).max(0.0)).sum();
        if gain * gain / excess <= self.price(ideal_time, copied) {
            return None;
        }
        self.relocate(best.shard, from, best.to);
        best.back.into_iter().for_each(|back| self.relocate(back, best.to, from));
        Some(copied)
    }
}
