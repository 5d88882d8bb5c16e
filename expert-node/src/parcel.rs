//! A packed shard as it travels and as it is cached: a tag, a checksum, and the device's bytes.
//!
//! The checksum also covers the model, the numerics class and the shard's id, so bytes that are
//! whole but belong elsewhere fail it too.

use std::sync::Arc;

use anyhow::{Context, Result};
use trackyard_experts::Shards;
use trackyard_kernels::Device;
use trackyard_model::{MlpSpec, ModelSpec};
use trackyard_placement::ShardId;

use crate::place_of;

/// The format's version. A change to how any device packs its weights needs a new one.
const TAG: &[u8; 8] = b"TYSHARD1";
const HEADER_BYTES: usize = TAG.len() + blake3::OUT_LEN;

#[derive(Debug, thiserror::Error)]
#[error("its checksum does not match")]
pub(crate) struct Damaged;

pub(crate) struct Parcels<D: Device> {
    /// Equal for nodes that can use each other's parcels.
    pub kind: Arc<str>,
    pub spec: Arc<ModelSpec>,
    pub shards: Arc<Shards<D>>,
}

impl<D: Device> Clone for Parcels<D> {
    fn clone(&self) -> Self {
        Self { kind: self.kind.clone(), spec: self.spec.clone(), shards: self.shards.clone() }
    }
}

impl<D: Device> Parcels<D> {
    pub fn spec_of(&self, id: ShardId) -> Option<&MlpSpec> {
        let (layer, expert) = place_of(id);
        self.spec.shard(layer, expert)
    }

    /// Of a loaded shard. Zero for one that the model does not have.
    pub fn shard_bytes(&self, id: ShardId) -> u64 {
        self.spec_of(id).map_or(0, MlpSpec::bytes)
    }

    pub fn most_bytes(&self, id: ShardId) -> usize {
        HEADER_BYTES + self.shard_bytes(id) as usize
    }

    fn header(&self, id: ShardId, packed: &[u8]) -> Vec<u8> {
        let name = format!("{} {} {} {}\n", self.kind, id.track, id.layer, id.expert);
        let checksum = blake3::Hasher::new().update(name.as_bytes()).update(packed).finalize();
        [&TAG[..], checksum.as_bytes()].concat()
    }

    pub fn pack(&self, id: ShardId) -> Result<Vec<u8>> {
        let (mut parcel, (layer, expert)) = (Vec::with_capacity(self.most_bytes(id)), place_of(id));
        parcel.resize(HEADER_BYTES, 0);
        self.shards.export(layer, expert, &mut parcel)?;
        let header = self.header(id, &parcel[HEADER_BYTES..]);
        parcel[..HEADER_BYTES].copy_from_slice(&header);
        Ok(parcel)
    }

    /// Loads the shard, unless the parcel is [`Damaged`].
    pub fn unpack(&self, id: ShardId, parcel: &[u8]) -> Result<()> {
        let parts = parcel.split_at_checked(HEADER_BYTES);
        let (_, packed) =
            parts.filter(|(header, packed)| *header == self.header(id, packed)).ok_or(Damaged)?;
        let (shape, (layer, expert)) =
            (self.spec_of(id).context("no such shard")?.shape(), place_of(id));
        Ok(self.shards.import(layer, expert, shape, packed)?)
    }
}
