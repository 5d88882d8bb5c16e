//! Keeps hot experts in the device's memory that the KV cache does not use.
//!
//! A thread of its own makes the copies, and holds no lock meanwhile. Steps only look them up, so
//! an expert that is on its way simply runs where it ran before.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use trackyard_experts::DeviceCall;
use trackyard_experts::hot::{HALF_LIFE_TOKENS, HotExperts, MARGIN, Swap};
use trackyard_kernels::{Device, Pair};

use super::catalog::{Catalog, Place, is_plain};
use crate::executor::call::{Call, Executor, LocalShards};
use crate::memory::CopyMemory;
use crate::metrics::EngineMetrics;

/// The pause after a copy has failed, such as when no live node holds the expert.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

struct State<D: Device> {
    hot: HotExperts,
    /// The copies by their numbers. One that is on its way is held, but not here yet.
    mlps: Vec<Option<Arc<D::Mlp>>>,
}

pub(super) struct ExpertCache<D: Device> {
    catalog: Arc<Catalog<D>>,
    /// This is dropped before `filler`, whose thread ends when it wakes to find the state gone.
    state: Arc<Mutex<State<D>>>,
    /// The copies that the last call runs. Holding them keeps the filler from overwriting them.
    in_use: BTreeMap<usize, Arc<D::Mlp>>,
    memory: CopyMemory,
    filler: Waker,
    metrics: EngineMetrics,
}

/// A thread that is woken a last time when this is dropped.
struct Waker(Thread);

impl Drop for Waker {
    fn drop(&mut self) {
        self.0.unpark();
    }
}

impl<D: Device> State<D> {
    /// Returns the number of the next expert to copy, and the copy that it replaces.
    fn next_swap(&mut self) -> Option<(usize, Option<D::Mlp>)> {
        let is_idle =
            |it: usize| self.mlps[it].as_ref().is_some_and(|it| Arc::strong_count(it) == 1);
        let Swap { wanted, victim } = self.hot.next_swap(is_idle)?;
        Some((wanted, victim.and_then(|it| Arc::into_inner(self.mlps[it].take()?))))
    }
}

/// Makes the swaps that are due, each time that it is woken, until the cache is dropped.
fn fill<D: Device>(
    catalog: &Catalog<D>,
    mut copier: D::Copier,
    state: &Weak<Mutex<State<D>>>,
    metrics: &EngineMetrics,
) {
    let mut has_failed = false;
    while let Some(swap) = state.upgrade().map(|state| state.lock().next_swap()) {
        let Some((number, spare)) = swap else {
            thread::park();
            continue;
        };
        let copied = catalog.copy(&mut copier, number, spare).map(Arc::new);
        let Some(state) = state.upgrade() else { return };
        let mut state = state.lock();
        match &copied {
            // The KV cache may have taken its place meanwhile.
            Ok(mlp) => state.mlps[number] = state.hot.is_held(number).then(|| mlp.clone()),
            Err(_) => state.hot.forget(number),
        }
        metrics.expert_cache_bytes.set(state.hot.held_bytes() as i64);
        drop(state);
        metrics.expert_cache_fills.inc_by(copied.is_ok().into());
        let had_failed = std::mem::replace(&mut has_failed, copied.is_err());
        if let Err(cause) = copied {
            if !had_failed {
                tracing::warn!("cannot copy an expert to the expert cache: {cause}");
            }
            thread::sleep(RETRY_PAUSE);
        }
    }
}

impl<D: Device> ExpertCache<D> {
    pub fn start(
        catalog: Arc<Catalog<D>>,
        memory: CopyMemory,
        metrics: EngineMetrics,
    ) -> Result<Self> {
        let hot = HotExperts::new(&catalog.sizes, HALF_LIFE_TOKENS, MARGIN);
        let state = Arc::new(Mutex::new(State { hot, mlps: vec![None; catalog.entries.len()] }));
        let (own, weak, counters) = (catalog.clone(), Arc::downgrade(&state), metrics.clone());
        let copier = catalog.device.new_copier()?;
        let builder = thread::Builder::new().name("expert-cache".into());
        let filler =
            Waker(builder.spawn(move || fill(&own, copier, &weak, &counters))?.thread().clone());
        Ok(Self { catalog, state, in_use: BTreeMap::new(), memory, filler, metrics })
    }
}

impl<D: Device> Executor<D> for ExpertCache<D> {
    fn take_pairs(&mut self, call: &DeviceCall<D>, pairs: &mut Vec<Pair>) -> Vec<Pair> {
        let (Place { index, first }, queries) = (self.catalog.places[&call.layer], pairs.len());
        self.in_use.clear();
        let mut state = self.state.lock();
        let plain = pairs.iter().filter(|pair| is_plain(call, pair));
        state.hot.observe(index, call.adapters.len(), plain.map(|pair| pair.expert as usize));
        let is_hit = |pair: &mut Pair| {
            let number = first + pair.expert as usize;
            let found = state.mlps[number].as_ref().filter(|_| is_plain(call, pair));
            found.map(|mlp| self.in_use.entry(number).or_insert_with(|| mlp.clone())).is_some()
        };
        let hits: Vec<_> = pairs.extract_if(.., is_hit).collect();
        drop(state);
        self.metrics.expert_cache_queries.inc_by(queries as u64);
        self.metrics.expert_cache_hits.inc_by(hits.len() as u64);
        if index + 1 == self.catalog.sizes.len() {
            self.filler.0.unpark();
        }
        hits
    }

    fn submit(
        &mut self,
        device: &D,
        call: Call<D>,
        scratch: &mut D::Scratch,
        out: &mut D::Sums,
    ) -> Result<()> {
        let rows = call.rows;
        let (_, mut routes) = call.download(device)?;
        let numbers = self.catalog.renumber(rows.layer, &mut routes.pairs);
        let mlps: Vec<_> = numbers.iter().map(|number| &*self.in_use[number]).collect();
        Ok(device.run_copies(&mlps, rows.input, &routes, scratch, out)?)
    }

    fn collect(&mut self, _: &D, _: usize, _: &mut D::Sums) -> Result<()> {
        Ok(())
    }

    fn free_buffers(&mut self) {}

    fn local_shards(&self) -> Option<LocalShards> {
        Some(self.catalog.local_shards())
    }

    fn leave_room(&mut self, kv_bytes: u64) {
        let CopyMemory { shared_bytes, most_cached_bytes, .. } = self.memory;
        let mut state = self.state.lock();
        state.hot.limit_bytes = shared_bytes.saturating_sub(kv_bytes).min(most_cached_bytes);
        state.hot.shed().into_iter().for_each(|number| state.mlps[number] = None);
        self.metrics.expert_cache_bytes.set(state.hot.held_bytes() as i64);
        self.filler.0.unpark();
    }
}
