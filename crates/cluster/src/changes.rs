//! Large records that change a little at a time: the placement, and an expert node's shards.
//!
//! Such a record is stored whole under its key, and what has changed since then under
//! `changes/KEY/REVISION-NUMBER`. The revision is that of the whole record, so writing the record
//! whole again voids its changes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use trackyard_placement::{Assignment, Placement, ShardSet};

use crate::Member;

const PREFIX: &str = "changes/";
/// A record is written whole again once its changes have this multiple of its bytes.
const GROWTH: usize = 4;

/// How far a stored record's log of changes has come. The default stands for an absent record.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Position {
    /// The revision at which the record was last written whole.
    pub revision: i64,
    pub changes: usize,
    /// The bytes that further changes may take.
    pub spare_bytes: usize,
}

impl Position {
    pub fn of_whole(revision: i64, bytes: usize) -> Self {
        Self { revision, changes: 0, spare_bytes: GROWTH * bytes }
    }

    /// Returns the key of the record's next change.
    pub fn next_key(self, key: &str) -> String {
        format!("{}{}-{}", prefix_of(key), self.revision, self.changes)
    }
}

/// Returns the prefix of all changes to the record at `key`.
pub(crate) fn prefix_of(key: &str) -> String {
    format!("{PREFIX}{key}/")
}

/// Splits a change's key into its record's key, that record's revision, and the change's number.
pub(crate) fn parse_key(key: &str) -> Option<(&str, i64, usize)> {
    let (record, position) = key.strip_prefix(PREFIX)?.rsplit_once('/')?;
    let (revision, number) = position.split_once('-')?;
    Some((record, revision.parse().ok()?, number.parse().ok()?))
}

/// A record that can be stored as a base and a log of changes.
pub(crate) trait Changing {
    type Change: Serialize;

    /// Returns the change that leads to `next`, or `None` if only the whole record can express it.
    fn change_to(&self, next: &Self) -> Option<Self::Change>;
    fn apply(&mut self, change: Self::Change);
}

#[derive(Serialize, Deserialize)]
struct SetChange {
    added: ShardSet,
    removed: ShardSet,
}

impl SetChange {
    fn between(before: &ShardSet, after: &ShardSet) -> Self {
        Self {
            added: after.difference(before).copied().collect(),
            removed: before.difference(after).copied().collect(),
        }
    }

    fn applied_to(self, mut set: ShardSet) -> ShardSet {
        for id in self.removed.iter() {
            set.remove(id);
        }
        set.extend(self.added.iter());
        set
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct MemberChange {
    shards: SetChange,
    stamp: u64,
}

impl Changing for Member {
    type Change = MemberChange;

    fn change_to(&self, next: &Self) -> Option<MemberChange> {
        let changed = Self { shards: next.shards.clone(), stamp: next.stamp, ..self.clone() };
        let shards = SetChange::between(&self.shards, &next.shards);
        (changed == *next).then_some(MemberChange { shards, stamp: next.stamp })
    }

    fn apply(&mut self, change: MemberChange) {
        self.shards = change.shards.applied_to(std::mem::take(&mut self.shards));
        self.stamp = change.stamp;
    }
}

#[derive(Serialize, Deserialize)]
struct AssignmentChange {
    planned: SetChange,
    kept: SetChange,
    /// The new assignment, with both of its sets left empty.
    rest: Assignment,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PlacementChange {
    /// The nodes whose assignments differ. `None` removes a node.
    nodes: BTreeMap<String, Option<AssignmentChange>>,
}

fn sets_of(assignment: Option<Assignment>) -> (ShardSet, ShardSet) {
    assignment.map(|assignment| (assignment.planned, assignment.kept)).unwrap_or_default()
}

impl Changing for Placement {
    type Change = PlacementChange;

    fn change_to(&self, next: &Self) -> Option<PlacementChange> {
        let gone = self.nodes.keys().filter(|id| !next.nodes.contains_key(*id));
        let mut nodes: BTreeMap<_, _> = gone.map(|id| (id.clone(), None)).collect();
        for (id, after) in next.nodes.iter().filter(|(id, it)| self.nodes.get(*id) != Some(it)) {
            let ((planned, kept), mut rest) = (sets_of(self.nodes.get(id).cloned()), after.clone());
            let planned = SetChange::between(&planned, &std::mem::take(&mut rest.planned));
            let kept = SetChange::between(&kept, &std::mem::take(&mut rest.kept));
            nodes.insert(id.clone(), Some(AssignmentChange { planned, kept, rest }));
        }
        Some(PlacementChange { nodes })
    }

    fn apply(&mut self, change: PlacementChange) {
        for (id, change) in change.nodes {
            let (planned, kept) = sets_of(self.nodes.remove(&id));
            let Some(change) = change else { continue };
            let (planned, kept) =
                (change.planned.applied_to(planned), change.kept.applied_to(kept));
            self.nodes.insert(id, Assignment { planned, kept, ..change.rest });
        }
    }
}

#[cfg(test)]
mod tests;
