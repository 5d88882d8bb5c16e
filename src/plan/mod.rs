//! `trackyard plan` sizes a cluster for a model, and predicts its speed.

mod gpu;
mod machines;

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use serde::Serialize;
use serde_json::json;
use trackyard_engine::{CHUNK_TOKENS, CacheSizes, default_chunk_tokens};
use trackyard_expert_node::{MemoryBudget, part_bytes};
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_model::ModelSpec;
use trackyard_placement::{Hardware, Machine, Outline, Prediction, predict, predict_on};

use self::gpu::GpuPlan;
use crate::flags::{MAX_RUNNING, Plan};
use crate::link_limit::{warnings, workloads};
use crate::memory::{AdapterSizes, ranks};
use crate::table::table;

/// Leaves room in `--memory` for the two flags within it, which are rounded up to whole MiB.
const ROUNDING_BYTES: u64 = 2 << 20;

/// The predictions for one workload.
struct Row {
    name: String,
    step: Prediction,
    /// The prediction for one machine like a track node that holds all the weights.
    alone: Prediction,
}

/// Numbers of expert nodes.
#[derive(Clone, Copy)]
struct NodeCounts {
    /// The fewest nodes that hold one copy of each shard.
    least: usize,
    /// The fewest nodes that hold all replicas.
    needed: usize,
    /// The nodes that the predictions are for.
    nodes: usize,
}

/// The bytes that the largest node of a track group needs, for `--streams` of `--context` tokens.
#[derive(Serialize)]
struct TrackMemory {
    weight_bytes: u64,
    kv_bytes: u64,
    state_bytes: u64,
    /// The `--kv-cache` that holds both the KV and the states.
    cache_bytes: u64,
    adapter_bytes: u64,
    grammar_bytes: u64,
    total_bytes: u64,
}

/// The bytes of a full expert node.
#[derive(Serialize)]
struct ExpertMemory {
    shard_bytes: u64,
    adapter_bytes: u64,
}

impl Plan {
    async fn adapters(&self, spec: &ModelSpec) -> Result<AdapterSizes> {
        // A relative path can look like a hub id, which an adapter's base would be compared with.
        let local = Path::new(&self.model).canonicalize().map(|path| path.display().to_string());
        let model = local.as_ref().unwrap_or(&self.model);
        AdapterSizes::read(&self.adapter, model, spec, self.tracks.get().into()).await
    }

    fn track_memory(&self, spec: &ModelSpec, adapters: &AdapterSizes) -> Result<TrackMemory> {
        let device = Cpu::new(Isa::fastest(), NonZeroUsize::MIN)?;
        let (streams, context) = (u64::from(self.streams), self.context.max(1) as usize);
        let chunk_tokens = default_chunk_tokens(spec, MAX_RUNNING.get().into());
        let adapter_bytes = adapters.track_bytes.max(self.adapter_memory.0);
        let nodes = ranks(spec, self.tracks.get().into()).map(|tracks| {
            let sizes =
                CacheSizes::new(&device, spec, tracks.clone(), chunk_tokens, self.kv_format)?;
            let (weight_bytes, cache_bytes) =
                (spec.track_bytes(tracks), sizes.cache_bytes(streams, context));
            let parts = [weight_bytes, cache_bytes, adapter_bytes, self.grammar_memory.0];
            Ok(TrackMemory {
                weight_bytes,
                kv_bytes: streams * sizes.kv_bytes(context),
                state_bytes: streams * sizes.state_bytes,
                cache_bytes,
                adapter_bytes,
                grammar_bytes: self.grammar_memory.0,
                total_bytes: parts.into_iter().fold(0, u64::saturating_add),
            })
        });
        let nodes = nodes.collect::<Result<Vec<_>>>()?;
        nodes.into_iter().max_by_key(|node| node.total_bytes).context("the model has no track")
    }

    fn largest_memory(&self) -> u64 {
        self.memory.iter().map(|size| size.0).max().unwrap_or(0)
    }

    /// `machines` is the number of machines that `--memory` lists, or 0.
    fn node_counts(
        &self,
        outline: &Outline,
        expert: &ExpertMemory,
        machines: usize,
    ) -> Result<NodeCounts> {
        let nodes_for = |replicas: usize| {
            let needed = outline.nodes_needed(expert.shard_bytes, replicas);
            needed.with_context(|| {
                format!("--memory {} does not hold one shard", size(self.largest_memory()))
            })
        };
        let (least, needed) = (nodes_for(1)?, nodes_for(self.replicas.get().into())?);
        let nodes = self.nodes.map_or(needed, usize::from);
        ensure!(
            nodes >= needed,
            "--nodes {nodes} is too few: --replicas {} takes {needed}",
            self.replicas
        );
        Ok(NodeCounts { least, needed, nodes: if machines > 0 { machines } else { nodes } })
    }

    fn expert_memory(&self, memory_bytes: u64, adapters: &AdapterSizes) -> ExpertMemory {
        let reserved_bytes = self.adapter_memory.0;
        let budget = MemoryBudget { memory_bytes, reserved_bytes };
        let shard_bytes = budget.shard_bytes(&adapters.parts);
        let adapter_bytes = part_bytes(&adapters.parts, shard_bytes).max(reserved_bytes);
        ExpertMemory { shard_bytes, adapter_bytes }
    }

    fn rows(&self, outline: &Outline, expert_nodes: usize, rooms: &[u64]) -> [Row; 3] {
        let machine = Machine::in_giga;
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
        workloads(self.streams.into(), self.context as usize, CHUNK_TOKENS).map(
            |(name, workload)| {
                let step = predict_on(outline, &cluster, rooms, workload);
                Row { name, step, alone: predict(outline, &alone, workload) }
            },
        )
    }
}

fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

/// Writes a size that is at least `bytes`, as a flag takes it.
fn flag_size(bytes: u64) -> String {
    format!("{}MiB", bytes.div_ceil(1 << 20))
}

fn link_warnings(rows: &[Row]) -> Vec<String> {
    warnings(rows.iter().map(|row| (&row.name[..], &row.step)))
}

fn describe(
    outline: &Outline,
    flags: &Plan,
    nodes: usize,
    nodes_text: String,
    track: &TrackMemory,
    rows: &[Row],
) -> String {
    let shards: usize = outline.layers.iter().map(|layer| layer.experts).sum();
    let header =
        ["PREDICTED", "TOKENS/S", "LINK/TOKEN", "TRACK", "NETWORK", "EXPERTS", "ON ONE MACHINE"];
    let cells = rows.iter().map(|Row { name, step, alone }| {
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
    let table_weights = outline.table_weights;
    let whole = outline.track_bytes + outline.expert_bytes();
    let mut lines = vec![
        format!(
            "experts: {} with --weights {}, in {shards} shards",
            size(outline.expert_bytes()),
            flags.weights.unwrap_or_default()
        ),
        format!(
            "a track group: {}, and {} of KV per token",
            size(outline.track_bytes),
            size(outline.kv_bytes_per_token)
        ),
        format!("weights read per token: {}", size(outline.bytes_per_token())),
        nodes_text,
        format!(
            "a track node for {} streams of {} tokens: --memory {} --kv-cache {} --grammar-memory {}",
            flags.streams,
            flags.context,
            flag_size(track.total_bytes.saturating_add(ROUNDING_BYTES)),
            flag_size(track.cache_bytes),
            flag_size(track.grammar_bytes)
        ),
        format!(
            "  weights {}, KV {}, recurrent state {}, adapters {}, grammars {}",
            size(track.weight_bytes),
            size(track.kv_bytes),
            size(track.state_bytes),
            size(track.adapter_bytes),
            size(track.grammar_bytes)
        ),
        format!("\nWith {nodes} expert nodes. Times are of one step.\n{}\n", table(header, cells)),
        format!("One machine is a track node with {} for all the weights.", size(whole)),
    ];
    lines.extend(link_warnings(rows));
    if table_weights > 0 {
        lines.push(format!(
            "Embedding tables of {:.1} billion weights stay on each track's disk, and count in no size above.",
            table_weights as f64 / 1e9
        ));
    }
    if whole <= flags.largest_memory()
        && rows
            .iter()
            .all(|Row { step, alone, .. }| alone.tokens_per_second >= step.tokens_per_second)
    {
        lines.push("The model fits one node and is faster there: use `trackyard serve`.".into());
    }
    lines.join("\n")
}

pub async fn run(mut flags: Plan) -> Result<()> {
    let spec = ModelSpec::find(&flags.model, flags.weights).await?;
    let spec = spec.for_group(flags.tracks.get().into())?;
    let outline = crate::outline::outline(&spec, flags.context.max(1) as usize, flags.kv_format);
    flags.weights = Some(spec.weights);
    let adapters = flags.adapters(&spec).await?;
    let track = flags.track_memory(&spec, &adapters)?;
    let machines = machines::divide(&flags, &outline, &track, &adapters)?;
    let expert = flags.expert_memory(flags.largest_memory(), &adapters);
    let NodeCounts { least, needed, nodes } =
        flags.node_counts(&outline, &expert, machines.len())?;
    let nodes_text = match machines.is_empty() {
        true => format!(
            "expert nodes of {}: {least} for one copy, {needed} for --replicas {}\n\
             a full expert node: {} of shards, {} for adapters",
            size(flags.largest_memory()),
            flags.replicas,
            size(expert.shard_bytes),
            size(expert.adapter_bytes)
        ),
        false => machines::describe(&machines, &outline),
    };
    ensure!(nodes <= u16::MAX.into(), "it would take {nodes} expert nodes");
    let rows =
        flags.rows(&outline, nodes, &Vec::from_iter(machines.iter().map(|it| it.shard_bytes)));
    let gpu = GpuPlan::new(
        &flags,
        &outline,
        &track,
        default_chunk_tokens(&spec, MAX_RUNNING.get().into()),
    )?;
    if !flags.json {
        let cluster = describe(&outline, &flags, nodes, nodes_text, &track, &rows);
        let parts = Vec::from_iter([cluster].into_iter().chain(gpu.map(|gpu| gpu.describe())));
        return Ok(writeln!(stdout(), "{}", parts.join("\n"))?);
    }
    let link_limits = link_warnings(&rows);
    let predictions = rows.map(|Row { name, step, alone }| {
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
        "table_weights": outline.table_weights,
        "track_node": track,
        "expert_node": expert,
        "nodes_for_one_copy": least,
        "nodes_needed": needed,
        "nodes": nodes,
        "machines": machines,
        "predictions": predictions,
        "link_limits": link_limits,
        "gpu": gpu,
    });
    Ok(writeln!(stdout(), "{report:#}")?)
}
