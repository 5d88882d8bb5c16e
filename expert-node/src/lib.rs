//! The expert node: holds the shards that placement gives it, and answers dispatches.
//!
//! [`run`] starts the role with its [`Options`], and runs these parts side by side:
//!
//! - `worker.rs` answers the tracks' calls, on a compute thread.
//! - `follower.rs` loads and drops shards as the placement changes. `holdings.rs` decides which.
//! - `loader/` gets each shard from the disk cache, a peer or the checkpoint, and verifies it.
//! - `transfer.rs` sends shards to peers, and `drain.rs` decides when the node may stop.
//!
//! Start reading at [`run`], and then at `worker.rs` for the token path.

mod activity;
mod adapters;
mod batch;
mod cache;
mod drain;
mod holdings;
mod parcel;
mod room;
mod supply;
mod transfer;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use bytesize::ByteSize;
use trackyard_cluster::Node;
use trackyard_experts::Shards;
use trackyard_kernels::Device;
use trackyard_model::{Checkpoint, LayerId, Manifest};
use trackyard_placement::ShardId;
use trackyard_wire::Stream;

use self::parcel::Parcels;
pub use self::room::{Room, part_bytes};
use self::{holdings::Holdings, supply::Supply, transfer::Sender, worker::Worker};

#[derive(Clone)]
pub struct Options {
    /// The memory for shards, and for adapters' parts of them.
    pub memory_bytes: u64,
    /// The part of `memory_bytes` that shards always leave free for adapters.
    pub adapter_bytes: u64,
    /// Where packed shards are kept for the next start.
    pub cache_dir: Option<PathBuf>,
    /// The folder that stands in for `cache_dir` on a machine that does not have the model's files.
    pub default_cache_dir: Option<PathBuf>,
    /// The most that the cache's folder may hold. The default follows its disk's free space.
    pub cache_bytes: Option<u64>,
    /// The fastest that the node sends shards to other expert nodes while it answers dispatches.
    pub transfer_bytes_per_second: u64,
    /// On a private node, what it may load. Nothing vouches for a cache, so it must have none.
    pub manifest: Option<Arc<Manifest>>,
}

impl Options {
    /// Returns options without a disk cache, for a node beside its peers and the model's files.
    pub fn uncached(memory_bytes: u64) -> Self {
        Self {
            memory_bytes,
            adapter_bytes: 0,
            cache_dir: None,
            default_cache_dir: None,
            cache_bytes: None,
            transfer_bytes_per_second: u64::MAX,
            manifest: None,
        }
    }
}

fn place_of(id: ShardId) -> (LayerId, usize) {
    (LayerId { track: id.track.into(), layer: id.layer.into() }, id.expert.into())
}

/// Runs until the node is told to stop and has handed over its shards.
pub async fn run<D: Device>(node: Node, device: D, options: Options) -> Result<()> {
    node.member.send_modify(|member| {
        (member.device, member.numerics) = (device.describe(), device.numerics());
        member.memory_bytes = options.memory_bytes.saturating_sub(options.adapter_bytes);
    });
    let room =
        node.metrics.gauge("expert_memory_bytes", "Memory that shards and adapters may take")?;
    room.set(options.memory_bytes as i64);
    node.run(async {
        let Some(supply) = node.start(prepare(&node, device, &options)).await? else {
            return Ok(());
        };
        let parcels = supply.parcels.clone();
        let (calls, worker) = Worker::new(parcels.spec.clone(), parcels.shards.clone(), &node)?;
        let (activity, counts) = (worker.activity.clone(), parcels.shards.counts());
        let sender = Sender::new(parcels, activity.clone(), &options, &node.metrics)?;
        let endpoint = node.endpoint.clone();
        let serve = move |stream| {
            let (calls, sender, endpoint) = (calls.clone(), sender.clone(), endpoint.clone());
            async move {
                match stream {
                    Stream::Dispatch(channel) => {
                        endpoint.beside_packets(calls.answer(channel)).await
                    }
                    Stream::Transfer(channel) => sender.answer(channel).await,
                    _ => Ok(()),
                }
            }
        };
        let counted = activity.clone();
        tokio::select! {
            result = Holdings::new(&node, &supply, &options)?.follow_placement() => result,
            result = trackyard_service::spawn_thread("experts", || worker.run()) => result?,
            result = activity.until_wedged() => result,
            () = node.serve(move || counted.load(counts()), serve) => Ok(()),
            result = drain::run(&node, &activity) => result,
        }
    })
    .await
}

async fn prepare<D: Device>(node: &Node, device: D, options: &Options) -> Result<Supply<D>> {
    let record = node.cluster.clone().wait_for_model(&node.readiness).await?;
    let weights = Some(record.weights.parse().map_err(Error::msg)?);
    let checkpoint = Checkpoint::pinned(&record.source, &record.pin, &record.config, weights)?;
    let checkpoint = checkpoint.held_to(options.manifest.as_deref())?;
    let spec = Arc::new(checkpoint.spec.clone());
    let smallest = spec.shards().map(|(_, _, mlp)| mlp.bytes()).min().unwrap_or(0);
    ensure!(
        smallest <= options.memory_bytes,
        "too little memory: one shard takes {}, and this node may use {}",
        ByteSize(smallest),
        ByteSize(options.memory_bytes)
    );
    let kind = format!("{} {}", record.identity(), device.numerics());
    let shards = Shards::new(Arc::new(device), &spec, &node.metrics)?;
    let supply =
        Supply::new(node, checkpoint, Parcels { kind: kind.into(), spec, shards }, options).await?;
    node.member
        .send_modify(|member| (member.model, member.cached) = (record.identity(), supply.cached()));
    Ok(supply)
}
