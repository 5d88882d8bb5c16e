//! The track node: scheduler, KV cache, forward pass, gate, dispatch and combine, sampling.

mod dispatch;
mod engine;
mod forward;
mod intake;
mod metrics;
mod request;
mod scheduler;
mod startup;
mod weights;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use trackyard_cluster::{Node, State};
use trackyard_kernels::Device;
use trackyard_service::{DRAIN_LIMIT, spawn_thread};
use trackyard_wire::Stream;
use trackyard_wire::control::Answers;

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
    /// Runs the experts here instead of dispatching to expert nodes.
    pub local_experts: bool,
}

/// Runs until the node is told to stop and has drained.
pub async fn run<D: Device>(node: Node, device: D, options: Options) -> Result<()> {
    node.member.send_modify(|member| {
        (member.device, member.numerics) = (device.describe(), device.numerics());
    });
    node.run(async {
        let starting = startup::start(&node, Arc::new(device), options);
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
            result = spawn_thread("track", || engine.run()) => Ok(result?),
            () = node.endpoint.serve(serve) => Ok(()),
            _ = drain => Ok(()),
        }
    })
    .await
}
