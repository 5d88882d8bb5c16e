//! The expert node: holds the shards that placement gives it, and answers dispatches.

mod holdings;
mod worker;

use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use bytesize::ByteSize;
use trackyard_cluster::{Node, State};
use trackyard_experts::Shards;
use trackyard_kernels::Device;
use trackyard_model::{Checkpoint, Model};
use trackyard_wire::Stream;
use trackyard_wire::control::{Answers, Load};

use self::{holdings::Holdings, worker::Worker};

/// Runs until the node is told to stop. Shards take at most `memory_bytes`.
pub async fn run<D: Device>(node: Node, device: D, memory_bytes: u64) -> Result<()> {
    node.member.send_modify(|member| {
        (member.device, member.numerics) = (device.describe(), device.numerics());
        member.memory_bytes = memory_bytes;
    });
    node.run(async {
        let Some(model) = node.start(open_model(&node, memory_bytes)).await? else { return Ok(()) };
        let model = Arc::new(model);
        let shards = Shards::new(Arc::new(device), model.clone(), &node.metrics)?;
        let (calls, worker) = Worker::new(model.clone(), shards.clone(), &node.metrics)?;
        let pairs = worker.pairs.clone();
        let load = Arc::new(move || Load { tokens: pairs.get(), sequences: 0 });
        let answers = Answers { description: node.description(), load };
        let serve = move |stream| {
            let (answers, calls) = (answers.clone(), calls.clone());
            async move {
                match stream {
                    Stream::Control(server) => server.answer(answers).await,
                    Stream::Dispatch(channel) => calls.answer(channel).await?,
                    Stream::Generation(_) | Stream::Group(_) => {}
                }
                Ok(())
            }
        };
        node.member.send_modify(|member| member.state = State::Serving);
        let holdings = Holdings::new(node.clone(), model, shards)?;
        tokio::select! {
            result = holdings.follow_placement() => result,
            result = trackyard_service::spawn_thread("experts", || worker.run()) => result?,
            () = node.endpoint.serve(serve) => Ok(()),
            // Calls are idempotent, so tracks take those in flight to another replica.
            () = node.shutdown.cancelled() => Ok(()),
        }
    })
    .await
}

async fn open_model(node: &Node, memory_bytes: u64) -> Result<Model> {
    let record = node.cluster.clone().wait_for_model(&node.readiness).await?;
    node.readiness.wait_for(format!("the files of {record}"));
    let weights = record.weights.parse().map_err(Error::msg)?;
    let checkpoint = Checkpoint::find_pinned(&record.source, &record.pin, weights).await?;
    let smallest = checkpoint.spec.shards().map(|(_, _, mlp)| mlp.bytes()).min().unwrap_or(0);
    ensure!(
        smallest <= memory_bytes,
        "too little memory: one shard takes {}, and this node may use {}",
        ByteSize(smallest),
        ByteSize(memory_bytes)
    );
    let model = checkpoint.weights().await?;
    node.member.send_modify(|member| member.model = record.identity());
    Ok(model)
}
