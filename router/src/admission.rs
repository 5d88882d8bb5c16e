//! Whether new requests go ahead, wait for a repair, or are refused.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep_until, timeout};
use trackyard_cluster::Node;
use trackyard_generation::Failure;
use trackyard_service::{Loading, Readiness};

use crate::Options;
use crate::coverage::Coverage;

/// How recent an advance must be for loading to count as going on. Nodes report theirs every
/// second.
const RECENT_ADVANCE: Duration = Duration::from_secs(3);
const MAX_HELD_REQUESTS: usize = 256;
const LINK_TIME: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The router is new, and the rest of the cluster may be so too. Requests wait until this time
    /// at most.
    Starting(Instant),
    Open,
    /// The cluster was whole until this time. Requests wait while its repair advances.
    Holding(Instant),
}

pub(crate) struct Admission {
    phase: watch::Sender<Phase>,
    /// The [`Coverage::cut_off`] of the latest coverage.
    pub cut_off: watch::Sender<BTreeSet<String>>,
    readiness: Readiness,
    waiting_permits: Semaphore,
    loading: Loading,
    /// How long a repair may stand still.
    pub wait: Duration,
}

impl Admission {
    pub fn new(node: &Node, options: &Options) -> Self {
        let phase = watch::Sender::new(Phase::Starting(Instant::now() + options.start_wait));
        let (waiting_permits, wait) = (Semaphore::new(MAX_HELD_REQUESTS), options.repair_wait);
        let (readiness, loading) = (node.readiness.clone(), node.loading.clone());
        Self { phase, cut_off: watch::Sender::default(), readiness, waiting_permits, loading, wait }
    }

    /// Opens or holds admission, as the cluster is whole or not.
    pub fn note(&self, coverage: &Coverage) {
        self.cut_off.send_replace(coverage.cut_off.clone());
        self.phase.send_modify(|phase| {
            *phase = match *phase {
                _ if coverage.missing.is_none() => Phase::Open,
                Phase::Open => Phase::Holding(Instant::now()),
                unchanged => unchanged,
            };
        });
    }

    pub fn is_open(&self) -> bool {
        *self.phase.borrow() == Phase::Open
    }

    /// Returns whether a wait for a repair, begun at `start`, is over.
    pub fn has_stalled(&self, start: Instant) -> bool {
        self.loading.has_stalled(start, self.wait)
    }

    /// Returns whether some node's loading has advanced lately.
    pub fn is_loading(&self) -> bool {
        self.loading.advanced_at().is_some_and(|at| at.elapsed() < RECENT_ADVANCE)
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

    /// Lets a new request in, after a wait if the cluster is starting or being repaired.
    pub async fn enter(&self) -> Result<(), Failure> {
        let mut phase = self.phase.subscribe();
        let found = *phase.borrow();
        let given_up = async {
            match found {
                Phase::Open => {}
                Phase::Starting(until) => sleep_until(until).await,
                Phase::Holding(since) => self.loading.until_stalled(since, self.wait).await,
            }
        };
        if found != Phase::Open {
            let full = format!("{MAX_HELD_REQUESTS} requests are waiting for a repair already");
            let _permit =
                self.waiting_permits.try_acquire().map_err(|_| Failure::Overloaded(full))?;
            tokio::select! {
                () = given_up => {}
                _ = phase.wait_for(|phase| *phase != found) => {}
            }
        }
        match self.readiness.waiting_for() {
            Some(missing) if !self.is_open() => {
                Err(Failure::Unavailable(format!("the router is waiting for {missing}")))
            }
            _ => Ok(()),
        }
    }
}
