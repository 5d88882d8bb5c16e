//! A cluster's stored keys, each parsed once, since a view is made at every change.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use trackyard_placement::Placement;

use crate::changes::{self, Changing, Position};
use crate::records::{
    self, ADAPTERS_KEY, CONTROLLER_KEY, Controller, MEMBER_PREFIX, MODEL_KEY, PLACEMENT_KEY,
};
use crate::{Adapters, Member, ModelRecord, digests};

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredMember {
    #[serde(flatten)]
    pub member: Member,
    /// Whether the node applies changes to records. The first release reads only whole ones.
    #[serde(default)]
    pub reads_changes: bool,
}

pub(crate) enum Record {
    Model(ModelRecord),
    Adapters(Arc<Adapters>),
    Placement(Arc<Placement>),
    Controller(Controller),
    Member(Box<StoredMember>),
}

pub(crate) struct Entry {
    /// The record with its changes applied, or why it cannot be read.
    pub record: Result<Record>,
    /// The revision at which the key came to be.
    pub created: i64,
    pub position: Position,
}

impl Entry {
    fn apply(&mut self, number: usize, change: &[u8]) -> Result<()> {
        ensure!(number == self.position.changes, "one of its changes is missing");
        self.position.changes += 1;
        self.position.spare_bytes = self.position.spare_bytes.saturating_sub(change.len());
        match &mut self.record {
            Ok(Record::Placement(it)) => Arc::make_mut(it).apply(records::decode(change)?),
            Ok(Record::Member(stored)) => stored.member.apply(records::decode(change)?),
            Ok(_) => bail!("such a record takes no changes"),
            Err(_) => {}
        }
        Ok(())
    }
}

/// The parsed contents of a store. Keys come without their common prefix, and in the order in which
/// they were written.
#[derive(Default)]
pub(crate) struct Entries {
    pub records: BTreeMap<String, Entry>,
    pub digests: digests::Log,
}

fn batch_number(key: &str) -> Option<u64> {
    key.strip_prefix(digests::PREFIX)?.parse().ok()
}

impl Entries {
    pub fn put(&mut self, key: &str, value: &[u8], created: i64, modified: i64) {
        if let Some((key, revision, number)) = changes::parse_key(key) {
            let entry = self.records.get_mut(key).filter(|it| it.position.revision == revision);
            if let Some(entry) = entry
                && let Err(cause) = entry.apply(number, value)
            {
                entry.record = Err(cause);
            }
            return;
        }
        if let Some(number) = batch_number(key) {
            // An unreadable batch keeps its number, so that the next one is written after it.
            let batch = records::decode(value);
            let batch = batch.inspect_err(|cause| tracing::warn!("cannot read {key}: {cause}"));
            Arc::make_mut(&mut self.digests).insert(number, Arc::new(batch.unwrap_or_default()));
            return;
        }
        let record = match key {
            MODEL_KEY => records::decode(value).map(Record::Model),
            ADAPTERS_KEY => records::decode(value).map(Arc::new).map(Record::Adapters),
            PLACEMENT_KEY => records::decode(value).map(Arc::new).map(Record::Placement),
            CONTROLLER_KEY => records::decode(value).map(Record::Controller),
            _ if key.starts_with(MEMBER_PREFIX) => records::decode(value).map(Record::Member),
            _ => return,
        };
        let position = Position::of_whole(modified, value.len());
        self.records.insert(key.into(), Entry { record, created, position });
    }

    /// Removes a key. A change is removed only along with the revision of the record that it
    /// applies to.
    pub fn remove(&mut self, key: &str) {
        self.records.remove(key);
        if let Some(number) = batch_number(key) {
            Arc::make_mut(&mut self.digests).remove(&number);
        }
    }
}
