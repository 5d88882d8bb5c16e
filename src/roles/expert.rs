//! `trackyard expert`: runs an expert node.

use anyhow::{Result, ensure};
use trackyard_cluster::{Node, Role};
use trackyard_expert_node::Options;

use crate::devices::{AnyDevice, on_device};
use crate::flags;
use crate::memory::ADAPTER_MEMORY_DIVISOR;

pub(super) async fn run_node(node: Node, device: AnyDevice, options: Options) -> Result<()> {
    on_device!(device, |device| trackyard_expert_node::run(node, device, options).await)
}

pub async fn expert(flags: flags::Expert) -> Result<()> {
    let flags::Expert { mut membership, addresses, compute, attestation, .. } = flags;
    let privacy = attestation.mode.privacy();
    membership.limit_drain_to_key_age(attestation.mode.key_seconds()?);
    let attested = attestation.enter(None, membership.key_seconds(Role::Expert))?;
    let is_cache_allowed = privacy.trusts_unverified_sources();
    ensure!(
        is_cache_allowed || flags.cache_dir.is_none(),
        "nothing vouches for cached shards, so --private takes no --cache-dir"
    );
    let (device, memory_bytes) = compute.open()?;
    // An operator who gives --memory may have sized it to the shards, which must then still fit.
    let default_bytes =
        if compute.memory.is_some() { 0 } else { memory_bytes / ADAPTER_MEMORY_DIVISOR };
    let adapter_bytes = compute.adapter_memory.map_or(default_bytes, |size| size.0);
    ensure!(adapter_bytes <= memory_bytes, "too little memory: --adapter-memory is over --memory");
    let (node, _) =
        membership.join(Role::Expert, addresses, &compute, privacy, attested.as_ref()).await?;
    let default_cache_dir = dirs::cache_dir().filter(|_| is_cache_allowed);
    let options = Options {
        adapter_bytes,
        manifest: attested.map(|attested| attested.manifest),
        cache_dir: flags.cache_dir,
        cache_bytes: flags.cache_size.map(|size| size.0),
        default_cache_dir: default_cache_dir.map(|folder| folder.join("trackyard/shards")),
        transfer_bytes_per_second: flags.transfer_rate.0,
        ..Options::uncached(memory_bytes)
    };
    run_node(node, device, options).await
}
