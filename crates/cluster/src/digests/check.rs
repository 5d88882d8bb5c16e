//! Checks a copy of weights against the digests, and writes new digests to the store.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Error, anyhow};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::log::{Batch, next_key};
use super::state::{Claim, DigestMismatch, State, conflicts};
use crate::store::Guard;
use crate::updates::changed;
use crate::{Backoff, Cluster, Member, View};

/// The bytes of a digest that are kept. They guard against accidents, not against forgery.
const KEPT_BYTES: usize = 16;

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
    pub async fn verify(&mut self, digests: &[(String, [u8; 32])]) -> Result<(), DigestMismatch> {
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
                    return anyhow!("this node's copy of {name} {DigestMismatch}");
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
        let key = next_key(&view.digests);
        let is_written = self.put(&key, batch, false, &[Guard::Created(&key, 0)]).await?;
        while is_written && Arc::ptr_eq(&self.view().digests, &view.digests) {
            self.changed().await;
        }
        Ok(is_written)
    }
}
