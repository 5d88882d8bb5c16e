//! The one way in which pages move: a target gets what it lacks of a prefix from some sources.

use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use futures::future::{join_all, ready};
use tokio::time::timeout;
use trackyard_engine::{Demand, Entry, PrefixHit};
use trackyard_generation::{PageName, PrefixKey};

use super::store::{Source, Target};

/// A source that takes longer to say what it holds counts as empty.
const PROBE_LIMIT: Duration = Duration::from_millis(500);

/// A prefix, with the rules that say which pages it consists of.
#[derive(Clone, Copy)]
pub(super) struct Prefix<'a> {
    pub demand: &'a Demand,
    pub keys: &'a [PrefixKey],
}

/// What a target has of a prefix, and what the sources can add.
pub(super) struct Plan {
    pub own: PrefixHit,
    pub best: PrefixHit,
    /// The pages to take from each source.
    pub wanted: Vec<Vec<PageName>>,
}

impl Prefix<'_> {
    fn name(self, entry: Entry) -> PageName {
        (entry.group, self.keys[entry.page])
    }

    /// Finds the longest part of the prefix that a target has, given that it has `known` pages.
    pub fn found_in(self, target: &dyn Target, known: usize) -> PrefixHit {
        self.demand.find_prefix(known, self.keys.len(), |entry| target.has(self.name(entry)))
    }

    pub fn names(self, hit: PrefixHit) -> Vec<PageName> {
        self.demand.entries(hit).into_iter().map(|entry| self.name(entry)).collect()
    }

    /// Takes each page from the first source that has it. With `is_for_now`, it leaves out the pages
    /// that are of use only with a window or a snapshot that comes later.
    pub async fn plan(
        self,
        target: &dyn Target,
        sources: &mut [&mut dyn Source],
        is_for_now: bool,
    ) -> Plan {
        let own = self.found_in(target, 0);
        let (first, groups) = (self.demand.first_unknown(own.pages), self.demand.group_count());
        let probes =
            sources.iter_mut().map(|it| timeout(PROBE_LIMIT, it.held(&self.keys[first..])));
        let answers = join_all(probes).await.into_iter().map(|held| held.ok()?.ok());
        let held: Vec<_> = answers.map(Option::unwrap_or_default).collect();
        let holder = |Entry { group, page }| {
            let at = page.checked_sub(first)? * groups + group;
            held.iter().position(|held| held.get(at) == Some(&true))
        };
        let has = |entry| holder(entry).is_some() || target.has(self.name(entry));
        let mut best = self.demand.find_prefix(own.pages, self.keys.len(), has);
        if is_for_now {
            best.shared_pages = best.pages;
        }
        let mut wanted = vec![Vec::new(); sources.len()];
        for entry in self.demand.entries(best) {
            if let Some(source) = holder(entry).filter(|_| !target.has(self.name(entry))) {
                wanted[source].push(self.name(entry));
            }
        }
        Plan { own, best, wanted }
    }
}

/// Copies those of the pages that the source still has. The source is of no use after an error.
pub(super) async fn copy(
    source: &mut dyn Source,
    names: Vec<PageName>,
    target: &dyn Target,
) -> Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    let mut read = Ok(());
    let pages = source
        .read(names)
        .scan(&mut read, |read, page| ready(page.map_err(|cause| **read = Err(cause)).ok()));
    target.write(pages.filter_map(ready).boxed()).await?;
    read
}
