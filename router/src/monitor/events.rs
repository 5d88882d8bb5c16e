//! Joins, losses and moves, as this router has seen them.

use std::collections::{BTreeMap, VecDeque};

use serde::Serialize;
use trackyard_cluster::{Member, Role, State, View};

const KEPT: usize = 100;
/// Shards arrive and go in many small steps, which within this time are one event.
const MOVE_SECONDS: f64 = 15.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Joined,
    Draining,
    Left,
    Lost,
    Moved,
    Elected,
    EtcdLost,
    EtcdBack,
}

#[derive(Clone, Serialize)]
pub(super) struct Event {
    /// The event's time, in seconds of Unix time.
    time: f64,
    kind: Kind,
    node: String,
    /// The numbers of shards that the node has gained and dropped.
    gained: usize,
    dropped: usize,
}

#[derive(Clone, Default)]
pub(super) struct Events {
    /// The latest events, newest first.
    pub recent: VecDeque<Event>,
    members: BTreeMap<String, Member>,
    controller: Option<String>,
    etcd_is_down: bool,
}

impl Events {
    fn add(&mut self, time: f64, kind: Kind, node: &str, gained: usize, dropped: usize) {
        // Moves are not merged across another event, or they would show before their cause.
        let is_open = |e: &&mut Event| e.kind == Kind::Moved && time - e.time < MOVE_SECONDS;
        match self.recent.iter_mut().take_while(is_open).find(|event| event.node == node) {
            Some(last) if kind == Kind::Moved => {
                (last.gained, last.dropped) = (last.gained + gained, last.dropped + dropped);
            }
            _ => self.recent.push_front(Event { time, kind, node: node.into(), gained, dropped }),
        }
        self.recent.truncate(KEPT);
    }

    pub fn observe<'a>(
        &mut self,
        members: impl Iterator<Item = &'a Member>,
        view: &View,
        time: f64,
    ) {
        let mut before = std::mem::take(&mut self.members);
        for member in members {
            let (id, is_draining) = (&member.id, member.state == State::Draining);
            match before.remove(id) {
                None => self.add(time, Kind::Joined, id, member.shards.len(), 0),
                Some(old) if is_draining && old.state != member.state => {
                    self.add(time, Kind::Draining, id, 0, 0);
                }
                Some(old) if old.shards != member.shards => {
                    let gained = member.shards.difference(&old.shards).count();
                    self.add(
                        time,
                        Kind::Moved,
                        id,
                        gained,
                        old.shards.difference(&member.shards).count(),
                    );
                }
                Some(_) => {}
            }
            self.members.insert(id.clone(), member.clone());
        }
        for (id, old) in before {
            // A node can drain and go between two looks. Only a lost one leaves its record behind.
            let said_so = old.state == State::Draining || old.role == Role::Router;
            let kind = if said_so || view.member(&id).is_none() { Kind::Left } else { Kind::Lost };
            self.add(time, kind, &id, 0, old.shards.len());
        }
        if let Some((id, _)) = &view.controller
            && self.controller.replace(id.clone()).as_ref() != Some(id)
        {
            self.add(time, Kind::Elected, id, 0, 0);
        }
        if std::mem::replace(&mut self.etcd_is_down, view.outage.is_some()) != self.etcd_is_down {
            let kind = if self.etcd_is_down { Kind::EtcdLost } else { Kind::EtcdBack };
            self.add(time, kind, "", 0, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ShardId;
    use crate::monitor::member;

    #[test]
    fn a_nodes_life_is_told_in_few_events() {
        let holding =
            |id, experts: std::ops::Range<usize>| member(id, experts.map(|e| ShardId::new(0, e)));
        let draining = Member { state: State::Draining, ..holding("b", 0..1) };
        let (mut events, mut view) = (Events::default(), View::default());
        view.members = vec![holding("a", 0..0), draining.clone()];
        for (time, members) in [
            (0.0, vec![holding("a", 0..0), holding("b", 0..1)]),
            (1.0, vec![holding("a", 0..2), draining]),
            (2.0, vec![holding("a", 1..4)]),
            (3.0, vec![holding("a", 1..5)]),
            (4.0, vec![holding("a", 1..6)]),
            (60.0, vec![holding("a", 2..6)]),
            (61.0, vec![]),
        ] {
            events.observe(members.iter(), &view, time);
        }
        let told: Vec<_> =
            events.recent.iter().rev().map(|e| (e.kind, &*e.node, e.gained, e.dropped)).collect();
        let expected = [
            (Kind::Joined, "a", 0, 0),
            (Kind::Joined, "b", 1, 0),
            (Kind::Moved, "a", 2, 0),
            (Kind::Draining, "b", 0, 0),
            (Kind::Moved, "a", 2, 1),
            (Kind::Left, "b", 0, 1),
            (Kind::Moved, "a", 2, 0),
            (Kind::Moved, "a", 0, 1),
            (Kind::Lost, "a", 0, 4),
        ];
        assert_eq!(told, expected);
    }
}
