//! Fetches shards from peers and from the checkpoint at once, as the [`Schedule`] divides them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::{OnceCell, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use trackyard_cluster::{Cluster, Member, Node, State, View};
use trackyard_kernels::Device;
use trackyard_model::{Checkpoint, Error, Fetch, Model};
use trackyard_placement::ShardId;

use super::error::{RETRY_PAUSE, ShardUnavailable};
use super::schedule::{Offers, Outcome, Schedule, Source};
use crate::packed::{ShardCodec, UnverifiedShard};
use crate::transfer::{Receiver, Supplier};

/// Requests to the hub mostly wait. On disk, one shard at a time leaves the cores to dispatches.
const HUB_READS_AT_ONCE: usize = 4;
/// How often a waiting shard looks for new holders, and for sources that have become overdue.
const LOOK_PAUSE: Duration = Duration::from_millis(250);

/// What one source made of a shard.
pub(super) struct Delivery<D: Device> {
    pub source: Source,
    /// The copy, or `None` if the source is a peer that did not deliver.
    pub copy: Result<Option<UnverifiedShard<D>>>,
}

pub(super) struct Sources<D: Device> {
    pub peers: Receiver<D>,
    pub checkpoint: Checkpoint,
    reads_checkpoint: bool,
    /// Whether the node reads the checkpoint from its own disk, and so has no use for seeds.
    pub is_on_disk: bool,
    cluster: Cluster,
    codec: ShardCodec<D>,
    model: OnceCell<Arc<Model>>,
    last_failure: Mutex<Option<(Instant, ShardUnavailable)>>,
    schedule: Mutex<Schedule>,
    searches: Mutex<HashMap<ShardId, mpsc::UnboundedSender<Delivery<D>>>>,
}

/// The search for one shard. Dropping it ends the transfers that are still under way for it.
pub(super) struct Search<'a, D: Device> {
    sources: &'a Arc<Sources<D>>,
    id: ShardId,
    deliveries: mpsc::UnboundedReceiver<Delivery<D>>,
}

impl<D: Device> Search<'_, D> {
    /// Returns the next source's result, or `None` once every source has failed. A search is over
    /// after it has delivered a copy.
    pub async fn next(&mut self) -> Option<Delivery<D>> {
        loop {
            let offers = self.sources.offers(self.id);
            self.sources.schedule.lock().update(self.id, offers);
            self.sources.start_fetches();
            if self.sources.schedule.lock().is_hopeless(self.id) {
                return self.deliveries.try_recv().ok();
            }
            if let Ok(delivery) = timeout(LOOK_PAUSE, self.deliveries.recv()).await {
                return delivery;
            }
        }
    }
}

impl<D: Device> Drop for Search<'_, D> {
    fn drop(&mut self) {
        self.sources.searches.lock().remove(&self.id);
        self.sources.schedule.lock().forget(self.id);
    }
}

impl<D: Device> Sources<D> {
    pub fn new(
        node: &Node,
        checkpoint: Checkpoint,
        codec: ShardCodec<D>,
        reads_checkpoint: bool,
    ) -> Arc<Self> {
        let is_on_disk = reads_checkpoint && checkpoint.is_on_disk();
        let reads_at_once = if is_on_disk { 1 } else { HUB_READS_AT_ONCE };
        Arc::new(Self {
            peers: Receiver::new(node, codec.clone()),
            checkpoint,
            reads_checkpoint,
            is_on_disk,
            cluster: node.cluster.clone(),
            codec,
            model: OnceCell::new(),
            last_failure: Mutex::default(),
            schedule: Mutex::new(Schedule::new(reads_at_once)),
            searches: Mutex::default(),
        })
    }

    /// Closes idle links, and forgets the sources' speeds. Call this when nothing is being loaded.
    pub fn release_idle(&self) {
        self.peers.release_idle();
        self.schedule.lock().reset();
    }

    /// Looks for a shard at every source but those of `refused`.
    pub fn search(self: &Arc<Self>, id: ShardId, refused: Vec<Source>) -> Search<'_, D> {
        let ((sender, deliveries), offers) = (mpsc::unbounded_channel(), self.offers(id));
        self.searches.lock().insert(id, sender);
        self.schedule.lock().want(id, offers, refused, Instant::now());
        Search { sources: self, id, deliveries }
    }

    /// Returns the peers that have a shard. A dead node's record lasts for a lease, but the plan
    /// that replaces the node leaves it out.
    fn offers(&self, id: ShardId) -> Offers {
        let view = self.cluster.peek();
        let holders = self.peers.holders(&view, id.into()).into_iter();
        let (placed, doubtful): (Vec<_>, _) =
            holders.partition(|holder| view.placement.nodes.contains_key(&holder.id));
        let named = |all: Vec<&Member>| all.iter().map(|it| Source::Peer(it.id.clone())).collect();
        Offers {
            lasting_copies: placed.iter().filter(|holder| holder.state == State::Serving).count(),
            peers: named(placed),
            seeds: self.seeds(&view).into_iter().map(|it| Source::Seed(it.id.clone())).collect(),
            doubtful_peers: named(doubtful),
        }
    }

    pub fn seeds<'a>(&self, view: &'a View) -> Vec<&'a Member> {
        if self.is_on_disk { Vec::new() } else { self.peers.seeds(view) }
    }

    fn start_fetches(self: &Arc<Self>) {
        let mut schedule = self.schedule.lock();
        while let Some((id, source)) = schedule.start(Instant::now()) {
            let sources = self.clone();
            tokio::spawn(async move {
                sources.fetch(id, source).await;
                sources.start_fetches();
            });
        }
    }

    async fn fetch(&self, id: ShardId, source: Source) {
        let search = || self.searches.lock().get(&id).cloned();
        let result = match (&source, search()) {
            (_, None) => None,
            // A read cannot be called off, so it keeps its place in the schedule until it ends.
            (Source::Checkpoint, _) => Some(self.read(id).await.map(Some)),
            (Source::Peer(peer) | Source::Seed(peer), Some(search)) => {
                let supplier =
                    Supplier { id: peer.clone(), is_seed: matches!(source, Source::Seed(_)) };
                let unpack = move |codec: &ShardCodec<D>, packed: &[u8]| codec.unpack(id, packed);
                tokio::select! {
                    result = self.peers.fetch(supplier, id.into(), unpack) => Some(result),
                    () = search.closed() => None,
                }
            }
        };
        let outcome = match result {
            Some(Ok(Some(_))) => Outcome::Fetched,
            Some(_) => Outcome::Failed,
            None => Outcome::Overtaken,
        };
        let mut schedule = self.schedule.lock();
        schedule.finish(id, &source, outcome, Instant::now());
        if let Some((result, search)) = result.zip(search()) {
            let _ = search.send(Delivery { source, copy: result });
        }
    }

    pub async fn model(&self) -> Result<Arc<Model>, Error> {
        let open = || async { self.checkpoint.weights(Fetch::Ranges).await.map(Arc::new) };
        self.model.get_or_try_init(open).await.cloned()
    }

    async fn read(&self, id: ShardId) -> Result<UnverifiedShard<D>> {
        if !self.reads_checkpoint {
            return Err(ShardUnavailable("no other node sends them now".into()).into());
        }
        if let Some((at, cause)) = &*self.last_failure.lock()
            && at.elapsed() < RETRY_PAUSE
        {
            return Err(cause.clone().into());
        }
        let codec = self.codec.clone();
        let read = match self.model().await {
            Ok(model) => spawn_blocking(move || codec.read(&model, id)).await?,
            Err(cause) => Err(trackyard_experts::Error::from(cause).into()),
        };
        // A file or source that fails is no reason to exit, which would take this node's other
        // shards along.
        read.map_err(|error| match error.downcast_ref() {
            Some(trackyard_experts::Error::Model(Error::File { .. }))
                if self.model.initialized() =>
            {
                ShardUnavailable(error.to_string()).into()
            }
            Some(trackyard_experts::Error::Model(Error::Source { .. } | Error::File { .. })) => {
                let cause = ShardUnavailable(error.to_string());
                *self.last_failure.lock() = Some((Instant::now(), cause.clone()));
                cause.into()
            }
            _ => error,
        })
    }
}
