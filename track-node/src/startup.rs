//! From a model and a seat to a forward pass that is ready to run.

use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use bytesize::ByteSize;
use trackyard_cluster::Node;
use trackyard_kernels::Device;
use trackyard_model::{Checkpoint, Fetch, Model, ModelSpec};
use trackyard_placement::ShardId;
use trackyard_service::{Metrics, spawn_thread};
use trackyard_wire::dispatch::MAX_ROWS;
use trackyard_wire::group::Capacity;

use crate::dispatch::Dispatcher;
use crate::experts::Experts;
use crate::forward::Forward;
use crate::group::{Seat, take_rank};
use crate::metrics::TrackMetrics;
use crate::paging::{Demand, Paging, cache_shape};
use crate::request::Limits;
use crate::{ExpertsAt, Options};

/// What a node has room for.
#[derive(Clone)]
pub(crate) struct Room {
    pub seat: Seat,
    pub capacity: Capacity,
    page_bytes: u64,
    nccl: bool,
    pub demand: Demand,
    pub limits: Limits,
}

impl Room {
    /// The KV cache gets what memory allows, and no more than can ever be used.
    pub fn new(
        device: &impl Device,
        spec: &ModelSpec,
        seat: Seat,
        experts: &ExpertsAt,
        options: &Options,
    ) -> Result<Self> {
        let rows = options.chunk_tokens + options.max_running;
        ensure!(
            rows <= MAX_ROWS,
            "--chunk-tokens and --max-running add up to {rows}, over {MAX_ROWS}"
        );
        let (paging, tracks, mut page_bytes) = (Paging::of(spec)?, seat.tracks(spec.tracks()), 0);
        for track in tracks.clone() {
            page_bytes +=
                (paging.caches * device.cache_page_bytes(&cache_shape(spec, track)?)) as u64;
        }
        let demand = Demand { windows: paging.windows, chunk_tokens: options.chunk_tokens };
        let own_experts =
            if matches!(experts, ExpertsAt::Track) { spec.expert_bytes(tracks.clone()) } else { 0 };
        let (weights, one_page) =
            (spec.track_bytes(tracks) + own_experts, page_bytes * demand.pages(1) as u64);
        let least_cache = options.kv_cache_bytes.unwrap_or(one_page);
        ensure!(
            weights.saturating_add(least_cache) <= options.memory_bytes,
            "too little memory: the weights take {} and the KV cache {}, but the track may use {} on {}",
            ByteSize(weights),
            ByteSize(least_cache),
            ByteSize(options.memory_bytes),
            device.describe()
        );
        ensure!(
            least_cache >= one_page,
            "too little memory: one page of the KV cache takes {}",
            ByteSize(one_page)
        );
        let pages = options.kv_cache_bytes.unwrap_or(options.memory_bytes - weights) / page_bytes;
        let usable = options.max_running * demand.pages(spec.context_tokens);
        let kv_pages = usable.min(pages.min(u32::MAX.into()) as usize);
        let limits = Limits {
            vocab_size: spec.vocab_size,
            context_tokens: demand.context_tokens(kv_pages, spec.context_tokens),
        };
        let kept = (options.prefix_cache_bytes / page_bytes).min(u32::MAX.into()) as usize;
        let capacity = match device.caches_on_host() || kept == 0 {
            true => Capacity { pages: kv_pages, idle_pages: kept, host_pages: 0 },
            false => Capacity { pages: kv_pages, idle_pages: kv_pages, host_pages: kept },
        };
        Ok(Self { seat, capacity, page_bytes, nccl: options.nccl, demand, limits })
    }

    pub fn load<D: Device>(
        &self,
        (device, model): (Arc<D>, Arc<Model>),
        (experts, dispatcher): (ExpertsAt, Option<Dispatcher>),
        metrics: &Metrics,
    ) -> Result<(Forward<D>, TrackMetrics)> {
        let tracks = self.seat.tracks(model.spec.tracks());
        let experts = Experts::load(experts, dispatcher, &device, &model, tracks, metrics)?;
        let metrics = TrackMetrics::new(metrics, experts.metrics())?;
        metrics.kv_pages.set(self.capacity.pages as i64);
        metrics.kv_page_bytes.set(self.page_bytes as i64);
        Ok((
            Forward::load(
                device,
                model,
                (self.seat, self.nccl),
                experts,
                self.capacity,
                metrics.clone(),
            )?,
            metrics,
        ))
    }
}

pub(crate) async fn start<D: Device>(
    node: &Node,
    device: Arc<D>,
    experts: ExpertsAt,
    options: &Options,
) -> Result<(Room, Forward<D>, TrackMetrics)> {
    let record = node.cluster.clone().wait_for_model(&node.readiness).await?;
    node.member.send_modify(|member| member.model = record.identity());
    node.readiness.wait_for(format!("the files of {record}"));
    let weights = record.weights.parse().map_err(Error::msg)?;
    let mut checkpoint = Checkpoint::pinned(&record.source, &record.pin, &record.config, weights)?;
    checkpoint.spec = checkpoint.spec.for_group(record.tracks)?;
    let seat = Seat { rank: take_rank(node, record.tracks).await?, nodes: record.tracks };
    node.readiness.wait_for(format!("{record} to load"));
    let room = Room::new(&*device, &checkpoint.spec, seat, &experts, options)?;
    let needs_little = matches!(experts, ExpertsAt::Nodes) && !checkpoint.spec.experts.is_empty();
    let fetch = if needs_little { Fetch::KeptRanges } else { Fetch::WholeFiles };
    let model = Arc::new(checkpoint.weights(fetch).await?);

    let mut dispatcher = None;
    if matches!(experts, ExpertsAt::Nodes) {
        dispatcher = Some(Dispatcher::new(node, options)?);
    } else {
        let tracks = seat.tracks(model.spec.tracks());
        let own = model.spec.shards().filter(|(id, ..)| tracks.contains(&id.track));
        let shards = own.map(|(id, expert, _)| ShardId::on_track(id.track, id.layer, expert));
        node.member.send_modify(|member| member.shards = shards.collect());
    }
    let metrics = node.metrics.clone();
    spawn_thread("loader", move || {
        let (forward, metrics) = room.load((device, model), (experts, dispatcher), &metrics)?;
        Ok((room, forward, metrics))
    })
    .await?
}
