//! Runs the expert cache and streaming, with a CPU in the place of the GPU.

use std::io::Write;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use trackyard_model::LayerId;

use super::*;

fn beside() -> ExpertsAt {
    ExpertsAt::Device(Box::new(Arc::into_inner(cpu()).unwrap()))
}

fn copying(model: &Arc<Model>, options: Options) -> Solo<Cpu> {
    Solo::load(cpu(), model.clone(), beside(), &options).unwrap()
}

fn all_bytes(model: &Model) -> u64 {
    model.spec.expert_bytes(0..1)
}

fn pairs_per_token(solo: &Solo<Cpu>) -> f64 {
    let shards = solo.engine.forward.local_shards();
    let counts = shards.iter().flat_map(|shards| (shards.token_counts)()).map(|it| it.1);
    counts.sum::<u64>() as f64 / solo.metrics().tokens.get() as f64
}

/// Repeats `round` until it returns true, since the filler works in its own time.
fn until(mut round: impl FnMut() -> bool) {
    let start = Instant::now();
    while !round() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
    }
}

#[test]
fn no_cache_and_no_streaming_changes_a_bit() {
    for model in models() {
        let mut plain = solo(&model, options());
        let expected = plain.generate(&generations()).unwrap();
        for (thirds, streaming) in [
            (1, Streaming::Never),
            (3, Streaming::Never),
            (0, Streaming::Always),
            (1, Streaming::Always),
        ] {
            let bytes = all_bytes(&model) * thirds / 3;
            // So little memory makes streaming take several batches.
            let memory_bytes = model.spec.track_bytes(0..1) + 5 * all_bytes(&model) + (64 << 10);
            let options = Options {
                memory_bytes,
                expert_cache_bytes: Some(bytes),
                streaming,
                micro_batches: Some(2),
                ..options()
            };
            let mut solo = copying(&model, options);
            until(|| {
                assert_eq!(solo.generate(&generations()).unwrap(), expected);
                bytes == 0 || solo.metrics().expert_cache_hits.get() > 100
            });
            let metrics = solo.metrics();
            assert!(metrics.expert_cache_bytes.get() as u64 <= bytes);
            assert_eq!(metrics.streamed_pairs.get() > 0, streaming == Streaming::Always);
            assert_eq!(pairs_per_token(&solo), pairs_per_token(&plain), "each pair runs once");
        }
    }
}

#[test]
fn the_kv_cache_takes_memory_from_the_experts_and_gives_it_back() {
    let [model, ..] = models();
    let sizes = CacheSizes::new(&*cpu(), &model.spec, 0..1, 64, KvFormat::F16).unwrap();
    let (experts, kv) = (all_bytes(&model), 4 * sizes.kv_bytes(256));
    assert!(experts < kv / 2);
    let memory_bytes = model.spec.track_bytes(0..1) + kv;
    let mut solo =
        copying(&model, Options { memory_bytes, expert_cache_bytes: Some(u64::MAX), ..options() });
    let long = [1, 2, 3, 4].map(|seed| generation(seed, 244));
    let expected = super::solo(&model, options()).generate(&long).unwrap();
    let cached = solo.metrics().expert_cache_bytes.clone();
    for _ in 0..2 {
        until(|| solo.generate(&generations()).is_ok() && cached.get() as u64 == experts);
        let streams = long.clone().map(|generation| add(&mut solo.engine, generation));
        let mut least = experts;
        while solo.engine.step(Ok(&mut Alone)).unwrap() {
            least = least.min(cached.get() as u64);
        }
        assert_eq!(streams.iter().map(tokens).collect::<Vec<_>>(), expected);
        assert_eq!((least, solo.metrics().preemptions.get()), (0, 0));
    }
}

/// Passes calls on, but its shards cannot be read while the gate is locked.
struct Gated {
    inner: Box<dyn Executor<Cpu>>,
    source: Arc<GatedSource>,
}

struct GatedSource {
    shards: Arc<dyn ShardSource>,
    gate: Mutex<()>,
    asked: mpsc::Sender<()>,
}

impl ShardSource for GatedSource {
    fn export(
        &self,
        layer: LayerId,
        expert: usize,
        out: &mut dyn Write,
    ) -> trackyard_kernels::Result<()> {
        let _ = self.asked.send(());
        drop(self.gate.lock());
        self.shards.export(layer, expert, out)
    }
}

impl Executor<Cpu> for Gated {
    fn submit(
        &mut self,
        cpu: &Cpu,
        call: Call<Cpu>,
        scratch: &mut <Cpu as Backend>::Scratch,
        out: &mut <Cpu as Backend>::Sums,
    ) -> Result<()> {
        self.inner.submit(cpu, call, scratch, out)
    }

    fn collect(&mut self, cpu: &Cpu, index: usize, out: &mut <Cpu as Backend>::Sums) -> Result<()> {
        self.inner.collect(cpu, index, out)
    }

    fn free_buffers(&mut self) {}

    fn local_shards(&self) -> Option<LocalShards> {
        None
    }

    fn origin(&self) -> Option<Origin> {
        Some(Origin { shards: self.source.clone(), host_pace: None })
    }
}

#[test]
fn a_copy_that_hangs_holds_up_no_token() {
    let ([model, ..], metrics, (asked, asks)) =
        (models(), Metrics::unregistered(), mpsc::channel());
    let inner = beside().load(&cpu(), &model, 0..1, &metrics).unwrap().remove(0);
    let source = Arc::new(GatedSource {
        shards: inner.origin().unwrap().shards,
        gate: Mutex::new(()),
        asked,
    });
    let options = Options { expert_cache_bytes: Some(u64::MAX), ..options() };
    let plan = MemoryPlan::new(&*cpu(), &model.spec, GroupRank::ALONE, &beside(), options).unwrap();
    let executors = vec![Box::new(Gated { inner, source: source.clone() }) as _];
    let forward =
        Forward::load(cpu(), model.clone(), &plan, executors, &metrics, Heartbeat::default())
            .unwrap();
    let (limits, drafter) = (plan.limits, Box::new(NgramDrafter::default()));
    let mut solo = Solo { engine: Engine::new(forward, plan, drafter, Box::new(())), limits };

    let closed = source.gate.lock();
    solo.generate(&generations()).unwrap();
    asks.recv().unwrap();
    assert_eq!(solo.generate(&generations()).unwrap(), expected(&model));
    assert_eq!(solo.metrics().expert_cache_hits.get(), 0);
    drop(closed);
    until(|| solo.generate(&generations()).is_ok() && solo.metrics().expert_cache_hits.get() > 0);
}
