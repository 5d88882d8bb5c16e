use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Guard, Put, Store};
use crate::view::{Entries, Entry, View};

/// For a cluster in one process, whose nodes all end together.
pub(crate) struct Memory {
    entries: Mutex<Entries>,
    revision: AtomicI64,
    view: watch::Sender<Arc<View>>,
}

impl Memory {
    pub fn new(view: watch::Sender<Arc<View>>) -> Self {
        view.send_replace(Arc::new(View::read(&Entries::new())));
        Self { entries: Mutex::default(), revision: AtomicI64::new(0), view }
    }
}

#[async_trait::async_trait]
impl Store for Memory {
    async fn put(&self, put: Put<'_>) -> Result<bool> {
        let mut entries = self.entries.lock();
        let holds = |guard: &Guard| match *guard {
            Guard::Created(key, at) => entries.get(key).map_or(0, |entry| entry.created) == at,
            Guard::Modified(key, at) => entries.get(key).map_or(0, |entry| entry.modified) == at,
        };
        if !put.guards.iter().all(holds) {
            return Ok(false);
        }
        let revision = 1 + self.revision.fetch_add(1, Relaxed);
        let created = entries.remove(put.key).map_or(revision, |entry| entry.created);
        let entry = put.value.map(|value| Entry::new(put.key, value.as_bytes(), created, revision));
        entries.extend(entry.map(|entry| (put.key.into(), entry)));
        self.view.send_replace(Arc::new(View::read(&entries)));
        Ok(true)
    }

    async fn leave(&self) {}
}
