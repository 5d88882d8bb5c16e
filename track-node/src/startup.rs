//! From the cluster's model record to an engine that is ready to run.

use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use bytesize::ByteSize;
use trackyard_cluster::{Node, Peers, Role};
use trackyard_experts::Shards;
use trackyard_kernels::{Device, PAGE_TOKENS};
use trackyard_model::{Checkpoint, ModelSpec};
use trackyard_placement::ShardId;
use trackyard_service::spawn_thread;
use trackyard_wire::dispatch::MAX_ROWS;

use crate::Options;
use crate::dispatch::Dispatcher;
use crate::engine::Engine;
use crate::forward::{Experts, Forward};
use crate::intake::Intake;
use crate::metrics::TrackMetrics;
use crate::request::Limits;
use crate::scheduler::Scheduler;

/// Pages for the KV cache: what memory allows, and no more than can ever be used.
fn kv_pages(device: &impl Device, spec: &ModelSpec, options: &Options) -> Result<usize> {
    let layers = spec.layers.iter().map(|layer| device.cache_page_bytes(&layer.attention.shape));
    let page_bytes = layers.sum::<usize>() as u64;
    let weights = spec.track_bytes() + if options.local_experts { spec.expert_bytes() } else { 0 };
    let least_cache = options.kv_cache_bytes.unwrap_or(page_bytes);
    ensure!(
        weights.saturating_add(least_cache) <= options.memory_bytes,
        "too little memory: the weights take {} and the KV cache {}, but the track may use {}",
        ByteSize(weights),
        ByteSize(least_cache),
        ByteSize(options.memory_bytes)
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
    options: Options,
) -> Result<(Intake, Engine<D>)> {
    let rows = options.chunk_tokens + options.max_running;
    ensure!(rows <= MAX_ROWS, "--chunk-tokens and --max-running add up to {rows}, over {MAX_ROWS}");
    let record = node.cluster.clone().wait_for_model(&node.readiness).await?;
    node.readiness.wait_for(format!("{record} to load"));
    let weights = record.weights.parse().map_err(Error::msg)?;
    let checkpoint = Checkpoint::find_pinned(&record.source, &record.pin, weights).await?;
    let pages = kv_pages(&*device, &checkpoint.spec, &options)?;
    let model = Arc::new(checkpoint.weights().await?);
    let limits = Limits {
        vocab_size: model.spec.vocab_size,
        context_tokens: model.spec.context_tokens.min(pages * PAGE_TOKENS),
    };
    node.member.send_modify(|member| {
        (member.model, member.context_tokens) = (record.identity(), limits.context_tokens);
        if options.local_experts {
            member.shards = model.spec.shards().map(|(l, e, _)| ShardId::new(l, e)).collect();
        }
    });

    let experts = if options.local_experts {
        Experts::Local(Shards::new(device.clone(), model.clone(), &node.metrics)?)
    } else {
        let peers = Peers::new(node, &[Role::Expert]);
        Experts::Remote(Box::new(Dispatcher::new(peers, options.expert_wait, &node.metrics)?))
    };
    let forward = spawn_thread("loader", move || Forward::load(device, model, experts, pages));
    let forward = forward.await??;

    let metrics = TrackMetrics::new(&node.metrics)?;
    metrics.kv_pages.set(pages as i64);
    let capacity = options.max_running + options.max_waiting;
    let (intake, requests) = Intake::new(limits, capacity, metrics.clone());
    let scheduler = Scheduler::new(pages, options.chunk_tokens, options.max_running);
    Ok((intake, Engine::new(requests, scheduler, forward, metrics)))
}
