//! Whether new requests go ahead, wait for a repair, or are refused.

use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout_at};
use trackyard_service::Readiness;
use trackyard_wire::generation::Failure;

use crate::coverage::Coverage;

const MAX_HELD_REQUESTS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Door {
    Open,
    /// The cluster was whole until then, and can become so again.
    Holding(Instant),
    Closed,
}

pub(crate) struct Admission {
    door: watch::Sender<Door>,
    readiness: Readiness,
    places: Semaphore,
    /// How long a repair may take.
    pub wait: Duration,
}

impl Admission {
    pub fn new(readiness: Readiness, wait: Duration) -> Self {
        let (door, places) = (watch::Sender::new(Door::Closed), Semaphore::new(MAX_HELD_REQUESTS));
        Self { door, readiness, places, wait }
    }

    pub fn note(&self, coverage: &Coverage) {
        self.door.send_modify(|door| {
            *door = match *door {
                _ if coverage.missing.is_none() => Door::Open,
                _ if coverage.missing_memory_bytes > 0 => Door::Closed,
                Door::Open => Door::Holding(Instant::now()),
                unchanged => unchanged,
            };
        });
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
