//! The copy of one running sequence, on this track's disk or in the cache of another track.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use trackyard_engine::{Demand, PrefixHit};
use trackyard_generation::{PageName, PrefixKey};

use super::copy::{Plan, Prefix, copy};
use super::store::{Source, Target};

/// Refreshing takes time for every page, so a growing replica gets it only this seldom.
const REFRESH_STRIDE_PAGES: usize = 64;

/// Bounds the pages that the copies of running sequences take together, so that they do not push
/// each other out. A page that several sequences share counts once.
#[derive(Clone)]
pub(super) struct Budget {
    most_pages: usize,
    users: Arc<Mutex<HashMap<PrefixKey, usize>>>,
}

impl Budget {
    pub fn new(most_pages: usize) -> Self {
        Self { most_pages, users: Arc::default() }
    }

    fn take(&self, key: PrefixKey, part: usize) -> bool {
        let mut users = self.users.lock();
        let has_room = users.len() < self.most_pages / part || users.contains_key(&key);
        has_room.then(|| *users.entry(key).or_default() += 1).is_some()
    }

    fn give_back(&self, key: PrefixKey) {
        let mut users = self.users.lock();
        match users.get_mut(&key) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(users.remove(&key)),
        }
    }
}

/// What came of bringing a replica up to date.
pub(super) struct Update {
    pub before: PrefixHit,
    pub after: PrefixHit,
    /// Whether the target has evicted pages of the replica, or had no room for new ones.
    pub has_lost_some: bool,
}

pub(super) struct Replica {
    budget: Budget,
    /// This replica grows only while all together take less than this part of the budget.
    pub part: usize,
    /// The keys that the budget has had room for.
    keys: Vec<PrefixKey>,
    copied_pages: usize,
    /// The number of pages at which the whole replica was last made the last to be evicted.
    refreshed_pages: Option<usize>,
    /// The windows and snapshots that this replica has copied, and that no later turn will want.
    passing: Vec<PageName>,
}

impl Replica {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            part: 1,
            keys: Vec::new(),
            copied_pages: 0,
            refreshed_pages: None,
            passing: Vec::new(),
        }
    }

    /// `keys` must start with those of the last call.
    pub async fn update(
        &mut self,
        prefix: Prefix<'_>,
        is_lasting: bool,
        source: &mut dyn Source,
        target: &dyn Target,
    ) -> Result<Update> {
        let (demand, new): (&Demand, _) = (prefix.demand, &prefix.keys[self.keys.len()..]);
        self.keys.extend(new.iter().take_while(|&&key| self.budget.take(key, self.part)));
        let prefix = Prefix { demand, keys: &self.keys };
        let Plan { own: before, best, mut wanted } =
            prefix.plan(target, &mut [&mut *source], false).await;
        let wanted = wanted.remove(0);
        let new_passing: Vec<_> =
            wanted.iter().copied().filter(|it| !demand.keeps_all(it.0)).collect();
        // Otherwise the new pages might push out the first ones of their own prefix.
        if self.refreshed_pages.is_none_or(|pages| self.keys.len() >= pages + REFRESH_STRIDE_PAGES)
        {
            self.refreshed_pages = Some(self.keys.len());
            target.keep(prefix.names(before), Vec::new()).await;
        }
        copy(source, wanted, target).await?;

        let after = prefix.found_in(target, 0);
        self.passing.extend(new_passing);
        if is_lasting || !self.passing.is_empty() {
            let mut names = prefix.names(after);
            names.retain(|it| is_lasting || !demand.keeps_all(it.0));
            let current: Vec<_> = names.iter().filter(|it| !demand.keeps_all(it.0)).collect();
            let outdated = self.passing.extract_if(.., |name| !current.contains(&&*name)).collect();
            target.keep(names, outdated).await;
        }
        if is_lasting {
            self.passing.clear();
        }
        let has_lost_some =
            before.shared_pages < self.copied_pages || after.shared_pages < best.shared_pages;
        self.copied_pages = after.shared_pages;
        Ok(Update { before, after, has_lost_some })
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.keys.iter().for_each(|&key| self.budget.give_back(key));
    }
}
