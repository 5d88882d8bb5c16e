//! Divides a model among the unequal machines of `serve --invite` and `join`.

use anyhow::{Result, ensure};
use serde::Serialize;
use trackyard_placement::Outline;

use super::{ROUNDING_BYTES, TrackMemory, size};
use crate::flags::Plan;
use crate::memory::AdapterSizes;
use crate::table::table;

#[derive(Serialize)]
pub(super) struct MachineMemory {
    memory_bytes: u64,
    track_bytes: u64,
    /// The room for whole shards.
    pub shard_bytes: u64,
}

/// Returns what each machine holds, or nothing if `--memory` has one size for nodes that are alike.
pub(super) fn divide(
    flags: &Plan,
    outline: &Outline,
    track: &TrackMemory,
    adapters: &AdapterSizes,
) -> Result<Vec<MachineMemory>> {
    let [first, _, ..] = flags.memory[..] else { return Ok(Vec::new()) };
    ensure!(
        flags.nodes.is_none() && flags.tracks.get() == 1,
        "--memory lists the machines, so --nodes and --tracks do not apply"
    );
    let largest = outline.layers.iter().map(|layer| layer.shard_bytes).max().unwrap_or(0);
    ensure!(largest > 0, "the model has no experts, so it runs on one machine");
    let needed = track.total_bytes.saturating_add(ROUNDING_BYTES);
    let demand = format!(
        "the track takes {} for {} streams of {} tokens",
        size(needed),
        flags.streams,
        flags.context
    );
    ensure!(needed <= first.0, "the first machine has {}, but {demand}", size(first.0));
    let machines = flags.memory.iter().enumerate().map(|(index, memory)| {
        let track_bytes = if index == 0 { needed } else { 0 };
        let room = flags.expert_memory(memory.0 - track_bytes, adapters).shard_bytes;
        MachineMemory { memory_bytes: memory.0, track_bytes, shard_bytes: room / largest * largest }
    });
    let machines: Vec<_> = machines.collect();
    let missing =
        machines.iter().map(|it| it.shard_bytes).fold(outline.expert_bytes(), u64::saturating_sub);
    ensure!(
        missing == 0,
        "the machines lack {} of memory: the experts take {}, and {demand}",
        size(missing),
        size(outline.expert_bytes())
    );
    Ok(machines)
}

pub(super) fn describe(machines: &[MachineMemory], outline: &Outline) -> String {
    let whole = outline.expert_bytes();
    let room = |machine: &MachineMemory| machine.shard_bytes.min(whole);
    let all: u64 = machines.iter().map(room).sum();
    let rows = machines.iter().enumerate().map(|(index, machine)| {
        let can_go = index > 0 && all - room(machine) >= whole;
        [
            if index == 0 { "serve --invite" } else { "join" }.into(),
            size(machine.memory_bytes),
            if index == 0 { size(machine.track_bytes) } else { "-".into() },
            size(machine.shard_bytes),
            if can_go { "yes" } else { "no" }.into(),
        ]
    });
    let header = ["MACHINE", "MEMORY", "TRACK", "ROOM FOR EXPERTS", "OTHERS CAN REPLACE IT"];
    format!(
        "\n{}\nTogether they have room for {:.1} copies of the experts.\n",
        table(header, rows),
        all as f64 / whole as f64
    )
}
