//! The LoRA adapters that a track holds. Another thread loads them, and steps only look them up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use parking_lot::RwLock;
use trackyard_experts::LoraParts;
use trackyard_generation::Failure;
use trackyard_kernels::{Device, LowRank};
use trackyard_model::{Adapter, LoraTarget, ModelSpec};

pub(crate) struct LoadedAdapter<D: Device> {
    /// The LoRA weights for each of the store's targets that the adapter changes.
    pub weights: Vec<Option<D::LoraWeights>>,
    pub changes_experts: bool,
}

pub struct LoraStore<D: Device> {
    device: Arc<D>,
    /// The track's weights that an adapter may change.
    targets: Vec<LoraTarget>,
    /// The experts in this process take their parts of an adapter from here too.
    local_experts: Vec<Arc<dyn LoraParts>>,
    loaded: RwLock<BTreeMap<u32, Arc<LoadedAdapter<D>>>>,
}

/// The failure that has the router find a group with the adapter, or tell the client why none has.
pub fn missing_adapter() -> Failure {
    Failure::Interrupted("a node lacks a request's adapter".into())
}

impl<D: Device> LoraStore<D> {
    pub(crate) fn new(
        device: Arc<D>,
        targets: Vec<LoraTarget>,
        local_experts: Vec<Arc<dyn LoraParts>>,
    ) -> Self {
        Self { device, targets, local_experts, loaded: RwLock::default() }
    }

    pub(crate) fn get(&self, id: u32) -> Result<Arc<LoadedAdapter<D>>, Failure> {
        self.loaded.read().get(&id).cloned().ok_or_else(missing_adapter)
    }

    /// Returns a guard that keeps the adapter in use.
    pub fn hold(&self, id: u32) -> Result<Box<dyn Send>, Failure> {
        Ok(Box::new(self.get(id)?))
    }

    pub fn ids(&self) -> BTreeSet<u32> {
        self.loaded.read().keys().copied().collect()
    }

    pub fn has_local_experts(&self) -> bool {
        !self.local_experts.is_empty()
    }

    /// Reads an adapter's weights onto the devices, which takes a while.
    pub fn load(&self, id: u32, adapter: &Adapter, spec: &ModelSpec) -> Result<()> {
        let load = |target| {
            let all = adapter.lora_weights(target)?;
            if all.iter().flatten().all(LowRank::is_empty) {
                return Ok(None);
            }
            let mut weights = self.device.new_lora(all.len())?;
            for (index, update) in all.into_iter().enumerate() {
                self.device.set_lora(&mut weights, index, update)?;
            }
            Ok(Some(weights))
        };
        let weights = self.targets.iter().map(load).collect::<Result<_>>()?;
        let changes_experts = adapter.has_experts();
        for parts in self.local_experts.iter().filter(|_| changes_experts) {
            for (layer, experts) in parts.missing_parts(id) {
                parts.read_parts(id, adapter, spec, layer, &experts)?;
            }
        }
        self.loaded.write().insert(id, Arc::new(LoadedAdapter { weights, changes_experts }));
        Ok(())
    }

    /// Unloads the adapters that `choose` returns. It gets a test of whether an adapter is in use,
    /// and no request can take one meanwhile.
    pub fn unload(&self, choose: impl FnOnce(&dyn Fn(u32) -> bool) -> Vec<u32>) -> Vec<u32> {
        let loaded = &mut *self.loaded.write();
        let chosen = choose(&|id| loaded.get(&id).is_some_and(|it| Arc::strong_count(it) > 1));
        loaded.retain(|id, _| !chosen.contains(id));
        chosen
    }

    /// Frees the local experts' parts of an unloaded adapter. This waits for a running layer.
    pub fn unload_expert_parts(&self, id: u32) {
        self.local_experts.iter().for_each(|parts| parts.drop_parts(id));
    }
}
