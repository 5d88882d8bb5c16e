//! Which adapters a compute node should hold, and what it says of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use crate::{AdapterRecord, Member, Role, View};

const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub struct Wanted {
    pub record: AdapterRecord,
    /// False once it has been removed, while requests that began earlier still use it.
    pub is_listed: bool,
    failure: Option<(Instant, String)>,
}

impl Wanted {
    /// Whether to try to load it now.
    pub fn is_due(&self) -> bool {
        self.failure.as_ref().is_none_or(|(at, _)| at.elapsed() >= RETRY_PAUSE)
    }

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
    pub wanted: BTreeMap<u32, Wanted>,
}

impl AdapterWatch {
    /// A removed adapter stays for as long as the lead of a group other than `node` has it, or
    /// `is_used` says so. A missing record removes none. Returns those that are no longer wanted.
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
            let new = Wanted { record: record.clone(), is_listed: true, failure: None };
            let wanted = self.wanted.entry(record.id()).or_insert(new);
            (wanted.record, wanted.is_listed) = (record.clone(), true);
        }
        let leads = |member: &Member| member.role == Role::Track && member.rank == Some(0);
        let is_led = |id| view.members.iter().any(|it| leads(it) && it.adapters.contains(&id));
        let stays = |id, it: &Wanted| it.is_listed || is_used(id) || !leads(node) && is_led(id);
        self.wanted.extract_if(.., |&id, it| !stays(id, it)).map(|(id, _)| id).collect()
    }

    /// Whether anything is left that no change of a record will announce.
    pub fn is_unsettled(&self) -> bool {
        self.wanted.values().any(|wanted| !wanted.is_listed || wanted.failure.is_some())
    }

    pub fn describe(&self, held: BTreeSet<u32>, member: &mut Member) {
        let failures = self.wanted.iter().filter_map(|(id, it)| Some((*id, it.failure.clone()?.1)));
        (member.adapters, member.adapter_troubles) = (held, failures.collect());
    }
}
