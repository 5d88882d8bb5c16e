//! `trackyard plan`

use std::io::{Write, stdout};
use std::num::NonZeroU8;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Args, value_parser};
use serde_json::json;
use trackyard_model::Weights;
use trackyard_placement::{Hardware, Machine, Outline, Prediction, Workload, predict};

use crate::flags::positive_size;
use crate::table::table;

/// The default of `--chunk-tokens`.
const CHUNK_TOKENS: usize = 512;

fn positive(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number| (1e-6..=1e12).contains(number));
    number.ok_or("expected a positive number".into())
}

#[derive(Args)]
pub struct Flags {
    /// A config.json, its folder, or a hub id
    #[arg(long, env = "TRACKYARD_MODEL")]
    model: String,
    /// bf16, q8, q4, astc or palette [default: q8, or what the model is compressed to]
    #[arg(long, env = "TRACKYARD_WEIGHTS")]
    weights: Option<Weights>,
    /// Copies of each shard
    #[arg(long, env = "TRACKYARD_REPLICAS", default_value = "2")]
    replicas: NonZeroU8,
    /// Track nodes in a group
    #[arg(long, env = "TRACKYARD_TRACKS", default_value = "1")]
    tracks: NonZeroU8,
    /// An expert node's memory for shards, such as 64GiB
    #[arg(long, env = "TRACKYARD_MEMORY", value_parser = positive_size)]
    memory: ByteSize,
    /// Expert nodes [default: the fewest that hold the replicas]
    #[arg(long, env = "TRACKYARD_NODES", value_parser = value_parser!(u16).range(1..))]
    nodes: Option<u16>,
    /// GB/s at which an expert node reads weights; `doctor` measures this and the next
    #[arg(long, env = "TRACKYARD_BANDWIDTH", default_value = "100", value_parser = positive)]
    bandwidth: f64,
    /// 10^9 operations per second of an expert node's products
    #[arg(long, env = "TRACKYARD_GOPS", default_value = "4000", value_parser = positive)]
    gops: f64,
    /// GB/s of a track node [default: --bandwidth]
    #[arg(long, env = "TRACKYARD_TRACK_BANDWIDTH", value_parser = positive)]
    track_bandwidth: Option<f64>,
    /// 10^9 operations per second of a track node [default: --gops]
    #[arg(long, env = "TRACKYARD_TRACK_GOPS", value_parser = positive)]
    track_gops: Option<f64>,
    /// Gbit/s that a track node's link carries
    #[arg(long, env = "TRACKYARD_LINK", default_value = "10", value_parser = positive)]
    link: f64,
    /// Microseconds of a small call and its reply, wake-ups included
    #[arg(long, env = "TRACKYARD_ROUND_TRIP", default_value = "300", value_parser = positive)]
    round_trip: f64,
    /// Sequences that decode together, beside one alone
    #[arg(long, env = "TRACKYARD_STREAMS", default_value = "16")]
    #[arg(value_parser = value_parser!(u16).range(1..=2048))]
    streams: u16,
    /// Tokens that each decoding sequence has so far
    #[arg(long, env = "TRACKYARD_CONTEXT", default_value = "1024")]
    #[arg(value_parser = value_parser!(u32).range(..=1 << 24))]
    context: u32,
    /// Print JSON
    #[arg(long, env = "TRACKYARD_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

/// A workload's name, on the cluster and on one machine like a track node that holds everything.
type Row = (String, Prediction, Prediction);

impl Flags {
    fn rows(&self, outline: &Outline, expert_nodes: usize) -> [Row; 3] {
        let machine = |bandwidth: f64, gops: f64| Machine {
            bytes_per_second: 1e9 * bandwidth,
            operations_per_second: 1e9 * gops,
        };
        let cluster = Hardware {
            track: machine(
                self.track_bandwidth.unwrap_or(self.bandwidth),
                self.track_gops.unwrap_or(self.gops),
            ),
            track_nodes: self.tracks.get().into(),
            expert: machine(self.bandwidth, self.gops),
            expert_nodes,
            replicas: self.replicas.get().into(),
            link_bytes_per_second: 1e9 * self.link / 8.0,
            round_trip_seconds: self.round_trip / 1e6,
        };
        let alone = Hardware { track_nodes: 1, expert_nodes: 0, ..cluster };
        let (streams, context) = (usize::from(self.streams), self.context as usize);
        let workloads = [
            ("decode, 1 stream".into(), 1, 1, context),
            (format!("decode, {streams} streams"), streams, 1, context),
            (format!("prefill, {CHUNK_TOKENS} tokens"), 1, CHUNK_TOKENS, 0),
        ];
        workloads.map(|(name, sequences, new_tokens, context_tokens)| {
            let workload = Workload { sequences, new_tokens, context_tokens };
            (name, predict(outline, &cluster, workload), predict(outline, &alone, workload))
        })
    }
}

fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

fn describe(
    outline: &Outline,
    flags: &Flags,
    [least, needed, nodes]: [usize; 3],
    rows: &[Row],
) -> String {
    let shards: usize = outline.layers.iter().map(|layer| layer.experts).sum();
    let header =
        ["PREDICTED", "TOKENS/S", "LINK/TOKEN", "TRACK", "NETWORK", "EXPERTS", "ON ONE MACHINE"];
    let cells = rows.iter().map(|(name, step, alone)| {
        let milliseconds = |seconds: f64| format!("{:.1} ms", 1e3 * seconds);
        [
            name.clone(),
            format!("{:.1}", step.tokens_per_second),
            size(step.link_bytes_per_token as u64),
            milliseconds(step.track_seconds),
            milliseconds(step.network_seconds),
            milliseconds(step.expert_seconds),
            format!("{:.1}", alone.tokens_per_second),
        ]
    });
    let whole = outline.track_bytes + outline.expert_bytes();
    let mut lines = vec![
        format!(
            "experts: {} at {}, in {shards} shards",
            size(outline.expert_bytes()),
            flags.weights.unwrap_or_default()
        ),
        format!(
            "a track group: {}, and {} of KV per token",
            size(outline.track_bytes),
            size(outline.kv_bytes_per_token)
        ),
        format!("weights read per token: {}", size(outline.bytes_per_token())),
        format!(
            "expert nodes of {}: {least} for one copy, {needed} for --replicas {}",
            size(flags.memory.0),
            flags.replicas
        ),
        format!("\nWith {nodes} expert nodes. Times are of one step.\n{}\n", table(header, cells)),
        format!("One machine is a track node with {} for all the weights.", size(whole)),
    ];
    if whole <= flags.memory.0
        && rows.iter().all(|(_, step, alone)| alone.tokens_per_second >= step.tokens_per_second)
    {
        lines.push("The model fits one node and is faster there: use `trackyard serve`.".into());
    }
    lines.join("\n")
}

pub async fn run(mut flags: Flags) -> Result<()> {
    let (outline, weights) =
        trackyard_model::outline(&flags.model, flags.weights, flags.tracks.get().into()).await?;
    flags.weights = Some(weights);
    let nodes_for = |replicas: usize| {
        let needed = outline.nodes_needed(flags.memory.0, replicas);
        needed.with_context(|| format!("--memory {} does not hold one shard", size(flags.memory.0)))
    };
    let (least, needed) = (nodes_for(1)?, nodes_for(flags.replicas.get().into())?);
    let nodes = flags.nodes.map_or(needed, usize::from);
    ensure!(
        nodes >= needed,
        "--nodes {nodes} is too few: --replicas {} takes {needed}",
        flags.replicas
    );
    ensure!(nodes <= u16::MAX.into(), "it would take {nodes} expert nodes");
    let rows = flags.rows(&outline, nodes);
    if !flags.json {
        return Ok(writeln!(
            stdout(),
            "{}",
            describe(&outline, &flags, [least, needed, nodes], &rows)
        )?);
    }
    let predictions = rows.map(|(name, step, alone)| {
        json!({
            "workload": name,
            "tokens_per_second": step.tokens_per_second,
            "link_bytes_per_token": step.link_bytes_per_token,
            "track_seconds": step.track_seconds,
            "network_seconds": step.network_seconds,
            "expert_seconds": step.expert_seconds,
            "one_machine_tokens_per_second": alone.tokens_per_second,
        })
    });
    let report = json!({
        "expert_bytes": outline.expert_bytes(),
        "track_bytes": outline.track_bytes,
        "kv_bytes_per_token": outline.kv_bytes_per_token,
        "weight_bytes_per_token": outline.bytes_per_token(),
        "nodes_for_one_copy": least,
        "nodes_needed": needed,
        "nodes": nodes,
        "predictions": predictions,
    });
    Ok(writeln!(stdout(), "{report:#}")?)
}
