//! `trackyard track`: runs a track node.

use anyhow::{Result, ensure};
use trackyard_cluster::{Node, Role};
use trackyard_engine::ExpertsAt;
use trackyard_track_node::{Options, Surplus};

use super::process::start_again;
use crate::devices::{AnyDevice, on_device};
use crate::flags::{self, SyncKind, TRANSFER_RATE};

pub(super) async fn run_node(
    node: Node,
    device: AnyDevice,
    experts: ExpertsAt,
    options: Options,
) -> Result<()> {
    let (seeding, has_expert_nodes) = (node.clone(), matches!(experts, ExpertsAt::Nodes));
    let shard_source = has_expert_nodes.then(|| trackyard_expert_node::shard_source(&node));
    let options = Options { shard_source, ..options };
    let track = async {
        on_device!(device, |device| trackyard_track_node::run(node, device, experts, options).await)
    };
    tokio::select! {
        result = track => result,
        never = trackyard_expert_node::seed(&seeding, TRANSFER_RATE.0), if has_expert_nodes => {
            match never {}
        }
    }
}

pub async fn track(flags: flags::Track) -> Result<()> {
    let flags::Track { sync, membership, addresses, compute, scheduling, drafting, attestation } =
        flags;
    let privacy = attestation.mode.privacy();
    let attested = attestation.enter(Some(&scheduling), membership.key_seconds(Role::Track))?;
    let nccl = sync == SyncKind::Nccl;
    ensure!(
        !nccl || privacy.trusts_unverified_sources(),
        "NCCL is not encrypted, so --private takes no --sync nccl"
    );
    let (device, memory_bytes) = compute.open()?;
    if nccl {
        device.check_collective()?;
    }
    let options = scheduling.track_options(&compute, memory_bytes, privacy);
    let draft = drafting.options(&options.engine).await?;
    let (node, private) =
        membership.join(Role::Track, addresses, &compute, privacy, attested.as_ref()).await?;
    match run_node(node, device, ExpertsAt::Nodes, Options { nccl, private, draft, ..options })
        .await
    {
        Err(error) if error.is::<Surplus>() => {
            tracing::info!("starting again: {error}");
            Err(start_again(std::env::args_os().skip(1), &[]))
        }
        result => result,
    }
}
