//! Loads and unloads a track's LoRA adapters as the cluster's record changes.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use prometheus::IntGauge;
use tokio::task::spawn_blocking;
use trackyard_cluster::{AdapterRecord, AdapterWatch, Node};
use trackyard_engine::{AdapterMemory, Forward, LoraStore, MemoryPlan};
use trackyard_kernels::Device;
use trackyard_model::{Adapter, Manifest, Model};

/// How often a removed adapter's last requests, or a source that failed, are looked for.
const PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Keeper<D: Device> {
    node: Node,
    model: Arc<Model>,
    store: Arc<LoraStore<D>>,
    manifest: Option<Arc<Manifest>>,
    tracks: Range<usize>,
    memory: AdapterMemory,
    /// The bytes that each adapter takes, or may have taken, on the track's and the experts'
    /// device.
    taken: BTreeMap<u32, [u64; 2]>,
    bytes_gauge: IntGauge,
}

impl<D: Device> Keeper<D> {
    pub fn new(
        node: &Node,
        forward: &Forward<D>,
        plan: &MemoryPlan,
        manifest: Option<Arc<Manifest>>,
    ) -> Result<Self> {
        Ok(Self {
            node: node.clone(),
            model: forward.model().clone(),
            store: forward.lora().clone(),
            manifest,
            tracks: plan.rank.tracks(forward.model().spec.tracks()),
            memory: plan.adapters,
            taken: BTreeMap::new(),
            bytes_gauge: node.metrics.gauge("adapter_bytes", "Memory that adapters take")?,
        })
    }

    async fn load(&mut self, record: &AdapterRecord) -> Result<()> {
        let (id, store) = (record.id(), self.store.clone());
        // A large model's spec takes a while to copy, which would hold up the packets.
        let model = self.model.clone();
        let spec = spawn_blocking(move || Arc::new(model.spec.clone())).await?;
        let adapter =
            Adapter::pinned(&record.source, &record.pin, self.manifest.as_deref(), spec.clone())
                .await?;
        let (tracks, has_parts) = (self.tracks.clone(), store.has_local_experts());
        let measure = move || {
            let parts = has_parts.then(|| adapter.part_bytes(&spec, tracks.clone()));
            let parts = parts.into_iter().flatten().map(|(_, bytes)| bytes).sum();
            (adapter.track_bytes(&spec, tracks), parts, adapter, spec)
        };
        let (own_bytes, part_bytes, adapter, spec) = spawn_blocking(measure).await?;
        self.reserve(id, own_bytes, part_bytes)?;
        spawn_blocking(move || store.load(id, &adapter, &spec)).await?
    }

    /// Reserves an adapter's memory, or says which flag would make room for it.
    fn reserve(&mut self, id: u32, own_bytes: u64, part_bytes: u64) -> Result<()> {
        let needs = match self.memory.expert_device_bytes {
            Some(_) => [own_bytes, part_bytes],
            None => [own_bytes + part_bytes, 0],
        };
        let rooms = [
            (
                self.memory.bytes,
                "that this track has for adapters; raise --memory or --adapter-memory",
            ),
            (
                self.memory.expert_device_bytes.unwrap_or(0),
                "that the experts leave on their device",
            ),
        ];
        for (device, (room, remedy)) in rooms.into_iter().enumerate() {
            let others = self.taken.iter().filter(|(other, _)| **other != id);
            let taken: u64 = others.map(|(_, bytes)| bytes[device]).sum();
            let [need, taken, room] = [needs[device], taken, room].map(ByteSize);
            ensure!(
                need + taken <= room,
                "too little memory: it needs {need}, and other adapters take {taken} of the {room} {remedy}"
            );
        }
        self.taken.insert(id, needs);
        Ok(())
    }

    /// Puts the loaded adapters into this node's record, and returns them.
    fn publish(&self, watch: &AdapterWatch) -> BTreeSet<u32> {
        let held = self.store.ids();
        self.bytes_gauge.set(self.taken.values().flatten().sum::<u64>() as i64);
        self.node.member.send_if_modified(|member| {
            let before = member.clone();
            watch.describe(held.clone(), member);
            *member != before
        });
        held
    }

    pub async fn run(mut self) -> Infallible {
        let (mut cluster, mut watch) = (self.node.cluster.clone(), AdapterWatch::default());
        loop {
            let (view, own) = (cluster.view(), self.node.member.borrow().clone());
            let dropped = self.store.unload(|is_used| watch.follow(&view, &own, is_used));
            for id in dropped {
                self.taken.remove(&id);
                let store = self.store.clone();
                let _ = spawn_blocking(move || store.unload_expert_parts(id)).await;
            }
            let held = self.publish(&watch);
            let mut wanted = watch.wanted.iter_mut().filter(|(id, _)| !held.contains(id));
            if let Some((_, wanted)) = wanted.find(|(_, it)| it.is_listed && it.is_due()) {
                let loaded = self.load(&wanted.record).await;
                wanted.note(&loaded);
                continue;
            }
            tokio::select! {
                () = cluster.changed() => {}
                () = tokio::time::sleep(PAUSE), if watch.is_unsettled() => {}
            }
        }
    }
}
