//! A packed shard as it travels and as it is cached: a tag, a checksum, and the device's bytes.
//!
//! The checksum also covers the model, the numerics class and the shard's id, so bytes that are
//! whole but belong elsewhere fail it too.
//! An adapter's part of a shard travels alike: the words in its first half, and then both halves.

use std::sync::Arc;

use anyhow::{Context, Result};
use trackyard_experts::{Parts, Shards};
use trackyard_kernels::{Device, LowRank};
use trackyard_model::{Adapter, MlpSpec, ModelSpec};
use trackyard_placement::{Need, ShardId};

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

    pub fn most_bytes(&self, (id, adapter): Need) -> usize {
        let part_bytes = |_| self.spec_of(id).map_or(0, Adapter::most_bytes);
        HEADER_BYTES + adapter.map_or(self.shard_bytes(id) as usize, part_bytes)
    }

    fn header(&self, (id, adapter): Need, packed: &[u8]) -> Vec<u8> {
        let adapter = adapter.map_or(String::new(), |adapter| format!(" {adapter}"));
        let name = format!("{} {} {} {}{adapter}\n", self.kind, id.track, id.layer, id.expert);
        let checksum = blake3::Hasher::new().update(name.as_bytes()).update(packed).finalize();
        [&TAG[..], checksum.as_bytes()].concat()
    }

    pub fn pack(&self, need @ (id, adapter): Need) -> Result<Vec<u8>> {
        let (mut parcel, (layer, expert)) =
            (Vec::with_capacity(self.most_bytes(need)), place_of(id));
        parcel.resize(HEADER_BYTES, 0);
        if let Some(adapter) = adapter {
            let [first, second] = self.shards.export_part(adapter, (layer, expert))?;
            let words = [&[first.words().len() as u32], first.words(), second.words()];
            parcel.extend(words.into_iter().flatten().flat_map(|word| word.to_le_bytes()));
        } else {
            self.shards.export(layer, expert, &mut parcel)?;
        }
        let header = self.header(need, &parcel[HEADER_BYTES..]);
        parcel[..HEADER_BYTES].copy_from_slice(&header);
        Ok(parcel)
    }

    /// Loads the shard or its part, unless the parcel is [`Damaged`].
    pub fn unpack(&self, need @ (id, adapter): Need, parcel: &[u8]) -> Result<()> {
        let parts = parcel.split_at_checked(HEADER_BYTES);
        let (_, packed) =
            parts.filter(|(header, packed)| *header == self.header(need, packed)).ok_or(Damaged)?;
        let (shape, (layer, expert)) =
            (self.spec_of(id).context("no such shard")?.shape(), place_of(id));
        let Some(adapter) = adapter else {
            return Ok(self.shards.import(layer, expert, shape, packed)?);
        };
        let mut words = packed.as_chunks().0.iter().copied().map(u32::from_le_bytes);
        let count = words.next().ok_or(Damaged)? as usize;
        let first = LowRank::from_words(words.by_ref().take(count).collect())?;
        let part = [first, LowRank::from_words(words.collect())?];
        Ok(self.shards.set_part(adapter, (layer, expert), part)?)
    }
}
