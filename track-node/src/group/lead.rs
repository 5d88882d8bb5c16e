//! Gathers a group, and gathers it again when it breaks.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::select_all;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::time::{sleep, timeout};
use trackyard_cluster::{Node, Peer, PeerTable, Peers, State};
use trackyard_engine::{Heartbeat, MemoryPlan};
use trackyard_generation::Failure;
use trackyard_wire::SECOND_VERSION;
use trackyard_wire::group::{Capacity, Message};

use super::messages::{KV_POOL, decode_capacity, encode_capacity};
use super::session::{GroupPeer, MEETING_LIMIT, Session};

/// A lead tries again this often, since nothing announces that a follower has become free.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// The lead's session, which its engine holds for a step at a time.
#[derive(Default)]
pub(crate) struct CurrentSession {
    session: Mutex<Option<Session>>,
}

impl CurrentSession {
    /// Takes the session. If there is none, the failure has the router take the requests to another
    /// group, or back to this one later.
    pub fn lock(&self) -> Result<MappedMutexGuard<'_, Session>, Failure> {
        let live =
            MutexGuard::try_map(self.session.lock(), |s| s.as_mut().filter(|s| !s.is_over()));
        live.map_err(|_| Failure::Interrupted("the track group is incomplete".into()))
    }

    /// Polls, so as not to block the network thread. The engine soon lets go of an ended session.
    async fn replace(&self, session: Option<Session>) {
        loop {
            if let Some(mut guard) = self.session.try_lock() {
                *guard = session;
                return;
            }
            sleep(Duration::from_millis(1)).await;
        }
    }
}

/// Invites a node, and returns it with its capacity if it is free.
async fn invite(peer: &Peer, session: u64, rank: usize) -> Result<(GroupPeer, Capacity)> {
    let mut stream = peer.link.group().await?;
    stream.send(&Message::Invite { session }).await?;
    let Message::Accepted(capacity) = stream.expect().await? else { bail!("it is taken") };
    Ok((GroupPeer { id: peer.member.id.clone(), rank, stream }, capacity))
}

/// A lead's side of forming groups.
pub(crate) struct Lead<'a> {
    pub node: &'a Node,
    pub plan: &'a MemoryPlan,
    pub heartbeat: &'a Heartbeat,
    pub session: &'a CurrentSession,
}

impl Lead<'_> {
    /// Invites in order of rank, so that two leads never each hold a part of the last free
    /// followers.
    async fn gather(&self, table: &PeerTable) -> Result<Session> {
        let (node, heartbeat) = (self.node.clone(), self.heartbeat.clone());
        let capacity = encode_capacity(self.plan.capacities[KV_POOL]);
        let mut session = Session::new(rand::random(), capacity, Vec::new(), node, heartbeat);
        for rank in 1..self.plan.rank.nodes {
            let fits = |peer: &&Arc<Peer>| {
                let member = &peer.member;
                member.rank == Some(rank)
                    && member.state == State::Serving
                    && member.trouble.is_none()
            };
            let mut found = None;
            for peer in table.live.values().filter(fits) {
                if let Ok(Ok(accepted)) =
                    timeout(MEETING_LIMIT, invite(peer, session.id, rank)).await
                {
                    session.copies_pages &= peer.link.version() >= Some(SECOND_VERSION);
                    found = Some(accepted);
                    break;
                }
            }
            let (member, theirs) =
                found.with_context(|| format!("a free track node of rank {rank}"))?;
            session.capacity = session.capacity.shared_with(theirs);
            session.peers.push(member);
        }
        let roster =
            Message::Roster(session.peers.iter().map(|member| member.id.clone()).collect());
        let meet = async {
            for member in &mut session.peers {
                member.stream.send(&roster).await?;
            }
            for member in &mut session.peers {
                ensure!(
                    matches!(member.stream.expect().await?, Message::Ready),
                    "{} is not ready",
                    member.id
                );
            }
            Ok(())
        };
        let met = timeout(MEETING_LIMIT, meet).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        met.context("its followers to reach each other").map(|()| session)
    }

    /// Tells routers that the group serves, and how long a sequence it holds.
    fn publish(&self, followers: &[String], context_tokens: usize) {
        self.node.member.send_modify(|member| {
            member.group = [&member.id].into_iter().chain(followers).cloned().collect();
            member.context_tokens = context_tokens;
        });
        if !self.node.shutdown.is_cancelled() {
            self.node.readiness.set(None);
        }
    }

    /// Keeps a complete group in `session`. A follower that drains is let go when `is_idle`.
    pub async fn keep_group(&self, mut peers: Peers, is_idle: impl Fn() -> bool) -> Infallible {
        let Self { node, plan, session: current, .. } = *self;
        if plan.rank.nodes == 1 {
            self.publish(&[], plan.limits.context_tokens);
            return std::future::pending().await;
        }
        loop {
            let table = peers.table();
            match self.gather(&table).await {
                Ok(session) => {
                    let followers: Vec<_> =
                        session.peers.iter().map(|member| member.id.clone()).collect();
                    let links = followers.iter().map(|id| Box::pin(table.live[id].link.closed()));
                    let (losses, over) = (select_all(links), session.over.clone());
                    let context_tokens = plan.context_tokens(&[decode_capacity(session.capacity)]);
                    current.replace(Some(session)).await;
                    tracing::info!("{} leads {}", node.id, followers.join(", "));
                    self.publish(&followers, context_tokens);
                    // A follower that drains waits to be let go.
                    let drains = |id| {
                        peers.peek().live.get(id).is_some_and(|p| p.member.state != State::Serving)
                    };
                    let release = async {
                        while !(is_idle() && followers.iter().any(drains)) {
                            sleep(RETRY_PAUSE).await;
                        }
                    };
                    tokio::select! { () = over.cancelled() => {}, _ = losses => {}, () = release => {} }
                    over.cancel();
                    node.member.send_modify(|member| member.group.clear());
                    current.replace(None).await;
                }
                Err(missing) => {
                    node.readiness.wait_for(missing.to_string());
                    let _ = timeout(RETRY_PAUSE, peers.changed()).await;
                }
            }
        }
    }
}
