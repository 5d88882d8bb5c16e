//! Where a shard comes from: the cache, else a peer, else the checkpoint.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use prometheus::IntCounterVec;
use tokio::sync::{Mutex, OnceCell};
use tokio::task::spawn_blocking;
use tokio::time::Instant;
use trackyard_cluster::Node;
use trackyard_kernels::Device;
use trackyard_model::{Checkpoint, Error, Fetch, Manifest, Model};
use trackyard_placement::{Need, ShardId, ShardSet};

use crate::cache::Cache;
use crate::parcel::{Damaged, Parcels};
use crate::transfer::Receiver;
use crate::{Options, place_of};

/// After the checkpoint could not be reached, shards that need it fail at once for this long.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// Requests to the hub mostly wait. On disk, one shard at a time leaves the cores to dispatches.
const HUB_READS_AT_ONCE: usize = 4;

/// The hub or the folder is not there now, and no peer has the shard.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct OutOfReach(String);

pub(crate) struct Supply<D: Device> {
    pub parcels: Parcels<D>,
    pub loads_at_once: usize,
    pub manifest: Option<Arc<Manifest>>,
    cache: Option<Arc<Cache>>,
    peers: Mutex<Receiver>,
    checkpoint: Checkpoint,
    model: OnceCell<Arc<Model>>,
    last_failure: parking_lot::Mutex<Option<(Instant, OutOfReach)>>,
    loaded: IntCounterVec,
}

/// `Ok(false)` for a parcel that is damaged.
async fn unpack<D: Device>(parcels: &Parcels<D>, need: Need, parcel: Vec<u8>) -> Result<bool> {
    let parcels = parcels.clone();
    match spawn_blocking(move || parcels.unpack(need, &parcel)).await? {
        Err(error) if error.is::<Damaged>() => Ok(false),
        result => result.map(|()| true),
    }
}

impl<D: Device> Supply<D> {
    pub async fn new(
        node: &Node,
        checkpoint: Checkpoint,
        parcels: Parcels<D>,
        options: &Options,
    ) -> Result<Self> {
        let is_on_disk = checkpoint.is_on_disk();
        let default = options.default_cache_dir.as_ref().filter(|_| !is_on_disk);
        let open = |folder: &std::path::PathBuf| {
            let cache = Cache::open(folder, &parcels.kind);
            cache.with_context(|| format!("cannot use {} as --cache-dir", folder.display()))
        };
        let cache = match &options.cache_dir {
            Some(folder) => Some(open(folder)?),
            None => default
                .and_then(|folder| open(folder).inspect_err(|e| tracing::warn!("{e:#}")).ok()),
        };
        let help = "Shards loaded, by where they came from";
        let supply = Self {
            cache: cache.map(Arc::new),
            loads_at_once: if is_on_disk { 1 } else { HUB_READS_AT_ONCE },
            peers: Mutex::new(Receiver::new(node)),
            model: OnceCell::new(),
            last_failure: Default::default(),
            loaded: node.metrics.counters(
                "shards_loaded_total",
                help,
                "from",
                &["cache", "peer", "checkpoint"],
            )?,
            manifest: options.manifest.clone(),
            checkpoint,
            parcels,
        };
        // Files that are damaged, or are another model's, stop the node before it takes part.
        if is_on_disk {
            supply.model().await?;
        }
        Ok(supply)
    }

    pub fn cached(&self) -> ShardSet {
        self.cache.as_ref().map(|cache| cache.list()).unwrap_or_default()
    }

    /// Call this when nothing is being loaded. The cache keeps only `held`.
    pub async fn tidy(&self, held: ShardSet) -> Result<()> {
        self.peers.lock().await.rest();
        let Some(cache) = self.cache.clone() else { return Ok(()) };
        Ok(spawn_blocking(move || cache.list().difference(&held).for_each(|id| cache.remove(*id)))
            .await?)
    }

    /// Any error but [`OutOfReach`] is for good.
    pub async fn load(&self, id: ShardId) -> Result<()> {
        let from = if self.load_cached(id).await? {
            "cache"
        } else if self.load_from_peer((id, None)).await? {
            "peer"
        } else {
            self.load_from_checkpoint(id).await.map(|()| "checkpoint")?
        };
        if let Some(cache) = self.cache.clone().filter(|_| from != "cache") {
            let parcels = self.parcels.clone();
            spawn_blocking(move || parcels.pack((id, None)).map(|parcel| cache.write(id, &parcel)))
                .await??;
        }
        self.loaded.with_label_values(&[from]).inc();
        Ok(())
    }

    async fn load_cached(&self, id: ShardId) -> Result<bool> {
        let Some(cache) = self.cache.clone() else { return Ok(false) };
        let Some(parcel) = spawn_blocking(move || cache.read(id)).await? else { return Ok(false) };
        let is_whole = unpack(&self.parcels, (id, None), parcel).await?;
        if !is_whole {
            tracing::warn!("the cached copy of {id} is not used: {Damaged}");
        }
        Ok(is_whole)
    }

    pub async fn load_from_peer(&self, need @ (id, _): Need) -> Result<bool> {
        let mut peers = self.peers.lock().await;
        while let Some((peer, parcel)) = peers.fetch(need, self.parcels.most_bytes(need)).await {
            if unpack(&self.parcels, need, parcel).await? {
                return Ok(true);
            }
            peers.shun(&peer, format!("{id}: {Damaged}"));
        }
        Ok(false)
    }

    async fn model(&self) -> Result<Arc<Model>, Error> {
        let open = || async { self.checkpoint.weights(Fetch::Ranges).await.map(Arc::new) };
        self.model.get_or_try_init(open).await.cloned()
    }

    async fn load_from_checkpoint(&self, id: ShardId) -> Result<()> {
        if let Some((at, cause)) = &*self.last_failure.lock()
            && at.elapsed() < RETRY_PAUSE
        {
            return Err(cause.clone().into());
        }
        let (shards, (layer, expert)) = (self.parcels.shards.clone(), place_of(id));
        let loaded = match self.model().await {
            Ok(model) => spawn_blocking(move || shards.load(&model, layer, expert)).await?,
            Err(cause) => Err(cause.into()),
        };
        match loaded {
            // Exiting would take this node's other shards along.
            Err(trackyard_experts::Error::Model(
                cause @ (Error::Source { .. } | Error::File { .. }),
            )) => {
                let cause = OutOfReach(cause.to_string());
                *self.last_failure.lock() = Some((Instant::now(), cause.clone()));
                Err(cause.into())
            }
            loaded => Ok(loaded?),
        }
    }
}
