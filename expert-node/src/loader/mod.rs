//! Where a shard comes from: the cache, else the fastest of the peers, the seeds and the checkpoint.
//!
//! Whichever it is, the copy is held to the digests that the cluster recorded at its first load.

mod error;
mod schedule;
mod sources;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use trackyard_cluster::{DigestMismatch, Member, Node, View, WeightsCheck};
use trackyard_kernels::Device;
use trackyard_model::{Checkpoint, Manifest};
use trackyard_placement::{ShardId, ShardSet, WeightsId};

pub(crate) use self::error::{RETRY_PAUSE, ShardUnavailable};
use self::schedule::Source;
use self::sources::{Delivery, Sources};
use crate::Options;
use crate::cache::Cache;
use crate::ids::layer_and_expert;
use crate::packed::{ChecksumMismatch, ShardCodec, UnverifiedShard};
use crate::transfer::Supplier;

/// The number of loads in progress. Most of them wait for a source. They let each source pick its
/// work, and share a write to etcd.
pub(crate) const LOADS_AT_ONCE: usize = 64;
/// The number of packed shards that are in memory on their way to or from the cache.
const CACHE_FILES_AT_ONCE: usize = 2;

/// Where a copy came from.
struct Origin {
    /// The kind of source, as metrics label it.
    label: &'static str,
    /// The words that name the source in a message.
    place: String,
}

/// Loads verified shards onto the device.
pub(crate) struct ShardLoader<D: Device> {
    pub codec: ShardCodec<D>,
    pub manifest: Option<Arc<Manifest>>,
    node: Node,
    cache: Option<Arc<Cache>>,
    cache_permits: Semaphore,
    sources: Arc<Sources<D>>,
    /// The refusals that have been logged, since a bad copy is tried again and again.
    reported: Mutex<HashSet<(ShardId, &'static str)>>,
    loaded: IntCounterVec,
    refused: IntCounterVec,
}

impl<D: Device> ShardLoader<D> {
    pub async fn new(
        node: &Node,
        checkpoint: Checkpoint,
        codec: ShardCodec<D>,
        options: &Options,
    ) -> Result<Self> {
        let sources = Sources::new(node, checkpoint, codec.clone(), options.reads_checkpoint);
        let is_on_disk = sources.is_on_disk;
        let default = options.default_cache_dir.as_ref().filter(|_| !is_on_disk);
        let open = async |folder: &std::path::PathBuf| {
            let (root, kind, limit) = (folder.clone(), codec.kind(), options.cache_bytes);
            let cache = spawn_blocking(move || Cache::open(&root, &kind, limit)).await?;
            cache.with_context(|| format!("cannot use {} as --cache-dir", folder.display()))
        };
        let cache = match (&options.cache_dir, default) {
            (Some(folder), _) => Some(open(folder).await?),
            (_, Some(folder)) => open(folder).await.inspect_err(|e| tracing::warn!("{e:#}")).ok(),
            _ => None,
        };
        let by_origin = |name, help| {
            node.metrics.counters(name, help, "from", &["cache", "peer", "seed", "checkpoint"])
        };
        let loader = Self {
            node: node.clone(),
            cache: cache.map(Arc::new),
            cache_permits: Semaphore::new(CACHE_FILES_AT_ONCE),
            sources,
            reported: Mutex::default(),
            loaded: by_origin("shards_loaded_total", "Shards loaded, by where they came from")?,
            refused: by_origin("shards_refused_total", "Copies that differed from the first")?,
            manifest: options.manifest.clone(),
            codec,
        };
        // Files that are damaged, or are another model's, stop the node before it takes part.
        if is_on_disk {
            loader.sources.model().await?;
        }
        Ok(loader)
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
        self.sources.release_idle();
        let Some(cache) = self.cache.clone() else { return Ok(()) };
        Ok(spawn_blocking(move || cache.keep_only(&held)).await?)
    }

    /// Loads a shard, and caches it. Only a [`ShardUnavailable`] error is worth another try.
    pub async fn load(&self, id: ShardId) -> Result<()> {
        let mut check = self.node.cluster.weights_check(&self.node.member.borrow().model);
        if let Some((copy, origin)) = self.read_cached(id).await?
            && self.admit(id, copy, origin, &mut check).await?.is_ok()
        {
            return Ok(());
        }
        self.fetch(id, &mut check).await?;
        let (Some(cache), codec) = (self.cache.clone(), self.codec.clone()) else {
            return Ok(());
        };
        let _permit = self.cache_permits.acquire().await?;
        spawn_blocking(move || codec.pack(id.into()).map(|it| cache.write(id, &it))).await?
    }

    /// Loads an adapter's part of a shard. Returns false if no peer or seed has it.
    pub async fn load_from_peer(&self, weights: WeightsId) -> Result<bool> {
        let (view, peers) = (self.node.cluster.peek(), &self.sources.peers);
        let mut holders = peers.holders(&view, weights);
        holders.sort_by_key(|holder| !view.placement.nodes.contains_key(&holder.id));
        let supplier = |it: &Member, is_seed| Supplier { id: it.id.clone(), is_seed };
        let seeds = self.sources.seeds(&view).into_iter().map(|it| supplier(it, true));
        let suppliers: Vec<_> =
            holders.into_iter().map(|it| supplier(it, false)).chain(seeds).collect();
        for supplier in suppliers {
            let unpack = move |codec: &ShardCodec<D>, part: &[u8]| codec.unpack_part(weights, part);
            if peers.fetch(supplier, weights, unpack).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn read_cached(&self, id: ShardId) -> Result<Option<(UnverifiedShard<D>, Origin)>> {
        let Some(path) = self.cache.as_ref().map(|cache| cache.path(id)) else { return Ok(None) };
        // A shard that is not cached must not queue behind those that are.
        let found = spawn_blocking(move || path.exists().then_some(path)).await?;
        let Some(path) = found else { return Ok(None) };
        let (place, codec) = (format!("in {}", path.display()), self.codec.clone());
        let _permit = self.cache_permits.acquire().await?;
        let read = move || std::fs::read(path).ok().map(|packed| codec.unpack(id, &packed));
        match spawn_blocking(read).await?.transpose() {
            Err(error) if error.is::<ChecksumMismatch>() => {
                tracing::warn!("the copy of {id} {place} is not used: {ChecksumMismatch}");
                Ok(None)
            }
            read => Ok(read?.map(|copy| (copy, Origin { label: "cache", place }))),
        }
    }

    fn origin(&self, source: &Source) -> Origin {
        let folder = self.sources.checkpoint.folder().display();
        match source {
            Source::Checkpoint => Origin { label: "checkpoint", place: format!("in {folder}") },
            Source::Peer(peer) => Origin { label: "peer", place: format!("on {peer}") },
            Source::Seed(seed) => {
                Origin { label: "seed", place: format!("in the files of {seed}") }
            }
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
                        let cause = format!("{id} is no longer planned here");
                        return Err(ShardUnavailable(cause).into());
                    }
                };
                let Some(Delivery { source, copy }) = delivery else { return Err(failure) };
                match copy {
                    Ok(Some(copy)) => break (source, copy),
                    Ok(None) => refused.push(source),
                    Err(error) if source != Source::Checkpoint => return Err(error),
                    Err(error) => {
                        // A wrong bit can also make weights that do not load, such as a NaN.
                        let is_bad_copy =
                            !error.is::<ShardUnavailable>() && self.was_loaded(id, check);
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
        copy: UnverifiedShard<D>,
        origin: Origin,
        check: &mut WeightsCheck,
    ) -> Result<Result<(), ShardUnavailable>> {
        let mut digests = vec![(self.packed_name(id), copy.checksum)];
        digests.extend(copy.digest.map(|digest| (id.to_string(), *digest.as_bytes())));
        if let Err(DigestMismatch) = check.verify(&digests).await {
            return Ok(Err(self.refuse(id, origin, &DigestMismatch.to_string())));
        }
        let (shards, (layer, expert)) = (self.codec.shards.clone(), layer_and_expert(id));
        spawn_blocking(move || shards.insert(layer, expert, copy.mlp)).await??;
        self.loaded.with_label_values(&[origin.label]).inc();
        Ok(Ok(()))
    }

    fn refuse(&self, id: ShardId, origin: Origin, cause: &str) -> ShardUnavailable {
        let Origin { label, place } = origin;
        let refusal = format!("the copy of {id} {place} {cause}");
        self.refused.with_label_values(&[label]).inc();
        if self.reported.lock().insert((id, label)) {
            tracing::warn!("{refusal}");
        }
        ShardUnavailable(refusal)
    }
}
