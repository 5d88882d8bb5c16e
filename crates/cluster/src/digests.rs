//! The digests of the model's weights as they were first loaded, to which later copies are held.
//!
//! etcd keeps them as a log of batches under `digests/NUMBER`. A batch is written only by a node
//! that has read all earlier ones, so the first writer of a digest wins. Every node also remembers
//! the whole log: it checks copies while etcd is away, and writes back what etcd has lost.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Error, anyhow};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until};

use crate::cluster::changed;
use crate::store::Guard;
use crate::{Backoff, Cluster, Member, View};

pub(crate) const PREFIX: &str = "digests/";
/// A full batch has under a tenth of the 1.5 MiB that etcd takes in one request.
const BATCH_DIGESTS: usize = 1024;
/// The longest that a new digest waits for those of other loads, to share a write with them.
const GATHER_LIMIT: Duration = Duration::from_secs(5);
/// The bytes of a digest that are kept. They guard against accidents, not against forgery.
const KEPT_BYTES: usize = 16;

/// The error for a copy of weights that is not the one first loaded.
#[derive(Debug, thiserror::Error)]
#[error(
    "differs from the copy that the cluster first loaded; restore the files, or accept them by \
     starting the routers with --replace-model and a new --weights-version"
)]
pub struct Differs;

/// When a digest was first recorded, in milliseconds since 1970, and the digest in hex. Two can
/// disagree only after etcd has lost its data, and then the older one holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Recorded(u64, String);

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Batch {
    /// The [`crate::ModelRecord::identity`] of the model that the digests belong to.
    model: String,
    digests: BTreeMap<String, Recorded>,
}

/// The stored batches, by number.
pub(crate) type Log = Arc<BTreeMap<u64, Arc<Batch>>>;

/// One copy's digests, by the names of what they cover. All are recorded, or none.
type Claim = Vec<(String, String)>;

#[derive(Default)]
struct State {
    model: String,
    log: Log,
    known: HashMap<String, Recorded>,
    /// The known digests that the log lacks.
    lost: BTreeSet<String>,
    /// The known digests that have vouched for a copy on this node.
    relied_on: HashSet<String>,
    /// The name of a digest in `relied_on` that an older digest has replaced.
    overruled: Option<String>,
    /// Claims with a digest that is not known yet, and since when each has waited.
    claims: Vec<(Instant, Claim)>,
    /// The number of running loads, each of which may soon add a claim.
    loading: usize,
}

impl State {
    fn follow(&mut self, log: &Log, model: &str) {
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
    fn judge(&mut self, claim: &Claim) -> Option<Result<(), Differs>> {
        if conflicts(claim, |name| self.known.get(name)) {
            return Some(Err(Differs));
        }
        let (name, _) = claim.iter().find(|(name, _)| self.known.contains_key(name))?;
        self.relied_on.insert(name.clone());
        Some(Ok(()))
    }

    /// Returns when the next batch should be written, if there is anything to write.
    fn due(&self) -> Option<Instant> {
        if !self.lost.is_empty() {
            return Some(Instant::now());
        }
        let (since, _) = self.claims.first()?;
        Some(if self.loading == 0 { *since } else { *since + GATHER_LIMIT })
    }

    fn next_batch(&self) -> Batch {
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

fn conflicts<'a>(claim: &Claim, recorded: impl Fn(&str) -> Option<&'a Recorded>) -> bool {
    claim.iter().any(|(name, digest)| recorded(name).is_some_and(|it| it.1 != *digest))
}

/// What one process knows of the digests.
#[derive(Default)]
pub(crate) struct Digests {
    state: Mutex<State>,
    /// Tells the writer that a batch may be due.
    wake: Notify,
    /// Nodes that share a process need only one writer.
    writer: tokio::sync::Mutex<()>,
}

/// A load whose copy is yet to be checked. New digests wait a little for it, to share its write.
pub struct WeightsCheck {
    cluster: Cluster,
    model: String,
    is_loading: bool,
}

impl WeightsCheck {
    fn set_loading(&mut self, is_loading: bool) {
        let digests = &self.cluster.digests;
        let mut state = digests.state.lock();
        state.loading = state.loading + usize::from(is_loading) - usize::from(self.is_loading);
        self.is_loading = is_loading;
        digests.wake.notify_one();
    }

    fn with_state<T>(&mut self, act: impl FnOnce(&mut State) -> T) -> T {
        let view = self.cluster.view();
        let mut state = self.cluster.digests.state.lock();
        state.follow(&view.digests, &self.model);
        act(&mut state)
    }

    /// Returns whether some node has loaded the weights of that name.
    pub fn is_recorded(&mut self, name: &str) -> bool {
        self.with_state(|state| state.known.contains_key(name))
    }

    /// Compares one copy's digests with those recorded under the same names, and records the new
    /// ones. If all are new, this waits until etcd has said who was first.
    pub async fn verify(&mut self, digests: &[(String, [u8; 32])]) -> Result<(), Differs> {
        let hex = |(name, digest): &(String, [u8; 32])| {
            (name.clone(), hex::encode(&digest[..KEPT_BYTES]))
        };
        let claim: Claim = digests.iter().map(hex).collect();
        self.with_state(|state| {
            let is_open = claim.iter().any(|(name, _)| !state.known.contains_key(name));
            if is_open && !conflicts(&claim, |name| state.known.get(name)) {
                state.claims.push((Instant::now(), claim.clone()));
            }
        });
        self.set_loading(false);
        loop {
            if let Some(verdict) = self.with_state(|state| state.judge(&claim)) {
                self.set_loading(verdict.is_err());
                return verdict;
            }
            self.cluster.changed().await;
        }
    }
}

impl Drop for WeightsCheck {
    fn drop(&mut self) {
        self.set_loading(false);
    }
}

impl Cluster {
    /// Starts the check of one copy of weights. Call this before a load begins. `model` is the
    /// identity of the model that the node loads.
    pub fn weights_check(&self, model: &str) -> WeightsCheck {
        let mut check =
            WeightsCheck { cluster: self.clone(), model: model.into(), is_loading: false };
        check.set_loading(true);
        check
    }

    /// Completes if a copy that this process has accepted turns out to differ from an older one.
    pub async fn until_overruled(mut self) -> Error {
        loop {
            let view = self.view();
            {
                let mut state = self.digests.state.lock();
                let model = state.model.clone();
                state.follow(&view.digests, &model);
                if let Some(name) = &state.overruled {
                    return anyhow!("this node's copy of {name} {Differs}");
                }
            }
            self.changed().await;
        }
    }

    /// Writes new digests, and those that etcd has lost.
    pub(crate) async fn keep_digests(mut self, mut member: watch::Receiver<Member>) -> Infallible {
        while member.borrow_and_update().model.is_empty() {
            changed(&mut member).await;
        }
        let (model, digests) = (member.borrow().model.clone(), self.digests.clone());
        let (_writer, mut backoff) = (digests.writer.lock().await, Backoff::default());
        loop {
            let view = self.view();
            let is_replaced = view.model.as_ref().is_some_and(|it| it.identity() != model);
            let due = {
                let mut state = digests.state.lock();
                state.follow(&view.digests, &model);
                state.due().filter(|_| view.outage.is_none() && !is_replaced)
            };
            if due.is_some_and(|due| due <= Instant::now()) {
                let batch = digests.state.lock().next_batch();
                match self.append(&batch, &view).await {
                    Ok(true) => backoff = Backoff::default(),
                    // Another node was faster, and may well be writing back the same digests.
                    Ok(false) => backoff.wait().await,
                    Err(cause) => {
                        tracing::warn!("cannot record the weights' digests: {cause}");
                        backoff.wait().await;
                    }
                }
                continue;
            }
            tokio::select! {
                () = self.changed() => {}
                () = digests.wake.notified() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
    }

    /// Appends a batch, and waits until the view shows it. Returns false if the log has grown since
    /// `view`.
    async fn append(&mut self, batch: &Batch, view: &View) -> anyhow::Result<bool> {
        let number = view.digests.last_key_value().map_or(0, |(last, _)| last.saturating_add(1));
        let key = format!("{PREFIX}{number}");
        let is_written = self.put(&key, batch, false, &[Guard::Created(&key, 0)]).await?;
        while is_written && Arc::ptr_eq(&self.view().digests, &view.digests) {
            self.changed().await;
        }
        Ok(is_written)
    }
}

#[cfg(test)]
mod tests;
