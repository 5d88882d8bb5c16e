//! Tests of `/v1/chat/completions`.

use serde_json::json;

use super::fixtures::*;
use super::harness::*;

#[tokio::test]
async fn answers_from_the_template_and_counts_the_end_token() {
    let server = Server::new(Script::writing([ids("ok"), vec![END], ids("more")].concat()));
    let answer = server.answer(CHAT, chat(json!({"model": MODEL}))).await;

    assert_eq!((&answer["object"], &answer["model"]), (&json!("chat.completion"), &json!(MODEL)));
    let message = json!({"role": "assistant", "content": "ok"});
    let choice = json!({"index": 0, "message": message, "logprobs": null, "finish_reason": "stop"});
    assert_eq!(answer["choices"], json!([choice]));
    let usage = json!({"prompt_tokens": 20, "completion_tokens": 3, "total_tokens": 23,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0}});
    assert_eq!(answer["usage"], usage);

    let generation = &server.generations()[0];
    assert_eq!(generation.prompt, [ids("[user]hi"), vec![END], ids("[assistant]")].concat());
    assert_eq!(generation.max_tokens as usize, CONTEXT - 20);
}

#[tokio::test]
async fn streams_role_then_text_then_usage() {
    let server = Server::writing("ok");
    let chunks =
        server.chunks(CHAT, chat(json!({"stream_options": {"include_usage": true}}))).await;
    assert_eq!(chunks[0]["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(pieces(&chunks, "/delta/content"), ["", "o", "k", ""]);
    assert_eq!(pieces(&chunks, "/finish_reason"), ["length"]);
    let (last, rest) = chunks.split_last().unwrap();
    assert_eq!((&last["choices"], &last["usage"]["total_tokens"]), (&json!([]), &json!(22)));
    for chunk in rest {
        assert_eq!((&chunk["id"], &chunk["usage"]), (&last["id"], &json!(null)));
        assert_eq!(chunk["object"], "chat.completion.chunk");
    }

    let chunks = server.chunks(CHAT, chat(json!({}))).await;
    assert!(chunks.iter().all(|chunk| chunk["usage"].is_null()));
}

#[tokio::test]
async fn streams_every_choice_with_its_own_role_and_end() {
    let chunks = Server::writing("ok").chunks(CHAT, chat(json!({"n": 3}))).await;
    for index in 0..3 {
        let mut own = chunks.clone();
        own.retain(|chunk| chunk["choices"][0]["index"] == index);
        assert_eq!(pieces(&own, "/delta/role"), ["assistant"]);
        assert_eq!(pieces(&own, "/delta/content").concat(), "ok");
        assert_eq!(pieces(&own, "/finish_reason"), ["length"]);
    }
}

#[tokio::test]
async fn takes_every_role_and_text_parts() {
    let server = Server::writing("");
    let parts = json!([{"type": "text", "text": "c"}, {"type": "text", "text": "d"}]);
    let messages = json!([
        {"role": "system", "content": "a"},
        {"role": "developer", "content": "b"},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": null, "tool_calls": null, "name": null},
        {"role": "tool", "content": "e", "tool_call_id": "1"},
    ]);
    server.answer(CHAT, json!({"messages": messages, "add_generation_prompt": false})).await;
    let turns = ["[system]a", "[system]b", "[user]c\nd", "[assistant]", "[tool]e"];
    let expected = turns.map(|turn| [ids(turn), vec![END]].concat()).concat();
    assert_eq!(server.generations()[0].prompt, expected);
}

#[tokio::test]
async fn logprobs_are_exact_and_carry_the_bytes_of_partial_characters() {
    let server = Server::writing("é");
    let answer = server.answer(CHAT, chat(json!({"logprobs": true, "top_logprobs": 2}))).await;
    let positions = answer["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert_eq!(positions.len(), 2);
    for (position, byte) in positions.iter().zip([0xC3, 0xA9]) {
        assert_eq!(position["bytes"], json!([byte]));
        assert_eq!(position["token"], format!("bytes:\\x{byte:x}"));
        assert_eq!(position["logprob"].as_f64().unwrap() as f32, logprob(byte));
        let second = json!({"token": "B", "logprob": -1.25, "bytes": [66]});
        assert_eq!(position["top_logprobs"][1], second);
    }

    let chunks = server.chunks(CHAT, chat(json!({"logprobs": true, "top_logprobs": 2}))).await;
    assert_eq!(chunks[1]["choices"][0]["logprobs"]["content"], json!(positions));
}

#[tokio::test]
async fn max_completion_tokens_wins_over_max_tokens() {
    let body = chat(json!({"max_tokens": 4, "max_completion_tokens": 2}));
    let answer = Server::writing("abcdef").answer(CHAT, body).await;
    assert_eq!(answer["choices"][0]["message"]["content"], "ab");
    assert_eq!(answer["choices"][0]["finish_reason"], "length");
}

#[tokio::test]
async fn a_model_without_a_template_serves_only_completions() {
    let server = Server::of(model(json!({})));
    assert_mentions(&server.refusal(CHAT, chat(json!({}))).await, &["chat template"]);
    server.answer(COMPLETIONS, completion(json!({}))).await;
}
