//! Joins the group of a lead that invites this node.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::timeout;
use trackyard_cluster::{Node, Peers};
use trackyard_wire::group::{Capacity, Message};

use super::session::{Mate, Session, Stream};
use super::{MEETING_LIMIT, Seat};

/// The session that this node belongs to, and where the streams of higher ranks go.
type Claim = (u64, mpsc::Sender<(usize, Stream)>);

#[derive(Clone)]
pub(crate) struct Follower {
    seat: Seat,
    capacity: Capacity,
    node: Node,
    peers: Peers,
    claim: Arc<Mutex<Option<Claim>>>,
    engine: mpsc::Sender<Session>,
}

impl Follower {
    pub fn new(
        node: Node,
        peers: Peers,
        seat: Seat,
        capacity: Capacity,
    ) -> (Self, mpsc::Receiver<Session>) {
        let (engine, sessions) = mpsc::channel(1);
        (Self { seat, capacity, node, peers, claim: Arc::default(), engine }, sessions)
    }

    pub fn is_free(&self) -> bool {
        self.claim.lock().is_none()
    }

    pub async fn serve(&self, mut stream: Stream) -> trackyard_wire::Result<()> {
        let Ok(first) = timeout(MEETING_LIMIT, stream.expect()).await else { return Ok(()) };
        match first? {
            Message::Invite { session } => {
                let (sender, arrivals) = mpsc::channel(self.seat.nodes);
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
                    // One that is refused is dropped, which its sender notices.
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
        let Self { seat, capacity, .. } = *self;
        lead.send(&Message::Accepted(capacity)).await?;
        let Message::Roster(roster) = lead.expect().await? else {
            bail!("the lead sent no roster")
        };
        ensure!(roster.len() + 1 == seat.nodes, "the roster has {} followers", roster.len());
        let mate = |rank: usize, stream| Mate { id: roster[rank - 1].clone(), rank, stream };
        let (mut mates, mut peers) = (Vec::new(), self.peers.clone());
        for rank in 1..seat.rank {
            let peer = loop {
                match peers.table().live.get(&roster[rank - 1]) {
                    Some(peer) => break peer.clone(),
                    None => peers.changed().await,
                }
            };
            let mut stream = peer.link.group().await?;
            stream.send(&Message::Meet { session: id, rank: seat.rank as u16 }).await?;
            mates.push(mate(rank, stream));
        }
        while mates.len() + 2 < seat.nodes {
            let (rank, stream) =
                arrivals.recv().await.context("the session has a second invitation")?;
            let is_new = mates.iter().all(|mate| mate.rank != rank);
            ensure!(
                is_new && (seat.rank + 1..seat.nodes).contains(&rank),
                "rank {rank} is not due"
            );
            mates.push(mate(rank, stream));
        }
        lead.send(&Message::Ready).await?;
        mates.insert(0, Mate { id: "its lead".into(), rank: 0, stream: lead });
        Ok(Session::new(id, capacity, mates, Some(self.node.clone())))
    }
}
