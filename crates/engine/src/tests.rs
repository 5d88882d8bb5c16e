//! Runs whole engines on tiny models with random weights, through each of the seams.

use std::num::NonZeroUsize;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use bytes::Bytes;
use serde_json::{Value, json};
use trackyard_experts::Shards;
use trackyard_generation::{Event, Failure, FinishReason, Generation, Sampling, ScoredToken};
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_kernels::{Backend, KvFormat, RowOps};
use trackyard_metrics::Metrics;
use trackyard_model::{Model, ModelSpec, Weights};
use trackyard_privacy::Privacy;

mod copies;

use crate::executor::ThisDevice;
use crate::*;

const VOCABULARY: u32 = 150;
const EXPERTS: usize = 7;

fn cpu() -> Arc<Cpu> {
    Cpu::new(Isa::fastest(), NonZeroUsize::MIN).unwrap().into()
}

fn spec(particulars: Value) -> ModelSpec {
    let mut config = json!({
        "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 24, "head_dim": 8,
        "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 3,
        "max_position_embeddings": 256,
    });
    config.as_object_mut().unwrap().extend(particulars.as_object().unwrap().clone());
    ModelSpec::from_config(config, Some(Weights::Q8)).unwrap()
}

fn plain() -> ModelSpec {
    spec(json!({"model_type": "mixtral", "num_hidden_layers": 2, "num_local_experts": EXPERTS}))
}

/// Returns a model with full attention, one with a window too, and one with recurrent layers and a
/// shared expert.
fn models() -> [Arc<Model>; 3] {
    let windowed = spec(json!({
        "model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": EXPERTS,
        "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"],
    }));
    let recurrent = spec(json!({
        "model_type": "qwen3_next", "num_hidden_layers": 2, "num_experts": EXPERTS,
        "moe_intermediate_size": 24, "shared_expert_intermediate_size": 24,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2, "linear_num_value_heads": 2,
        "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    }));
    [plain(), windowed, recurrent].map(|spec| Model::random(spec).into())
}

fn options() -> Options {
    Options::small(16 << 20)
}

fn generation(seed: u32, prompt_tokens: u32) -> Generation {
    Generation {
        prompt: (0..prompt_tokens).map(|at| (seed + at * at) % VOCABULARY).collect(),
        max_tokens: 12,
        sampling: Sampling { seed: seed.into(), ..Sampling::default() },
        ..Generation::default()
    }
}

/// The second prompt is scored, and the third starts with the first.
fn generations() -> [Generation; 3] {
    [generation(1, 40), Generation { score_prompt: true, ..generation(2, 9) }, generation(1, 45)]
}

fn solo(model: &Arc<Model>, options: Options) -> Solo<Cpu> {
    Solo::load(cpu(), model.clone(), ExpertsAt::Track, &options).unwrap()
}

/// Runs each generation by itself, with no cache and no drafts.
fn expected(model: &Arc<Model>) -> Vec<Vec<ScoredToken>> {
    let mut solo = solo(model, options());
    generations().into_iter().flat_map(|it| solo.generate(&[it]).unwrap()).collect()
}

fn on_device(model: &Arc<Model>, experts: impl Fn(usize) -> bool) -> Box<dyn Executor<Cpu>> {
    let shards = Shards::new(cpu(), &model.spec, &Metrics::unregistered()).unwrap();
    for (layer, expert, _) in model.spec.shards().filter(|it| experts(it.1)) {
        shards.load(model, layer, expert).unwrap();
    }
    Box::new(ThisDevice::new(shards))
}

fn load(
    model: &Arc<Model>,
    rank: GroupRank,
    options: Options,
    executors: Vec<Box<dyn Executor<Cpu>>>,
) -> (Forward<Cpu>, MemoryPlan) {
    let plan = MemoryPlan::new(&*cpu(), &model.spec, rank, &ExpertsAt::Track, options).unwrap();
    let (metrics, heartbeat) = (&Metrics::unregistered(), Heartbeat::default());
    (Forward::load(cpu(), model.clone(), &plan, executors, metrics, heartbeat).unwrap(), plan)
}

fn assemble(
    model: &Arc<Model>,
    options: Options,
    executors: Vec<Box<dyn Executor<Cpu>>>,
    drafter: impl Drafter + 'static,
) -> (Solo<Cpu>, EngineMetrics) {
    let (forward, plan) = load(model, GroupRank::ALONE, options, executors);
    let (metrics, limits) = (forward.metrics.clone(), plan.limits);
    (Solo { engine: Engine::new(forward, plan, Box::new(drafter), Box::new(())), limits }, metrics)
}

fn add(engine: &mut Engine<Cpu>, generation: Generation) -> mpsc::Receiver<Event> {
    let (sink, events) = mpsc::channel();
    engine.add(Arrival::new(generation, Tiles::default(), None, Box::new(sink), Box::new(())));
    events
}

fn tokens(events: &mpsc::Receiver<Event>) -> Vec<ScoredToken> {
    let token = |event| match event {
        Event::Prompt(token) | Event::Token(token) => Some(token),
        _ => None,
    };
    events.try_iter().filter_map(token).collect()
}

#[test]
fn batches_chunks_micro_batches_and_the_prefix_cache_change_no_bit() {
    for model in models() {
        let options = Options {
            chunk_tokens: Some(11),
            micro_batches: Some(3),
            prefix_cache_bytes: 1 << 20,
            ..options()
        };
        let executors = vec![on_device(&model, |_| true)];
        let (mut solo, metrics) = assemble(&model, options, executors, NgramDrafter::default());
        let expected = expected(&model);
        assert_eq!(expected.iter().map(Vec::len).collect::<Vec<_>>(), [12, 20, 12]);
        for _ in 0..2 {
            assert_eq!(solo.generate(&generations()).unwrap(), expected);
        }
        assert!(metrics.prefix_hits.get() >= 64);
        assert_eq!((metrics.kv_pages_used.get(), metrics.states_used.get()), (0, 0));
    }
}

#[test]
fn no_division_of_the_pairs_among_executors_changes_a_bit() {
    for model in models() {
        let other = ExpertsAt::Device(Box::new(Arc::into_inner(cpu()).unwrap()));
        let mut executors = vec![on_device(&model, |it| it < 2), on_device(&model, |it| it < 4)];
        executors.extend(other.load(&cpu(), &model, 0..1, &Metrics::unregistered()).unwrap());
        let shards: Vec<_> = executors.iter().filter_map(|it| it.local_shards()).collect();
        let options = Options { micro_batches: Some(2), ..options() };
        let (mut solo, _) = assemble(&model, options, executors, NgramDrafter::default());
        assert_eq!(solo.generate(&generations()).unwrap(), expected(&model));
        // Each expert has run on the first executor that holds it, and only there.
        for (shards, own) in shards.iter().zip([0..2, 2..4, 4..EXPERTS]) {
            let mut counts = (shards.token_counts)();
            counts.retain(|(_, tokens)| *tokens > 0);
            assert!(!counts.is_empty() && counts.iter().all(|([.., it], _)| own.contains(it)));
        }
    }
}

#[test]
fn an_expert_that_nothing_runs_fails_the_step() {
    let [model, ..] = models();
    let executors = vec![on_device(&model, |it| it == 0), on_device(&model, |it| it == 1)];
    let (mut solo, _) = assemble(&model, options(), executors, NgramDrafter::default());
    let error = solo.generate(&generations()).unwrap_err().to_string();
    assert!(error.starts_with("nothing runs expert"), "{error}");
}

/// Knows each answer, and gets every fourth token wrong.
struct Oracle {
    texts: Vec<Vec<u32>>,
    forgotten: mpsc::Sender<u64>,
}

impl Drafter for Oracle {
    fn propose(&mut self, drafts: &[Draft], _: &mut Forecast) -> Vec<Option<Proposal>> {
        let propose = |draft: &Draft| {
            let at = draft.tokens.len() + draft.draft.len();
            let right = self.texts.iter().find(|text| text.starts_with(draft.tokens))?.get(at)?;
            Some(Proposal {
                token: (right + u32::from(at.is_multiple_of(4))) % VOCABULARY,
                chance: 1.0,
            })
        };
        drafts.iter().map(propose).collect()
    }

    fn forget(&mut self, sequence: u64) {
        self.forgotten.send(sequence).unwrap();
    }
}

#[test]
fn a_drafter_saves_steps_and_changes_no_bit_whether_it_is_right_or_wrong() {
    for model in models() {
        let (generation, expected) = (generation(1, 40), expected(&model).remove(0));
        let text = generation.prompt.iter().copied().chain(expected.iter().map(|it| it.id));
        let (forgotten, ended) = mpsc::channel();
        let oracle = Oracle { texts: vec![text.collect()], forgotten };
        let options = Options { draft_tokens: 4, ..options() };
        let (mut solo, metrics) =
            assemble(&model, options, vec![on_device(&model, |_| true)], oracle);
        assert_eq!(solo.generate(&[generation]).unwrap(), [expected]);
        let (drafted, accepted) = (metrics.drafted.get(), metrics.accepted.get());
        assert!(0 < accepted && accepted < drafted, "{accepted} of {drafted}");
        assert_eq!(metrics.step_seconds.get_sample_count() + accepted, 12);
        assert_eq!(ended.try_iter().count(), 1);
    }
}

#[test]
fn layerwise_predicts_what_serving_does_and_shows_every_feed_forward() {
    for model in models() {
        let prompts = [generation(1, 40).prompt, generation(2, 9).prompt];
        let mut seen = Vec::new();
        let mut watch = |layer, all: &mut [FeedForward]| {
            seen.extend(all.iter().map(|it| (layer, it.inputs.len() / 32, it.pairs.len())));
            Ok(())
        };
        let mut layerwise =
            Layerwise::run(&cpu(), &model, &prompts, KvFormat::F16, Some(&mut watch)).unwrap();
        assert_eq!(seen, [(0, 40, 120), (0, 9, 27), (1, 40, 120), (1, 9, 27)]);
        let served = expected(&model).remove(1);
        for (all, token) in layerwise.logprobs(1, 0..9).unwrap().iter().zip(served) {
            // The two sum the softmax in different orders.
            assert!((all[token.id as usize] - token.logprob).abs() < 1e-5);
        }
    }
}

/// Has no working expert.
struct Unreachable;

impl Executor<Cpu> for Unreachable {
    fn submit(
        &mut self,
        _: &Cpu,
        _: Call<Cpu>,
        _: &mut <Cpu as Backend>::Scratch,
        _: &mut <Cpu as Backend>::Sums,
    ) -> Result<()> {
        Ok(())
    }

    fn collect(&mut self, _: &Cpu, _: usize, _: &mut <Cpu as Backend>::Sums) -> Result<()> {
        Err(Failure::Unavailable("no copy".into()).into())
    }

    fn free_buffers(&mut self) {}

    fn local_shards(&self) -> Option<LocalShards> {
        None
    }
}

#[test]
fn a_missing_shard_or_group_fails_the_queue_too_and_the_engine_goes_on() {
    let [model, ..] = models();
    let options = Options { max_running: 1, ..options() };
    let (Solo { mut engine, .. }, _) =
        assemble(&model, options, vec![Box::new(Unreachable)], NgramDrafter::default());
    for failure in [Failure::Unavailable("no copy".into()), Failure::Interrupted("gone".into())] {
        let streams = generations().map(|generation| add(&mut engine, generation));
        let group: Result<&mut dyn Group<Cpu>, _> = match failure {
            Failure::Unavailable(_) => Ok(&mut Alone),
            _ => Err(failure.clone()),
        };
        assert!(engine.step(group).unwrap());
        for events in streams {
            assert_eq!(events.try_iter().last(), Some(Event::Failed(failure.clone())));
        }
        assert!(!engine.step(Ok(&mut Alone)).unwrap());
    }
}

enum Sent {
    Order(Order),
    State(Vec<f32>),
}

/// One end of a group of two, joined by channels.
struct Member {
    rank: usize,
    to_other: mpsc::Sender<Sent>,
    from_other: mpsc::Receiver<Sent>,
}

impl Member {
    fn send(&self, message: Sent) -> Result<()> {
        self.to_other.send(message).map_err(|_| anyhow::anyhow!("the other member has left"))
    }
}

impl Group<Cpu> for Member {
    fn id(&self) -> u64 {
        1
    }

    fn capacity(&self, _: usize, own: Capacity) -> Capacity {
        Capacity { pages: own.pages.min(12), ..own }
    }

    fn announce(&mut self, step: &Step) -> Result<()> {
        self.send(Sent::Order(Order::Step(step.clone())))
    }

    fn announce_wipe(&mut self, wipe: &Wipe) -> Result<()> {
        self.send(Sent::Order(Order::Wipe(wipe.clone())))
    }

    fn export_page(&mut self, _: &PageCopy) -> Result<Vec<Bytes>> {
        panic!("a private group exports no page");
    }

    fn import_page(&mut self, _: &PageCopy, _: Vec<Bytes>) -> Result<()> {
        panic!("a private group imports no page");
    }

    fn hand_in(&mut self, _: Bytes) -> Result<()> {
        panic!("a private group exports no page");
    }

    fn sync(&mut self, cpu: &Cpu, point: SyncPoint<Cpu>) -> Result<()> {
        let (own, other) = (self.rank, 1 - self.rank);
        if let Some(state) = point.states.get(own).filter(|_| other < point.readers) {
            self.send(Sent::State(cpu.download_rows(state)?))?;
        }
        if let Some(state) = point.states.get_mut(other).filter(|_| own < point.readers) {
            let Sent::State(values) = self.from_other.recv()? else { panic!("out of turn") };
            cpu.upload_rows(&values, point.width, state)?;
        }
        Ok(())
    }

    fn abort(&mut self, failure: &Failure) {
        panic!("rank {} has failed: {failure}", self.rank);
    }
}

#[test]
fn a_private_group_of_two_gives_what_one_node_gives_with_the_same_tracks() {
    let model = &Arc::new(Model::random(plain().for_group(2).unwrap()));
    let options = Options { privacy: Privacy::Private, prefix_cache_bytes: 1 << 20, ..options() };
    let load = |rank| {
        let executors = vec![on_device(model, |_| true)];
        load(model, GroupRank { rank, nodes: 2 }, options.clone(), executors)
    };
    let [(to_follower, from_lead), (to_lead, from_follower)] = [(); 2].map(|()| mpsc::channel());
    let mut follower = Follower::new(load(1).0);
    let following = std::thread::spawn(move || {
        let mut group = Member { rank: 1, to_other: to_lead, from_other: from_lead };
        let mut wipes = 0;
        while let Ok(Sent::Order(order)) = group.from_other.recv() {
            wipes += usize::from(matches!(order, Order::Wipe(_)));
            follower.obey(order, &mut group).unwrap();
        }
        wipes
    });

    let (forward, plan) = load(0);
    let metrics = forward.metrics.clone();
    let mut engine = Engine::new(forward, plan, Box::new(NgramDrafter::default()), Box::new(()));
    let mut group = Member { rank: 0, to_other: to_follower, from_other: from_follower };
    let streams = generations().map(|generation| add(&mut engine, generation));
    while engine.step(Ok(&mut group)).unwrap() {}
    drop(group);
    assert_eq!(streams.iter().map(tokens).collect::<Vec<_>>(), expected(model));
    assert_eq!((metrics.kv_pages.get(), metrics.kv_pages_kept.get()), (12, 0));
    assert!(following.join().unwrap() > 0);
}

#[test]
fn a_sequence_that_outgrows_the_cache_is_interrupted_and_a_shorter_one_finishes() {
    let [model, ..] = models();
    let sizes = CacheSizes::new(&*cpu(), &model.spec, 0..1, 64, KvFormat::F16).unwrap();
    let options = Options { kv_cache_bytes: Some(sizes.kv_bytes(48)), ..options() };
    let Solo { mut engine, limits } = solo(&model, options);
    assert_eq!(limits.context_tokens, 48);
    let streams = [45, 9].map(|tokens| add(&mut engine, generation(1, tokens)));
    while engine.step(Ok(&mut Alone)).unwrap() {}
    let [long, short] = streams.map(|events| events.try_iter().last());
    assert!(matches!(long, Some(Event::Failed(Failure::Interrupted(_)))), "{long:?}");
    assert_eq!(short, Some(Event::Finished(FinishReason::Length)));
}
