//! The expert node: holds the shards that placement gives it, and answers dispatches.
//!
//! [`run`] starts the role with its [`Options`], and runs these parts side by side:
//!
//! - `worker.rs` answers the tracks' calls, on a compute thread.
//! - `follower.rs` loads and drops shards as the placement changes. `holdings.rs` decides which.
//! - `loader/` gets each shard from the disk cache, a peer or the checkpoint, and verifies it.
//! - `transfer.rs` sends shards to peers, and `drain.rs` decides when the node may stop.
//! - [`seed`] sends shards from the checkpoint. A track's process runs it too.
//! - [`shard_source`] is the other end of `transfer.rs` for a track's expert cache.
//!
//! Start reading at [`run`], and then at `worker.rs` for the token path.

mod activity;
mod adapters;
mod batch;
mod cache;
mod drain;
mod follower;
mod holdings;
mod ids;
mod loader;
mod memory;
mod options;
mod packed;
mod seed;
mod source;
mod transfer;
mod worker;

use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use bytesize::ByteSize;
use trackyard_cluster::{ModelRecord, Node};
use trackyard_kernels::Device;
use trackyard_model::Checkpoint;
use trackyard_wire::Stream;

use self::follower::PlacementFollower;
use self::loader::ShardLoader;
pub use self::memory::{MemoryBudget, part_bytes};
pub use self::options::Options;
use self::packed::ShardCodec;
pub use self::seed::seed;
pub use self::source::shard_source;
use self::transfer::{Holder, Sender};
use self::worker::Worker;

/// Runs until the node is told to stop and has handed over its shards.
pub async fn run<D: Device>(node: Node, device: D, options: Options) -> Result<()> {
    node.member.send_modify(|member| {
        (member.device, member.numerics) = (device.describe(), device.numerics());
        member.memory_bytes = options.memory_bytes.saturating_sub(options.adapter_bytes);
    });
    let memory =
        node.metrics.gauge("expert_memory_bytes", "Memory that shards and adapters may take")?;
    memory.set(options.memory_bytes as i64);
    node.run(async {
        let Some(loader) = node.start(prepare(&node, device, &options)).await? else {
            return Ok(());
        };
        let codec = loader.codec.clone();
        let (calls, worker) = Worker::new(codec.spec.clone(), codec.shards.clone(), &node)?;
        let (activity, counts) = (worker.activity.clone(), codec.shards.counts());
        let holder = Holder { codec, activity: activity.clone() };
        let sent =
            node.metrics.counter("transfer_sent_bytes_total", "Bytes of shards sent to peers")?;
        let sender = Sender::new(holder, options.transfer_bytes_per_second, sent);
        let endpoint = node.endpoint.clone();
        let serve = move |stream| {
            let (calls, sender, endpoint) = (calls.clone(), sender.clone(), endpoint.clone());
            async move {
                match stream {
                    Stream::Dispatch(channel, packing) => {
                        endpoint.beside_packets(calls.answer(channel, packing)).await
                    }
                    Stream::Transfer(channel) => sender.answer(channel).await,
                    _ => Ok(()),
                }
            }
        };
        let counted = activity.clone();
        tokio::select! {
            result = PlacementFollower::new(&node, &loader, &options)?.run() => result,
            result = trackyard_service::spawn_thread("experts", || worker.run()) => result?,
            result = activity.until_wedged() => result,
            () = node.serve(move || counted.load(counts()), serve) => Ok(()),
            never = seed(&node, options.transfer_bytes_per_second), if options.reads_checkpoint => {
                match never {}
            }
            result = drain::run(&node, &activity) => result,
        }
    })
    .await
}

fn pinned(record: &ModelRecord) -> Result<Checkpoint> {
    let weights = Some(record.weights.parse().map_err(Error::msg)?);
    Ok(Checkpoint::pinned(&record.source, &record.pin, &record.config, weights)?)
}

async fn prepare<D: Device>(node: &Node, device: D, options: &Options) -> Result<ShardLoader<D>> {
    let record = node.cluster.clone().wait_for_model(&node.readiness).await?;
    let checkpoint = pinned(&record)?.checked_against(options.manifest.as_deref())?;
    let spec = Arc::new(checkpoint.spec.clone());
    let smallest = spec.shards().map(|(_, _, mlp)| mlp.bytes()).min().unwrap_or(0);
    ensure!(
        smallest <= options.memory_bytes,
        "too little memory: one shard takes {}, and this node may use {}",
        ByteSize(smallest),
        ByteSize(options.memory_bytes)
    );
    let codec = ShardCodec::new(&record, spec, device, &node.metrics)?;
    node.member.send_modify(|member| member.numerics = codec.numerics.to_string());
    let loader = ShardLoader::new(node, checkpoint, codec, options).await?;
    node.member
        .send_modify(|member| (member.model, member.cached) = (record.identity(), loader.cached()));
    Ok(loader)
}
