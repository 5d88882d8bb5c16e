//! Whether the live nodes add up to a whole model.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use trackyard_cluster::{Member, PeerTable, Role, State};

use crate::Served;

pub(crate) struct Coverage {
    /// Groups that take requests.
    pub tracks: usize,
    /// Zero also for a model without experts.
    pub min_replicas: usize,
    /// What keeps the cluster from serving.
    pub missing: Option<String>,
}

impl Coverage {
    pub fn of(peers: &PeerTable, Served { shards, record, .. }: &Served) -> Self {
        let tracks = peers.leads().count();
        let mut copies: BTreeMap<_, usize> = shards.keys().map(|id| (id, 0)).collect();
        for id in peers.live.values().flat_map(|peer| peer.member.shards.iter()) {
            copies.entry(id).and_modify(|count| *count += 1);
        }
        let uncovered = copies.values().filter(|&&count| count == 0).count();

        let mut missing = Vec::new();
        if tracks == 0 {
            let serving =
                || peers.with_role(Role::Track).filter(|p| p.member.state == State::Serving);
            let absent =
                (0..record.tracks).filter(|&rank| serving().all(|p| p.member.rank != Some(rank)));
            let absent: Vec<_> = absent.map(|rank| rank.to_string()).collect();
            missing.push(match record.tracks {
                1 => "a track node".into(),
                nodes if absent.is_empty() => format!("a group of {nodes} track nodes to meet"),
                nodes => format!(
                    "a group of {nodes} track nodes (none has loaded rank {})",
                    absent.join(", ")
                ),
            });
        }
        if uncovered > 0 {
            let needed: u64 = shards.values().sum();
            let rooms: Vec<u64> =
                peers.with_role(Role::Expert).map(|p| p.member.memory_bytes).collect();
            let room = rooms.iter().fold(0, |sum: u64, room| sum.saturating_add(*room));
            let lacking = copies.iter().filter(|(_, count)| **count == 0);
            let smallest = lacking.map(|(id, _)| shards[*id]).min().unwrap_or(0);
            let has_room = |member: &Member| {
                let held: u64 = member.shards.iter().filter_map(|id| shards.get(id)).sum();
                held + smallest <= member.memory_bytes
            };
            let cause = match needed.checked_sub(room) {
                _ if rooms.is_empty() => "no expert node answers".into(),
                Some(short @ 1..) => format!("the expert nodes lack {} of memory", ByteSize(short)),
                _ if !peers.with_role(Role::Expert).any(|peer| has_room(&peer.member)) => {
                    "no expert node has room for one".into()
                }
                _ => "expert nodes are loading them".into(),
            };
            let total = shards.len();
            missing.push(format!("a live copy of {uncovered} of {total} shards ({cause})"));
        }
        Self {
            tracks,
            min_replicas: copies.into_values().min().unwrap_or(0),
            missing: (!missing.is_empty()).then(|| missing.join(" and ")),
        }
    }
}
