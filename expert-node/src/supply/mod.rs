//! Where a shard comes from: the cache, else the fastest of the peers and the checkpoint.
//!
//! Whichever it is, the copy is held to the digests that the cluster recorded at its first load.

mod schedule;
mod sources;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use trackyard_cluster::{Differs, Node, View, WeightsCheck};
use trackyard_kernels::Device;
use trackyard_model::{Checkpoint, Manifest};
use trackyard_placement::{Need, ShardId, ShardSet};

use self::schedule::Source;
use self::sources::Sources;
use crate::cache::Cache;
use crate::parcel::{Candidate, Damaged, Parcels};
use crate::{Options, place_of};

/// After the checkpoint could not be reached, shards that need it fail at once for this long.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// The number of loads in progress. Most of them wait for a source. They let each source pick its
/// work, and share a write to etcd.
const LOADS_AT_ONCE: usize = 64;
/// The number of packed shards that are in memory on their way to or from the cache.
const CACHE_FILES_AT_ONCE: usize = 2;

/// No source has a good copy of the shard now, or the node no longer needs one.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct OutOfReach(String);

/// Where a copy came from.
type Origin = (&'static str, String);

/// Loads verified shards onto the device.
pub(crate) struct Supply<D: Device> {
    pub parcels: Parcels<D>,
    pub loads_at_once: usize,
    pub manifest: Option<Arc<Manifest>>,
    node: Node,
    cache: Option<Arc<Cache>>,
    cache_places: Semaphore,
    sources: Arc<Sources<D>>,
    /// The refusals that have been logged, since a bad copy is tried again and again.
    reported: Mutex<HashSet<(ShardId, &'static str)>>,
    loaded: IntCounterVec,
    refused: IntCounterVec,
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
        let open = async |folder: &std::path::PathBuf| {
            let (root, kind, limit) = (folder.clone(), parcels.kind.clone(), options.cache_bytes);
            let cache = spawn_blocking(move || Cache::open(&root, &kind, limit)).await?;
            cache.with_context(|| format!("cannot use {} as --cache-dir", folder.display()))
        };
        let cache = match (&options.cache_dir, default) {
            (Some(folder), _) => Some(open(folder).await?),
            (_, Some(folder)) => open(folder).await.inspect_err(|e| tracing::warn!("{e:#}")).ok(),
            _ => None,
        };
        let by_origin = |name, help| {
            node.metrics.counters(name, help, "from", &["cache", "peer", "checkpoint"])
        };
        let supply = Self {
            node: node.clone(),
            cache: cache.map(Arc::new),
            cache_places: Semaphore::new(CACHE_FILES_AT_ONCE),
            loads_at_once: LOADS_AT_ONCE,
            sources: Sources::new(node, checkpoint, parcels.clone()),
            reported: Mutex::default(),
            loaded: by_origin("shards_loaded_total", "Shards loaded, by where they came from")?,
            refused: by_origin("shards_refused_total", "Copies that differed from the first")?,
            manifest: options.manifest.clone(),
            parcels,
        };
        // Files that are damaged, or are another model's, stop the node before it takes part.
        if is_on_disk {
            supply.sources.model().await?;
        }
        Ok(supply)
    }

    pub fn cached(&self) -> ShardSet {
        self.cache.as_ref().map(|cache| cache.list()).unwrap_or_default()
    }

    /// Returns the bytes that have come from the checkpoint or from peers. This also grows within a
    /// shard.
    pub fn moved_bytes(&self) -> u64 {
        trackyard_model::weights_progress() + self.sources.peers.received_bytes.load(Relaxed)
    }

    /// Closes idle links, and removes all but `held` from the cache. Call this when nothing is
    /// being loaded.
    pub async fn tidy(&self, held: ShardSet) -> Result<()> {
        self.sources.rest();
        let Some(cache) = self.cache.clone() else { return Ok(()) };
        Ok(spawn_blocking(move || cache.keep_only(&held)).await?)
    }

    /// Loads a shard, and caches it. Only an [`OutOfReach`] error is worth another try.
    pub async fn load(&self, id: ShardId) -> Result<()> {
        let mut check = self.node.cluster.weights_check(&self.node.member.borrow().model);
        if let Some((copy, origin)) = self.read_cached(id).await?
            && self.admit(id, copy, origin, &mut check).await?.is_ok()
        {
            return Ok(());
        }
        self.fetch(id, &mut check).await?;
        let (Some(cache), parcels) = (self.cache.clone(), self.parcels.clone()) else {
            return Ok(());
        };
        let _place = self.cache_places.acquire().await?;
        spawn_blocking(move || parcels.pack((id, None)).map(|it| cache.write(id, &it))).await?
    }

    /// Loads an adapter's part of a shard. Returns false if no peer has it.
    pub async fn load_from_peer(&self, need: Need) -> Result<bool> {
        let (view, peers) = (self.node.cluster.peek(), &self.sources.peers);
        let mut holders = peers.holders(&view, need);
        holders.sort_by_key(|holder| !view.placement.nodes.contains_key(&holder.id));
        for holder in holders {
            let unpack = move |parcels: &Parcels<D>, part: &[u8]| parcels.unpack_part(need, part);
            if peers.fetch(&holder.id, need, unpack).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn read_cached(&self, id: ShardId) -> Result<Option<(Candidate<D>, Origin)>> {
        let Some(path) = self.cache.as_ref().map(|cache| cache.path(id)) else { return Ok(None) };
        // A shard that is not cached must not queue behind those that are.
        let found = spawn_blocking(move || path.exists().then_some(path)).await?;
        let Some(path) = found else { return Ok(None) };
        let (place, parcels) = (format!("in {}", path.display()), self.parcels.clone());
        let _place = self.cache_places.acquire().await?;
        let read = move || std::fs::read(path).ok().map(|parcel| parcels.unpack(id, &parcel));
        match spawn_blocking(read).await?.transpose() {
            Err(error) if error.is::<Damaged>() => {
                tracing::warn!("the copy of {id} {place} is not used: {Damaged}");
                Ok(None)
            }
            read => Ok(read?.map(|copy| (copy, ("cache", place)))),
        }
    }

    fn origin(&self, source: &Source) -> Origin {
        let folder = self.sources.checkpoint.folder().display();
        match source {
            Source::Checkpoint => ("checkpoint", format!("in {folder}")),
            Source::Peer(peer) => ("peer", format!("on {peer}")),
        }
    }

    /// Loads a good copy from a peer or the checkpoint. If none has one, the error is the
    /// checkpoint's.
    async fn fetch(&self, id: ShardId, check: &mut WeightsCheck) -> Result<()> {
        let (mut refused, mut failure) = (Vec::new(), anyhow!("no source has {id}"));
        loop {
            let mut search = self.sources.search(id, refused.clone());
            let (source, copy) = loop {
                let delivery = tokio::select! {
                    delivery = search.next() => delivery,
                    () = self.until_unplanned(id) => {
                        return Err(OutOfReach(format!("{id} is no longer planned here")).into());
                    }
                };
                match delivery {
                    None => return Err(failure),
                    Some((source, Ok(Some(copy)))) => break (source, copy),
                    Some((source, Ok(None))) => refused.push(source),
                    Some((Source::Peer(_), Err(error))) => return Err(error),
                    Some((source, Err(error))) => {
                        // A wrong bit can also make weights that do not load, such as a NaN.
                        let is_bad_copy = !error.is::<OutOfReach>() && self.was_loaded(id, check);
                        let cause = format!("does not load, though another has: {error}");
                        failure = match is_bad_copy {
                            true => self.refuse(id, self.origin(&source), &cause).into(),
                            false => error,
                        };
                        refused.push(source);
                    }
                }
            };
            drop(search);
            match self.admit(id, copy, self.origin(&source), check).await? {
                Ok(()) => return Ok(()),
                Err(refusal) if source == Source::Checkpoint => failure = refusal.into(),
                Err(_) => {}
            }
            refused.push(source);
        }
    }

    /// Completes when the shard leaves this node's plan. A load that is no longer needed must not
    /// keep others waiting for a slow source.
    async fn until_unplanned(&self, id: ShardId) {
        let mut cluster = self.node.cluster.clone();
        let is_planned = |view: &View| {
            view.placement.nodes.get(&self.node.id).is_none_or(|own| own.planned.contains(&id))
        };
        while is_planned(&cluster.view()) {
            cluster.changed().await;
        }
    }

    /// Returns the name of a shard's packed form among the digests. Each numerics class packs its
    /// own way.
    fn packed_name(&self, id: ShardId) -> String {
        format!("{id} for {}", self.node.member.borrow().numerics)
    }

    fn was_loaded(&self, id: ShardId, check: &mut WeightsCheck) -> bool {
        check.is_recorded(&self.packed_name(id)) || check.is_recorded(&id.to_string())
    }

    /// Lets calls use a copy, unless the inner error says why it is refused.
    async fn admit(
        &self,
        id: ShardId,
        copy: Candidate<D>,
        origin: Origin,
        check: &mut WeightsCheck,
    ) -> Result<Result<(), OutOfReach>> {
        let mut digests = vec![(self.packed_name(id), copy.checksum)];
        digests.extend(copy.digest.map(|digest| (id.to_string(), *digest.as_bytes())));
        if let Err(Differs) = check.verify(&digests).await {
            return Ok(Err(self.refuse(id, origin, &Differs.to_string())));
        }
        let (shards, (layer, expert)) = (self.parcels.shards.clone(), place_of(id));
        spawn_blocking(move || shards.insert(layer, expert, copy.mlp)).await??;
        self.loaded.with_label_values(&[origin.0]).inc();
        Ok(Ok(()))
    }

    fn refuse(&self, id: ShardId, (label, place): Origin, cause: &str) -> OutOfReach {
        let refusal = format!("the copy of {id} {place} {cause}");
        self.refused.with_label_values(&[label]).inc();
        if self.reported.lock().insert((id, label)) {
            tracing::warn!("{refusal}");
        }
        OutOfReach(refusal)
    }
}
