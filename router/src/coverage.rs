//! Whether the live nodes add up to a whole model.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use trackyard_cluster::{Member, PeerTable, Role, State};

use crate::Served;

pub(crate) struct Coverage {
    /// The number of track groups that take requests.
    pub tracks: usize,
    /// The leads of the groups that are stalled or do not reach some shard, while another group is
    /// whole.
    pub cut_off: BTreeSet<String>,
    /// The fewest live copies of any shard. It is also zero for a model without experts.
    pub min_replicas: usize,
    /// How many shards have each number of live copies.
    pub copies: BTreeMap<usize, usize>,
    /// The memory that the expert nodes lack to hold one copy of the model.
    pub missing_memory_bytes: u64,
    /// What keeps the cluster from serving.
    pub missing: Option<String>,
}

/// Returns false for an expert node that tracks have no link to.
pub(crate) fn is_reached(member: &Member, peers: &PeerTable) -> bool {
    let mut links = peers.with_role(Role::Track).filter_map(|p| p.member.links.as_ref()).peekable();
    member.role != Role::Expert || links.peek().is_none() || links.any(|l| l.contains(&member.id))
}

fn is_stalled(lead: &Member, peers: &PeerTable) -> bool {
    lead.group.iter().any(|id| peers.live[id].member.trouble.is_some())
}

fn cut_off(peers: &PeerTable, served: &Served) -> BTreeSet<String> {
    let is_whole = |lead: &&Member| {
        if is_stalled(lead, peers) {
            return false;
        }
        let links = || lead.group.iter().filter_map(|id| peers.live[id].member.links.as_ref());
        let members = || peers.live.values().map(|peer| &peer.member);
        let reaches = |m: &&Member| m.role != Role::Expert || links().all(|l| l.contains(&m.id));
        members().all(|m| reaches(&m))
            || !served.copies(members().filter(reaches)).values().any(|&n| n == 0)
    };
    let (whole, cut_off): (Vec<_>, Vec<_>) =
        peers.leads().map(|peer| &peer.member).partition(is_whole);
    cut_off.iter().filter(|_| !whole.is_empty()).map(|lead| lead.id.clone()).collect()
}

impl Coverage {
    pub fn shards_below(&self, copies: usize) -> usize {
        self.copies.range(..copies).map(|(_, shards)| shards).sum()
    }

    pub fn of(peers: &PeerTable, served: &Served) -> Self {
        let Served { shards, record, .. } = served;
        let tracks = peers.leads().filter(|lead| !is_stalled(&lead.member, peers)).count();
        let members = peers.live.values().map(|peer| &peer.member);
        let copies = served.copies(members.filter(|member| is_reached(member, peers)));
        let uncovered = copies.values().filter(|&&count| count == 0).count();

        let mut missing = Vec::new();
        if tracks == 0 {
            let serving =
                || peers.with_role(Role::Track).filter(|p| p.member.state == State::Serving);
            let absent =
                (0..record.tracks).filter(|&rank| serving().all(|p| p.member.rank != Some(rank)));
            let absent: Vec<_> = absent.map(|rank| rank.to_string()).collect();
            missing.push(match record.tracks {
                _ if peers.leads().next().is_some() => "a track group that is not stalled".into(),
                1 => "a track node".into(),
                nodes if absent.is_empty() => format!("a group of {nodes} track nodes to meet"),
                nodes => format!(
                    "a group of {nodes} track nodes (none has loaded rank {})",
                    absent.join(", ")
                ),
            });
        }
        let mut missing_memory_bytes = 0;
        if uncovered > 0 {
            let experts = peers.with_role(Role::Expert).map(|peer| &peer.member);
            let experts: Vec<&Member> = experts.filter(|m| m.state == State::Serving).collect();
            // What is left over on a node holds no shard.
            let smallest = shards.values().copied().min().unwrap_or(1).max(1);
            let rooms = experts.iter().map(|member| member.memory_bytes / smallest * smallest);
            missing_memory_bytes = rooms.fold(shards.values().sum(), u64::saturating_sub);
            let lacking = ByteSize(missing_memory_bytes);
            let cause = match experts.iter().find_map(|m| Some((&m.id, m.trouble.as_ref()?))) {
                _ if experts.is_empty() => {
                    format!("no expert node answers, and they need {lacking}")
                }
                _ if missing_memory_bytes > 0 => {
                    format!("the expert nodes lack {lacking} of memory")
                }
                Some((id, trouble)) => format!("{id} cannot load them: {trouble}"),
                None => match experts.iter().find(|member| !is_reached(member, peers)) {
                    Some(member) => format!("no track reaches {}", member.id),
                    None => "expert nodes are loading them".into(),
                },
            };
            let total = shards.len();
            missing.push(format!("a live copy of {uncovered} of {total} shards ({cause})"));
        }
        Self {
            tracks,
            cut_off: cut_off(peers, served),
            min_replicas: copies.values().copied().min().unwrap_or(0),
            copies: copies.into_values().fold(BTreeMap::new(), |mut counts, copies| {
                *counts.entry(copies).or_default() += 1;
                counts
            }),
            missing_memory_bytes,
            missing: (!missing.is_empty()).then(|| missing.join(" and ")),
        }
    }
}
