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
use trackyard_cluster::{Member, Node, Peer, Role, State, View};
use trackyard_kernels::Device;
use trackyard_placement::{ShardId, WeightsId};
use trackyard_wire::Channel;
use trackyard_wire::transfer::{Piece, Request};

use crate::activity::Activity;
use crate::packed::{ChecksumMismatch, ShardCodec};

/// The largest piece, which holds a gigabit link up for two milliseconds.
const PIECE_BYTES: usize = 256 << 10;
const MIN_PIECE_BYTES: usize = 256;
/// At a low rate pieces are smaller, so that the receiver sees this many each second.
const PIECES_PER_SECOND: f64 = 10.0;
/// A transfer ends when no piece has moved for this long.
const PIECE_LIMIT: Duration = Duration::from_secs(30);
/// The pause before a peer that failed is asked again.
const AVOID_PAUSE: Duration = Duration::from_secs(5);

/// Where a [`Sender`] gets what it sends.
pub(crate) trait Supply: Send + Sync + 'static {
    /// The number of packed shards that the sender may have in memory.
    const AT_ONCE: usize;

    fn pack(self: Arc<Self>, weights: WeightsId) -> impl Future<Output = Result<Vec<u8>>> + Send;
    /// Returns whether sending that shard now would take the link from tokens.
    fn competes_with_tokens(&self, shard: ShardId) -> bool;
}

/// The shards that an expert node has loaded.
pub(crate) struct Holder<D: Device> {
    pub codec: ShardCodec<D>,
    pub activity: Arc<Activity>,
}

impl<D: Device> Supply for Holder<D> {
    const AT_ONCE: usize = 4;

    async fn pack(self: Arc<Self>, weights: WeightsId) -> Result<Vec<u8>> {
        spawn_blocking(move || self.codec.pack(weights)).await?
    }

    fn competes_with_tokens(&self, _: ShardId) -> bool {
        !self.activity.is_idle()
    }
}

pub(crate) struct Sender<S> {
    supply: Arc<S>,
    bytes_per_second: f64,
    /// When the next piece may leave, to whichever peer.
    next_turn: Mutex<Instant>,
    permits: Semaphore,
    sent_bytes: IntCounter,
}

impl<S: Supply> Sender<S> {
    pub fn new(supply: S, bytes_per_second: u64, sent_bytes: IntCounter) -> Arc<Self> {
        Arc::new(Self {
            supply: Arc::new(supply),
            bytes_per_second: bytes_per_second.max(1) as f64,
            next_turn: Mutex::new(Instant::now()),
            permits: Semaphore::new(S::AT_ONCE),
            sent_bytes,
        })
    }

    pub async fn answer(&self, mut channel: Channel<Piece, Request>) -> trackyard_wire::Result<()> {
        while let Some(Request { track, layer, expert, adapter }) = channel.receive().await? {
            let _permit = self.permits.acquire().await;
            let weights = WeightsId { shard: ShardId { track, layer, expert }, adapter };
            let pieces = match self.supply.clone().pack(weights).await.map(Bytes::from) {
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
                self.pace(weights.shard, sent?).await;
            }
        }
        Ok(())
    }

    /// Waits for as long as the transfer rate asks, if there is a token path to spare.
    async fn pace(&self, shard: ShardId, sent_bytes: usize) {
        self.sent_bytes.inc_by(sent_bytes as u64);
        if self.supply.competes_with_tokens(shard) {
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

/// A node to ask for weights, and whether it is to read them from its checkpoint.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Supplier {
    pub id: String,
    pub is_seed: bool,
}

pub(crate) struct Receiver<D: Device> {
    node: Node,
    codec: ShardCodec<D>,
    /// For each peer, the streams that carry no request now.
    streams: Mutex<HashMap<Supplier, Vec<Channel<Request, Piece>>>>,
    /// When each supplier last failed. A node whose files are gone can still send what it holds.
    avoided: Mutex<HashMap<Supplier, Instant>>,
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

    fn avoid(&self, supplier: &Supplier, cause: impl std::fmt::Display) {
        tracing::warn!("cannot take shards from {}: {cause}", supplier.id);
        self.avoided.lock().insert(supplier.clone(), Instant::now());
    }

    fn is_avoided(&self, member: &Member, is_seed: bool) -> bool {
        let mut avoided = self.avoided.lock();
        avoided.retain(|_, since| since.elapsed() < AVOID_PAUSE);
        avoided.keys().any(|it| it.id == member.id && it.is_seed == is_seed)
    }

    /// Returns the nodes that send from their checkpoints and have not failed lately.
    pub fn seeds<'a>(&self, view: &'a View) -> Vec<&'a Member> {
        let own = self.node.member.borrow();
        let seeds = |member: &&Member| {
            member.seeds.is_some()
                && member.state != State::Starting
                && member.model == own.model
                && !self.is_avoided(member, true)
        };
        view.members.iter().filter(seeds).collect()
    }

    /// Returns the peers that offer a shard or its part and have not failed lately, in a random
    /// order.
    pub fn holders<'a>(&self, view: &'a View, weights: WeightsId) -> Vec<&'a Member> {
        let own = self.node.member.borrow();
        // A node that lacks one part still has others. Two such nodes may each need the other's.
        let has_parts = |member: &Member, id: u32| {
            member.adapters.contains(&id) || member.adapter_troubles.iter().any(|it| it.0 == id)
        };
        let offers = |member: &&Member| {
            (member.role, &member.model, &*member.numerics)
                == (Role::Expert, &own.model, &*self.codec.numerics)
                && member.id != own.id
                && member.shards.contains(&weights.shard)
                && weights.adapter.is_none_or(|adapter| has_parts(member, adapter))
                && !self.is_avoided(member, false)
        };
        let mut holders: Vec<_> = view.members.iter().filter(offers).collect();
        holders.shuffle(&mut rand::rng());
        holders
    }

    /// Fetches packed weights from a peer, and returns what `unpack` makes of them. Returns `None`
    /// if the peer fails to send them whole.
    pub async fn fetch<T: Send + 'static>(
        &self,
        supplier: Supplier,
        weights: WeightsId,
        unpack: impl FnOnce(&ShardCodec<D>, &[u8]) -> Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let (view, peer) = (self.node.cluster.peek(), &supplier.id);
        let offering =
            if supplier.is_seed { self.seeds(&view) } else { self.holders(&view, weights) };
        let Some(holder) = offering.into_iter().find(|it| it.id == *peer) else { return Ok(None) };
        let asked = self
            .ask(holder, &supplier, weights)
            .await
            .inspect_err(|cause| self.avoid(&supplier, cause));
        let Ok(Some(packed)) = asked else { return Ok(None) };
        let codec = self.codec.reading(holder.seeds.as_deref().filter(|_| supplier.is_seed));
        match spawn_blocking(move || unpack(&codec, &packed)).await? {
            Err(error) if error.is::<ChecksumMismatch>() => {
                self.avoid(&supplier, format!("{}: {ChecksumMismatch}", weights.shard));
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    /// Requests packed weights from a peer. Returns `None` if it does not hold them.
    async fn ask(
        &self,
        holder: &Member,
        supplier: &Supplier,
        weights: WeightsId,
    ) -> Result<Option<Vec<u8>>> {
        let WeightsId { shard: ShardId { track, layer, expert }, adapter } = weights;
        let most_bytes = self.codec.most_bytes(weights);
        let idle = self.streams.lock().get_mut(supplier).and_then(Vec::pop);
        let mut stream = match idle {
            Some(stream) => stream,
            None => {
                let link = Peer::connect(&self.node.endpoint, holder).await?.link;
                if supplier.is_seed { link.seed().await? } else { link.transfer().await? }
            }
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
                Piece::Refused(cause) if supplier.is_seed => bail!("{cause}"),
                Piece::Refused(_) => break None,
            }
            ensure!(packed.len() <= most_bytes, "it sent more than a shard");
        };
        self.streams.lock().entry(supplier.clone()).or_default().push(stream);
        Ok(packed)
    }
}
