//! What a plan does whatever it costs: enough copies, and as far apart as can be.

use std::cmp::Reverse;

use super::layout::{Layout, least};

impl Layout<'_> {
    /// Drops the copies beyond `deserved`, and adds those that `replicas` asks for.
    pub fn repair(&mut self, deserved: &[usize]) {
        let mut order: Vec<usize> = (0..self.shards.len()).collect();
        for &shard in &order {
            let copies = self.holders[shard].len().clamp(self.replicas, deserved[shard]);
            self.share_among(shard, copies);
        }
        // Large and busy shards go first, since they are the hardest to fit in later.
        order.sort_by_key(|&s| Reverse((self.shards[s].bytes, self.work[s].to_bits())));

        self.trim(&order, deserved);
        for is_last_resort in [false, true] {
            self.is_last_resort = is_last_resort;
            self.fill(&order, 1);
        }
        self.is_last_resort = false;
        self.anchor(&order);
        self.trim(&order, deserved);
        (2..=self.replicas).for_each(|copies| self.fill(&order, copies));
        for shard in order {
            self.share_among(shard, self.holders[shard].len());
            self.separate(shard);
        }
    }

    fn trim(&mut self, order: &[usize], deserved: &[usize]) {
        for &shard in order {
            while self.holders[shard].len() > deserved[shard] {
                let holders = self.holders[shard].iter();
                let costs = holders.map(|&node| {
                    // A copy that is only planned goes before one that is loaded.
                    let cost = self.cost(shard, node, Some(node));
                    let stays = self.is_only_cached_on(shard, node);
                    ((stays, Reverse(cost.0), self.is_loaded(shard, node), Reverse(cost)), node)
                });
                least(costs).into_iter().for_each(|node| self.remove(shard, node));
            }
        }
    }

    /// Brings shards that lack one copy up to `copies`, if need be at the cost of those with more.
    fn fill(&mut self, order: &[usize], copies: usize) {
        let lacks = |layout: &Self, shard: usize| layout.holders[shard].len() + 1 == copies;
        let is_spare = |layout: &Self, shard: usize| layout.holders[shard].len() > copies;
        self.add_copies(order, |_| true, lacks, is_spare);
    }

    /// Gives every shard a copy off the preemptible nodes, which vanish together.
    fn anchor(&mut self, order: &[usize]) {
        let nodes = self.nodes;
        let is_stable = |node: usize| !nodes[node].preemptible;
        let anchors = |layout: &Self, shard: usize| {
            layout.holders[shard].iter().filter(|&&node| is_stable(node)).count()
        };
        self.add_copies(order, is_stable, |l, s| anchors(l, s) == 0, |l, s| anchors(l, s) > 1);
    }

    fn add_copies(
        &mut self,
        order: &[usize],
        is_allowed: impl Fn(usize) -> bool,
        lacks: impl Fn(&Self, usize) -> bool,
        is_spare: impl Fn(&Self, usize) -> bool,
    ) {
        // This saves looking through a full node's shards again and again.
        let mut no_room_for = vec![u64::MAX; self.nodes.len()];
        for &shard in order {
            if !lacks(self, shard) {
                continue;
            }
            let bytes = self.shards[shard].bytes;
            let found =
                self.best_node(shard, None).filter(|&node| is_allowed(node)).or_else(|| {
                    (0..self.nodes.len()).find(|&node| {
                        let may = is_allowed(node) && self.may_take(shard, node);
                        if may
                            && bytes < no_room_for[node]
                            && !self.make_room(shard, node, &is_spare)
                        {
                            no_room_for[node] = bytes;
                        }
                        may && self.fits(shard, node)
                    })
                });
            found.into_iter().for_each(|node| self.add(shard, node));
        }
    }

    /// Evicts spare copies until the shard fits, or none if it would not.
    fn make_room(
        &mut self,
        shard: usize,
        node: usize,
        is_spare: impl Fn(&Self, usize) -> bool,
    ) -> bool {
        let (mut lacking, mut evicted) = (self.lacks_bytes(shard, node), Vec::new());
        for &other in &self.placed[node] {
            let serves = |&holder: &usize| holder != node && self.is_loaded(other, holder);
            let can_go = || !self.is_loaded(other, node) || self.holders[other].iter().any(serves);
            if lacking == 0 {
                break;
            } else if is_spare(self, other) && can_go() {
                lacking = lacking.saturating_sub(self.shards[other].bytes);
                evicted.push(other);
            }
        }
        if lacking == 0 {
            evicted.into_iter().for_each(|other| self.evict(other, node));
        }
        lacking == 0
    }

    /// Moves copies apart that share a host or a zone.
    fn separate(&mut self, shard: usize) {
        let mut holders = self.holders[shard].clone();
        holders.sort_by(|&a, &b| self.total_time(b, 0.0).total_cmp(&self.total_time(a, 0.0)));
        for from in holders {
            let now = self.exposure(shard, from, Some(from));
            if now > self.least_exposure(shard)
                && !self.is_only_cached_on(shard, from)
                && let Some(to) = self.best_node(shard, Some(from))
                && self.exposure(shard, to, Some(from)) < now
            {
                self.relocate(shard, from, to);
            }
        }
    }
}
