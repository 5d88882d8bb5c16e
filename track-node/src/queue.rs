//! The places in a track's queue, which bound its sequences and which tenants share fairly.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use trackyard_generation::Generation;

/// A request's further choices leave this part of the places free, so that a few requests with a
/// large `n` cannot turn all others away.
const KEPT_PLACES_PART: usize = 16;

pub(crate) struct Queue {
    pub capacity: usize,
    places: Semaphore,
    /// There are as many places again for streams that come from a lost track, so that a full
    /// queue fails none of them.
    resumed_places: Semaphore,
    /// There are as many again for tenants that hold less than their share. A tenant that was alone
    /// may have filled the queue, and keeps what it has been given.
    fair_places: Semaphore,
    /// The number of places that each tenant holds, if it holds any.
    held: Mutex<HashMap<u64, usize>>,
}

pub(crate) struct Place<'a> {
    queue: &'a Queue,
    tenant: u64,
    _permit: SemaphorePermit<'a>,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        let [places, resumed_places, fair_places] = [capacity; 3].map(Semaphore::new);
        Self { capacity, places, resumed_places, fair_places, held: Mutex::default() }
    }

    pub fn take(&self, generation: &Generation) -> Option<Place<'_>> {
        let (tenant, mut held) = (generation.tenant, self.held.lock());
        let own = held.get(&tenant).copied().unwrap_or(0);
        let tenants = held.len() + usize::from(own == 0);
        let is_further_choice = generation.sampling.choice > 0;
        let kept = if is_further_choice { self.capacity / KEPT_PLACES_PART } else { 0 };
        let choices = [
            (&self.places, self.places.available_permits() > kept),
            (&self.resumed_places, !generation.generated.is_empty()),
            (&self.fair_places, tenants > 1 && own < self.capacity.div_ceil(tenants)),
        ];
        let mut open = choices.into_iter().filter(|(_, is_open)| *is_open);
        let permit = open.find_map(|(places, _)| places.try_acquire().ok())?;
        held.insert(tenant, own + 1);
        Some(Place { queue: self, tenant, _permit: permit })
    }

    /// Completes once every place has been free.
    pub async fn until_empty(&self) {
        for places in [&self.places, &self.resumed_places, &self.fair_places] {
            let _ = places.acquire_many(self.capacity as u32).await;
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut held = self.queue.held.lock();
        match held.get_mut(&self.tenant) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(held.remove(&self.tenant)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_that_fills_the_queue_leaves_the_others_their_shares() {
        let queue = Queue::new(12);
        let fill = |tenant| {
            let generation = Generation { tenant, ..Generation::default() };
            Vec::from_iter(std::iter::from_fn(|| queue.take(&generation)))
        };
        let places = [1, 2, 3, 1].map(fill);
        assert_eq!(places.each_ref().map(Vec::len), [12, 6, 4, 0]);
        drop(places);
        assert_eq!(fill(2).len(), 12);
    }
}
