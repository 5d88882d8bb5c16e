//! Decides which shards an expert node loads, offers and drops. This has no clock and does no I/O.
//!
//! A shard is first loading, then offered to tracks, and then withdrawn: it stays loaded for the
//! tracks that have not heard yet, until none uses it. It takes memory in all three states. Times
//! count from any start of the caller's.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use trackyard_placement::{Assignment, ShardId, ShardSet};

use crate::loader::RETRY_PAUSE;

/// A withdrawn shard is dropped once no track has used it for this long.
const QUIET: Duration = Duration::from_millis(500);
/// A shard that has been read so often without loading will not load from those sources.
const MAX_FUTILE_READS: u32 = 3;

struct Withdrawn {
    /// When to look again whether the shard is in use.
    look_at: Duration,
    /// The shard's count of tokens at the last look.
    tokens: Option<u64>,
}

struct FailedLoad {
    at: Duration,
    cause: String,
    /// The number of failed attempts that read something. An outage causes at most one.
    futile_reads: u32,
}

#[derive(Default)]
pub(crate) struct Holdings {
    /// The memory that each of the model's shards takes.
    shard_bytes: BTreeMap<ShardId, u64>,
    assignment: Option<Assignment>,
    /// The shards that are loading, each with the node's count of moved bytes when it began.
    loading: BTreeMap<ShardId, u64>,
    offered: ShardSet,
    withdrawn: BTreeMap<ShardId, Withdrawn>,
    used_bytes: u64,
    /// The planned shards whose last load has failed.
    failed: BTreeMap<ShardId, FailedLoad>,
    is_advancing: bool,
}

impl Holdings {
    pub fn new(shard_bytes: BTreeMap<ShardId, u64>) -> Self {
        Self { shard_bytes, is_advancing: true, ..Self::default() }
    }

    /// Returns the last assignment that the node has obeyed.
    pub fn assignment(&self) -> Option<&Assignment> {
        self.assignment.as_ref()
    }

    pub fn offered(&self) -> &ShardSet {
        &self.offered
    }

    /// Returns the memory of all shards that are loading, offered or withdrawn.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes
    }

    /// Returns false while the node only reads what has failed again and again, which is no
    /// progress that others should wait for.
    pub fn is_advancing(&self) -> bool {
        self.is_advancing
    }

    /// Returns whether every planned shard is offered.
    pub fn has_all(&self) -> bool {
        self.assignment.as_ref().is_some_and(|it| it.planned.is_subset(&self.offered))
    }

    /// Returns whether there is nothing to do until the assignment changes.
    pub fn is_settled(&self) -> bool {
        self.withdrawn.is_empty() && self.loading.is_empty() && self.has_all()
    }

    /// Returns why some planned shard could not be loaded.
    pub fn trouble(&self) -> Option<&str> {
        self.failed.values().next().map(|failure| failure.cause.as_str())
    }

    /// Returns what keeps the node from being ready. More shards do not make a ready node unready.
    pub fn waiting_for(&self, was_ready: bool) -> Option<String> {
        match (&self.assignment, self.trouble()) {
            (None, _) => Some("the controller to reach it and give it shards".into()),
            (_, Some(cause)) => Some(format!("a peer or the checkpoint ({cause})")),
            _ if self.has_all() || was_ready => None,
            _ => Some("its shards to load".into()),
        }
    }

    fn bytes(&self, id: ShardId) -> u64 {
        self.shard_bytes.get(&id).copied().unwrap_or(0)
    }

    /// Offers and withdraws loaded shards to match an assignment. Without a new one the last
    /// stands, so a missing record drops no shard. `tokens` counts a shard's tokens so far.
    pub fn obey(
        &mut self,
        assignment: Option<&Assignment>,
        tokens: impl Fn(ShardId) -> Option<u64>,
        now: Duration,
    ) {
        if let Some(mut assignment) = assignment.cloned() {
            assignment.planned.retain(|id| self.shard_bytes.contains_key(id));
            self.assignment = Some(assignment);
        }
        let Some(assignment) = &self.assignment else { return };
        self.failed.retain(|id, _| assignment.planned.contains(id));
        let wanted_again = self.withdrawn.extract_if(.., |id, _| assignment.wants(id));
        self.offered.extend(wanted_again.map(|(id, _)| id));
        for id in self.offered.extract_if(.., |id| !assignment.wants(id)) {
            self.withdrawn.insert(id, Withdrawn { look_at: now + QUIET, tokens: tokens(id) });
        }
    }

    /// Returns the withdrawn shards that tracks have stopped using. Their memory counts as free,
    /// so the caller must unload them before it begins another load.
    pub fn take_unused(
        &mut self,
        tokens: impl Fn(ShardId) -> Option<u64>,
        now: Duration,
    ) -> Vec<ShardId> {
        let is_unused = |id: &ShardId, shard: &mut Withdrawn| {
            if now < shard.look_at {
                return false;
            }
            shard.look_at = now + QUIET;
            std::mem::replace(&mut shard.tokens, tokens(*id)) == shard.tokens
        };
        let unused: Vec<_> = self.withdrawn.extract_if(.., is_unused).map(|(id, _)| id).collect();
        self.used_bytes -= unused.iter().map(|&id| self.bytes(id)).sum::<u64>();
        unused
    }

    /// Returns the shards to load, with the most urgent last: those that have not failed, and of
    /// them those with the fewest `copies` on nodes that stay.
    pub fn missing(&self, copies: impl Fn(ShardId) -> usize, now: Duration) -> Vec<ShardId> {
        let Some(assignment) = &self.assignment else { return Vec::new() };
        let is_due = |id: &ShardId| {
            !self.loading.contains_key(id)
                && self.failed.get(id).is_none_or(|failure| now >= failure.at + RETRY_PAUSE)
        };
        let mut missing: Vec<_> =
            assignment.planned.difference(&self.offered).copied().filter(is_due).collect();
        missing.sort_by_cached_key(|&id| Reverse((self.failed.contains_key(&id), copies(id), id)));
        missing
    }

    /// Takes from the end of `queue` the next shard with which all shards fit into `limit_bytes`.
    /// `moved_bytes` is a count of all that the node has read from its sources.
    pub fn begin_load(
        &mut self,
        queue: &mut Vec<ShardId>,
        limit_bytes: u64,
        moved_bytes: u64,
    ) -> Option<ShardId> {
        let free_bytes = limit_bytes.saturating_sub(self.used_bytes);
        let id = std::iter::from_fn(|| queue.pop()).find(|&id| self.bytes(id) <= free_bytes)?;
        self.used_bytes += self.bytes(id);
        self.loading.insert(id, moved_bytes);
        let is_promising =
            |id| self.failed.get(id).is_none_or(|it| it.futile_reads < MAX_FUTILE_READS);
        self.is_advancing = self.loading.keys().any(is_promising);
        Some(id)
    }

    /// Offers a shard whose load has succeeded.
    pub fn loaded(&mut self, id: ShardId) {
        self.loading.remove(&id);
        self.failed.remove(&id);
        self.offered.insert(id);
        self.is_advancing = true;
    }

    /// Frees the memory of a shard that no source could give. It is tried again after a pause.
    pub fn load_failed(&mut self, id: ShardId, cause: String, moved_bytes: u64, now: Duration) {
        let has_read = self.loading.remove(&id) != Some(moved_bytes);
        self.used_bytes -= self.bytes(id);
        let earlier_reads = self.failed.get(&id).map_or(0, |failure| failure.futile_reads);
        let futile_reads = earlier_reads + u32::from(has_read);
        self.failed.insert(id, FailedLoad { at: now, cause, futile_reads });
    }
}

#[cfg(test)]
mod tests;
