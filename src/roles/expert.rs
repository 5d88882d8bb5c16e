//! `trackyard expert`: runs an expert node.

use anyhow::{Result, ensure};
use trackyard_cluster::{Node, Role};
use trackyard_expert_node::Options;
use trackyard_privacy::Privacy;

use crate::devices::{AnyDevice, on_device};
use crate::flags::{self, Compute, ShardCache, TRANSFER_RATE};

pub(super) async fn run_node(node: Node, device: AnyDevice, options: Options) -> Result<()> {
    on_device!(device, |device| trackyard_expert_node::run(node, device, options).await)
}

impl ShardCache {
    /// Returns the options of an expert node that may use so many bytes.
    pub(super) fn options(
        self,
        compute: &Compute,
        memory_bytes: u64,
        privacy: Privacy,
    ) -> Result<Options> {
        let is_cache_allowed = privacy.trusts_unverified_sources();
        ensure!(
            is_cache_allowed || self.cache_dir.is_none(),
            "nothing vouches for cached shards, so --private takes no --cache-dir"
        );
        let adapter_bytes = compute.expert_adapter_bytes(memory_bytes);
        ensure!(
            adapter_bytes <= memory_bytes,
            "too little memory: --adapter-memory is over --memory"
        );
        let default_cache_dir = dirs::cache_dir().filter(|_| is_cache_allowed);
        Ok(Options {
            adapter_bytes,
            cache_dir: self.cache_dir,
            cache_bytes: self.cache_size.map(|size| size.0),
            default_cache_dir: default_cache_dir.map(|folder| folder.join("trackyard/shards")),
            transfer_bytes_per_second: self.transfer_rate.unwrap_or(TRANSFER_RATE).0,
            ..Options::uncached(memory_bytes)
        })
    }
}

pub async fn expert(flags: flags::Expert) -> Result<()> {
    let flags::Expert { mut membership, addresses, compute, shards, attestation } = flags;
    let privacy = attestation.mode.privacy();
    membership.limit_drain_to_key_age(attestation.mode.key_seconds()?);
    let attested = attestation.enter(None, membership.key_seconds(Role::Expert))?;
    let (device, memory_bytes) = compute.open()?;
    let options = shards.options(&compute, memory_bytes, privacy)?;
    let (node, _) =
        membership.join(Role::Expert, addresses, &compute, privacy, attested.as_ref()).await?;
    run_node(node, device, Options { manifest: attested.map(|it| it.manifest), ..options }).await
}
