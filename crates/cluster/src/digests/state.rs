//! What one process remembers of the digests, and which of them it has yet to write.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::log::{Batch, Log, Recorded};

/// A full batch has under a tenth of the 1.5 MiB that etcd takes in one request.
pub(super) const BATCH_DIGESTS: usize = 1024;
/// The longest that a new digest waits for those of other loads, to share a write with them.
const GATHER_LIMIT: Duration = Duration::from_secs(5);

/// The error for a copy of weights that is not the one first loaded.
#[derive(Debug, thiserror::Error)]
#[error(
    "differs from the copy that the cluster first loaded; restore the files, or accept them by \
     starting the routers with --replace-model and a new --weights-version"
)]
pub struct DigestMismatch;

/// One copy's digests, by the names of what they cover. All are recorded, or none.
pub(super) type Claim = Vec<(String, String)>;

#[derive(Default)]
pub(super) struct State {
    pub model: String,
    log: Log,
    pub known: HashMap<String, Recorded>,
    /// The known digests that the log lacks.
    lost: BTreeSet<String>,
    /// The known digests that have vouched for a copy on this node.
    relied_on: HashSet<String>,
    /// The name of a digest in `relied_on` that an older digest has replaced.
    pub overruled: Option<String>,
    /// Claims with a digest that is not known yet, and since when each has waited.
    pub claims: Vec<(Instant, Claim)>,
    /// The number of running loads, each of which may soon add a claim.
    pub loading: usize,
}

impl State {
    pub fn follow(&mut self, log: &Log, model: &str) {
        if self.model != model {
            *self = Self { model: model.into(), loading: self.loading, ..Self::default() };
        }
        if Arc::ptr_eq(&self.log, log) {
            return;
        }
        let mut seen = std::mem::replace(&mut self.log, log.clone());
        if !seen.iter().all(|(n, batch)| log.get(n).is_some_and(|now| Arc::ptr_eq(now, batch))) {
            (seen, self.lost) = (Log::default(), self.known.keys().cloned().collect());
        }
        let new = log.iter().filter(|(n, batch)| !seen.contains_key(n) && batch.model == model);
        for (name, stored) in new.flat_map(|(_, batch)| &batch.digests) {
            if self.known.get(name).is_some_and(|known| known < stored) {
                continue;
            }
            let replaced = self.known.insert(name.clone(), stored.clone());
            if replaced.is_some_and(|old| old.1 != stored.1) && self.relied_on.contains(name) {
                self.overruled = Some(name.clone());
            }
            self.lost.remove(name);
        }
        let known = &self.known;
        self.claims.retain(|(_, claim)| {
            let is_open = claim.iter().any(|(name, _)| !known.contains_key(name));
            is_open && !conflicts(claim, |name| known.get(name))
        });
    }

    /// Accepts or refuses a claim. Returns `None` while none of its digests is known.
    pub fn judge(&mut self, claim: &Claim) -> Option<Result<(), DigestMismatch>> {
        if conflicts(claim, |name| self.known.get(name)) {
            return Some(Err(DigestMismatch));
        }
        let (name, _) = claim.iter().find(|(name, _)| self.known.contains_key(name))?;
        self.relied_on.insert(name.clone());
        Some(Ok(()))
    }

    /// Returns when the next batch should be written, if there is anything to write.
    pub fn due(&self) -> Option<Instant> {
        if !self.lost.is_empty() {
            return Some(Instant::now());
        }
        let (since, _) = self.claims.first()?;
        Some(if self.loading == 0 { *since } else { *since + GATHER_LIMIT })
    }

    pub fn next_batch(&self) -> Batch {
        let lost = self.lost.iter().filter_map(|name| self.known.get_key_value(name));
        let mut digests: BTreeMap<_, _> =
            lost.take(BATCH_DIGESTS).map(|(name, known)| (name.clone(), known.clone())).collect();
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64);
        for (_, claim) in &self.claims {
            if digests.len() < BATCH_DIGESTS && !conflicts(claim, |name| digests.get(name)) {
                let new = claim.iter().filter(|(name, _)| !self.known.contains_key(name));
                digests.extend(new.map(|(name, it)| (name.clone(), Recorded(now, it.clone()))));
            }
        }
        Batch { model: self.model.clone(), digests }
    }
}

pub(super) fn conflicts<'a>(
    claim: &Claim,
    recorded: impl Fn(&str) -> Option<&'a Recorded>,
) -> bool {
    claim.iter().any(|(name, digest)| recorded(name).is_some_and(|it| it.1 != *digest))
}

/// What one process knows of the digests.
#[derive(Default)]
pub(crate) struct Digests {
    pub(super) state: Mutex<State>,
    /// Tells the writer that a batch may be due.
    pub(super) wake: Notify,
    /// Nodes that share a process need only one writer.
    pub(super) writer: tokio::sync::Mutex<()>,
}
