//! Decides how many pages each pool gets, and what is left for adapters and grammars.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use trackyard_kernels::{Device, PAGE_TOKENS};
use trackyard_model::{ModelSpec, Retention};

use super::copies::{CopyMemory, Wanted};
use super::shares::Division;
use super::sizes::CacheSizes;
use crate::executor::ExpertsAt;
use crate::group::GroupRank;
use crate::options::Options;
use crate::request::Limits;
use crate::step::{Capacity, MAX_STEP_ROWS};
use crate::tiles::TileShape;

/// Beside an expert cache, idle prefixes keep this part of a GPU's pages. The rest go to the host.
const IDLE_PART: usize = 4;

/// What one node of a track group has memory for.
#[derive(Clone)]
pub struct MemoryPlan {
    pub rank: GroupRank,
    pub options: Options,
    pub sizes: CacheSizes,
    /// The capacity of each pool. The first pool always holds keys and values.
    pub capacities: Vec<Capacity>,
    pub limits: Limits,
    pub adapters: AdapterMemory,
    pub grammar_bytes: u64,
    /// The memory for copies of experts, if the track makes any.
    pub copies: Option<CopyMemory>,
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

/// Returns a pool's pages out of `bytes`, where a sequence takes `pages` of them and `each` bytes
/// in all the pools that share this memory.
fn share(bytes: u64, pages: u64, each: u64) -> u64 {
    (u128::from(bytes) * u128::from(pages) / u128::from(each)) as u64
}

/// Divides the caches' memory among the pools. No pool gets more than can ever be used.
fn capacities(
    device: &impl Device,
    sizes: &CacheSizes,
    context_tokens: usize,
    mut cache_bytes: u64,
    options: &Options,
) -> Vec<Capacity> {
    let CacheSizes { demand, page_bytes, .. } = sizes;
    let mut capacities = vec![Capacity::default(); page_bytes.len()];
    let mut kept_bytes =
        if options.privacy.shares_caches() { options.prefix_cache_bytes } else { 0 };
    let (bounded, growing) = sizes.bounded_and_growing();
    // States and windows get at most half of either memory, except for what one sequence needs.
    if !bounded.is_empty() {
        let lengths = (1..=context_tokens.div_ceil(PAGE_TOKENS)).map(|pages| pages * PAGE_TOKENS);
        let fits = |&tokens: &usize| sizes.kv_bytes(tokens) + sizes.state_bytes <= cache_bytes;
        let longest = lengths.take_while(fits).last().unwrap_or(1);
        let each = sizes.bytes_in(&bounded, longest);
        kept_bytes /= 2;
        let most = ((cache_bytes - sizes.bytes_in(&growing, 1) - each) / 2).max(each);
        let bytes = most.min(kept_bytes.saturating_add(options.max_running as u64 * each));
        for &pool in &bounded {
            let pages = |bytes: u64| share(bytes, demand.pages(pool, longest) as u64, each);
            capacities[pool] = capacity(device, pages(bytes), pages(kept_bytes));
            cache_bytes -= capacities[pool].pages as u64 * page_bytes[pool];
        }
    }
    // The other pools share the rest in the proportions that a full context needs.
    for &pool in &growing {
        let (own, all) =
            (demand.pages(pool, context_tokens), sizes.bytes_in(&growing, context_tokens));
        let pages = |bytes: u64| share(bytes, own as u64, all);
        let usable = (options.max_running * own) as u64;
        capacities[pool] = capacity(device, pages(cache_bytes).min(usable), pages(kept_bytes));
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
        let chunk_tokens = options.chunk_tokens(spec);
        let rows = chunk_tokens + options.max_running;
        ensure!(
            rows <= MAX_STEP_ROWS,
            "--chunk-tokens and --max-running add up to {rows}, over {MAX_STEP_ROWS}"
        );
        ensure!(
            options.privacy.shares_caches() || spec.tables().next().is_none(),
            "--private cannot serve a model with embedding tables on disk, since the page cache would \
             show which tokens it has seen"
        );
        let tracks = rank.tracks(spec.tracks());
        let sizes = CacheSizes::new(device, spec, tracks.clone(), chunk_tokens, options.kv_format)?;
        let own_experts =
            if matches!(experts, ExpertsAt::Track) { spec.expert_bytes(tracks.clone()) } else { 0 };
        let one_page = sizes.kv_bytes(1) + sizes.state_bytes;
        let wanted = Wanted::of(device, spec, tracks.clone(), experts, &options)?;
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
        // Copies of experts get what a fixed KV cache leaves, which otherwise goes to adapters.
        let Division { cache_bytes, adapter_bytes, grammar_bytes } = shares.divide(
            spare,
            least_cache,
            is_cache_fixed && wanted.is_none(),
            device.caches_on_host(),
        )?;
        let copies = wanted.map(|wanted| wanted.memory(cache_bytes, least_cache));
        let kv_bytes =
            options.kv_cache_bytes.unwrap_or(copies.map_or(cache_bytes, |it| it.shared_bytes));
        let mut capacities = capacities(device, &sizes, spec.context_tokens, kv_bytes, &options);
        if copies.is_some_and(|it| it.most_cached_bytes > 0) {
            let on_gpu = capacities.iter_mut().filter(|pool| pool.host_pages > 0);
            on_gpu.for_each(|pool| pool.idle_pages = pool.pages.div_ceil(IDLE_PART));
        }
        let pools = capacities.iter().zip(&sizes.page_bytes);
        let used_bytes: u64 = pools.map(|(pool, bytes)| pool.pages as u64 * bytes).sum();
        let unused_bytes = if copies.is_some() { 0 } else { cache_bytes - used_bytes };
        let is_apart = matches!(experts, ExpertsAt::Device(_));
        let adapters = AdapterMemory {
            bytes: adapter_bytes + unused_bytes,
            expert_device_bytes: is_apart.then_some(shares.expert_device_bytes),
        };
        let limits = Limits {
            vocab_size: spec.vocab_size,
            context_tokens: sizes
                .demand
                .context_tokens(&capacities[sizes.kv_pools()], spec.context_tokens),
            tile: spec.encoder.as_ref().map(TileShape::of),
        };
        Ok(Self { rank, options, sizes, capacities, limits, adapters, grammar_bytes, copies })
    }

    /// Returns the most prompt tokens in one step.
    pub fn chunk_tokens(&self) -> usize {
        self.sizes.demand.chunk_tokens
    }

    /// Returns the number of pages in the longest prefix that can be kept for nobody.
    pub fn kept_prefix_pages(&self) -> usize {
        let groups = &self.sizes.demand.groups;
        let kept = self.capacities.iter().enumerate().map(|(pool, it)| {
            let growing =
                groups.iter().filter(|it| it.pool == pool && it.retention == Retention::All);
            let pages = it.idle_pages.min(it.pages) + it.host_pages;
            // A pool of windows or states holds a prefix of any length, or none.
            pages.checked_div(growing.count()).unwrap_or(if pages > 0 { usize::MAX } else { 0 })
        });
        kept.min().unwrap_or(0)
    }

    pub fn kv_pools(&self) -> usize {
        self.sizes.kv_pools().len()
    }

    /// Returns the length of the longest sequence, if the first pools had these capacities.
    pub fn context_tokens(&self, capacities: &[Capacity]) -> usize {
        self.sizes.demand.context_tokens(capacities, self.limits.context_tokens)
    }
}
