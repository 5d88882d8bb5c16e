//! The store in memory, which `serve` and tests use in place of etcd.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::watch;
use trackyard_wire::joining::Stored;

use super::{Guard, Put, Store};
use crate::entries::Entries;
use crate::view::View;

#[derive(Default)]
pub(crate) struct Contents {
    pub entries: Entries,
    pub keys: BTreeMap<String, Stored>,
    revision: i64,
}

impl Contents {
    pub fn holds(&self, guards: &[Guard]) -> bool {
        guards.iter().all(|guard| match *guard {
            Guard::Created(key, at) => self.keys.get(key).map_or(0, |it| it.created) == at,
            Guard::Modified(key, at) => self.keys.get(key).map_or(0, |it| it.modified) == at,
        })
    }

    /// Writes without looking at the guards.
    pub fn apply(&mut self, put: Put) {
        self.revision += 1;
        let is_removed = |key: &String| {
            (key == put.key && put.value.is_none())
                || put.clears.is_some_and(|prefix| key.starts_with(prefix))
        };
        for (key, _) in self.keys.extract_if(.., |key, _| is_removed(key)) {
            self.entries.remove(&key);
        }
        let Some(value) = put.value else { return };
        let modified = self.revision;
        let created = self.keys.get(put.key).map_or(modified, |it| it.created);
        self.entries.put(put.key, value.as_bytes(), created, modified);
        self.keys.insert(put.key.into(), Stored { value, created, modified });
    }
}

/// The store of a process whose own nodes all end together, and so need no leases.
pub(crate) struct Memory {
    pub contents: Mutex<Contents>,
    view: watch::Sender<Arc<View>>,
}

impl Memory {
    pub fn new(view: watch::Sender<Arc<View>>) -> Self {
        Self { contents: Mutex::default(), view }
    }

    /// Runs `change`, and makes a new view if that has written anything.
    pub fn change<T>(&self, change: impl FnOnce(&mut Contents) -> T) -> T {
        let mut contents = self.contents.lock();
        let (before, result) = (contents.revision, change(&mut contents));
        if contents.revision != before {
            self.view.send_replace(Arc::new(View::read(&contents.entries)));
        }
        result
    }
}

#[async_trait::async_trait]
impl Store for Memory {
    async fn put(&self, put: Put<'_>) -> Result<bool> {
        Ok(self
            .change(|contents| contents.holds(put.guards).then(|| contents.apply(put)).is_some()))
    }

    async fn leave(&self) {}
}
