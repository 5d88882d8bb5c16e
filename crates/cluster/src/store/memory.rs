use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Guard, Put, Store};
use crate::view::{Entries, Entry, View};

/// For a cluster in one process, whose nodes all end together.
pub(crate) struct Memory {
    entries: Mutex<Entries>,
    view: watch::Sender<Arc<View>>,
}

impl Memory {
    pub fn new(view: watch::Sender<Arc<View>>) -> Self {
        view.send_replace(Arc::new(View::read(&Entries::new())));
        Self { entries: Mutex::default(), view }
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
        let revision = 1 + entries.values().map(|entry| entry.modified).max().unwrap_or(0);
        let created = entries.get(put.key).map_or(revision, |entry| entry.created);
        entries
            .insert(put.key.into(), Entry::new(put.key, put.value.as_bytes(), created, revision));
        self.view.send_replace(Arc::new(View::read(&entries)));
        Ok(true)
    }

    async fn leave(&self) {}
}
