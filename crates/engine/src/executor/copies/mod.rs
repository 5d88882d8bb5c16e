//! Runs copies of other executors' experts on the track's own device.
//!
//! `cache.rs` keeps the hot experts there, and `streamer.rs` brings others for one chunk of a
//! prompt. Quantized experts give the same bits on every device, so neither changes an answer.

mod cache;
mod catalog;
mod streamer;

use std::sync::Arc;

use anyhow::Result;
use trackyard_kernels::Device;
use trackyard_model::ModelSpec;

use self::cache::ExpertCache;
use self::catalog::Catalog;
use self::streamer::Streamer;
use super::call::{Executor, Origin};
use crate::memory::MemoryPlan;
use crate::metrics::EngineMetrics;

/// Puts the executors of copies that the plan has memory for before the others.
pub(crate) fn with_copies<D: Device>(
    device: &Arc<D>,
    spec: &ModelSpec,
    plan: &MemoryPlan,
    metrics: &EngineMetrics,
    others: Vec<Box<dyn Executor<D>>>,
) -> Result<Vec<Box<dyn Executor<D>>>> {
    let origin = others.last().and_then(|executor| executor.origin());
    let (Some(memory), Some(Origin { shards, host_pace })) = (plan.copies, origin) else {
        return Ok(others);
    };
    let catalog = || Catalog::new(device, spec, plan.rank.tracks(spec.tracks()), &shards);
    let mut all: Vec<Box<dyn Executor<D>>> = Vec::new();
    if memory.most_cached_bytes > 0 {
        all.push(Box::new(ExpertCache::start(catalog(), memory, metrics.clone())?));
    }
    if let Some(pace) = host_pace.filter(|_| memory.streamed_batch > 0) {
        let (batch, mode) = (memory.streamed_batch, plan.options.streaming);
        all.push(Box::new(Streamer::start(catalog(), batch, mode, pace, metrics)?));
    }
    Ok(all.into_iter().chain(others).collect())
}
