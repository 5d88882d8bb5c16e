//! What the worker has done, and whether it is at work.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use prometheus::{Counter, IntCounter};
use trackyard_metrics::Metrics;
use trackyard_privacy::Privacy;
use trackyard_wire::control::Load;

/// The time without a call after which the worker is idle. It is longer than a track works between
/// two dispatches.
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// The time after which a call counts as stuck. Tracks give a call up after half of this.
const WEDGED_AFTER: Duration = Duration::from_secs(120);
/// In private mode, metrics show the busy time in steps of this size, which still do for
/// autoscaling.
const COARSE_BUSY: Duration = Duration::from_secs(5);

#[derive(Default)]
struct State {
    running_since: Option<Instant>,
    last_ended: Option<Instant>,
    work: f64,
    unshown: Duration,
}

pub(crate) struct Activity {
    state: Mutex<State>,
    pairs: IntCounter,
    calls: IntCounter,
    merged_calls: IntCounter,
    busy: Counter,
    privacy: Privacy,
}

impl Activity {
    pub fn new(metrics: &Metrics) -> Result<Self> {
        Ok(Self {
            state: Mutex::default(),
            privacy: metrics.privacy(),
            pairs: metrics.counter("expert_pairs_total", "Pairs of token and expert run")?,
            calls: metrics.exact().counter("expert_calls_total", "Dispatches answered")?,
            merged_calls: metrics
                .exact()
                .counter("expert_merged_calls_total", "Dispatches run along with an earlier one")?,
            busy: metrics.seconds("expert_busy_seconds_total", "Time spent on dispatches")?,
        })
    }

    pub fn time<T>(&self, call: impl FnOnce() -> T) -> T {
        let start = *self.state.lock().running_since.insert(Instant::now());
        let result = call();
        let mut state = self.state.lock();
        (state.running_since, state.last_ended) = (None, Some(Instant::now()));
        state.unshown += start.elapsed();
        if self.privacy.shows_exact_counts() || state.unshown >= COARSE_BUSY {
            self.busy.inc_by(std::mem::take(&mut state.unshown).as_secs_f64());
        }
        result
    }

    /// Counts a batch of calls. `work` is in the unit of [`Load::work`].
    pub fn count(&self, calls: usize, pairs: usize, work: f64) {
        self.calls.inc_by(calls as u64);
        self.merged_calls.inc_by(calls as u64 - 1);
        if self.privacy.shows_exact_counts() {
            self.pairs.inc_by(pairs as u64);
            self.state.lock().work += work;
        }
    }

    pub fn load(&self, shards: Vec<([usize; 3], u64)>) -> Load {
        if !self.privacy.shows_exact_counts() {
            let shown: u64 = shards.iter().map(|(_, tokens)| tokens).sum();
            self.pairs.inc_by(shown.saturating_sub(self.pairs.get()));
        }
        let (work, busy_seconds) = (self.state.lock().work, self.busy.get());
        Load { tokens: self.pairs.get(), shards, work, busy_seconds, ..Load::default() }
    }

    pub fn is_idle(&self) -> bool {
        let state = self.state.lock();
        state.running_since.is_none() && state.last_ended.is_none_or(|at| at.elapsed() > IDLE_AFTER)
    }

    /// Fails once the worker is stuck in a call. A node whose worker is stuck would look alive for
    /// ever, and its shards never be rebuilt.
    pub async fn until_wedged(&self) -> Result<()> {
        let mut last_seen = None;
        loop {
            tokio::time::sleep(WEDGED_AFTER).await;
            let running = self.state.lock().running_since;
            let is_stuck = running.is_some() && running == last_seen;
            ensure!(!is_stuck, "a dispatch has run for over {WEDGED_AFTER:?}");
            last_seen = running;
        }
    }
}
