//! Which losses would leave a whole model and a track group.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use trackyard_cluster::{Member, PeerTable, Role, State, View};

use crate::Served;
use crate::coverage::is_reached;

/// The losses that the cluster survives without a failed stream, and with no help from copies that
/// would be made afterwards. Nodes that drain count as gone.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Survives {
    /// The number of expert nodes that may be lost at once, whichever they are.
    pub expert_nodes: usize,
    pub track_groups: usize,
    /// The number of routers that may be lost, for new requests. A router's own streams end with
    /// it.
    pub routers: usize,
    pub any_host: bool,
    /// Whether any one zone may be lost. It is absent if no node has a zone.
    pub any_zone: Option<bool>,
    /// Whether all preemptible nodes may be lost at once. It is absent if there are none.
    pub all_preemptible_nodes: Option<bool>,
}

impl Survives {
    pub(crate) fn of(view: &View, peers: &PeerTable, served: &Served) -> Self {
        let members = peers.live.values().map(|peer| &peer.member);
        let staying: Vec<_> =
            members.filter(|m| m.state == State::Serving && is_reached(m, peers)).collect();
        let copies = |lost: &dyn Fn(&Member) -> bool| {
            served
                .copies(staying.iter().copied().filter(|member| !lost(member)))
                .into_values()
                .min()
        };
        let survives = |lost: &dyn Fn(&Member) -> bool| {
            let is_whole = |group: &[String]| group.iter().all(|id| !lost(&peers.live[id].member));
            copies(lost) != Some(0) && peers.leads().any(|lead| is_whole(&lead.member.group))
        };
        if !survives(&|_| false) {
            return Self::default();
        }
        let each = |domain: fn(&Member) -> &str| {
            let names: BTreeSet<_> = staying.iter().map(|member| domain(member)).collect();
            let names = names.into_iter().filter(|name| !name.is_empty());
            names.map(|name| survives(&|member| domain(member) == name)).min()
        };
        let routers =
            view.members.iter().filter(|m| m.role == Role::Router && m.state == State::Serving);
        Self {
            expert_nodes: copies(&|member| member.role != Role::Expert)
                .unwrap_or(0)
                .saturating_sub(1),
            track_groups: peers.leads().count() - 1,
            routers: routers.count().saturating_sub(1),
            any_host: each(|member| &member.host).unwrap_or(false),
            any_zone: each(|member| &member.zone),
            all_preemptible_nodes: staying
                .iter()
                .any(|m| m.preemptible)
                .then(|| survives(&|m| m.preemptible)),
        }
    }
}
