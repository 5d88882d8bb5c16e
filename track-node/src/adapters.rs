//! The adapters that a track holds. They load beside the engine, which only looks them up.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use parking_lot::RwLock;
use prometheus::IntGauge;
use tokio::task::spawn_blocking;
use trackyard_cluster::{AdapterRecord, AdapterWatch, Node};
use trackyard_experts::LoraParts;
use trackyard_generation::Failure;
use trackyard_kernels::{Device, LowRank};
use trackyard_model::{Adapter, Manifest, ModelSpec, Target};

use crate::forward::Forward;
use crate::room::{AdapterRoom, Room};

/// How often a removed adapter's last requests, or a source that failed, are looked for.
const PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Loaded<D: Device> {
    /// For each target.
    pub updates: Vec<Option<D::LoraWeights>>,
    pub has_experts: bool,
}

/// A request holds this, and its adapter stays for as long.
pub(crate) type Hold = Arc<dyn Send + Sync>;

pub(crate) struct Library<D: Device> {
    pub device: Arc<D>,
    pub targets: Vec<Target>,
    /// Where the experts are in this process.
    pub parts: Option<Arc<dyn LoraParts>>,
    pub loaded: RwLock<BTreeMap<u32, Arc<Loaded<D>>>>,
}

/// The router then finds a group that has it, or tells the client why none does.
pub(crate) fn missing() -> Failure {
    Failure::Interrupted("a node lacks a request's adapter".into())
}

impl<D: Device> Library<D> {
    pub fn get(&self, id: u32) -> Result<Arc<Loaded<D>>, Failure> {
        self.loaded.read().get(&id).cloned().ok_or_else(missing)
    }

    fn load(&self, id: u32, adapter: &Adapter, spec: &ModelSpec) -> Result<()> {
        let load = |target| {
            let all = adapter.updates(target)?;
            if all.iter().flatten().all(LowRank::is_empty) {
                return Ok(None);
            }
            let mut updates = self.device.new_lora(all.len())?;
            for (index, update) in all.into_iter().enumerate() {
                self.device.set_lora(&mut updates, index, update)?;
            }
            Ok(Some(updates))
        };
        let updates = self.targets.iter().map(load).collect::<Result<_>>()?;
        let has_experts = adapter.has_experts();
        if let Some(parts) = self.parts.as_ref().filter(|_| has_experts) {
            for (layer, experts) in parts.lacking(id) {
                parts.read_parts(id, adapter, spec, layer, &experts)?;
            }
        }
        self.loaded.write().insert(id, Arc::new(Loaded { updates, has_experts }));
        Ok(())
    }
}

/// Keeps the library in line with the cluster's record.
pub(crate) struct Keeper<D: Device> {
    node: Node,
    spec: Arc<ModelSpec>,
    library: Arc<Library<D>>,
    manifest: Option<Arc<Manifest>>,
    tracks: Range<usize>,
    room: AdapterRoom,
    /// What each adapter that is loaded, or partly so, takes on the track's device and on the other.
    taken: BTreeMap<u32, [u64; 2]>,
    bytes_gauge: IntGauge,
}

impl<D: Device> Keeper<D> {
    pub fn new(
        node: &Node,
        forward: &Forward<D>,
        room: &Room,
        manifest: Option<Arc<Manifest>>,
    ) -> Result<Self> {
        Ok(Self {
            node: node.clone(),
            spec: Arc::new(forward.spec().clone()),
            library: forward.adapters.clone(),
            manifest,
            tracks: room.seat.tracks(forward.spec().tracks()),
            room: room.adapters,
            taken: BTreeMap::new(),
            bytes_gauge: node.metrics.gauge("adapter_bytes", "Memory that adapters take")?,
        })
    }

    async fn load(&mut self, record: &AdapterRecord) -> Result<()> {
        let (id, library, spec) = (record.id(), self.library.clone(), self.spec.clone());
        let adapter =
            Adapter::pinned(&record.source, &record.pin, self.manifest.as_deref(), spec.clone())
                .await?;
        let (tracks, has_parts) = (self.tracks.clone(), library.parts.is_some());
        let measure = move || {
            let parts = has_parts.then(|| adapter.part_bytes(&spec, tracks.clone()));
            let parts = parts.into_iter().flatten().map(|(_, bytes)| bytes).sum();
            (adapter.track_bytes(&spec, tracks), parts, adapter, spec)
        };
        let (own_bytes, part_bytes, adapter, spec) = spawn_blocking(measure).await?;
        self.take(id, own_bytes, part_bytes)?;
        spawn_blocking(move || library.load(id, &adapter, &spec)).await?
    }

    fn take(&mut self, id: u32, own_bytes: u64, part_bytes: u64) -> Result<()> {
        let needs = match self.room.expert_device_bytes {
            Some(_) => [own_bytes, part_bytes],
            None => [own_bytes + part_bytes, 0],
        };
        let rooms = [
            (
                self.room.bytes,
                "that this track has for adapters; raise --memory or --adapter-memory",
            ),
            (self.room.expert_device_bytes.unwrap_or(0), "that the experts leave on their device"),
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

    fn publish(&self, watch: &AdapterWatch) -> BTreeSet<u32> {
        let held: BTreeSet<_> = self.library.loaded.read().keys().copied().collect();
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
            let dropped = {
                let loaded = &mut *self.library.loaded.write();
                let is_used = |id| loaded.get(&id).is_some_and(|it| Arc::strong_count(it) > 1);
                let dropped = watch.follow(&view, &own, is_used);
                loaded.retain(|id, _| !dropped.contains(id));
                dropped
            };
            self.taken.retain(|id, _| !dropped.contains(id));
            if let Some(parts) = self.library.parts.clone().filter(|_| !dropped.is_empty()) {
                let _ = spawn_blocking(move || dropped.iter().for_each(|id| parts.drop_parts(*id)))
                    .await;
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
