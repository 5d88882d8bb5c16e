//! Holds prediction layers to transformers, and draft models to the answers without them.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, mpsc};

use serde_json::Value;
use trackyard_generation::{Generation, Sampling, ScoredToken};
use trackyard_kernels::Sampler;
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_metrics::Metrics;
use trackyard_model::{Checkpoint, Fetch, Model, Weights};

use super::runner::Runner;
use crate::*;

const FAMILIES: [&str; 6] =
    ["glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "qwen3_next", "qwen3_5_moe_text", "qwen4_exp"];

fn fixture(name: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    folder.join(name).display().to_string()
}

async fn open(name: &str) -> Model {
    let checkpoint = Checkpoint::find(&fixture(name), None, Some(Weights::Bf16)).await.unwrap();
    checkpoint.weights(Fetch::WholeFiles).await.unwrap()
}

fn cpu() -> Arc<Cpu> {
    Cpu::new(Isa::fastest(), NonZeroUsize::MIN).unwrap().into()
}

fn options(draft_tokens: usize) -> Options {
    Options {
        draft_tokens,
        chunk_tokens: Some(11),
        micro_batches: Some(2),
        ..Options::small(64 << 20)
    }
}

fn load(model: &Arc<Model>, options: Options) -> (Forward<Cpu>, MemoryPlan) {
    let (device, metrics, experts) = (cpu(), &Metrics::unregistered(), ExpertsAt::Track);
    let plan = MemoryPlan::new(&*device, &model.spec, GroupRank::ALONE, &experts, options).unwrap();
    let executors = experts.load(&device, model, 0..1, metrics).unwrap();
    let heartbeat = Heartbeat::default();
    (Forward::load(device, model.clone(), &plan, executors, metrics, heartbeat).unwrap(), plan)
}

fn generate(
    (forward, plan): (Forward<Cpu>, MemoryPlan),
    drafter: impl Drafter + 'static,
    generations: &[Generation],
) -> Vec<Vec<ScoredToken>> {
    let limits = plan.limits;
    let engine = Engine::new(forward, plan, Box::new(drafter), Box::new(()));
    Solo { engine, limits }.generate(generations).unwrap()
}

/// Passes on all last states, and always proposes token 7.
struct Recorder(mpsc::Sender<Vec<f32>>);

impl Drafter for Recorder {
    fn propose(&mut self, drafts: &[Draft], _: &mut Forecast) -> Vec<Option<Proposal>> {
        drafts.iter().map(|_| Some(Proposal { token: 7, chance: 1.0 })).collect()
    }

    fn wanted_states(&mut self, _: u64, _: usize, positions: Range<usize>) -> usize {
        positions.len()
    }

    fn take_states(&mut self, _: u64, _: usize, states: &[f32]) {
        self.0.send(states.into()).unwrap();
    }

    fn forget(&mut self, _: u64) {}
}

fn last_states(model: &Arc<Model>, generation: Generation, draft_tokens: usize) -> Vec<f32> {
    let (sender, states) = mpsc::channel();
    generate(load(model, options(draft_tokens)), Recorder(sender), &[generation]);
    states.into_iter().flatten().collect()
}

fn only(token: u32, vocabulary: usize) -> Sampler {
    let mut allowed = vec![0; vocabulary.div_ceil(32)];
    allowed[token as usize / 32] = 1 << (token % 32);
    Sampler { allowed, ..Sampler::default() }
}

#[tokio::test]
async fn prediction_layers_agree_with_transformers_from_safetensors_and_from_gguf() {
    for (family, suffix) in FAMILIES.into_iter().flat_map(|it| [(it, ""), (it, ".gguf")]) {
        let text = std::fs::read_to_string(fixture(&format!("prediction/{family}.json"))).unwrap();
        let reference: Value = serde_json::from_str(&text).unwrap();
        let tokens: Vec<u32> = serde_json::from_value(reference["tokens"].clone()).unwrap();
        let expected: Vec<f32> = serde_json::from_value(reference["logprobs"].clone()).unwrap();
        let model = Arc::new(open(&format!("prediction/{family}{suffix}")).await);
        let prompt = Generation { prompt: tokens.clone(), max_tokens: 1, ..Generation::default() };
        let states = last_states(&model, prompt, 0);

        let (layer, (target, plan)) =
            (model.prediction_layer().unwrap().unwrap(), load(&model, options(0)));
        let memory = DraftMemory::new(&*cpu(), &layer.spec, &plan.options).unwrap();
        let mut runner = Runner::load(&target, &plan, layer, memory).unwrap();
        let mut context = runner.new_context(1);
        let pairs = states.chunks(model.spec.state_width()).zip(expected).enumerate();
        let errors = pairs.map(|(position, (state, expected))| {
            let known = &tokens[..position + 2];
            context.take_states(position, [state].into_iter());
            context.follow(known);
            let sampler = only(tokens[position + 2], model.spec.vocab_size);
            let rows = context.catch_up(known, 1);
            let found = runner.run(vec![(rows, Some(sampler))]).unwrap().0.remove(0).unwrap();
            // This draft token is rejected, and must leave no trace.
            runner.run(vec![(context.speculate(3, found.state), None)]).unwrap();
            (found.scored.logprob - expected).abs()
        });
        let mut errors: Vec<_> = errors.collect();
        errors.sort_by(f32::total_cmp);
        assert_eq!(errors.len(), tokens.len() - 2);
        // Rounding may change the choice of an expert at a few positions.
        assert!(errors[errors.len() * 9 / 10] < 0.03, "{family}{suffix}: {errors:?}");
    }
}

/// Returns a request whose tokens are 7 more often than not.
fn biased(seed: u64, max_tokens: u32) -> Generation {
    let logit_bias = vec![(7, 31.0), (8, 30.0)];
    let sampling = Sampling { seed, logit_bias, ..Sampling::default() };
    Generation { prompt: (0..30).collect(), max_tokens, sampling, ..Generation::default() }
}

#[tokio::test]
async fn a_drafter_gets_no_state_of_a_rejected_token() {
    let model = Arc::new(open("prediction/qwen3_next").await);
    let [plain, drafted] = [0, 4].map(|most| last_states(&model, biased(1, 40), most));
    assert_eq!(plain.len(), 69 * model.spec.state_width());
    assert_eq!(plain, drafted);
}

/// Makes a drafter's time seem free, so that a test does not depend on the clock.
struct Free(ModelDrafter<Cpu>);

impl Drafter for Free {
    fn propose(&mut self, drafts: &[Draft], step: &mut Forecast) -> Vec<Option<Proposal>> {
        step.seconds = 1000.0;
        self.0.propose(drafts, step)
    }

    fn forget(&mut self, sequence: u64) {
        self.0.forget(sequence);
    }
}

#[tokio::test]
async fn a_model_that_drafts_for_itself_is_always_right_since_it_has_the_same_draws() {
    for name in ["granitemoe-bf16", "families/gpt_oss", "families/qwen3_next", "families/qwen4_exp"]
    {
        let model = Arc::new(open(name).await);
        let sampled = |seed| Generation {
            sampling: Sampling { seed, frequency_penalty: 0.5, ..Sampling::default() },
            ..biased(seed, 50)
        };
        let generations = [sampled(1), sampled(2)];
        let expected = generate(load(&model, options(0)), NgramDrafter::default(), &generations);

        let (target, plan) = load(&model, options(4));
        let memory = DraftMemory::new(&*cpu(), &model.spec, &plan.options).unwrap();
        let drafter = ModelDrafter::load(&target, &plan, open(name).await, memory).unwrap();
        let metrics = target.metrics.clone();
        assert_eq!(generate((target, plan), Free(drafter), &generations), expected, "{name}");
        let (drafted, accepted) = (metrics.drafted.get(), metrics.accepted.get());
        assert!(accepted == drafted && drafted > 50, "{name}: {accepted} of {drafted}");
    }
}
