//! Whether new requests go ahead, wait for a repair, or are refused.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout, timeout_at};
use trackyard_service::Readiness;
use trackyard_wire::generation::Failure;

use crate::Options;
use crate::coverage::Coverage;

const MAX_HELD_REQUESTS: usize = 256;
const LINK_TIME: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
enum Door {
    /// The router is new, and the rest of the cluster may be so too. Requests wait until then.
    Starting(Instant),
    Open,
    /// The cluster was whole, and can become so again. Requests wait until then.
    Holding(Instant),
    Closed,
}

pub(crate) struct Admission {
    door: watch::Sender<Door>,
    /// That of the latest [`Coverage`].
    pub cut_off: watch::Sender<BTreeSet<String>>,
    readiness: Readiness,
    places: Semaphore,
    /// How long a repair may take.
    pub wait: Duration,
}

impl Admission {
    pub fn new(readiness: Readiness, options: &Options) -> Self {
        let door = watch::Sender::new(Door::Starting(Instant::now() + options.start_wait));
        let (places, wait) = (Semaphore::new(MAX_HELD_REQUESTS), options.repair_wait);
        Self { door, cut_off: watch::Sender::default(), readiness, places, wait }
    }

    pub fn note(&self, coverage: &Coverage) {
        self.cut_off.send_replace(coverage.cut_off.clone());
        self.door.send_modify(|door| {
            *door = match *door {
                _ if coverage.missing.is_none() => Door::Open,
                starting @ Door::Starting(_) => starting,
                _ if coverage.missing_memory_bytes > 0 => Door::Closed,
                Door::Open => Door::Holding(Instant::now() + self.wait),
                unchanged => unchanged,
            };
        });
    }

    /// Completes once the group has been cut off for longer than a new link takes.
    pub async fn until_cut_off(&self, lead: &str) {
        let mut leads = self.cut_off.subscribe();
        loop {
            let _ = leads.wait_for(|leads| leads.contains(lead)).await;
            if timeout(LINK_TIME, leads.wait_for(|leads| !leads.contains(lead))).await.is_err() {
                return;
            }
        }
    }

    pub async fn enter(&self) -> Result<(), Failure> {
        let mut door = self.door.subscribe();
        let found = *door.borrow();
        if let Door::Starting(until) | Door::Holding(until) = found {
            let full = format!("{MAX_HELD_REQUESTS} requests are waiting for a repair already");
            let _place = self.places.try_acquire().map_err(|_| Failure::Overloaded(full))?;
            let _ = timeout_at(until, door.wait_for(|door| *door != found)).await;
        }
        match self.readiness.waiting_for() {
            Some(missing) if *door.borrow() != Door::Open => {
                Err(Failure::Unavailable(format!("the router is waiting for {missing}")))
            }
            _ => Ok(()),
        }
    }
}
