//! Shards between expert nodes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use parking_lot::Mutex;
use prometheus::IntCounter;
use rand::seq::SliceRandom;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until, timeout};
use trackyard_cluster::{Member, Node, Peer, Role};
use trackyard_kernels::Device;
use trackyard_placement::{Need, ShardId};
use trackyard_service::Metrics;
use trackyard_wire::Channel;
use trackyard_wire::transfer::{Piece, Request};

use crate::Options;
use crate::activity::Activity;
use crate::parcel::Parcels;

/// Holds a gigabit link up for two milliseconds.
const PIECE_BYTES: usize = 256 << 10;
/// Parcels that a sender has in memory.
const SENT_AT_ONCE: usize = 4;
const PIECE_LIMIT: Duration = Duration::from_secs(30);
/// Before a peer that failed is asked again.
const SHUNNED_FOR: Duration = Duration::from_secs(5);

pub(crate) struct Sender<D: Device> {
    parcels: Parcels<D>,
    activity: Arc<Activity>,
    bytes_per_second: f64,
    /// When the next piece may leave, to whichever peer.
    next_turn: Mutex<Instant>,
    places: Semaphore,
    sent_bytes: IntCounter,
}

impl<D: Device> Sender<D> {
    pub fn new(
        parcels: Parcels<D>,
        activity: Arc<Activity>,
        options: &Options,
        metrics: &Metrics,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            parcels,
            activity,
            bytes_per_second: options.transfer_bytes_per_second.max(1) as f64,
            next_turn: Mutex::new(Instant::now()),
            places: Semaphore::new(SENT_AT_ONCE),
            sent_bytes: metrics
                .counter("transfer_sent_bytes_total", "Bytes of shards sent to peers")?,
        }))
    }

    pub async fn answer(&self, mut channel: Channel<Piece, Request>) -> trackyard_wire::Result<()> {
        while let Some(Request { track, layer, expert, adapter }) = channel.receive().await? {
            let (_place, parcels) = (self.places.acquire().await, self.parcels.clone());
            let packed =
                spawn_blocking(move || parcels.pack((ShardId { track, layer, expert }, adapter)))
                    .await;
            let pieces = match packed.unwrap_or_else(|panic| Err(panic.into())).map(Bytes::from) {
                Ok(parcel) => {
                    let pieces = parcel
                        .chunks(PIECE_BYTES)
                        .map(|piece| Piece::Bytes(parcel.slice_ref(piece)));
                    pieces.chain([Piece::End]).collect()
                }
                Err(cause) => vec![Piece::Refused(cause.to_string())],
            };
            for piece in pieces {
                // A peer that stops reading must not keep the place.
                let Ok(sent) = timeout(PIECE_LIMIT, channel.send(&piece)).await else {
                    return Ok(());
                };
                self.pace(sent?).await;
            }
        }
        Ok(())
    }

    /// An idle node has no token path to spare.
    async fn pace(&self, sent_bytes: usize) {
        self.sent_bytes.inc_by(sent_bytes as u64);
        if !self.activity.is_idle() {
            let pause = Duration::from_secs_f64(sent_bytes as f64 / self.bytes_per_second);
            let turn = {
                let mut next_turn = self.next_turn.lock();
                *next_turn = Instant::now().max(*next_turn) + pause;
                *next_turn
            };
            sleep_until(turn).await;
        }
    }
}

/// Asks one peer at a time, so that a node takes in no more than one peer's rate.
pub(crate) struct Receiver {
    node: Node,
    streams: HashMap<String, Channel<Request, Piece>>,
    shunned: HashMap<String, Instant>,
}

impl Receiver {
    pub fn new(node: &Node) -> Self {
        Self { node: node.clone(), streams: HashMap::new(), shunned: HashMap::new() }
    }

    /// Closes the links.
    pub fn rest(&mut self) {
        self.streams.clear();
    }

    pub fn shun(&mut self, peer: &str, cause: impl std::fmt::Display) {
        tracing::warn!("cannot take shards from {peer}: {cause}");
        self.shunned.insert(peer.into(), Instant::now());
    }

    /// A parcel that is not checked yet, and who sent it.
    pub async fn fetch(
        &mut self,
        need @ (id, adapter): Need,
        most_bytes: usize,
    ) -> Option<(String, Vec<u8>)> {
        self.shunned.retain(|_, since| since.elapsed() < SHUNNED_FOR);
        let (view, own) = (self.node.cluster.peek(), self.node.member.borrow().clone());
        let offers = |member: &&Member| {
            (member.role, &member.model, &member.numerics)
                == (Role::Expert, &own.model, &own.numerics)
                && member.id != own.id
                && member.shards.contains(&id)
                && adapter.is_none_or(|adapter| member.adapters.contains(&adapter))
                && !self.shunned.contains_key(&member.id)
        };
        let mut holders: Vec<_> = view.members.iter().filter(offers).collect();
        holders.shuffle(&mut rand::rng());
        for holder in holders {
            match self.ask(holder, need, most_bytes).await {
                Ok(Some(parcel)) => return Some((holder.id.clone(), parcel)),
                Ok(None) => {}
                Err(cause) => self.shun(&holder.id, cause),
            }
        }
        None
    }

    /// `None` if the peer no longer holds the shard.
    async fn ask(
        &mut self,
        holder: &Member,
        (ShardId { track, layer, expert }, adapter): Need,
        most_bytes: usize,
    ) -> Result<Option<Vec<u8>>> {
        let mut stream = match self.streams.remove(&holder.id) {
            Some(stream) => stream,
            None => Peer::connect(&self.node.endpoint, holder).await?.link.transfer().await?,
        };
        stream.send(&Request { track, layer, expert, adapter }).await?;
        let mut parcel = Vec::with_capacity(most_bytes);
        let parcel = loop {
            match timeout(PIECE_LIMIT, stream.expect()).await.context("it has stalled")?? {
                Piece::Bytes(piece) if piece.is_empty() => bail!("it sent an empty piece"),
                Piece::Bytes(piece) => parcel.extend_from_slice(&piece),
                Piece::End => break Some(parcel),
                Piece::Refused(_) => break None,
            }
            ensure!(parcel.len() <= most_bytes, "it sent more than a shard");
        };
        self.streams.insert(holder.id.clone(), stream);
        Ok(parcel)
    }
}
