//! A packed shard as it travels and as it is cached: a tag, a checksum, and the device's bytes.
//!
//! The checksum also covers the model, the numerics class and the shard's id, so bytes that are
//! whole but belong elsewhere fail it too.
//!
//! An adapter's part of a shard travels alike. Its payload is the number of words in its first
//! half, and then both halves.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Context, Result};
use trackyard_cluster::ModelRecord;
use trackyard_experts::{LoraParts, ShardSource, Shards};
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_kernels::{Device, LoraUpdate, LowRank};
use trackyard_metrics::Metrics;
use trackyard_model::{Adapter, Digest, MlpSpec, Model, ModelSpec};
use trackyard_placement::{ShardId, WeightsId};

use crate::ids::layer_and_expert;

/// The format's version. A change to how any device packs its weights needs a new one.
pub(crate) const TAG: &[u8; 8] = b"TYSHARD1";
const HEADER_BYTES: usize = TAG.len() + blake3::OUT_LEN;

#[derive(Debug, thiserror::Error)]
#[error("its checksum does not match")]
pub(crate) struct ChecksumMismatch;

/// A shard on the device, which no call can use until it has been checked and inserted.
pub(crate) struct UnverifiedShard<D: Device> {
    pub mlp: D::Mlp,
    /// The packed shard's checksum, which is the same for every good copy in one numerics class.
    pub checksum: [u8; 32],
    /// The digest of the checkpoint's bytes, if it was read from them.
    pub digest: Option<Digest>,
}

/// Converts between the shards on the device and their packed form.
pub(crate) struct ShardCodec<D: Device> {
    model: Arc<str>,
    pub numerics: Arc<str>,
    /// The class in the checksums of what is unpacked.
    read_numerics: Arc<str>,
    pub spec: Arc<ModelSpec>,
    pub shards: Arc<Shards<D>>,
}

impl<D: Device> Clone for ShardCodec<D> {
    fn clone(&self) -> Self {
        self.reading(None)
    }
}

pub(crate) fn append_part([first, second]: &LoraUpdate, packed: &mut Vec<u8>) {
    let words = [&[first.words().len() as u32], first.words(), second.words()];
    packed.extend(words.into_iter().flatten().flat_map(|word| word.to_le_bytes()));
}

impl ShardCodec<Cpu> {
    /// Returns a codec that packs as a CPU does, for a node that holds no shards of its own.
    pub fn on_host(record: &ModelRecord, spec: ModelSpec) -> Result<Self> {
        let device = Cpu::new(Isa::fastest(), NonZeroUsize::MIN)?;
        Self::new(record, spec.into(), device, &Metrics::unregistered())
    }
}

impl<D: Device> ShardCodec<D> {
    pub fn new(
        record: &ModelRecord,
        spec: Arc<ModelSpec>,
        device: D,
        metrics: &Metrics,
    ) -> Result<Self> {
        let encoding = spec.experts.values().next().map(|layer| layer.encoding).unwrap_or_default();
        let numerics: Arc<str> = device.expert_numerics(encoding).into();
        let shards = Shards::new(Arc::new(device), &spec, metrics)?;
        Ok(Self {
            model: record.identity().into(),
            read_numerics: numerics.clone(),
            numerics,
            spec,
            shards,
        })
    }

    /// Returns a codec that unpacks what a seed of that class has packed. All devices read the same
    /// panels, so only the checksums differ.
    pub fn reading(&self, numerics: Option<&str>) -> Self {
        Self {
            model: self.model.clone(),
            numerics: self.numerics.clone(),
            read_numerics: numerics.map_or_else(|| self.numerics.clone(), Arc::from),
            spec: self.spec.clone(),
            shards: self.shards.clone(),
        }
    }

    /// Returns a string that is equal for nodes that can use each other's packed shards.
    pub fn kind(&self) -> String {
        format!("{} {}", self.model, self.numerics)
    }

    pub fn spec_of(&self, id: ShardId) -> Option<&MlpSpec> {
        let (layer, expert) = layer_and_expert(id);
        self.spec.shard(layer, expert)
    }

    /// Returns the memory that a loaded shard takes, or zero if the model has no such shard.
    pub fn shard_bytes(&self, id: ShardId) -> u64 {
        self.spec_of(id).map_or(0, MlpSpec::bytes)
    }

    /// Returns an upper bound on the size of the packed weights, with their header.
    pub fn most_bytes(&self, weights: WeightsId) -> usize {
        let WeightsId { shard: id, adapter } = weights;
        let part_bytes = |_| self.spec_of(id).map_or(0, Adapter::most_bytes);
        HEADER_BYTES + adapter.map_or(self.shard_bytes(id) as usize, part_bytes)
    }

    fn checksum(&self, numerics: &str, weights: WeightsId, payload: &[u8]) -> [u8; 32] {
        let WeightsId { shard: id, adapter } = weights;
        let adapter = adapter.map_or(String::new(), |adapter| format!(" {adapter}"));
        let name =
            format!("{} {numerics} {} {} {}{adapter}\n", self.model, id.track, id.layer, id.expert);
        blake3::Hasher::new().update(name.as_bytes()).update(payload).finalize().into()
    }

    pub fn pack(&self, weights: WeightsId) -> Result<Vec<u8>> {
        let (layer, expert) = layer_and_expert(weights.shard);
        self.pack_with(weights, |packed| match weights.adapter {
            Some(adapter) => {
                append_part(&self.shards.export_part(adapter, layer, expert)?, packed);
                Ok(())
            }
            None => Ok(self.shards.export(layer, expert, packed)?),
        })
    }

    /// Packs the payload that `append` adds to a buffer.
    pub fn pack_with(
        &self,
        weights: WeightsId,
        append: impl FnOnce(&mut Vec<u8>) -> Result<()>,
    ) -> Result<Vec<u8>> {
        let mut packed = Vec::with_capacity(self.most_bytes(weights));
        packed.resize(HEADER_BYTES, 0);
        append(&mut packed)?;
        let header =
            [&TAG[..], &self.checksum(&self.numerics, weights, &packed[HEADER_BYTES..])].concat();
        packed[..HEADER_BYTES].copy_from_slice(&header);
        Ok(packed)
    }

    /// Verifies a packed shard, and returns its checksum and its payload.
    pub fn open<'a>(
        &self,
        weights: WeightsId,
        packed: &'a [u8],
    ) -> Result<(&'a [u8; 32], &'a [u8]), ChecksumMismatch> {
        let parts = packed.strip_prefix(TAG).and_then(<[u8]>::split_first_chunk);
        parts
            .filter(|(checksum, payload)| {
                **checksum == self.checksum(&self.read_numerics, weights, payload)
            })
            .ok_or(ChecksumMismatch)
    }

    fn import(&self, id: ShardId, payload: &[u8]) -> Result<D::Mlp> {
        Ok(self.shards.import(self.spec_of(id).context("no such shard")?.shape(), payload)?)
    }

    /// Packs a shard from the checkpoint, which takes a while.
    pub fn read(&self, model: &Model, id: ShardId) -> Result<UnverifiedShard<D>> {
        let (layer, expert) = layer_and_expert(id);
        let mut payload = Vec::new();
        let digest = Some(self.shards.read(model, layer, expert, &mut payload)?);
        let checksum = self.checksum(&self.numerics, id.into(), &payload);
        Ok(UnverifiedShard { mlp: self.import(id, &payload)?, checksum, digest })
    }

    /// Puts a packed shard on the device. The error may be [`ChecksumMismatch`].
    pub fn unpack(&self, id: ShardId, packed: &[u8]) -> Result<UnverifiedShard<D>> {
        let (&given, payload) = self.open(id.into(), packed)?;
        let is_own = self.read_numerics == self.numerics;
        let checksum =
            if is_own { given } else { self.checksum(&self.numerics, id.into(), payload) };
        Ok(UnverifiedShard { mlp: self.import(id, payload)?, checksum, digest: None })
    }

    /// Loads an adapter's part of a shard, or fails with [`ChecksumMismatch`].
    pub fn unpack_part(&self, weights: WeightsId, packed: &[u8]) -> Result<()> {
        let (_, payload) = self.open(weights, packed)?;
        let adapter = weights.adapter.context("no adapter is named")?;
        let (layer, expert) = layer_and_expert(weights.shard);
        let mut words = payload.as_chunks().0.iter().copied().map(u32::from_le_bytes);
        let count = words.next().ok_or(ChecksumMismatch)? as usize;
        let first = LowRank::from_words(words.by_ref().take(count).collect())?;
        let part = [first, LowRank::from_words(words.collect())?];
        Ok(self.shards.set_part(adapter, layer, expert, part)?)
    }
}
