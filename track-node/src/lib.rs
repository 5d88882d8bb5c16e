//! The track node: scheduler, KV cache, forward pass, gate, dispatch and combine, sampling.

mod dispatch;
mod engine;
mod experts;
mod forward;
mod intake;
mod metrics;
mod request;
mod scheduler;
mod solo;
mod startup;
mod weights;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use trackyard_cluster::{Node, State};
pub use trackyard_experts::ExpertDevice;
use trackyard_kernels::Device;
use trackyard_service::{DRAIN_LIMIT, spawn_thread};
use trackyard_wire::Stream;
use trackyard_wire::control::Answers;

pub use self::solo::Solo;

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
    /// For the weights and the KV cache together.
    pub memory_bytes: u64,
    /// For the KV cache, instead of all that the weights leave.
    pub kv_cache_bytes: Option<u64>,
    /// Prompt tokens in one step.
    pub chunk_tokens: usize,
    /// Sequences in one step.
    pub max_running: usize,
    /// Sequences that may wait beyond those.
    pub max_waiting: usize,
    /// How long a step waits for a shard that has no live copy.
    pub expert_wait: Duration,
}

/// Runs until the node is told to stop and has drained.
pub async fn run<D: Device>(
    node: Node,
    device: D,
    experts: ExpertsAt,
    options: Options,
) -> Result<()> {
    node.member.send_modify(|member| (member.device, member.numerics) = experts.identity(&device));
    node.run(async {
        let starting = startup::start(&node, Arc::new(device), experts, options);
        let Some((intake, engine)) = node.start(starting).await? else { return Ok(()) };
        let (reporting, serving) = (intake.clone(), intake.clone());
        let load = Arc::new(move || reporting.load());
        let answers = Answers { description: node.description(), load };
        let serve = move |stream| {
            let (answers, intake) = (answers.clone(), serving.clone());
            async move {
                match stream {
                    Stream::Control(server) => server.answer(answers).await,
                    Stream::Generation(channel) => intake.serve(channel).await?,
                    Stream::Dispatch(_) => {}
                }
                Ok(())
            }
        };
        node.member.send_modify(|member| member.state = State::Serving);
        node.readiness.set(None);
        let drain = async {
            node.draining().await;
            tokio::time::timeout(DRAIN_LIMIT, intake.drain()).await
        };
        tokio::select! {
            result = spawn_thread("track", || engine.run()) => result?,
            () = node.endpoint.serve(serve) => Ok(()),
            _ = drain => Ok(()),
        }
    })
    .await
}
