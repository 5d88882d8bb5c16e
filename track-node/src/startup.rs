//! From the cluster's model record to an engine that is ready to run.

use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use bytesize::ByteSize;
use trackyard_cluster::{Node, Peers, Role};
use trackyard_kernels::{Device, PAGE_TOKENS};
use trackyard_model::{Checkpoint, ModelSpec};
use trackyard_placement::ShardId;
use trackyard_service::spawn_thread;
use trackyard_wire::dispatch::MAX_ROWS;

use crate::dispatch::Dispatcher;
use crate::engine::Engine;
use crate::experts::Experts;
use crate::forward::Forward;
use crate::intake::Intake;
use crate::metrics::TrackMetrics;
use crate::request::Limits;
use crate::scheduler::Scheduler;
use crate::{ExpertsAt, Options};

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        let rows = self.chunk_tokens + self.max_running;
        ensure!(
            rows <= MAX_ROWS,
            "--chunk-tokens and --max-running add up to {rows}, over {MAX_ROWS}"
        );
        Ok(())
    }
}

/// Pages for the KV cache: what memory allows, and no more than can ever be used.
pub(crate) fn kv_pages(
    device: &impl Device,
    spec: &ModelSpec,
    experts: &ExpertsAt,
    options: &Options,
) -> Result<usize> {
    let layers = spec.layers.iter().map(|layer| device.cache_page_bytes(&layer.attention.shape));
    let page_bytes = layers.sum::<usize>() as u64;
    let own_experts = matches!(experts, ExpertsAt::Track);
    let weights = spec.track_bytes() + if own_experts { spec.expert_bytes() } else { 0 };
    let least_cache = options.kv_cache_bytes.unwrap_or(page_bytes);
    ensure!(
        weights.saturating_add(least_cache) <= options.memory_bytes,
        "too little memory: the weights take {} and the KV cache {}, but the track may use {} on {}",
        ByteSize(weights),
        ByteSize(least_cache),
        ByteSize(options.memory_bytes),
        device.describe()
    );
    let pages = options.kv_cache_bytes.unwrap_or(options.memory_bytes - weights) / page_bytes;
    ensure!(
        pages > 0,
        "too little memory: one page of the KV cache takes {}",
        ByteSize(page_bytes)
    );
    let usable = options.max_running * spec.context_tokens.div_ceil(PAGE_TOKENS);
    Ok(usable.min(pages.min(u32::MAX.into()) as usize))
}

pub(crate) async fn start<D: Device>(
    node: &Node,
    device: Arc<D>,
    experts: ExpertsAt,
    options: Options,
) -> Result<(Intake, Engine<D>)> {
    options.check()?;
    let record = node.cluster.clone().wait_for_model(&node.readiness).await?;
    node.readiness.wait_for(format!("{record} to load"));
    let weights = record.weights.parse().map_err(Error::msg)?;
    let checkpoint = Checkpoint::find_pinned(&record.source, &record.pin, weights).await?;
    let pages = kv_pages(&*device, &checkpoint.spec, &experts, &options)?;
    let model = Arc::new(checkpoint.weights().await?);
    let limits = Limits::new(&model.spec, pages);
    let remote = matches!(experts, ExpertsAt::Nodes);
    node.member.send_modify(|member| {
        (member.model, member.context_tokens) = (record.identity(), limits.context_tokens);
        if !remote {
            member.shards = model.spec.shards().map(|(l, e, _)| ShardId::new(l, e)).collect();
        }
    });

    let dispatch =
        || Dispatcher::new(Peers::new(node, &[Role::Expert]), options.expert_wait, &node.metrics);
    let (dispatcher, metrics) = (remote.then(dispatch).transpose()?, node.metrics.clone());
    let forward = spawn_thread("loader", move || {
        let experts = Experts::load(experts, dispatcher, &device, &model, &metrics)?;
        Forward::load(device, model, experts, pages)
    });
    let forward = forward.await??;

    let metrics = TrackMetrics::new(&node.metrics)?;
    metrics.kv_pages.set(pages as i64);
    let capacity = options.max_running + options.max_waiting;
    let (intake, requests) = Intake::new(limits, capacity, metrics.clone());
    let scheduler = Scheduler::new(pages, options.chunk_tokens, options.max_running);
    Ok((intake, Engine::new(requests, scheduler, forward, metrics)))
}
