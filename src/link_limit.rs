//! Tells the user of `plan` or `join` when the link will be what limits the cluster.

use std::num::NonZeroUsize;

use anyhow::{Error, Result};
use trackyard_cluster::{Cluster, ModelRecord, Role};
use trackyard_engine::CHUNK_TOKENS;
use trackyard_kernels::KvFormat;
use trackyard_model::Checkpoint;
use trackyard_placement::{Hardware, Machine, Prediction, Workload, predict_on};
use trackyard_wire::LinkReport;

const STREAMS: usize = 16;
const CONTEXT_TOKENS: usize = 1024;
/// `join` assumes machines with its own number of cores, each of which is this fast.
const CORE: Machine = Machine { bytes_per_second: 10e9, operations_per_second: 250e9 };
/// More cores than this share the same memory channels.
const READING_CORES: f64 = 10.0;

/// Returns one stream, several streams and a prompt's chunk, each with its name.
pub fn workloads(streams: usize, context: usize, chunk_tokens: usize) -> [(String, Workload); 3] {
    [
        ("decode, 1 stream".into(), 1, 1, context),
        (format!("decode, {streams} streams"), streams, 1, context),
        (format!("prefill, {chunk_tokens} tokens"), 1, chunk_tokens, 0),
    ]
    .map(|(name, sequences, new_tokens, context_tokens)| {
        (name, Workload { sequences, new_tokens, context_tokens })
    })
}

/// Returns a sentence for each workload that would wait longer for the link than for any machine.
pub fn warnings<'a>(steps: impl IntoIterator<Item = (&'a str, &'a Prediction)>) -> Vec<String> {
    let limited = steps
        .into_iter()
        .filter(|(_, it)| it.network_seconds > it.track_seconds.max(it.expert_seconds));
    let warning = |(name, step): (&str, &Prediction)| {
        let cause = match step.round_trip_seconds > step.network_seconds / 2.0 {
            true => "round trip",
            false => "bandwidth",
        };
        format!(
            "The link's {cause} will limit \"{name}\", to about {:.0} tokens/s.",
            step.tokens_per_second
        )
    };
    limited.map(warning).collect()
}

fn predict(
    record: &ModelRecord,
    link: &LinkReport,
    nodes: usize,
    cores: f64,
) -> Result<Vec<String>> {
    let weights = Some(record.weights.parse().map_err(Error::msg)?);
    let spec = Checkpoint::pinned(&record.source, &record.pin, &record.config, weights)?.spec;
    let outline = crate::outline::outline(&spec, CONTEXT_TOKENS, KvFormat::F16);
    let machine = Machine {
        bytes_per_second: CORE.bytes_per_second * cores.min(READING_CORES),
        operations_per_second: CORE.operations_per_second * cores,
    };
    let hardware = Hardware {
        track: machine,
        track_nodes: 1,
        expert: machine,
        expert_nodes: nodes,
        replicas: 1,
        link_bytes_per_second: link.send_bytes_per_second,
        round_trip_seconds: link.round_trip_seconds,
    };
    let rooms = vec![outline.expert_bytes(); nodes];
    let steps = workloads(STREAMS, CONTEXT_TOKENS, CHUNK_TOKENS)
        .map(|(name, workload)| (name, predict_on(&outline, &hardware, &rooms, workload)));
    Ok(warnings(steps.iter().map(|(name, step)| (&name[..], step))))
}

/// Logs a joined machine's link, and once the model is known, what the link will limit.
pub async fn report(mut cluster: Cluster, link: LinkReport, threads: NonZeroUsize) {
    tracing::info!(
        "the link to the first machine carries {:.2} Gbit/s, with a round trip of {:.2} ms",
        8e-9 * link.send_bytes_per_second,
        1e3 * link.round_trip_seconds
    );
    let (record, nodes) = loop {
        let view = cluster.view();
        let experts = view.members.iter().filter(|member| member.role == Role::Expert);
        match view.model.clone() {
            Some(record) => break (record, experts.count().max(2)),
            None => cluster.changed().await,
        }
    };
    let predict = move || predict(&record, &link, nodes, threads.get() as f64);
    // A model that cannot be read ends the node, with the same cause.
    for warning in tokio::task::spawn_blocking(predict).await.into_iter().flatten().flatten() {
        tracing::warn!("{warning}");
    }
}
