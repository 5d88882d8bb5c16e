//! The adapters that a track holds. They load beside the engine, which only looks them up.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::RwLock;
use tokio::task::spawn_blocking;
use trackyard_cluster::{AdapterRecord, AdapterWatch, Node};
use trackyard_experts::Parts;
use trackyard_kernels::{Device, LowRank};
use trackyard_model::{Adapter, Manifest, ModelSpec, Target};
use trackyard_wire::generation::Failure;

use crate::forward::Forward;

/// How often a removed adapter's last requests, or a source that failed, are looked for.
const PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Loaded<D: Device> {
    /// For each target.
    pub updates: Vec<Option<D::Updates>>,
    pub has_experts: bool,
}

/// A request holds this, and its adapter stays for as long.
pub(crate) type Hold = Arc<dyn Send + Sync>;

pub(crate) struct Library<D: Device> {
    pub device: Arc<D>,
    pub targets: Vec<Target>,
    /// Where the experts are in this process.
    pub parts: Option<Arc<dyn Parts>>,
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
            let mut updates = self.device.new_updates(all.len())?;
            for (index, update) in all.into_iter().enumerate() {
                self.device.set_update(&mut updates, index, update)?;
            }
            Ok(Some(updates))
        };
        let updates = self.targets.iter().map(load).collect::<Result<_>>()?;
        let has_experts = adapter.has_experts();
        if let Some(parts) = self.parts.as_ref().filter(|_| has_experts) {
            for (layer, experts) in parts.lacking(id) {
                parts.read_parts((id, adapter), spec, (layer, &experts))?;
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
}

impl<D: Device> Keeper<D> {
    pub fn new(node: &Node, forward: &Forward<D>, manifest: Option<Arc<Manifest>>) -> Self {
        let (spec, library) = (Arc::new(forward.spec().clone()), forward.adapters.clone());
        Self { node: node.clone(), spec, library, manifest }
    }

    async fn load(&self, record: &AdapterRecord) -> Result<()> {
        let (id, library, spec) = (record.id(), self.library.clone(), self.spec.clone());
        let adapter =
            Adapter::pinned((&record.source, &record.pin), self.manifest.as_deref(), spec.clone())
                .await?;
        spawn_blocking(move || library.load(id, &adapter, &spec)).await?
    }

    fn publish(&self, watch: &AdapterWatch) -> BTreeSet<u32> {
        let held: BTreeSet<_> = self.library.loaded.read().keys().copied().collect();
        self.node.member.send_if_modified(|member| {
            let before = member.clone();
            watch.describe(held.clone(), member);
            *member != before
        });
        held
    }

    pub async fn run(self) -> Infallible {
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
