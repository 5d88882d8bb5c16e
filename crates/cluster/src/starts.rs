//! Tells from the records of nodes that are starting whether their loading advances. Such a node
//! takes no links yet.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Member, State};

/// After so many starts in a row that ended before the node served, a further one is no progress.
/// Otherwise a node that a supervisor restarts for ever would hold requests for ever.
const MAX_FAILED_STARTS: usize = 3;

#[derive(Default)]
pub(crate) struct StartupWatch {
    /// The last [`Member::progress`] of each node that is loading.
    loading: BTreeMap<String, u64>,
    started: BTreeSet<String>,
    failures: usize,
}

impl StartupWatch {
    /// Takes the present members, and returns whether some loading has advanced.
    pub fn advance<'a>(&mut self, members: impl Iterator<Item = &'a Member>) -> bool {
        let (starting, started): (Vec<_>, Vec<_>) =
            members.partition(|it| it.state == State::Starting);
        let started: BTreeSet<_> = started.into_iter().map(|it| it.id.clone()).collect();
        let loading: BTreeMap<_, _> =
            starting.into_iter().filter_map(|it| Some((it.id.clone(), it.progress?))).collect();
        // The nodes of a group fail together, which counts once.
        let has_failed =
            self.loading.keys().any(|id| !loading.contains_key(id) && !started.contains(id));
        self.failures = if started.is_subset(&self.started) {
            self.failures + usize::from(has_failed)
        } else {
            0
        };
        let has_advanced = loading.iter().any(|(id, count)| self.loading.get(id) != Some(count));
        (self.loading, self.started) = (loading, started);
        has_advanced && self.failures < MAX_FAILED_STARTS
    }
}
