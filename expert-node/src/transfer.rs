//! Sends packed shards to other expert nodes, and fetches them from there.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use parking_lot::Mutex;
use prometheus::IntCounter;
use rand::seq::SliceRandom;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until, timeout};
use trackyard_cluster::{Member, Node, Peer, Role, View};
use trackyard_kernels::Device;
use trackyard_metrics::Metrics;
use trackyard_placement::{ShardId, WeightsId};
use trackyard_wire::Channel;
use trackyard_wire::transfer::{Piece, Request};

use crate::Options;
use crate::activity::Activity;
use crate::packed::{ChecksumMismatch, ShardCodec};

/// The largest piece, which holds a gigabit link up for two milliseconds.
const PIECE_BYTES: usize = 256 << 10;
const MIN_PIECE_BYTES: usize = 256;
/// At a low rate pieces are smaller, so that the receiver sees this many each second.
const PIECES_PER_SECOND: f64 = 10.0;
/// The number of packed shards that a sender has in memory.
const SENT_AT_ONCE: usize = 4;
/// A transfer ends when no piece has moved for this long.
const PIECE_LIMIT: Duration = Duration::from_secs(30);
/// The pause before a peer that failed is asked again.
const AVOID_PAUSE: Duration = Duration::from_secs(5);

pub(crate) struct Sender<D: Device> {
    codec: ShardCodec<D>,
    activity: Arc<Activity>,
    bytes_per_second: f64,
    /// When the next piece may leave, to whichever peer.
    next_turn: Mutex<Instant>,
    permits: Semaphore,
    sent_bytes: IntCounter,
}

impl<D: Device> Sender<D> {
    pub fn new(
        codec: ShardCodec<D>,
        activity: Arc<Activity>,
        options: &Options,
        metrics: &Metrics,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            codec,
            activity,
            bytes_per_second: options.transfer_bytes_per_second.max(1) as f64,
            next_turn: Mutex::new(Instant::now()),
            permits: Semaphore::new(SENT_AT_ONCE),
            sent_bytes: metrics
                .counter("transfer_sent_bytes_total", "Bytes of shards sent to peers")?,
        }))
    }

    pub async fn answer(&self, mut channel: Channel<Piece, Request>) -> trackyard_wire::Result<()> {
        while let Some(Request { track, layer, expert, adapter }) = channel.receive().await? {
            let (_permit, codec) = (self.permits.acquire().await, self.codec.clone());
            let weights = WeightsId { shard: ShardId { track, layer, expert }, adapter };
            let result = spawn_blocking(move || codec.pack(weights)).await;
            let pieces = match result.unwrap_or_else(|panic| Err(panic.into())).map(Bytes::from) {
                Ok(packed) => {
                    let piece_bytes = (self.bytes_per_second / PIECES_PER_SECOND) as usize;
                    let pieces = packed
                        .chunks(piece_bytes.clamp(MIN_PIECE_BYTES, PIECE_BYTES))
                        .map(|piece| Piece::Bytes(packed.slice_ref(piece)));
                    pieces.chain([Piece::End]).collect()
                }
                Err(cause) => vec![Piece::Refused(cause.to_string())],
            };
            for piece in pieces {
                // A peer that stops reading must not keep the permit.
                let Ok(sent) = timeout(PIECE_LIMIT, channel.send(&piece)).await else {
                    return Ok(());
                };
                self.pace(sent?).await;
            }
        }
        Ok(())
    }

    /// Waits for as long as the transfer rate asks. An idle node does not wait, since it has no
    /// token path to spare.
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

pub(crate) struct Receiver<D: Device> {
    node: Node,
    codec: ShardCodec<D>,
    /// For each peer, the streams that carry no request now.
    streams: Mutex<HashMap<String, Vec<Channel<Request, Piece>>>>,
    avoided: Mutex<HashMap<String, Instant>>,
    pub received_bytes: AtomicU64,
}

impl<D: Device> Receiver<D> {
    pub fn new(node: &Node, codec: ShardCodec<D>) -> Self {
        Self {
            node: node.clone(),
            codec,
            streams: Mutex::default(),
            avoided: Mutex::default(),
            received_bytes: AtomicU64::new(0),
        }
    }

    /// Closes the links.
    pub fn release_idle(&self) {
        self.streams.lock().clear();
    }

    fn avoid(&self, peer: &str, cause: impl std::fmt::Display) {
        tracing::warn!("cannot take shards from {peer}: {cause}");
        self.avoided.lock().insert(peer.into(), Instant::now());
    }

    /// Returns the peers that offer a shard or its part and have not failed lately, in a random
    /// order.
    pub fn holders<'a>(&self, view: &'a View, weights: WeightsId) -> Vec<&'a Member> {
        let (own, mut avoided) = (self.node.member.borrow(), self.avoided.lock());
        avoided.retain(|_, since| since.elapsed() < AVOID_PAUSE);
        let offers = |member: &&Member| {
            (member.role, &member.model, &member.numerics)
                == (Role::Expert, &own.model, &own.numerics)
                && member.id != own.id
                && member.shards.contains(&weights.shard)
                && weights.adapter.is_none_or(|adapter| member.adapters.contains(&adapter))
                && !avoided.contains_key(&member.id)
        };
        let mut holders: Vec<_> = view.members.iter().filter(offers).collect();
        holders.shuffle(&mut rand::rng());
        holders
    }

    /// Fetches packed weights from a peer, and returns what `unpack` makes of them. Returns `None`
    /// if the peer fails to send them whole.
    pub async fn fetch<T: Send + 'static>(
        &self,
        peer: &str,
        weights: WeightsId,
        unpack: impl FnOnce(&ShardCodec<D>, &[u8]) -> Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let view = self.node.cluster.peek();
        let Some(holder) = self.holders(&view, weights).into_iter().find(|it| it.id == peer) else {
            return Ok(None);
        };
        let asked = self.ask(holder, weights).await.inspect_err(|cause| self.avoid(peer, cause));
        let (Ok(Some(packed)), codec) = (asked, self.codec.clone()) else { return Ok(None) };
        match spawn_blocking(move || unpack(&codec, &packed)).await? {
            Err(error) if error.is::<ChecksumMismatch>() => {
                self.avoid(peer, format!("{}: {ChecksumMismatch}", weights.shard));
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    /// Requests packed weights from a peer. Returns `None` if it no longer holds the shard.
    async fn ask(&self, holder: &Member, weights: WeightsId) -> Result<Option<Vec<u8>>> {
        let WeightsId { shard: ShardId { track, layer, expert }, adapter } = weights;
        let most_bytes = self.codec.most_bytes(weights);
        let idle = self.streams.lock().get_mut(&holder.id).and_then(Vec::pop);
        let mut stream = match idle {
            Some(stream) => stream,
            None => Peer::connect(&self.node.endpoint, holder).await?.link.transfer().await?,
        };
        stream.send(&Request { track, layer, expert, adapter }).await?;
        let mut packed = Vec::with_capacity(most_bytes);
        let packed = loop {
            match timeout(PIECE_LIMIT, stream.expect()).await.context("it has stalled")?? {
                Piece::Bytes(piece) if piece.is_empty() => bail!("it sent an empty piece"),
                Piece::Bytes(piece) => {
                    self.received_bytes.fetch_add(piece.len() as u64, Relaxed);
                    packed.extend_from_slice(&piece);
                }
                Piece::End => break Some(packed),
                Piece::Refused(_) => break None,
            }
            ensure!(packed.len() <= most_bytes, "it sent more than a shard");
        };
        self.streams.lock().entry(holder.id.clone()).or_default().push(stream);
        Ok(packed)
    }
}
