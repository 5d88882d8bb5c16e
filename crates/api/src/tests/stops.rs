//! The fields that decide where an answer ends, and `suffix`.

use serde_json::{Value, json};

use super::fixtures::*;
use super::harness::*;

async fn text(server: &Server, fields: Value) -> String {
    let whole = server.answer(COMPLETIONS, completion(fields.clone())).await["choices"][0].take();
    assert_eq!(
        whole["text"],
        pieces(&server.chunks(COMPLETIONS, completion(fields)).await, "/text").concat()
    );
    format!("{} {}", whole["text"].as_str().unwrap(), whole["finish_reason"].as_str().unwrap())
}

#[tokio::test]
async fn a_stop_token_or_string_is_shown_only_on_request() {
    let server = Server::writing("ab.cd.e");
    let dot = json!({"stop_token_ids": [b'.']});
    let shown = json!({"include_stop_str_in_output": true});
    assert_eq!(text(&server, dot.clone()).await, "ab stop");
    assert_eq!(text(&server, merged(dot, shown.clone())).await, "ab. stop");
    assert_eq!(text(&server, merged(json!({"stop": ".c"}), shown)).await, "ab.c stop");
    assert_eq!(text(&server, json!({"stop": ".", "min_tokens": 3})).await, "ab.cd stop");
    server.generations();
    server
        .answer(COMPLETIONS, completion(json!({"stop_token_ids": [PAD, 1], "ignore_eos": true})))
        .await;
    assert_eq!(server.generations()[0].end_tokens, [PAD]);
}

#[tokio::test]
async fn min_tokens_rules_the_ends_out_for_just_those_tokens_even_across_a_lost_track() {
    let server = Server::new(Script::writing([ids("abcde"), vec![END]].concat()).interrupted(&[2]));
    let fields = json!({"min_tokens": 3, "stop_token_ids": [7], "logit_bias": {"7": 9}});
    assert_eq!(server.answer(COMPLETIONS, completion(fields)).await["choices"][0]["text"], "abcde");
    let parts = server
        .generations()
        .into_iter()
        .map(|it| (it.generated.len(), it.max_tokens, it.sampling.logit_bias));
    let banned = vec![(END, -1e6), (7, -1e6)];
    assert_eq!(
        parts.collect::<Vec<_>>(),
        [(0, 3, banned.clone()), (2, 3, banned), (3, 16, vec![(7, 9.0)])]
    );
    let error =
        server.refusal(COMPLETIONS, completion(json!({"min_tokens": 3, "max_tokens": 2}))).await;
    assert_eq!(error["param"], "min_tokens");
}

#[tokio::test]
async fn max_tokens_is_cut_to_the_room_that_is_left() {
    let server = Server::writing("");
    for (path, body) in [
        (CHAT, chat(json!({"max_tokens": 32_000}))),
        (COMPLETIONS, completion(json!({"max_tokens": 32_000}))),
        (MESSAGES, chat(json!({"max_tokens": 32_000}))),
        (RESPONSES, json!({"input": "hi", "max_output_tokens": 32_000})),
    ] {
        server.answer(path, body).await;
        let generation = server.generations().remove(0);
        assert_eq!(generation.prompt.len() + generation.max_tokens as usize, CONTEXT);
    }
}

#[tokio::test]
async fn a_suffix_goes_between_the_tokens_for_filling_in() {
    let names = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|file_sep|>"];
    let [prefix, middle, suffix, separator] = [0, 1, 2, 3].map(|index| FIRST_ADDED + index);
    let model = model(json!({"tokenizer.json": tokenizer_with(&names)}));
    let server = Server::with(model, Script::writing(vec![98, separator, 99]), None);
    assert_eq!(text(&server, json!({"prompt": "a", "suffix": "c"})).await, "b stop");
    assert_eq!(server.generations()[0].prompt, [BEGIN, prefix, 97, suffix, 99, middle]);
    assert_eq!(text(&server, json!({"prompt": "", "suffix": "c"})).await, "b stop");
    for fields in [json!({"suffix": "c", "echo": true}), json!({"suffix": "c", "prompt": [1]})] {
        assert_mentions(&server.refusal(COMPLETIONS, completion(fields)).await, &["suffix"]);
    }
}
