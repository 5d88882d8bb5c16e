//! Adapters' parts of the shards that a node holds.

use std::collections::btree_map::Entry;

use trackyard_kernels::{Device, LoraUpdate};
use trackyard_model::{Adapter, LayerId, ModelSpec};

use crate::{Error, Shards};

/// Of any device. These wait for the call that is running a layer.
pub trait LoraParts: Send + Sync {
    /// The shards that are held without this adapter's part.
    fn lacking(&self, adapter: u32) -> Vec<(LayerId, Vec<usize>)>;
    /// A shard that has gone meanwhile is passed over.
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
    fn lacking(&self, adapter: u32) -> Vec<(LayerId, Vec<usize>)> {
        let layers = self.layers.iter().map(|(&id, layer)| {
            let layer = layer.read_recursive();
            let is_set = |expert: usize| layer.parts.get(&adapter).is_some_and(|it| it.1[expert]);
            (
                id,
                (0..layer.held.len())
                    .filter(|&it| layer.held[it] && !is_set(it))
                    .collect::<Vec<_>>(),
            )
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
        let (updates, is_set) = match layer.parts.entry(adapter) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert((self.device.new_lora(count)?, vec![false; count])),
        };
        self.device.set_lora(updates, expert, part)?;
        is_set[expert] = true;
        Ok(())
    }

    fn export_part(&self, adapter: u32, id: LayerId, expert: usize) -> Result<LoraUpdate, Error> {
        let layer = self.layers.get(&id).ok_or(Error::NoPart(id))?.read();
        let part =
            layer.parts.get(&adapter).filter(|(_, is_set)| is_set.get(expert) == Some(&true));
        Ok(self.device.export_lora(&part.ok_or(Error::NoPart(id))?.0, expert)?)
    }

    fn drop_parts(&self, adapter: u32) {
        for layer in self.layers.values() {
            // Freed outside the lock.
            let _parts = layer.write().parts.remove(&adapter);
        }
    }
}
