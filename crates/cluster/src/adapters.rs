//! Follows which adapters a compute node should hold, and reports what it has loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use crate::{AdapterRecord, Member, Role, View};

const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// An adapter that the node should hold.
pub struct WantedAdapter {
    pub record: AdapterRecord,
    /// This becomes false once the adapter has been removed, while requests that began earlier
    /// still use it.
    pub is_listed: bool,
    failure: Option<(Instant, String)>,
}

impl WantedAdapter {
    /// Returns whether a load should be tried now. A failed load is retried after a pause.
    pub fn is_due(&self) -> bool {
        self.failure.as_ref().is_none_or(|(at, _)| at.elapsed() >= RETRY_PAUSE)
    }

    /// Records the result of a load, and logs the first failure in a row.
    pub fn note<T>(&mut self, result: &anyhow::Result<T>) {
        let trouble = result.as_ref().err().map(|cause| format!("{cause:#}"));
        if let Some(trouble) = trouble.as_ref().filter(|_| self.failure.is_none()) {
            tracing::warn!("cannot load an adapter: {trouble}");
        }
        self.failure = trouble.map(|trouble| (Instant::now(), trouble));
    }
}

#[derive(Default)]
pub struct AdapterWatch {
    pub wanted: BTreeMap<u32, WantedAdapter>,
}

impl AdapterWatch {
    /// Updates the wanted adapters from `view`, and returns the ids that are no longer wanted.
    ///
    /// A removed adapter stays for as long as `is_used` says so or, unless `node` is a lead itself,
    /// some group's lead has it. A missing record removes no adapter.
    pub fn follow(
        &mut self,
        view: &View,
        node: &Member,
        is_used: impl Fn(u32) -> bool,
    ) -> Vec<u32> {
        let Some(adapters) = &view.adapters else { return Vec::new() };
        let is_ours = node.model.starts_with(&adapters.model);
        self.wanted.values_mut().for_each(|wanted| wanted.is_listed = false);
        for record in adapters.by_name.values().filter(|_| is_ours) {
            let new = WantedAdapter { record: record.clone(), is_listed: true, failure: None };
            let wanted = self.wanted.entry(record.id()).or_insert(new);
            (wanted.record, wanted.is_listed) = (record.clone(), true);
        }
        let leads = |member: &Member| member.role == Role::Track && member.rank == Some(0);
        let is_led = |id| view.members.iter().any(|it| leads(it) && it.adapters.contains(&id));
        let stays =
            |id, it: &WantedAdapter| it.is_listed || is_used(id) || !leads(node) && is_led(id);
        self.wanted.extract_if(.., |&id, it| !stays(id, it)).map(|(id, _)| id).collect()
    }

    /// Returns whether a removal or a retry is pending, which no change of a record will announce.
    pub fn is_unsettled(&self) -> bool {
        self.wanted.values().any(|wanted| !wanted.is_listed || wanted.failure.is_some())
    }

    /// Writes the loaded adapters and the load failures into the node's record.
    pub fn describe(&self, held: BTreeSet<u32>, member: &mut Member) {
        let failures = self.wanted.iter().filter_map(|(id, it)| Some((*id, it.failure.clone()?.1)));
        (member.adapters, member.adapter_troubles) = (held, failures.collect());
    }
}
