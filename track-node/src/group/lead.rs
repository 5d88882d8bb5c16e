//! Gathers a group, and gathers it again when it breaks.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::select_all;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::time::{sleep, timeout};
use trackyard_cluster::{Node, Peer, PeerTable, Peers, State};
use trackyard_generation::Failure;
use trackyard_wire::group::{Capacity, Message};

use super::session::{Mate, Session};
use super::{MEETING_LIMIT, Seat};

/// Nothing announces that a follower has become free.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// The lead's session, which its engine holds for a step at a time.
#[derive(Default)]
pub(crate) struct Current {
    session: Mutex<Option<Session>>,
}

impl Current {
    pub fn with(session: Session) -> Self {
        Self { session: Mutex::new(Some(session)) }
    }

    /// Without one, the router takes the requests to another group, or back to this one later.
    pub fn session(&self) -> Result<MappedMutexGuard<'_, Session>, Failure> {
        let live =
            MutexGuard::try_map(self.session.lock(), |s| s.as_mut().filter(|s| !s.is_over()));
        live.map_err(|_| Failure::Interrupted("the track group is incomplete".into()))
    }

    /// Never blocks the network thread. The engine lets go soon of a session that is over.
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

/// With its capacity, if it is free.
async fn invite(peer: &Peer, session: u64, rank: usize) -> Result<(Mate, Capacity)> {
    let mut stream = peer.link.group().await?;
    stream.send(&Message::Invite { session }).await?;
    let Message::Accepted(capacity) = stream.expect().await? else { bail!("it is taken") };
    Ok((Mate { id: peer.member.id.clone(), rank, stream }, capacity))
}

/// Invites in order of rank, so that two leads never each hold a part of the last free followers.
async fn gather(node: &Node, table: &PeerTable, seat: Seat, capacity: Capacity) -> Result<Session> {
    let mut session = Session::new(rand::random(), capacity, Vec::new(), Some(node.clone()));
    for rank in 1..seat.nodes {
        let fits = |peer: &&Arc<Peer>| {
            let member = &peer.member;
            member.rank == Some(rank) && member.state == State::Serving && member.trouble.is_none()
        };
        let mut found = None;
        for peer in table.live.values().filter(fits) {
            if let Ok(Ok(accepted)) = timeout(MEETING_LIMIT, invite(peer, session.id, rank)).await {
                found = Some(accepted);
                break;
            }
        }
        let (mate, theirs) = found.with_context(|| format!("a free track node of rank {rank}"))?;
        session.capacity = session.capacity.shared_with(theirs);
        session.mates.push(mate);
    }
    let roster = Message::Roster(session.mates.iter().map(|mate| mate.id.clone()).collect());
    let meet = async {
        for mate in &mut session.mates {
            mate.stream.send(&roster).await?;
        }
        for mate in &mut session.mates {
            ensure!(
                matches!(mate.stream.expect().await?, Message::Ready),
                "{} is not ready",
                mate.id
            );
        }
        Ok(())
    };
    let met = timeout(MEETING_LIMIT, meet).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    met.context("its followers to reach each other").map(|()| session)
}

/// `context_tokens` is the longest sequence that so many KV pages hold.
pub(crate) async fn keep_group(
    node: &Node,
    mut peers: Peers,
    (seat, capacity): (Seat, Capacity),
    current: &Current,
    context_tokens: impl Fn(usize) -> usize,
    is_idle: impl Fn() -> bool,
) -> Infallible {
    let publish = |followers: Vec<String>, pages: usize| {
        node.member.send_modify(|member| {
            member.group = [member.id.clone()].into_iter().chain(followers).collect();
            member.context_tokens = context_tokens(pages);
        });
        if !node.shutdown.is_cancelled() {
            node.readiness.set(None);
        }
    };
    if seat.nodes == 1 {
        current.replace(Some(Session::alone(capacity))).await;
        publish(Vec::new(), capacity.pages);
        return std::future::pending().await;
    }
    loop {
        let table = peers.table();
        match gather(node, &table, seat, capacity).await {
            Ok(session) => {
                let followers: Vec<_> = session.mates.iter().map(|mate| mate.id.clone()).collect();
                let links = followers.iter().map(|id| Box::pin(table.live[id].link.closed()));
                let (losses, over, pages) =
                    (select_all(links), session.over.clone(), session.capacity.pages);
                current.replace(Some(session)).await;
                tracing::info!("{} leads {}", node.id, followers.join(", "));
                publish(followers.clone(), pages);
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
