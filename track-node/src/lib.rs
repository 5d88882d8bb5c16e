//! The track node: scheduler, KV cache, image encoder, forward pass, gate, dispatch and combine,
//! track sync, sampling.

mod adapters;
mod directory;
mod dispatch;
mod encoder;
mod engine;
mod experts;
mod forward;
mod grammars;
mod group;
mod intake;
mod memory;
mod metrics;
mod paging;
mod request;
mod roles;
mod room;
mod scheduler;
mod solo;
mod speedometer;
mod startup;
mod tiles;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use trackyard_cluster::Node;
pub use trackyard_experts::ExpertDevice;
use trackyard_kernels::Device;
use trackyard_model::Manifest;
use trackyard_seal::Mailbox;

pub use self::forward::{FeedForward, Layerwise, Watcher};
pub use self::memory::{GRAMMAR_BYTES, Shares};
pub use self::room::CacheSizes;
pub use self::solo::Solo;

/// Ends a node that should start again, to load the tracks of another rank.
#[derive(Debug, thiserror::Error)]
#[error("this node's rank has a node too many, and another rank one too few")]
pub struct Surplus;

/// Where a track's experts run.
pub enum ExpertsAt {
    Nodes,
    /// On the track's own device.
    Track,
    /// On another device of this process.
    Device(Box<dyn ExpertDevice>),
}

impl ExpertsAt {
    /// The description and the numerics class of a track on `device`.
    pub fn identity(&self, device: &impl Device) -> (String, String) {
        let (description, numerics) = device.identity();
        match self {
            Self::Nodes | Self::Track => (description, numerics),
            Self::Device(other) => {
                let other = other.identity();
                (format!("{description} + {}", other.0), format!("{numerics}+{}", other.1))
            }
        }
    }
}

#[derive(Clone)]
pub struct Options {
    /// For the weights, the caches, adapters and grammars together.
    pub memory_bytes: u64,
    /// For the KV cache, instead of all that the rest leaves.
    pub kv_cache_bytes: Option<u64>,
    pub shares: Shares,
    /// The host's memory for prefixes that no sequence uses.
    pub prefix_cache_bytes: u64,
    /// Prompt tokens in one step.
    pub chunk_tokens: usize,
    /// What prompts may make a step take.
    pub pause_limit: Duration,
    /// Guesses for one sequence in one step.
    pub draft_tokens: usize,
    /// For every step, instead of as many as seem to pay.
    pub lanes: Option<u8>,
    /// Sequences in one step.
    pub max_running: usize,
    /// Sequences that may wait beyond those.
    pub max_waiting: usize,
    /// How long a step waits for a shard that has no live copy, while no node's loading advances.
    pub expert_wait: Duration,
    /// Whether to choose replicas without regard to the bytes that this sends.
    pub ignores_link: bool,
    /// Whether to offer NCCL to the group.
    pub nccl: bool,
    /// It needs `prefix_cache_bytes` to be zero, and `nccl` off.
    pub private: Option<Private>,
}

/// For a track that takes only sealed requests, and keeps nothing of them.
#[derive(Clone)]
pub struct Private {
    pub mailbox: Arc<Mailbox>,
    /// What it may load.
    pub manifest: Arc<Manifest>,
}

impl Options {
    /// For checks: a few sequences, each of whose tokens is computed once.
    pub fn small(memory_bytes: u64) -> Self {
        Self {
            memory_bytes,
            kv_cache_bytes: None,
            shares: Shares::default(),
            prefix_cache_bytes: 0,
            chunk_tokens: 64,
            pause_limit: Duration::MAX,
            draft_tokens: 0,
            lanes: None,
            max_running: 4,
            max_waiting: 4,
            expert_wait: Duration::from_secs(30),
            ignores_link: false,
            nccl: false,
            private: None,
        }
    }

    fn manifest(&self) -> Option<Arc<Manifest>> {
        self.private.as_ref().map(|private| private.manifest.clone())
    }
}

/// Runs until the node is told to stop and has drained.
pub async fn run<D: Device>(
    node: Node,
    device: D,
    experts: ExpertsAt,
    options: Options,
) -> Result<()> {
    node.member.send_modify(|member| (member.device, member.numerics) = experts.identity(&device));
    let role = async {
        let starting = startup::start(&node, Arc::new(device), experts, &options);
        let Some((room, mut forward, metrics)) = node.start(starting).await? else { return Ok(()) };
        (forward.heartbeat, forward.privacy) = (node.heartbeat.clone(), node.privacy);
        node.readiness.set_started(true);
        let (seat, peers) = (room.seat, group::track_peers(&node, room.seat.nodes));
        let keeper = adapters::Keeper::new(&node, &forward, &room, options.manifest())?;
        let work = async {
            match seat.leads() {
                true => roles::lead(&node, peers.clone(), room, forward, metrics, &options).await,
                false => roles::follow(&node, peers.clone(), room, forward, metrics).await,
            }
        };
        tokio::select! {
            result = work => result,
            never = keeper.run() => match never {},
            () = group::until_surplus(&node, seat, &peers) => Err(Surplus.into()),
        }
    };
    tokio::select! {
        result = node.run(role) => result,
        never = node.report_progress(trackyard_model::weights_progress) => match never {},
    }
}
