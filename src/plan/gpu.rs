//! What `plan --gpu-memory` adds: one machine with a GPU, and the experts in its host memory.

use anyhow::{Result, ensure};
use serde::Serialize;
use trackyard_placement::{GpuMachine, Machine, Outline, Workload};

use super::{TrackMemory, size};
use crate::devices::{DEFAULT_MEMORY_PERCENT, LEAST_CACHE_PART};
use crate::flags::Plan;
use crate::link_limit::workloads;
use crate::table::table;

/// By default, a track keeps this part of what its weights leave for adapters.
const ADAPTER_PART: u64 = 8;

#[derive(Serialize)]
struct Row {
    workload: String,
    cached_bytes: u64,
    hit_rate: f64,
    tokens_per_second: f64,
    /// The speed with neither the cache nor streaming.
    host_experts_tokens_per_second: f64,
}

#[derive(Serialize)]
pub(super) struct GpuPlan {
    memory_bytes: u64,
    /// Whether the experts fit the card, which then needs no cache.
    holds_experts: bool,
    predictions: Vec<Row>,
}

impl GpuPlan {
    pub fn new(
        flags: &Plan,
        outline: &Outline,
        track: &TrackMemory,
        chunk_tokens: usize,
    ) -> Result<Option<Self>> {
        let Some(card) = flags.gpu_memory else { return Ok(None) };
        let (memory_bytes, experts) =
            (card.0 / 100 * DEFAULT_MEMORY_PERCENT, outline.expert_bytes());
        ensure!(
            outline.track_bytes < memory_bytes,
            "--gpu-memory is too small: the weights without the experts take {}, and {DEFAULT_MEMORY_PERCENT}% of the card is {}",
            size(outline.track_bytes),
            size(memory_bytes)
        );
        let spare = memory_bytes - outline.track_bytes;
        let holds_experts = experts == 0 || experts + memory_bytes / LEAST_CACHE_PART <= spare;
        let row = |(workload, step): (String, Workload)| {
            let kv_bytes = (track.kv_bytes + track.state_bytes) / u64::from(flags.streams)
                * step.sequences as u64;
            let room = (spare - spare / ADAPTER_PART).saturating_sub(kv_bytes);
            let cached_bytes = if holds_experts { experts } else { room.min(experts) };
            let machine = GpuMachine {
                gpu: Machine::in_giga(flags.gpu_bandwidth, flags.gpu_gops),
                host: Machine::in_giga(flags.bandwidth, flags.gops),
                bus_bytes_per_second: 1e9 * flags.pcie,
                cached_share: if holds_experts {
                    1.0
                } else {
                    cached_bytes as f64 / experts as f64
                },
            };
            let plain = GpuMachine {
                cached_share: 0.0,
                bus_bytes_per_second: f64::MIN_POSITIVE,
                ..machine
            };
            Row {
                workload,
                cached_bytes,
                hit_rate: machine.hit_rate(),
                tokens_per_second: machine.predict(outline, step),
                host_experts_tokens_per_second: plain.predict(outline, step),
            }
        };
        let predictions =
            workloads(flags.streams.into(), flags.context as usize, chunk_tokens).map(row).into();
        Ok(Some(Self { memory_bytes, holds_experts, predictions }))
    }

    pub fn describe(&self) -> String {
        let header = ["PREDICTED", "TOKENS/S", "EXPERTS ON GPU", "HIT RATE", "ALL ON HOST"];
        let cells = self.predictions.iter().map(|row| {
            let [speed, plain] = [row.tokens_per_second, row.host_experts_tokens_per_second]
                .map(|it| format!("{it:.1}"));
            [
                row.workload.clone(),
                speed,
                size(row.cached_bytes),
                format!("{:.0}%", 100.0 * row.hit_rate),
                plain,
            ]
        });
        let place = match self.holds_experts {
            true => "holds all experts",
            false => "caches hot experts, at Granite's hit rates",
        };
        format!(
            "\nOne machine whose GPU uses {} and {place}. No GPU has been timed.\n{}",
            size(self.memory_bytes),
            table(header, cells)
        )
    }
}
