//! Brings adapters' parts to the shards that the node holds: from a peer, else from the source.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use prometheus::IntGauge;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};
use trackyard_cluster::{AdapterRecord, AdapterWatch, Member, Node, PartSizes, View};
use trackyard_experts::LoraParts;
use trackyard_kernels::Device;
use trackyard_model::{Adapter, LayerId};
use trackyard_placement::{Assignment, ShardId, ShardSet, WeightsId};

use crate::Options;
use crate::loader::ShardLoader;
use crate::memory::{MemoryBudget, part_bytes};

/// The time limit on loading one layer's parts. New shards wait for theirs before they are offered.
const LAYER_LIMIT: Duration = Duration::from_secs(20);

/// The shards that a node has, and those that it is to have.
pub(crate) struct ShardInventory<'a> {
    pub offered: &'a ShardSet,
    /// The bytes of the offered shards, and of the shards that are loading or withdrawn.
    pub used_bytes: u64,
    pub assignment: Option<&'a Assignment>,
}

pub(crate) struct AdapterLoader<'a, D: Device> {
    loader: &'a ShardLoader<D>,
    memory: MemoryBudget,
    reads_sources: bool,
    watch: AdapterWatch,
    opened: BTreeMap<u32, Arc<Adapter>>,
    /// The adapters for whose parts the shards leave room. No other adapter is loaded.
    admitted: BTreeMap<u32, PartSizes>,
    /// The adapters of which every offered shard has its part.
    whole: BTreeSet<u32>,
    bytes_gauge: IntGauge,
}

impl<'a, D: Device> AdapterLoader<'a, D> {
    pub fn new(node: &Node, loader: &'a ShardLoader<D>, options: &Options) -> Result<Self> {
        let memory = MemoryBudget {
            memory_bytes: options.memory_bytes,
            reserved_bytes: options.adapter_bytes,
        };
        let bytes_gauge = node.metrics.gauge("adapter_bytes", "Memory that adapters take")?;

        Ok(Self {
            loader,
            memory,
            reads_sources: options.reads_checkpoint,
            watch: AdapterWatch::default(),
            opened: BTreeMap::new(),
            admitted: BTreeMap::new(),
            whole: BTreeSet::new(),
            bytes_gauge,
        })
    }

    fn sizes(&self) -> Vec<PartSizes> {
        self.admitted.values().copied().collect()
    }

    /// Returns the memory that shards may take.
    pub fn shard_limit_bytes(&self) -> u64 {
        self.memory.shard_bytes(&self.sizes())
    }

    /// Loads and drops adapters' parts to match `view`. Adapters that were whole become so again.
    /// New ones load until `deadline`, so that they never hold up a repair for long.
    pub async fn catch_up(
        &mut self,
        view: &View,
        own: &Member,
        inventory: ShardInventory<'_>,
        deadline: Instant,
    ) -> Result<()> {
        let dropped = self.watch.follow(view, own, |_| false);
        self.watch.wanted.retain(|_, wanted| wanted.record.has_experts);
        for id in dropped {
            self.opened.remove(&id);
            self.whole.remove(&id);
            let shards = self.loader.codec.shards.clone();
            spawn_blocking(move || shards.drop_parts(id)).await?;
            self.admitted.remove(&id);
        }
        let due = self.watch.wanted.iter().filter(|(_, wanted)| wanted.is_due());
        for (id, record) in due.map(|(&id, it)| (id, it.record.clone())).collect::<Vec<_>>() {
            let deadline = (!self.whole.remove(&id)).then_some(deadline);
            let is_whole = match self.admit(&record, view, &inventory).await {
                Ok(true) => self.load(&record, inventory.offered, deadline).await,
                not_admitted => not_admitted,
            };
            self.watch.wanted.get_mut(&id).into_iter().for_each(|wanted| wanted.note(&is_whole));
            self.whole.extend(is_whole.unwrap_or(false).then_some(id));
        }
        self.bytes_gauge.set(part_bytes(&self.sizes(), inventory.used_bytes) as i64);
        Ok(())
    }

    /// Makes room for an adapter if that costs no shard. Returns `Ok(false)` while it is too early
    /// to say.
    async fn admit(
        &mut self,
        record: &AdapterRecord,
        view: &View,
        inventory: &ShardInventory<'_>,
    ) -> Result<bool> {
        let id = record.id();
        if self.admitted.contains_key(&id) {
            return Ok(true);
        }
        // A node that joins a cluster which serves the adapter takes fewer shards for its sake.
        let serves = |member: &Member| !member.shards.is_empty() && member.adapters.contains(&id);
        let shard_bytes = match inventory.assignment {
            _ if inventory.used_bytes == 0 && view.members.iter().any(serves) => 0,
            Some(Assignment { planned, .. }) => {
                let planned = planned.iter().map(|&shard| self.loader.codec.shard_bytes(shard));
                inventory.used_bytes.max(planned.sum())
            }
            None => return Ok(false),
        };
        let own = self.sizes_of(record).await?;
        let fits =
            |sizes: &[PartSizes]| self.memory.shard_bytes(&[sizes, &[own]].concat()) >= shard_bytes;
        if fits(&self.sizes()) {
            self.admitted.insert(id, own);
            return Ok(true);
        }
        // A removed adapter's memory comes free when its last stream has ended.
        let is_listed = |id| self.watch.wanted.get(id).is_some_and(|wanted| wanted.is_listed);
        let staying = self.admitted.iter().filter(|(id, _)| is_listed(id));
        ensure!(
            fits(&staying.map(|(_, sizes)| *sizes).collect::<Vec<_>>()),
            "too little memory: it needs {}, but shards take {} and other adapters {} of \
             --memory {}; add expert nodes, or keep room with --adapter-memory",
            ByteSize(part_bytes(&[own], shard_bytes)),
            ByteSize(shard_bytes),
            ByteSize(part_bytes(&self.sizes(), shard_bytes)),
            ByteSize(self.memory.memory_bytes)
        );
        Ok(false)
    }

    /// Returns the sizes of an adapter's parts. Asks the source only if the record does not say.
    async fn sizes_of(&mut self, record: &AdapterRecord) -> Result<PartSizes> {
        if let Some(sizes) = record.parts {
            return Ok(sizes);
        }
        let spec = self.loader.codec.spec.clone();
        let opening = timeout(LAYER_LIMIT, self.open(record)).await;
        let adapter = opening.with_context(|| format!("{} has stalled", record.source))??;
        let (total_bytes, bytes_per_mib) =
            spawn_blocking(move || adapter.part_sizes(&spec)).await?;
        Ok(PartSizes { total_bytes, bytes_per_mib })
    }

    /// Opens an adapter's source, or takes it out of `opened`. The caller puts it back into
    /// `opened` once it has read from it without an error.
    async fn open(&mut self, record: &AdapterRecord) -> Result<Arc<Adapter>> {
        if let Some(adapter) = self.opened.remove(&record.id()) {
            return Ok(adapter);
        }
        ensure!(self.reads_sources, "no other node sends its parts now");
        let (manifest, spec) = (self.loader.manifest.as_deref(), self.loader.codec.spec.clone());
        Ok(Adapter::pinned(&record.source, &record.pin, manifest, spec).await?.into())
    }

    async fn load(
        &mut self,
        record: &AdapterRecord,
        offered: &ShardSet,
        deadline: Option<Instant>,
    ) -> Result<bool> {
        for (layer, mut experts) in self.loader.codec.shards.missing_parts(record.id()) {
            experts
                .retain(|&it| offered.contains(&ShardId::on_track(layer.track, layer.layer, it)));
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) && !experts.is_empty() {
                return Ok(false);
            }
            let loading = timeout(LAYER_LIMIT, self.load_layer(record, layer, experts)).await;
            loading.with_context(|| format!("{} has stalled", record.source))??;
        }
        Ok(true)
    }

    async fn load_layer(
        &mut self,
        record: &AdapterRecord,
        layer: LayerId,
        experts: Vec<usize>,
    ) -> Result<()> {
        let (id, codec, mut rest) = (record.id(), self.loader.codec.clone(), Vec::new());
        for expert in experts {
            let shard = ShardId::on_track(layer.track, layer.layer, expert);
            if !self.loader.load_from_peer(WeightsId { shard, adapter: Some(id) }).await? {
                rest.push(expert);
            }
        }
        if rest.is_empty() {
            return Ok(());
        }
        let adapter = self.open(record).await?;
        let read = move || {
            let read = codec.shards.read_parts(id, &adapter, &codec.spec, layer, &rest);
            read.map(|()| adapter)
        };
        self.opened.insert(id, spawn_blocking(read).await??);
        Ok(())
    }

    /// Closes the adapters' sources. A source is checked against its pin again when it is next
    /// needed.
    pub fn release_idle(&mut self) {
        self.opened.clear();
    }

    pub fn is_settled(&self) -> bool {
        self.whole.len() == self.watch.wanted.len()
    }

    pub fn describe(&self, member: &mut Member) {
        self.watch.describe(self.whole.clone(), member);
        member.memory_bytes = self.shard_limit_bytes();
    }
}
