//! Whether new requests go ahead, wait for a repair, or are refused.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout, timeout_at};
use trackyard_service::Readiness;
use trackyard_wire::generation::Failure;

use crate::coverage::Coverage;

const MAX_HELD_REQUESTS: usize = 256;
const LINK_TIME: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
enum Door {
    Open,
    /// The cluster was whole until then, and can become so again.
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
    pub fn new(readiness: Readiness, wait: Duration) -> Self {
        let (door, places) = (watch::Sender::new(Door::Closed), Semaphore::new(MAX_HELD_REQUESTS));
        Self { door, cut_off: watch::Sender::default(), readiness, places, wait }
    }

    pub fn note(&self, coverage: &Coverage) {
        self.cut_off.send_replace(coverage.cut_off.clone());
        self.door.send_modify(|door| {
            *door = match *door {
                _ if coverage.missing.is_none() => Door::Open,
                _ if coverage.missing_memory_bytes > 0 => Door::Closed,
                Door::Open => Door::Holding(Instant::now()),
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
        if let Door::Holding(since) = found {
            let full = format!("{MAX_HELD_REQUESTS} requests are waiting for a repair already");
            let _place = self.places.try_acquire().map_err(|_| Failure::Overloaded(full))?;
            let _ = timeout_at(since + self.wait, door.wait_for(|door| *door != found)).await;
        }
        match self.readiness.waiting_for() {
            Some(missing) if *door.borrow() != Door::Open => {
                Err(Failure::Unavailable(format!("the router is waiting for {missing}")))
            }
            _ => Ok(()),
        }
    }
}
