//! Decides how many pages each pool gets, and what is left for adapters and grammars.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use trackyard_kernels::Device;
use trackyard_model::ModelSpec;

use super::shares::Division;
use super::sizes::CacheSizes;
use crate::executor::ExpertsAt;
use crate::group::GroupRank;
use crate::options::Options;
use crate::request::Limits;
use crate::step::{Capacity, MAX_STEP_ROWS};
use crate::tiles::TileShape;

/// What one node of a track group has memory for.
#[derive(Clone)]
pub struct MemoryPlan {
    pub rank: GroupRank,
    pub options: Options,
    pub(crate) sizes: CacheSizes,
    /// The capacity of each pool. The first pool always holds keys and values.
    pub capacities: Vec<Capacity>,
    pub limits: Limits,
    pub adapters: AdapterMemory,
    pub grammar_bytes: u64,
}

/// The memory for LoRA adapters.
#[derive(Clone, Copy)]
pub struct AdapterMemory {
    pub bytes: u64,
    /// The memory for the experts' parts, if the experts are on another device of this process.
    pub expert_device_bytes: Option<u64>,
}

/// Returns the capacity of a pool, of whose pages `kept` may hold prefixes in host memory.
fn capacity(device: &impl Device, pages: u64, kept: u64) -> Capacity {
    let [pages, kept] = [pages, kept].map(|count| count.min(u32::MAX.into()) as usize);
    match device.caches_on_host() || kept == 0 {
        true => Capacity { pages, idle_pages: kept, host_pages: 0 },
        false => Capacity { pages, idle_pages: pages, host_pages: kept },
    }
}

/// Divides the caches' memory among the pools. No pool gets more than can ever be used.
fn capacities(
    device: &impl Device,
    sizes: &CacheSizes,
    context_tokens: usize,
    mut cache_bytes: u64,
    options: &Options,
) -> Vec<Capacity> {
    let CacheSizes { demand, page_bytes, state_bytes, .. } = sizes;
    let mut capacities = vec![Capacity::default(); page_bytes.len()];
    let mut kept_bytes =
        if options.privacy.shares_caches() { options.prefix_cache_bytes } else { 0 };
    // States get at most half of either memory, except for the one state that a sequence needs.
    if let Some(pool) = demand.state_pool().filter(|_| *state_bytes > 0) {
        kept_bytes /= 2;
        let kept = kept_bytes / state_bytes;
        let most = ((cache_bytes - sizes.kv_bytes(1) - state_bytes) / 2 / state_bytes).max(1);
        let count = most.min((kept + options.max_running as u64).min(u32::MAX.into()));
        cache_bytes -= count * state_bytes;
        capacities[pool] = capacity(device, count, kept);
    }
    // The other pools share the rest in the proportions that a full context needs.
    for pool in sizes.kv_pools() {
        let pages = |bytes: u64| {
            let share = u128::from(bytes) * u128::from(sizes.pool_bytes(pool, context_tokens));
            (share / u128::from(sizes.kv_bytes(context_tokens))) as u64 / page_bytes[pool]
        };
        let usable = options.max_running * demand.pages(pool, context_tokens);
        capacities[pool] =
            capacity(device, pages(cache_bytes).min(usable as u64), pages(kept_bytes));
    }
    capacities
}

impl MemoryPlan {
    /// Fails with the sizes involved if the weights and the smallest cache do not fit.
    pub fn new(
        device: &impl Device,
        spec: &ModelSpec,
        rank: GroupRank,
        experts: &ExpertsAt,
        options: Options,
    ) -> Result<Self> {
        let rows = options.chunk_tokens + options.max_running;
        ensure!(
            rows <= MAX_STEP_ROWS,
            "--chunk-tokens and --max-running add up to {rows}, over {MAX_STEP_ROWS}"
        );
        let tracks = rank.tracks(spec.tracks());
        let sizes = CacheSizes::new(device, spec, tracks.clone(), options.chunk_tokens)?;
        let own_experts =
            if matches!(experts, ExpertsAt::Track) { spec.expert_bytes(tracks.clone()) } else { 0 };
        let one_page = sizes.kv_bytes(1) + sizes.state_bytes;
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
        let Division { cache_bytes, adapter_bytes, grammar_bytes } =
            shares.divide(spare, least_cache, is_cache_fixed, device.caches_on_host())?;
        let capacities = capacities(device, &sizes, spec.context_tokens, cache_bytes, &options);
        let pools = capacities.iter().zip(&sizes.page_bytes);
        let used_bytes: u64 = pools.map(|(pool, bytes)| pool.pages as u64 * bytes).sum();
        let is_apart = matches!(experts, ExpertsAt::Device(_));
        let adapters = AdapterMemory {
            bytes: adapter_bytes + cache_bytes - used_bytes,
            expert_device_bytes: is_apart.then_some(shares.expert_device_bytes),
        };
        let limits = Limits {
            vocab_size: spec.vocab_size,
            context_tokens: sizes
                .demand
                .context_tokens(&capacities[sizes.kv_pools()], spec.context_tokens),
            tile: spec.encoder.as_ref().map(TileShape::of),
        };
        Ok(Self { rank, options, sizes, capacities, limits, adapters, grammar_bytes })
    }

    pub fn kv_pools(&self) -> usize {
        self.sizes.kv_pools().len()
    }

    /// Returns the length of the longest sequence, if the first pools had these capacities.
    pub fn context_tokens(&self, capacities: &[Capacity]) -> usize {
        self.sizes.demand.context_tokens(capacities, self.limits.context_tokens)
    }
}
