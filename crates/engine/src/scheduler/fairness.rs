//! Shares the time of steps, the running places and the cache among tenants.

use std::collections::BTreeMap;

use super::pace::Work;
use super::{Plan, SHARED_STEP, Scheduler, Sequence, insert};

/// No tenant is owed more than this many pause limits, however long it has asked for little.
const MOST_OWED: f64 = 2.0;

/// What each tenant that has sequences has had of the steps.
#[derive(Default)]
pub(super) struct Fairness {
    tenants: BTreeMap<u64, Tenant>,
    /// The predicted seconds of the steps that some tenant's streams have sat out in a row.
    pub held_seconds: f64,
}

#[derive(Clone, Copy, Default)]
struct Tenant {
    /// Its predicted seconds, times its `weight`.
    served: f64,
    /// One plus its share of all sequences. A tenant with few sequences so gets two thirds of the
    /// time, which keeps its prompts within twice their usual time.
    weight: f64,
}

impl Fairness {
    pub fn is_contended(&self) -> bool {
        self.tenants.len() > 1
    }

    /// Returns the tenants, the least served first.
    pub fn order(&self) -> Vec<u64> {
        let mut order: Vec<_> = self.tenants.keys().copied().collect();
        order.sort_by(|a, b| self.served(*a).total_cmp(&self.served(*b)));
        order
    }

    fn served(&self, tenant: u64) -> f64 {
        self.tenants.get(&tenant).map_or(0.0, |it| it.served)
    }

    pub fn charge(&mut self, tenant: u64, seconds: f64) {
        self.tenants.entry(tenant).and_modify(|it| it.served += seconds * it.weight);
    }
}

/// Sums a measure of sequences by their tenants.
fn by_tenant<'a, T: 'a>(
    sequences: impl IntoIterator<Item = &'a Sequence<T>>,
    measure: impl Fn(&Sequence<T>) -> usize,
) -> BTreeMap<u64, usize> {
    let mut sums = BTreeMap::new();
    sequences.into_iter().for_each(|it| *sums.entry(it.tenant).or_default() += measure(it));
    sums
}

impl<T> Scheduler<T> {
    /// Brings the tenants up to date with the sequences. A new tenant is owed the most.
    pub(super) fn count_tenants(&mut self) {
        let counts = by_tenant(self.running.iter().chain(&self.waiting), |_| 1);
        let known = std::mem::take(&mut self.fairness.tenants);
        let most = known.values().map(|it| it.served).fold(0.0, f64::max);
        let least = most - MOST_OWED * self.options.pause_limit.as_secs_f64();
        let all = (self.running.len() + self.waiting.len()) as f64;
        let tenants = counts.into_iter().map(|(id, count)| {
            let served = known.get(&id).map_or(least, |it| it.served.max(least));
            (id, Tenant { served, weight: 1.0 + count as f64 / all })
        });
        self.fairness.tenants = tenants.collect();
    }

    pub(super) fn running_of(&self, tenant: u64) -> usize {
        self.running.iter().filter(|it| it.tenant == tenant).count()
    }

    /// Returns the index of the youngest running sequence of the tenant that has most by `measure`,
    /// and how much that tenant has.
    fn youngest_of_largest(
        &self,
        measure: impl Fn(&Sequence<T>) -> usize,
    ) -> Option<(usize, usize)> {
        let (tenant, most) = by_tenant(&self.running, measure).into_iter().max_by_key(|it| it.1)?;
        Some((self.running.iter().rposition(|it| it.tenant == tenant)?, most))
    }

    /// Returns the running sequence that gives way when the cache is full. It is the oldest only if
    /// that is alone, so that the oldest always finishes.
    pub(super) fn next_preempted(&self) -> usize {
        let found = self.youngest_of_largest(|it| it.tokens.len()).filter(|(index, _)| *index > 0);
        found.map_or(self.running.len().saturating_sub(1), |(index, _)| index)
    }

    /// Returns a running sequence whose tenant would have no less than `tenant` even after giving
    /// it up for a sequence of so many tokens. A tenant that runs nothing may also displace one whose
    /// queue is longer.
    fn displaceable(&self, tenant: u64, tokens: usize) -> Option<usize> {
        let lacks_place = self.running.len() >= self.options.max_running;
        let size = |tokens: usize| if lacks_place { 1 } else { tokens };
        let measure = |it: &Sequence<T>| size(it.tokens.len());
        let own: usize = self.running.iter().filter(|it| it.tenant == tenant).map(measure).sum();
        let (index, most) = self.youngest_of_largest(measure)?;
        let queued = |tenant| self.waiting.iter().filter(|it| it.tenant == tenant).count();
        let other = &self.running[index];
        let is_shut_out = own == 0 && queued(other.tenant) > queued(tenant);
        (is_shut_out || most - measure(other) >= own + size(tokens)).then_some(index)
    }

    /// Starts the next prompt of each tenant that has far less than another, in the room of that
    /// other's youngest sequences. Returns how many it has preempted.
    pub(super) fn displace(&mut self) -> usize {
        let mut preempted = 0;
        for tenant in self.fairness.order() {
            let first = self.waiting.iter().find(|it| it.tenant == tenant);
            let Some(first) = first.filter(|it| !it.is_started() && !it.has_displaced) else {
                continue;
            };
            let (number, tokens, before) = (first.number, first.tokens.len(), preempted);
            while let Some(index) = self.displaceable(tenant, tokens) {
                if self.start(number).is_some() {
                    break;
                }
                self.preempt(index);
                preempted += 1;
            }
            if preempted > before {
                self.start(number);
                let all = self.running.iter_mut().chain(&mut self.waiting);
                all.filter(|it| it.number == number).for_each(|it| it.has_displaced = true);
            }
        }
        preempted
    }

    /// Returns the tenants whose streams sit this step out. That happens where a prompt's chunk is
    /// quick, and the prompt would otherwise spend most of its time on other tenants' decoding.
    pub(super) fn held_tenants(&self) -> Vec<u64> {
        if !self.fairness.is_contended() {
            return Vec::new();
        }
        let limit = SHARED_STEP * self.options.pause_limit.as_secs_f64();
        let prompts = self.running.iter().filter(|it| {
            let rows = it.computed..it.computed + it.pending().min(self.demand.chunk_tokens);
            let seconds = self.pace.predict(self.pace.with_chunk(Work::default(), rows));
            let is_ready = !it.is_decoding() && it.tiles.missing(it.computed).next().is_none();
            is_ready && self.fairness.held_seconds + seconds <= limit
        });
        let least = prompts.map(|it| self.fairness.served(it.tenant)).fold(f64::INFINITY, f64::min);
        let ahead = self.fairness.tenants.iter().filter(|(_, it)| it.served > least);
        ahead.map(|(&tenant, _)| tenant).collect()
    }

    /// Charges the step so far, which is its decoding, to the tenants by their rows.
    pub(super) fn charge_decoding(&mut self, plan: &Plan) {
        let each = self.pace.predict(plan.work) / plan.shares.len().max(1) as f64;
        for sequence in self.running.iter().filter(|it| plan.shares.contains_key(&it.number)) {
            self.fairness.charge(sequence.tenant, each);
        }
    }

    pub(super) fn preempt(&mut self, index: usize) {
        let mut sequence = self.running.remove(index);
        sequence.stop(&mut self.pools, &self.demand);
        self.drafter.forget(sequence.number);
        insert(&mut self.waiting, sequence);
    }
}
