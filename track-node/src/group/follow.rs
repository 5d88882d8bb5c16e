//! Joins the group of a lead that invites this node.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::timeout;
use trackyard_cluster::{Node, Peers};
use trackyard_engine::{GroupRank, Heartbeat, MemoryPlan};
use trackyard_wire::group::{Capacity, Message};

use super::messages::{KV_POOL, encode_capacity};
use super::session::{GroupPeer, MEETING_LIMIT, Session, Stream};

/// The session that this node belongs to, and where the streams of higher ranks go.
type Claim = (u64, mpsc::Sender<(usize, Stream)>);

/// A follower's side of forming groups. It hands each complete session to the compute thread.
#[derive(Clone)]
pub(crate) struct Joiner {
    own: GroupRank,
    capacity: Capacity,
    node: Node,
    peers: Peers,
    heartbeat: Heartbeat,
    claim: Arc<Mutex<Option<Claim>>>,
    engine: mpsc::Sender<Session>,
}

impl Joiner {
    pub fn new(
        node: Node,
        peers: Peers,
        plan: &MemoryPlan,
        heartbeat: Heartbeat,
    ) -> (Self, mpsc::Receiver<Session>) {
        let (engine, sessions) = mpsc::channel(1);
        let (own, capacity) = (plan.rank, encode_capacity(plan.capacities[KV_POOL]));
        (Self { own, capacity, node, peers, heartbeat, claim: Arc::default(), engine }, sessions)
    }

    pub fn is_free(&self) -> bool {
        self.claim.lock().is_none()
    }

    pub async fn serve(&self, mut stream: Stream) -> trackyard_wire::Result<()> {
        let Ok(first) = timeout(MEETING_LIMIT, stream.expect()).await else { return Ok(()) };
        match first? {
            Message::Invite { session } => {
                let (sender, arrivals) = mpsc::channel(self.own.nodes);
                if self.claim.lock().get_or_insert((session, sender)).0 != session {
                    return stream.send(&Message::Taken).await.map(drop);
                }
                match timeout(2 * MEETING_LIMIT, self.join(session, stream, arrivals)).await {
                    Ok(Ok(session)) => {
                        let over = session.over.clone();
                        // If the engine is gone, so is the session.
                        let _ = self.engine.send(session).await;
                        over.cancelled().await;
                    }
                    Ok(Err(cause)) => tracing::debug!("no group: {cause:#}"),
                    Err(cause) => tracing::debug!("no group: {cause}"),
                }
                *self.claim.lock() = None;
            }
            Message::Meet { session, rank } => {
                if let Some((_, arrivals)) =
                    self.claim.lock().as_ref().filter(|(id, _)| *id == session)
                {
                    // A stream that is refused is dropped, which its sender notices.
                    let _ = arrivals.try_send((rank.into(), stream));
                }
            }
            _ => {}
        }
        Ok(())
    }

    async fn join(
        &self,
        id: u64,
        mut lead: Stream,
        mut arrivals: mpsc::Receiver<(usize, Stream)>,
    ) -> Result<Session> {
        let Self { own, capacity, .. } = *self;
        lead.send(&Message::Accepted(capacity)).await?;
        let Message::Roster(roster) = lead.expect().await? else {
            bail!("the lead sent no roster")
        };
        ensure!(roster.len() + 1 == own.nodes, "the roster has {} followers", roster.len());
        let member = |rank: usize, stream| GroupPeer { id: roster[rank - 1].clone(), rank, stream };
        let (mut members, mut peers) = (Vec::new(), self.peers.clone());
        for rank in 1..own.rank {
            let peer = loop {
                match peers.table().live.get(&roster[rank - 1]) {
                    Some(peer) => break peer.clone(),
                    None => peers.changed().await,
                }
            };
            let mut stream = peer.link.group().await?;
            stream.send(&Message::Meet { session: id, rank: own.rank as u16 }).await?;
            members.push(member(rank, stream));
        }
        while members.len() + 2 < own.nodes {
            let (rank, stream) =
                arrivals.recv().await.context("the session has a second invitation")?;
            let is_new = members.iter().all(|member| member.rank != rank);
            ensure!(is_new && (own.rank + 1..own.nodes).contains(&rank), "rank {rank} is not due");
            members.push(member(rank, stream));
        }
        lead.send(&Message::Ready).await?;
        members.insert(0, GroupPeer { id: "its lead".into(), rank: 0, stream: lead });
        Ok(Session::new(id, capacity, members, self.node.clone(), self.heartbeat.clone()))
    }
}
