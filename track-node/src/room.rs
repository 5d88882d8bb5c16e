//! How a track node divides its memory, and the forward pass that fits it.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use trackyard_kernels::Device;
use trackyard_metrics::Metrics;
use trackyard_model::{Model, ModelSpec};
use trackyard_wire::dispatch::MAX_ROWS;
use trackyard_wire::group::Capacity;

use crate::dispatch::Dispatcher;
use crate::encoder::Encoder;
use crate::experts::Experts;
use crate::forward::Forward;
use crate::group::Seat;
use crate::memory::Division;
use crate::metrics::TrackMetrics;
use crate::paging::{Demand, Paging, page_layout, state_layouts};
use crate::request::Limits;
use crate::tiles::TileShape;
use crate::{ExpertsAt, Options};

/// What a node has room for.
#[derive(Clone)]
pub(crate) struct Room {
    pub seat: Seat,
    pub capacity: Capacity,
    /// Of recurrent states, if the node has such layers.
    pub states: Option<Capacity>,
    page_bytes: u64,
    nccl: bool,
    pub demand: Demand,
    pub limits: Limits,
    pub adapters: AdapterRoom,
    pub grammar_bytes: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct AdapterRoom {
    pub bytes: u64,
    /// For the parts of experts that are on another device of this process.
    pub expert_device_bytes: Option<u64>,
}

/// The sizes of what a track node caches for its sequences.
pub struct CacheSizes {
    demand: Demand,
    page_bytes: u64,
    /// One sequence's state, over all recurrent layers.
    pub state_bytes: u64,
}

impl CacheSizes {
    pub fn new(
        device: &impl Device,
        spec: &ModelSpec,
        tracks: Range<usize>,
        chunk_tokens: usize,
    ) -> Result<Self> {
        let (paging, mut page_bytes) = (Paging::of(spec)?, 0);
        for track in tracks.clone() {
            page_bytes +=
                (paging.caches * device.cache_page_bytes(page_layout(spec, track)?)) as u64;
        }
        let layouts = state_layouts(spec, tracks).into_iter();
        let state_bytes = layouts.map(|layout| device.cache_page_bytes(layout) as u64).sum();
        Ok(Self {
            demand: Demand { windows: paging.windows, chunk_tokens },
            page_bytes,
            state_bytes,
        })
    }

    /// The keys and values of one sequence of this length.
    pub fn kv_bytes(&self, tokens: usize) -> u64 {
        self.page_bytes * self.demand.pages(tokens) as u64
    }

    /// The smallest `--kv-cache` with which so many sequences of this length are sure to run together.
    pub fn cache_bytes(&self, sequences: u64, tokens: usize) -> u64 {
        let (kv, states) = (sequences * self.kv_bytes(tokens), sequences * self.state_bytes);
        // States get half of the cache if they can use it, and never more.
        if states == 0 { kv } else { 2 * kv.max(states) + self.kv_bytes(1) + self.state_bytes }
    }
}

/// `kept` pages may hold prefixes in the host's memory.
fn capacity(device: &impl Device, pages: u64, kept: u64) -> Capacity {
    let [pages, kept] = [pages, kept].map(|count| count.min(u32::MAX.into()) as usize);
    match device.caches_on_host() || kept == 0 {
        true => Capacity { pages, idle_pages: kept, host_pages: 0 },
        false => Capacity { pages, idle_pages: pages, host_pages: kept },
    }
}

impl Room {
    /// The KV cache gets its share of the memory, and no more than can ever be used.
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
        let tracks = seat.tracks(spec.tracks());
        let CacheSizes { demand, page_bytes, state_bytes } =
            CacheSizes::new(device, spec, tracks.clone(), options.chunk_tokens)?;
        let own_experts =
            if matches!(experts, ExpertsAt::Track) { spec.expert_bytes(tracks.clone()) } else { 0 };
        let one_page = page_bytes * demand.pages(1) as u64 + state_bytes;
        let weights = spec.track_bytes(tracks) + own_experts;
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
        let (shares, is_cache_fixed) = (options.shares, options.kv_cache_bytes.is_some());
        let spare = (options.memory_bytes - weights).min(shares.spare_bytes.unwrap_or(u64::MAX));
        let Division { mut cache_bytes, adapter_bytes, grammar_bytes } =
            shares.divide(spare, least_cache, is_cache_fixed, device.caches_on_host())?;
        // States get at most half of either, but for the one that a sequence needs.
        let kept_bytes = options.prefix_cache_bytes / if state_bytes > 0 { 2 } else { 1 };
        let states = kept_bytes.checked_div(state_bytes).map(|kept| {
            let room = ((cache_bytes - one_page) / 2 / state_bytes).max(1);
            let count = room.min((kept + options.max_running as u64).min(u32::MAX.into()));
            cache_bytes -= count * state_bytes;
            capacity(device, count, kept)
        });
        let pages = cache_bytes / page_bytes;
        let usable = options.max_running * demand.pages(spec.context_tokens);
        let kv_pages = usable.min(pages.min(u32::MAX.into()) as usize);
        let limits = Limits {
            vocab_size: spec.vocab_size,
            context_tokens: demand.context_tokens(kv_pages, spec.context_tokens),
            tile: spec.encoder.as_ref().map(|encoder| TileShape {
                bytes: 3 * encoder.tile_pixels().pow(2),
                tokens: encoder.tile_tokens(),
            }),
        };
        let capacity = capacity(device, kv_pages as u64, kept_bytes / page_bytes);
        let is_apart = matches!(experts, ExpertsAt::Device(_));
        let adapters = AdapterRoom {
            bytes: adapter_bytes + cache_bytes - kv_pages as u64 * page_bytes,
            expert_device_bytes: is_apart.then_some(shares.expert_device_bytes),
        };
        let nccl = options.nccl;
        Ok(Self {
            seat,
            capacity,
            states,
            page_bytes,
            nccl,
            demand,
            limits,
            adapters,
            grammar_bytes,
        })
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
        metrics.states.set(self.states.map_or(0, |states| states.pages) as i64);
        metrics.kv_page_bytes.set(self.page_bytes as i64);
        let encoder = model.spec.encoder.as_ref().filter(|_| self.seat.leads());
        let encoder = encoder
            .map(|spec| Encoder::load(device.clone(), &model, spec, self.demand.chunk_tokens))
            .transpose()?;
        Ok((
            Forward::load(
                device,
                model,
                (self.seat, self.nccl),
                experts,
                (self.capacity, self.states.unwrap_or_default()),
                encoder,
                metrics.clone(),
            )?,
            metrics,
        ))
    }
}
