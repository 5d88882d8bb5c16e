//! What a joined machine may write: the record of one expert node, and digests of weights.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use trackyard_wire::KeyId;
use trackyard_wire::joining::Write;

use crate::records::{self, MEMBER_PREFIX};
use crate::store::{Contents, Guard, Put};
use crate::{Member, Role, changes, digests};

/// The store takes no more from joined machines once it is this large. The records of a model with
/// 25,000 shards take a few megabytes.
const MAX_STORE_BYTES: usize = 256 << 20;

/// One session of one machine.
#[derive(Clone, PartialEq)]
pub(super) struct Writer {
    pub machine: KeyId,
    pub session: u64,
}

/// The session that last wrote each joined node's record.
#[derive(Default)]
pub(super) struct Leases(HashMap<String, Writer>);

impl Leases {
    /// Returns whether the guards held, or why the write is not allowed.
    pub fn write(&mut self, contents: &mut Contents, by: &Writer, write: Write) -> Result<bool> {
        let Write { key, value, if_created, if_modified } = write;
        let created = if_created.iter().map(|(key, at)| Guard::Created(key, *at));
        let modified = if_modified.iter().map(|(key, at)| Guard::Modified(key, *at));
        if !contents.holds(&created.chain(modified).collect::<Vec<_>>()) {
            return Ok(false);
        }
        let stored_bytes: usize = contents.keys.values().map(|it| it.value.len()).sum();
        ensure!(stored_bytes + value.len() <= MAX_STORE_BYTES, "the coordinator's store is full");
        let mut clears = None;
        if let Some((record, ..)) = changes::parse_key(&key) {
            let next = contents.entries.records.get(record).map(|it| it.position.next_key(record));
            ensure!(
                self.is_own(record, by) && next.as_ref() == Some(&key),
                "it is another's record"
            );
            self.0.insert(record.into(), by.clone());
        } else if let Some(id) = key.strip_prefix(MEMBER_PREFIX) {
            let member: Member = records::decode(value.as_bytes())?;
            ensure!(member.id == id && member.is_plain_expert(), "it may be only an expert node");
            ensure!(!contents.keys.contains_key(&key) || self.is_own(&key, by), "the id is taken");
            let is_second = self.0.iter().any(|(other, writer)| writer == by && *other != key);
            ensure!(!is_second, "a session has one node");
            self.0.insert(key.clone(), by.clone());
            clears = Some(changes::prefix_of(&key));
        } else {
            let next = digests::next_key(&contents.entries.digests);
            ensure!(key == next, "it may write only its own record and new digests");
        }
        let clears = clears.as_deref();
        contents.apply(Put { key: &key, value: Some(value), clears, ..Put::default() });
        Ok(true)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    fn is_own(&self, record: &str, by: &Writer) -> bool {
        self.0.get(record).is_some_and(|writer| writer.machine == by.machine)
    }

    /// Deletes the record of a session that has ended.
    pub fn end(&mut self, contents: &mut Contents, ended: &Writer) {
        for (key, _) in self.0.extract_if(|_, writer| writer == ended) {
            let clears = changes::prefix_of(&key);
            contents.apply(Put { key: &key, clears: Some(&clears), ..Put::default() });
        }
    }
}

impl Member {
    /// Returns whether this is an expert node that claims nothing of a track's.
    pub(crate) fn is_plain_expert(&self) -> bool {
        self.role == Role::Expert && self.group.is_empty() && self.rank.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::tests::{MEMBER, MODEL};

    #[test]
    fn a_machine_writes_only_its_own_expert_nodes_record_and_digests() {
        let (mut contents, mut leases) = (Contents::default(), Leases::default());
        let [own, again, other] = [("a", 1), ("a", 2), ("b", 3)]
            .map(|(machine, session)| Writer { machine: machine.into(), session });
        let mut may = |by: &Writer, key: &str, value: &str| {
            let (key, value) = (key.into(), value.into());
            let write = Write { key, value, if_created: Vec::new(), if_modified: Vec::new() };
            leases.write(&mut contents, by, write).is_ok()
        };
        for key in
            ["model", "placement", "controller", "adapters", "digests/1", "changes/model/1-0"]
        {
            assert!(!may(&own, key, MODEL), "{key}");
        }
        assert!(!may(&own, "nodes/e", &MEMBER.replace(r#""expert""#, r#""track""#)));
        assert!(!may(&own, "nodes/e", &MEMBER.replace(r#""group":[]"#, r#""group":["e"]"#)));
        assert!(!may(&own, "nodes/f", MEMBER));
        assert!(may(&own, "nodes/e", MEMBER) && !may(&other, "nodes/e", MEMBER));
        assert!(!may(&own, "nodes/f", &MEMBER.replace(r#""e""#, r#""f""#)));
        assert!(
            !may(&other, "changes/nodes/e/1-0", "{}") && !may(&own, "changes/nodes/e/1-1", "{}")
        );
        assert!(may(&again, "changes/nodes/e/1-0", "{}"));
        assert!(may(&own, "digests/0", "{}") && !may(&own, "digests/0", "{}"));

        leases.end(&mut contents, &own);
        assert_eq!(contents.keys.len(), 3);
        leases.end(&mut contents, &again);
        assert_eq!(Vec::from_iter(contents.keys.keys()), ["digests/0"]);
    }
}
