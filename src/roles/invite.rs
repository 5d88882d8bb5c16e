//! What `--invite` changes in `serve`: the coordinator, the nodes' addresses, and the memory.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use trackyard_cluster::{Coordinator, Invitation};
use trackyard_engine::{CacheSizes, DraftMemory, GRAMMAR_BYTES};
use trackyard_expert_node::{Options, part_bytes};
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_model::{Checkpoint, Fetch, ModelSpec};
use trackyard_track_node::DraftOptions;

use super::process::any_address;
use crate::devices::Machine;
use crate::flags::{Compute, Invite, Serve, TRANSFER_RATE};
use crate::memory::AdapterSizes;

pub(super) const COORDINATOR_PORT: u16 = 7700;
/// Beside a `--kv-cache`, grammars get at most this part of what the track's weights leave.
const GRAMMAR_PART: u64 = 16;

impl Serve {
    /// Refuses the flags that do not go with `--invite`.
    pub(super) fn check_invite(&self) -> Result<()> {
        for (is_given, flag) in [
            (self.attestation.mode.private, "--private"),
            (self.api.tracks > 1, "--tracks"),
            (self.expert_nodes > 0, "--expert-nodes"),
        ] {
            ensure!(
                !is_given || self.invite.invite.is_none(),
                "--invite takes no {flag}; for that, run a router, tracks and expert nodes on etcd"
            );
        }
        Ok(())
    }
}

impl Invite {
    fn listen(&self) -> SocketAddr {
        self.listen.unwrap_or_else(|| (any_address(), COORDINATOR_PORT).into())
    }

    pub(super) async fn open(&self) -> Result<Option<Arc<Coordinator>>> {
        let Some(file) = &self.invite else { return Ok(None) };
        let invitation = Invitation {
            folder: self.state.folder()?,
            token_file: (file.as_os_str() != "-").then(|| file.clone()),
            listen: self.listen(),
            advertise: self.advertise.clone(),
        };
        Coordinator::open(invitation).await.map(Some)
    }

    /// Returns the first address that a node of this process tries, and the host in its record.
    pub(super) fn node_address(&self) -> (SocketAddr, Option<String>) {
        if self.invite.is_none() {
            return ((Ipv4Addr::LOCALHOST, 0).into(), None);
        }
        let mut address = self.listen();
        address.set_port(if address.port() == 0 { 0 } else { address.port().saturating_add(1) });
        // Each joined machine reads the loopback address as the one at which it reaches this one.
        (address, address.ip().is_unspecified().then(|| Ipv4Addr::LOCALHOST.to_string()))
    }
}

/// Returns the memory of the model that the operator has asked to draft for this checkpoint.
pub(super) async fn draft_bytes(
    checkpoint: &Checkpoint,
    draft: &DraftOptions,
    track: &trackyard_engine::Options,
) -> Result<u64> {
    let spec = match &draft.model {
        Some(model) => Some(model.spec.clone()),
        None if draft.requires_layer => {
            checkpoint.weights(Fetch::Ranges).await?.prediction_layer()?.map(|layer| layer.spec)
        }
        None => None,
    };
    let Some(spec) = spec else { return Ok(0) };
    Ok(DraftMemory::new(&Cpu::new(Isa::fastest(), NonZeroUsize::MIN)?, &spec, track)?.bytes)
}

impl Machine {
    /// Gives the track what it needs, and returns the options of an expert node in the memory that is
    /// left, if that holds a shard. `track` comes in with all of its device's memory.
    pub(super) fn divide_for_invite(
        &self,
        spec: &ModelSpec,
        adapters: &AdapterSizes,
        draft_bytes: u64,
        context_tokens: usize,
        compute: &Compute,
        track: &mut trackyard_engine::Options,
    ) -> Result<Option<Options>> {
        let tracks = 0..spec.tracks();
        let largest_shard = spec.shards().map(|(.., mlp)| mlp.bytes()).max();
        ensure!(
            largest_shard.is_some(),
            "--invite shares a model's experts, and this one has none"
        );
        let (weights, shard_bytes) =
            (spec.track_bytes(tracks.clone()), spec.expert_bytes(tracks.clone()));
        ensure!(
            weights < self.memory_bytes,
            "too little memory: the weights that stay on this machine take {}, but it may use {}",
            ByteSize(weights),
            ByteSize(self.memory_bytes)
        );
        track.shares.known_adapter_bytes = adapters.track_bytes;
        let spare = self.memory_bytes - weights;
        let left = match &self.experts {
            Some(device) => device.memory_bytes(None)?,
            None => {
                let device = Cpu::new(Isa::fastest(), NonZeroUsize::MIN)?;
                let sizes = CacheSizes::new(
                    &device,
                    spec,
                    tracks,
                    track.chunk_tokens(spec),
                    track.kv_format,
                )?;
                let grammars = track.shares.grammar_bytes;
                let caches = match track.kv_cache_bytes {
                    Some(cache) => cache.saturating_add(
                        grammars.unwrap_or(GRAMMAR_BYTES.min(spare / GRAMMAR_PART)),
                    ),
                    // The track gives a quarter of this to grammars and adapters.
                    None => (sizes.cache_bytes(1, context_tokens).div_ceil(3) * 4)
                        .min(spare / 2)
                        .saturating_add(grammars.unwrap_or(0)),
                };
                let asked = [caches, adapters.track_bytes, track.shares.adapter_bytes.unwrap_or(0)];
                asked.into_iter().fold(spare, u64::saturating_sub).saturating_sub(draft_bytes)
            }
        };
        let adapter_bytes = compute.expert_adapter_bytes(left.min(shard_bytes));
        let usable =
            shard_bytes + part_bytes(&adapters.parts, shard_bytes).saturating_add(adapter_bytes);
        let memory_bytes = left.min(usable);
        if Some(memory_bytes.saturating_sub(adapter_bytes)) < largest_shard {
            return Ok(None);
        }
        track.memory_bytes -= if self.experts.is_none() { memory_bytes } else { 0 };
        let transfer_bytes_per_second = TRANSFER_RATE.0;
        Ok(Some(Options {
            adapter_bytes,
            transfer_bytes_per_second,
            ..Options::uncached(memory_bytes)
        }))
    }
}
