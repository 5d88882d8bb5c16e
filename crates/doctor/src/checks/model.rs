//! Checks a tiny model through the same scheduler and forward pass that serve requests.

use std::sync::Arc;

use anyhow::Result;
use serde_json::json;
use trackyard_engine::{ExpertsAt, Options, Solo};
use trackyard_generation::{Generation, ScoredToken};
use trackyard_kernels::Device;
use trackyard_model::{Model, ModelSpec, Weights};

use super::Checker;
use crate::data::generation;

const VOCABULARY: usize = 150;

fn load<D: Device>(device: &Arc<D>, format: Weights, chunk_tokens: usize) -> Result<Solo<D>> {
    let config = json!({
        "model_type": "granitemoe", "vocab_size": VOCABULARY, "hidden_size": 72,
        "intermediate_size": 41, "num_hidden_layers": 2, "num_attention_heads": 6,
        "num_key_value_heads": 2, "num_local_experts": 7, "num_experts_per_tok": 3,
        "embedding_multiplier": 8.0, "attention_multiplier": 0.3, "logits_scaling": 0.5,
    });
    let options = Options { chunk_tokens: Some(chunk_tokens), ..Options::small(2 << 20) };
    let model = Arc::new(Model::random(ModelSpec::from_config(config, Some(format))?));
    Solo::load(device.clone(), model, ExpertsAt::Track, &options)
}

fn logprobs(tokens: &[ScoredToken]) -> Vec<f32> {
    tokens.iter().map(|token| token.logprob).collect()
}

pub(super) fn check<D: Device>(checker: &mut Checker<D>, format: Weights) -> Result<()> {
    let asked = Generation { score_prompt: true, ..generation(1, VOCABULARY, 50, 30) };
    let others = [2, 3].map(|seed| generation(seed, VOCABULARY, 9 * seed as usize, 20));
    let batch = [&others[..], std::slice::from_ref(&asked)].concat();
    let decoded = load(&checker.device, format, 13)?.generate(&batch)?.pop().unwrap_or_default();

    let prompt = asked.prompt[..1].iter().copied().chain(decoded.iter().map(|token| token.id));
    let scoring = [Generation { prompt: prompt.collect(), max_tokens: 0, ..asked }];
    let prefilled = logprobs(&load(&checker.device, format, 512)?.generate(&scoring)?.concat());
    let expected = logprobs(&load(&checker.reference, format, 512)?.generate(&scoring)?.concat());
    // Rounding can tip the gate to another expert, which is most of this error.
    checker.close(format!("tiny model {format}"), &prefilled, &expected, 0.03);
    checker.same(
        format!("tiny model {format}, decoded in a batch"),
        &logprobs(&decoded),
        &prefilled,
    );
    Ok(())
}
