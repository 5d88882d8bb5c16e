//! The memory that adapters take, and how `serve` divides one machine's memory among its nodes.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use tokio::task::spawn_blocking;
use trackyard_cluster::{AdapterRecord, PartSizes};
use trackyard_engine::Shares;
use trackyard_expert_node::part_bytes;
use trackyard_model::{Adapter, ModelSpec, even_share};

use crate::devices::Machine;
use crate::flags::{Compute, split_pairs};

/// By default, expert nodes keep a sixteenth of their memory for adapters. That holds one adapter
/// of rank 16 on every expert of Qwen3-30B-A3B.
const ADAPTER_MEMORY_DIVISOR: u64 = 16;

impl Compute {
    /// Returns what an expert node with so many bytes keeps for adapters.
    pub fn expert_adapter_bytes(&self, memory_bytes: u64) -> u64 {
        // An operator who gives --memory may have sized it to the shards, which must then still fit.
        let default = if self.memory.is_some() { 0 } else { memory_bytes / ADAPTER_MEMORY_DIVISOR };
        self.adapter_memory.map_or(default, |size| size.0)
    }
}

pub async fn adapter_record(adapter: Adapter, spec: Arc<ModelSpec>) -> Result<AdapterRecord> {
    let record = move || {
        let (total_bytes, bytes_per_mib) = adapter.part_sizes(&spec);
        let has_experts = adapter.has_experts();
        let parts = has_experts.then_some(PartSizes { total_bytes, bytes_per_mib });
        AdapterRecord { source: adapter.source, pin: adapter.pin, has_experts, parts }
    };
    Ok(spawn_blocking(record).await?)
}

/// Returns the tracks that each rank of a group of `nodes` runs.
pub fn ranks(spec: &ModelSpec, nodes: usize) -> impl Iterator<Item = Range<usize>> {
    let tracks = spec.tracks();
    (0..nodes).map(move |rank| even_share(tracks, nodes, rank))
}

/// The sizes of the adapters that a command line names.
#[derive(Default)]
pub struct AdapterSizes {
    /// The most bytes that one track node holds, without the experts' parts.
    pub track_bytes: u64,
    /// The most bytes that one track node holds if it also runs the experts.
    with_parts_bytes: u64,
    pub parts: Vec<PartSizes>,
}

impl AdapterSizes {
    /// Reads the adapters' sizes, but not their weights. `model` is the base model's source.
    pub async fn read(
        given: &[(String, String)],
        model: &str,
        spec: &ModelSpec,
        track_nodes: usize,
    ) -> Result<Self> {
        let mut sizes = Self::default();
        for (_, path) in split_pairs(given, ',') {
            let adapter = Adapter::find(&path, model, Arc::new(spec.clone())).await?;
            let (mut most, mut most_with_parts) = (0, 0);
            for tracks in ranks(spec, track_nodes) {
                let own = adapter.track_bytes(spec, tracks.clone());
                let parts: u64 = adapter.part_bytes(spec, tracks).map(|(_, bytes)| bytes).sum();
                (most, most_with_parts) = (most.max(own), most_with_parts.max(own + parts));
            }
            let (total_bytes, bytes_per_mib) = adapter.part_sizes(spec);
            sizes.track_bytes += most;
            sizes.with_parts_bytes += most_with_parts;
            sizes.parts.push(PartSizes { total_bytes, bytes_per_mib });
        }
        Ok(sizes)
    }
}

impl Machine {
    /// Divides the machine's memory among its nodes, and returns each expert node's options.
    ///
    /// `track` comes in with the sizes for the whole machine, and is narrowed to one track node.
    /// The adapters that the command line names get their memory first.
    pub fn divide(
        &self,
        spec: &ModelSpec,
        adapters: &AdapterSizes,
        track_nodes: usize,
        expert_nodes: usize,
        track: &mut trackyard_engine::Options,
    ) -> Result<trackyard_expert_node::Options> {
        let tracks = track_nodes as u64;
        let experts = expert_nodes.max(1) as u64;
        let expert_bytes = spec.expert_bytes(0..spec.tracks());
        let shares_device = self.experts.is_none();
        let weights = |tracks: Range<usize>, has_experts: bool| {
            spec.track_bytes(tracks.clone())
                + if has_experts { spec.expert_bytes(tracks) } else { 0 }
        };
        let mut spare = self.memory_bytes - weights(0..spec.tracks(), shares_device);
        let tracks_run_experts = shares_device && expert_nodes == 0;
        let known_bytes =
            if tracks_run_experts { adapters.with_parts_bytes } else { adapters.track_bytes };

        // With one shard more than an even share, the nodes hold all shards whatever their sizes.
        let largest_shard = spec.shards().map(|(.., mlp)| mlp.bytes()).max().unwrap_or(0);
        let shard_bytes = expert_bytes.min(expert_bytes / experts + largest_shard);
        let known_parts = experts * part_bytes(&adapters.parts, shard_bytes);
        let left_after_parts = |available: u64| {
            let [parts, left] = [known_parts, available].map(ByteSize);
            ensure!(
                known_parts <= available,
                "too little memory: the experts' adapters need {parts}, but only {left} is left \
                 for them"
            );
            Ok(available - known_parts)
        };
        let mut asked_bytes = track.shares.adapter_bytes;
        let parts_bytes = match &self.experts {
            Some(device) => {
                known_parts
                    + left_after_parts(device.memory_bytes(None)?.saturating_sub(expert_bytes))?
            }
            None if tracks_run_experts => 0,
            None => {
                let per_track = track.kv_cache_bytes.unwrap_or(0).saturating_add(known_bytes);
                let left =
                    left_after_parts(spare.saturating_sub(per_track.saturating_mul(tracks)))?;
                let extra =
                    asked_bytes.map_or(left / ADAPTER_MEMORY_DIVISOR, |asked| left.min(asked / 2));
                asked_bytes = asked_bytes.map(|asked| asked - extra);
                spare -= known_parts + extra;
                known_parts + extra
            }
        };

        // A track node learns its rank only later, so each gets memory for the largest share.
        track.memory_bytes =
            weights(even_share(spec.tracks(), track_nodes, 0), tracks_run_experts) + spare / tracks;
        track.prefix_cache_bytes /= tracks;
        track.shares = Shares {
            adapter_bytes: asked_bytes.map(|asked| asked / tracks),
            known_adapter_bytes: known_bytes,
            spare_bytes: Some(spare / tracks),
            expert_device_bytes: parts_bytes / tracks,
            ..track.shares
        };
        let adapter_bytes = parts_bytes / experts;
        let options = trackyard_expert_node::Options::uncached(shard_bytes + adapter_bytes);
        Ok(trackyard_expert_node::Options { adapter_bytes, ..options })
    }
}
