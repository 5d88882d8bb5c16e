//! Every generated token has its logprob, wherever its text goes.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::fixtures::*;
use super::harness::*;
use crate::TextModel;

const HARMONY: [&str; 4] = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"];
const CALL_SAMPLE: &str = r#"<tool_call>
{"name": "sample_function", "arguments": {"sample_key": sample_value"#;
/// Answers with think tags. Each `*` stands for a run of random tokens.
const THINKING: [&str; 4] = [
    "*",
    "<think>*</think>*",
    "<think>*</think>\n<tool_call>\n{\"name\": \"go\", \"arguments\": {\"to\": \"*\"}}\n</tool_call>",
    "*\n<tool_call>\n{\"name\": \"go\", \"arguments\": {\"to\": \"*\"}}\n</tool_call>",
];
const ON_CHANNELS: [&str; 2] = [
    "<|channel|>analysis<|message|>*<|end|><|start|>assistant<|channel|>final<|message|>*",
    "<|channel|>commentary to=functions.go *<|message|>{\"to\": \"*\"}",
];

fn caller(special: &[&str]) -> TextModel {
    let tokenizer = tokenizer_with(special);
    let template = format!(
        "{{# </think> #}}{{% if not add_generation_prompt %}}sample_purpose {CALL_SAMPLE}{{% endif %}}-"
    );
    let config = json!({"chat_template": template, "eos_token": "</s>"});
    model(json!({"tokenizer.json": tokenizer, "tokenizer_config.json": config}))
}

fn logprobs_of(choice: &Value) -> Vec<f32> {
    let logprobs = &choice["logprobs"];
    let positions = logprobs["content"].as_array().into_iter().flatten().map(|it| &it["logprob"]);
    let all = positions.chain(logprobs["token_logprobs"].as_array().into_iter().flatten());
    all.map(|it| it.as_f64().unwrap() as f32).collect()
}

async fn check(shape: usize, runs: [Vec<u32>; 2], max_tokens: usize) {
    let model = caller(if shape < THINKING.len() { &[] } else { &HARMONY });
    let (written, mut tokens) = ([&THINKING[..], &ON_CHANNELS].concat()[shape], Vec::new());
    for (index, text) in written.split('*').enumerate() {
        tokens.extend(index.checked_sub(1).into_iter().flat_map(|run| &runs[run]));
        tokens.extend(model.encoder.encode(text, false, &|_| Ok(())).unwrap().ids);
    }
    tokens.push(END);
    let expected: Vec<_> = tokens.iter().take(max_tokens).map(|&id| logprob(id)).collect();
    let mut script = Script::writing(tokens);
    script.context_tokens = 1000;
    let server = Server::with(model, script, None);
    // The stop string never comes, but its start holds text back.
    let common = json!({"max_tokens": max_tokens, "stop": "a€!"});
    let in_chat = chat(json!({"logprobs": true, "tools": [{"function": {"name": "go"}}]}));
    for (path, body) in [(CHAT, in_chat), (COMPLETIONS, completion(json!({"logprobs": 0})))] {
        let body = merged(body, common.clone());
        let whole = server.answer(path, body.clone()).await;
        if path == CHAT && expected.len() < max_tokens {
            let has_calls = whole["choices"][0]["finish_reason"] == "tool_calls";
            assert_eq!(has_calls, written.contains("go"), "{whole}");
        }
        assert_eq!(whole["usage"]["completion_tokens"], expected.len());
        assert_eq!(logprobs_of(&whole["choices"][0]), expected, "{whole}");
        let chunks = server.chunks(path, body).await;
        let streamed = chunks.iter().flat_map(|chunk| logprobs_of(&chunk["choices"][0]));
        assert_eq!(streamed.collect::<Vec<_>>(), expected);
    }
}

/// Generates whole characters of up to four tokens, tokens that straddle two, and bytes that form
/// none.
fn run() -> impl Strategy<Value = Vec<u32>> {
    let characters = prop::sample::select(vec!["a", " ", "\n", "ü", "€", "🚂"]).prop_map(ids);
    let strays = prop_oneof![FIRST_PIECE..FIRST_ADDED, Just(0xE2), Just(0x82)];
    let piece = prop_oneof![3 => characters, 1 => strays.prop_map(|id| vec![id])];
    prop::collection::vec(piece, 0..6).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn every_generated_token_has_its_logprob(
        shape in 0..THINKING.len() + ON_CHANNELS.len(),
        runs in [run(), run()],
        max_tokens in 1..160_usize,
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(check(shape, runs, max_tokens));
    }
}

#[tokio::test]
async fn a_stream_gives_the_logprobs_of_reasoning_with_its_text() {
    let server = Server::with(caller(&[]), Script::writing(ids("<think>Zürich</think>ok")), None);
    let chunks = server.chunks(CHAT, chat(json!({"logprobs": true}))).await;
    let mut choices = chunks.iter().map(|chunk| &chunk["choices"][0]);
    let umlaut = choices.find(|choice| choice["delta"]["reasoning_content"] == "ü").unwrap();
    assert_eq!(logprobs_of(umlaut), [0xC3, 0xBC].map(logprob));
}
