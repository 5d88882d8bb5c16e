//! The store in memory, which `serve` and tests use in place of etcd.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Guard, Put, Store};
use crate::entries::Entries;
use crate::view::View;

#[derive(Default)]
struct Contents {
    entries: Entries,
    /// For each key, the revisions at which it was created and last changed.
    revisions: BTreeMap<String, (i64, i64)>,
    revision: i64,
}

/// The store for a cluster in one process, whose nodes all end together.
pub(crate) struct Memory {
    contents: Mutex<Contents>,
    view: watch::Sender<Arc<View>>,
}

impl Memory {
    pub fn new(view: watch::Sender<Arc<View>>) -> Self {
        Self { contents: Mutex::default(), view }
    }
}

#[async_trait::async_trait]
impl Store for Memory {
    async fn put(&self, put: Put<'_>) -> Result<bool> {
        let Contents { entries, revisions, revision } = &mut *self.contents.lock();
        let holds = |guard: &Guard| match *guard {
            Guard::Created(key, at) => revisions.get(key).map_or(0, |it| it.0) == at,
            Guard::Modified(key, at) => revisions.get(key).map_or(0, |it| it.1) == at,
        };
        if !put.guards.iter().all(holds) {
            return Ok(false);
        }
        *revision += 1;
        let is_removed = |key: &String| {
            (key == put.key && put.value.is_none())
                || put.clears.is_some_and(|prefix| key.starts_with(prefix))
        };
        for (key, _) in revisions.extract_if(.., |key, _| is_removed(key)) {
            entries.remove(&key);
        }
        if let Some(value) = &put.value {
            let created = revisions.get(put.key).map_or(*revision, |it| it.0);
            revisions.insert(put.key.into(), (created, *revision));
            entries.put(put.key, value.as_bytes(), created, *revision);
        }
        self.view.send_replace(Arc::new(View::read(entries)));
        Ok(true)
    }

    async fn leave(&self) {}
}
