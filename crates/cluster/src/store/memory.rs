use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Entries, Entry, Put, Store};
use crate::View;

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
        let created = |key: &str| entries.get(key).map(|entry| entry.created);
        if put.guard.is_some_and(|(key, revision)| created(key).unwrap_or(0) != revision) {
            return Ok(false);
        }
        let created = created(put.key).unwrap_or(entries.len() as i64 + 1);
        entries.insert(put.key.into(), Entry { value: put.value, created });
        self.view.send_replace(Arc::new(View::read(&entries)));
        Ok(true)
    }

    async fn leave(&self) {}
}
