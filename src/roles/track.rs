//! `trackyard track`: runs a track node.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use trackyard_cluster::{Node, Role};
use trackyard_engine::ExpertsAt;
use trackyard_track_node::{Options, Surplus};

use crate::devices::{AnyDevice, on_device};
use crate::flags::{self, SyncKind};

pub(super) async fn run_node(
    node: Node,
    device: AnyDevice,
    experts: ExpertsAt,
    options: Options,
) -> Result<()> {
    on_device!(device, |device| trackyard_track_node::run(node, device, experts, options).await)
}

pub async fn track(flags: flags::Track) -> Result<()> {
    let flags::Track { sync, membership, addresses, compute, scheduling, attestation } = flags;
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
    let (node, private) =
        membership.join(Role::Track, addresses, &compute, privacy, attested.as_ref()).await?;
    match run_node(node, device, ExpertsAt::Nodes, Options { nccl, private, ..options }).await {
        Err(error) if error.is::<Surplus>() => {
            tracing::info!("starting again: {error}");
            // A new process image is the one sure way to give back all memory, a GPU's too.
            let mut again = Command::new(std::env::current_exe()?);
            Err(again.args(std::env::args_os().skip(1)).exec()).context("cannot start again")
        }
        result => result,
    }
}
