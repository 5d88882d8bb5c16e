//! The LoRA weights of the shards that a node holds.
//!
//! An adapter's weights for one shard are called a part.

use std::collections::btree_map::Entry;

use trackyard_kernels::{Device, LoraUpdate};
use trackyard_model::{Adapter, LayerId, ModelSpec};

use crate::error::Error;
use crate::shards::{LayerLora, Shards};

/// Loads and drops adapters' parts on any device. A change waits for the call that is running its
/// layer.
pub trait LoraParts: Send + Sync {
    /// Returns the shards that are held without this adapter's part.
    fn missing_parts(&self, adapter: u32) -> Vec<(LayerId, Vec<usize>)>;
    /// Loads one part. It does nothing if the shard has been unloaded meanwhile.
    fn set_part(
        &self,
        adapter: u32,
        layer: LayerId,
        expert: usize,
        part: LoraUpdate,
    ) -> Result<(), Error>;
    fn export_part(&self, adapter: u32, layer: LayerId, expert: usize)
    -> Result<LoraUpdate, Error>;
    fn drop_parts(&self, adapter: u32);

    /// Reads the parts for `experts` from the adapter's files, and loads them.
    fn read_parts(
        &self,
        id: u32,
        adapter: &Adapter,
        spec: &ModelSpec,
        layer: LayerId,
        experts: &[usize],
    ) -> Result<(), Error> {
        let mut parts = experts.iter().zip(adapter.parts(spec, layer, experts)?);
        parts.try_for_each(|(&expert, part)| self.set_part(id, layer, expert, part))
    }
}

impl<D: Device> LoraParts for Shards<D> {
    fn missing_parts(&self, adapter: u32) -> Vec<(LayerId, Vec<usize>)> {
        let layers = self.layers.iter().map(|(&id, layer)| {
            let layer = layer.read_recursive();
            let is_set =
                |expert: usize| layer.loras.get(&adapter).is_some_and(|it| it.is_set[expert]);
            let experts = (0..layer.held.len()).filter(|&it| layer.held[it] && !is_set(it));
            (id, experts.collect::<Vec<_>>())
        });
        layers.filter(|(_, experts)| !experts.is_empty()).collect()
    }

    fn set_part(
        &self,
        adapter: u32,
        layer: LayerId,
        expert: usize,
        part: LoraUpdate,
    ) -> Result<(), Error> {
        let layer = &mut *self.layers.get(&layer).ok_or(Error::NoPart(layer))?.write();
        if layer.held.get(expert) != Some(&true) {
            return Ok(());
        }
        let count = layer.held.len();
        let lora = match layer.loras.entry(adapter) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(LayerLora {
                weights: self.device.new_lora(count)?,
                is_set: vec![false; count],
            }),
        };
        self.device.set_lora(&mut lora.weights, expert, part)?;
        lora.is_set[expert] = true;
        Ok(())
    }

    fn export_part(&self, adapter: u32, id: LayerId, expert: usize) -> Result<LoraUpdate, Error> {
        let layer = self.layers.get(&id).ok_or(Error::NoPart(id))?.read();
        let part = layer.loras.get(&adapter).filter(|lora| lora.is_set.get(expert) == Some(&true));
        Ok(self.device.export_lora(&part.ok_or(Error::NoPart(id))?.weights, expert)?)
    }

    fn drop_parts(&self, adapter: u32) {
        for layer in self.layers.values() {
            // Binding the weights makes them drop after the lock is released.
            let _parts = layer.write().loras.remove(&adapter);
        }
    }
}
