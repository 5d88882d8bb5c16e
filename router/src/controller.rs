//! The elected router shows the [`Controller`] the cluster, and writes what it decides.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use prometheus::IntCounter;
use tokio::time::{Instant, sleep, sleep_until};
use trackyard_cluster::{
    Backoff, LEASE, Leadership, Member, Node, Peer, PeerTable, Peers, Role, State, View,
};
use trackyard_placement::{ClusterView, Controller, Placement, Report, ShardId, Usage};
use trackyard_wire::control::within;

use crate::{Options, Served};

/// The pause between plans. It lets changes that come together be planned together, and bounds the
/// rate of plans.
const SETTLE: Duration = Duration::from_millis(100);
const USAGE_LIMIT: Duration = Duration::from_millis(500);

fn cluster_view(view: &View, table: &PeerTable) -> ClusterView {
    let report = |member: &Member| Report {
        id: member.id.clone(),
        host: member.host.clone(),
        zone: member.zone.clone(),
        preemptible: member.preemptible,
        memory_bytes: member.memory_bytes,
        draining: member.state == State::Draining,
        cannot_load: member.trouble.is_some(),
        held: member.shards.clone(),
        cached: member.cached.clone(),
        stamp: member.stamp,
    };
    let registered =
        view.members.iter().filter(|m| m.role == Role::Expert && m.state != State::Draining);
    ClusterView {
        experts: table.with_role(Role::Expert).map(|peer| report(&peer.member)).collect(),
        registered: registered.map(|member| member.id.clone()).collect(),
        tracks: table.with_role(Role::Track).filter_map(|peer| peer.member.links.clone()).collect(),
        late: table
            .with_role(Role::Track)
            .flat_map(|peer| peer.member.late_nodes.clone())
            .collect(),
    }
}

async fn usage(peer: &Peer) -> Option<(String, Usage)> {
    let load = peer.control.load(within(USAGE_LIMIT)).await.ok()?;
    let tokens =
        load.shards.iter().map(|&([t, l, e], tokens)| (ShardId::on_track(t, l, e), tokens));
    let usage =
        Usage { tokens: tokens.collect(), work: load.work, busy_seconds: load.busy_seconds };
    Some((peer.member.id.clone(), usage))
}

/// Counts the copies that `next` orders beyond those of `current`.
fn copies_ordered(current: &Placement, next: &Placement) -> usize {
    let new = next.nodes.iter().map(|(id, assignment)| match current.nodes.get(id) {
        Some(before) => assignment.planned.difference(&before.planned).count(),
        None => assignment.planned.len(),
    });
    new.sum()
}

struct Term {
    leadership: Leadership,
    controller: Controller,
    start: Instant,
    next_round: Instant,
}

/// This router, as one that stands for controller or has been elected.
struct Contender<'a> {
    node: &'a Node,
    served: &'a Served,
    replicas: usize,
    /// The time between looks at the traffic, if placement follows it.
    round: Option<Duration>,
    term: Option<Term>,
    /// The time since which expert nodes have been serving, and none has answered this router.
    unanswered_since: Option<Instant>,
    copies: IntCounter,
}

impl Contender<'_> {
    /// Handles reaching no expert node. This router may be the one that is cut off, so after a
    /// lease it lets another try.
    async fn stand_aside(&mut self, view: &View) -> Result<Option<Instant>> {
        let until = *self.unanswered_since.get_or_insert_with(Instant::now) + LEASE;
        if Instant::now() < until {
            return Ok(Some(until));
        }
        if let Some(leadership) = view.leadership_of(&self.node.id) {
            tracing::warn!("{} reaches no expert node, and resigns as controller", self.node.id);
            self.node.cluster.resign(leadership).await?;
        }
        Ok(None)
    }

    /// Campaigns or, as the controller, decides once. Returns when to act again if nothing changes.
    async fn act(&mut self, view: &View, table: &PeerTable) -> Result<Option<Instant>> {
        if view.outage.is_some() {
            return Ok(None);
        }
        let is_serving = |m: &Member| m.role == Role::Expert && m.state == State::Serving;
        if table.with_role(Role::Expert).next().is_none() && view.members.iter().any(is_serving) {
            return self.stand_aside(view).await;
        }
        self.unanswered_since = None;
        let Some(leadership) = self.node.cluster.campaign(view, &self.node.id).await? else {
            self.term = None;
            return Ok(None);
        };
        let mut term =
            self.term.take().filter(|term| term.leadership == leadership).unwrap_or_else(|| {
                tracing::info!("{} is the controller", self.node.id);
                let (shards, seed) = (self.served.shards.clone(), rand::random::<u64>() >> 12);
                let controller = Controller::new(shards, self.replicas, LEASE, seed);
                Term { leadership, controller, start: Instant::now(), next_round: Instant::now() }
            });
        if let Some(round) = self.round.filter(|_| Instant::now() >= term.next_round) {
            term.next_round = Instant::now() + round;
            let usages = join_all(table.with_role(Role::Expert).map(|peer| usage(peer))).await;
            term.controller.observe(usages.into_iter().flatten().collect(), term.start.elapsed());
        }

        // A large plan takes long enough to hold up the tokens that this thread relays.
        let (current, seen) = (view.placement.clone(), cluster_view(view, table));
        let decide = move || (term.controller.decide(&current, &seen, term.start.elapsed()), term);
        let (next, term) = tokio::task::spawn_blocking(decide).await?;
        let term = self.term.insert(term);
        if let Some(next) = next.filter(|next| *next != *view.placement)
            && self.node.cluster.write_placement(&next, view, leadership).await?
        {
            self.copies.inc_by(copies_ordered(&view.placement, &next) as u64);
        }
        let is_waiting = term.controller.is_waiting(term.start.elapsed());
        Ok(if is_waiting {
            Some(Instant::now() + LEASE / 10)
        } else {
            self.round.map(|_| term.next_round)
        })
    }
}

pub(crate) async fn run(
    node: &Node,
    mut peers: Peers,
    served: &Served,
    options: &Options,
) -> Result<Infallible> {
    let copies =
        node.metrics.counter("copies_ordered_total", "Shards that plans have had loaded")?;
    let (replicas, round) = (options.replicas, options.rebalance);
    let mut contender =
        Contender { node, served, replicas, round, term: None, unanswered_since: None, copies };
    let (mut cluster, mut backoff) = (node.cluster.clone(), Backoff::default());
    loop {
        match contender.act(&cluster.view(), &peers.table()).await {
            Ok(again) => {
                backoff = Backoff::default();
                tokio::select! {
                    () = cluster.changed() => {}
                    () = peers.changed() => {}
                    () = sleep_until(again.unwrap_or_else(Instant::now)), if again.is_some() => {}
                }
            }
            Err(cause) => {
                tracing::warn!("the controller cannot write: {cause}");
                backoff.wait().await;
            }
        }
        sleep(SETTLE).await;
    }
}
