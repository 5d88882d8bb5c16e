//! A snapshot of the cluster's records, and which members it refuses.

use std::collections::BTreeMap;
use std::sync::Arc;

use trackyard_placement::Placement;

use crate::changes::Position;
use crate::entries::{Entries, Record};
use crate::records::Controller;
use crate::{Adapters, Member, ModelRecord, State, digests};

/// Proof that a router was the controller. Writes made with it fail once it no longer is.
#[derive(Clone, Copy, PartialEq)]
pub struct Leadership(pub(crate) i64);

/// The cluster's records, as last seen.
#[derive(Clone, Debug, Default)]
pub struct View {
    /// Where the store is and why it does not answer, for as long as that lasts.
    pub outage: Option<String>,
    pub model: Option<ModelRecord>,
    pub adapters: Option<Arc<Adapters>>,
    /// The members, oldest first.
    pub members: Vec<Member>,
    pub placement: Arc<Placement>,
    /// The elected router, and the revision that fences its writes.
    pub controller: Option<(String, i64)>,
    /// Why a record could not be read, by key.
    pub(crate) unreadable: BTreeMap<String, String>,
    pub(crate) digests: digests::Log,
    /// Whether some member reads only whole records, and would miss their changes.
    pub(crate) needs_whole_records: bool,
    pub(crate) positions: BTreeMap<String, Position>,
}

impl View {
    pub(crate) fn read(entries: &Entries) -> Self {
        let mut view = Self { digests: entries.digests.clone(), ..Self::default() };
        let mut entries: Vec<_> = entries.records.iter().collect();
        entries.sort_by_key(|(_, entry)| entry.created);
        for (key, entry) in entries {
            view.positions.insert(key.clone(), entry.position);
            match &entry.record {
                Ok(Record::Model(model)) => view.model = Some(model.clone()),
                Ok(Record::Adapters(adapters)) => view.adapters = Some(adapters.clone()),
                Ok(Record::Placement(placement)) => view.placement = placement.clone(),
                Ok(Record::Controller(Controller { id })) => {
                    view.controller = Some((id.clone(), entry.created));
                }
                Ok(Record::Member(stored)) => {
                    view.members.push(stored.member.clone());
                    view.needs_whole_records |= !stored.reads_changes;
                }
                Err(cause) => drop(view.unreadable.insert(key.clone(), cause.to_string())),
            }
        }
        view
    }

    pub(crate) fn position(&self, key: &str) -> Position {
        self.positions.get(key).copied().unwrap_or_default()
    }

    pub fn leadership_of(&self, id: &str) -> Option<Leadership> {
        self.controller.as_ref().filter(|(holder, _)| holder == id).map(|&(_, at)| Leadership(at))
    }

    pub fn member(&self, id: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    /// Returns why a node must not take part, if it would change the answers.
    pub fn refusal(&self, member: &Member) -> Option<String> {
        let model = self.model.as_ref().filter(|_| member.state != State::Starting)?;
        if member.model != model.identity() {
            return Some(format!("it has loaded {}, but the cluster serves {model}", member.model));
        }
        // The oldest node of a role sets its class.
        let mut peers = self.members.iter().filter(|other| other.model == member.model);
        let first = peers.find(|other| other.role == member.role)?;
        (first.numerics != member.numerics && !model.allow_mixed_numerics).then(|| {
            format!(
                "its numerics class is {}, but {} has {}; the router's --allow-mixed-numerics \
                 would accept answers that depend on the node",
                member.numerics, first.id, first.numerics
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::tests::{MEMBER, MODEL};

    fn refusals(model: &str, second: &str) -> Vec<Option<String>> {
        let stored = [("model", model), ("nodes/z", MEMBER), ("nodes/a", second), ("nodes/x", "?")];
        let mut entries = Entries::default();
        for ((key, value), created) in stored.iter().zip(1..) {
            entries.put(key, value.as_bytes(), created, created);
        }
        let view = View::read(&entries);
        assert!(view.unreadable.contains_key("nodes/x"));
        view.members.iter().map(|member| view.refusal(member)).collect()
    }

    #[test]
    fn a_node_that_would_change_answers_is_refused() {
        assert_eq!(refusals(MODEL, MEMBER), [None, None]);

        let other_weights = refusals(MODEL, &MEMBER.replace("abc/q8", "abc/q4"));
        assert!(other_weights[0].is_none() && other_weights[1].as_ref().unwrap().contains("q4"));

        let gpu = MEMBER.replace("cpu/v1", "cuda/v1");
        let mixed = refusals(MODEL, &gpu);
        assert!(mixed[0].is_none() && mixed[1].as_ref().unwrap().contains("cuda/v1"));
        assert_eq!(refusals(&MODEL.replace("false", "true"), &gpu), [None, None]);
        assert_eq!(refusals(MODEL, &gpu.replace(r#""expert""#, r#""track""#)), [None, None]);
    }
}
