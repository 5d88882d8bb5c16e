//! Tests of the errors that bad requests get.

use axum::http::Request;
use serde_json::json;

use super::fixtures::*;
use super::harness::*;

#[tokio::test]
async fn errors_name_the_parameter_its_limit_and_the_value() {
    let server = Server::writing("");
    let long_bias: serde_json::Map<_, _> = (0..1025).map(|id| (id.to_string(), json!(1))).collect();
    for (fields, param, words) in [
        (json!({"temperature": 2.5}), "temperature", ["0 to 2", "2.5"]),
        (json!({"temperature": "hot"}), "temperature", ["a number", "hot"]),
        (json!({"top_p": 1.5}), "top_p", ["0 to 1", "1.5"]),
        (json!({"min_p": -0.1}), "min_p", ["0 to 1", "-0.1"]),
        (json!({"top_k": -2}), "top_k", ["from -1", "-2"]),
        (json!({"frequency_penalty": 3}), "frequency_penalty", ["-2 to 2", "3"]),
        (json!({"presence_penalty": 1e300}), "presence_penalty", ["-2 to 2", "300"]),
        (json!({"repetition_penalty": 0}), "repetition_penalty", ["0.01 to 10", "is 0"]),
        (json!({"seed": 1.5}), "seed", ["an integer", "1.5"]),
        (json!({"n": 0}), "n", ["1 to 128", "is 0"]),
        (json!({"n": 65, "prompt": ["a", "b"]}), "n", ["128", "65 times 2"]),
        (json!({"max_tokens": 0}), "max_tokens", ["from 1", "is 0"]),
        (json!({"max_tokens": u64::MAX}), "max_tokens", ["from 1", "18446744073709551615"]),
        (json!({"logprobs": 21}), "logprobs", ["0 to 20", "21"]),
        (json!({"stream": "yes"}), "stream", ["boolean", "yes"]),
        (
            json!({"stream_options": {"include_usage": 1}}),
            "stream_options.include_usage",
            ["boolean", "1"],
        ),
        (json!({"stop": vec!["a"; 33]}), "stop", ["32", "33"]),
        (json!({"stop": ["a", "b".repeat(257)]}), "stop[1]", ["256", "257"]),
        (json!({"stop": ""}), "stop", ["1 to 256", "has 0"]),
        (json!({"logit_bias": {"300": 1}}), "logit_bias", ["size, 300", "\"300\""]),
        (json!({"logit_bias": {"x": 1}}), "logit_bias", ["token id", "\"x\""]),
        (json!({"logit_bias": {"1": 101}}), "logit_bias.1", ["-100 to 100", "101"]),
        (json!({"logit_bias": long_bias}), "logit_bias", ["1024", "1025"]),
        (json!({"prompt": [1, 301]}), "prompt[1]", ["300", "301"]),
        (json!({"prompt": [[1], [-1]]}), "prompt[1][0]", ["300", "-1"]),
        (json!({"prompt": vec!["a"; 129]}), "prompt", ["128", "129"]),
        (json!({"prompt": 5}), "prompt", ["a string or", "5"]),
        (json!({"prompt": null}), "prompt", ["prompt", "required"]),
        (json!({"prompt": ""}), "prompt", ["prompt", "empty"]),
        (json!({"prompt": []}), "prompt", ["prompt", "empty"]),
        (json!({"prompt": [[1], []]}), "prompt[1]", ["prompt[1]", "empty"]),
    ] {
        let error = server.refusal(COMPLETIONS, completion(fields)).await;
        assert_eq!(error["param"], param);
        assert_mentions(&error, &words);
    }
    assert!(server.generations().is_empty());
}

#[tokio::test]
async fn bad_conversations_are_refused_at_their_place() {
    let server = Server::writing("");
    let one = |message| json!({"messages": [message]});
    for (fields, param) in [
        (json!({"messages": []}), "messages"),
        (json!({"messages": "hi"}), "messages"),
        (json!({"messages": vec![json!({}); 16_385]}), "messages"),
        (one(json!("hi")), "messages[0]"),
        (one(json!({"role": "robot", "content": "a"})), "messages[0].role"),
        (one(json!({"role": "user"})), "messages[0].content"),
        (one(json!({"role": "user", "content": 1})), "messages[0].content"),
        (
            one(json!({"role": "user", "content": [{"type": "text"}]})),
            "messages[0].content[0].text",
        ),
        (json!({"top_logprobs": 2}), "top_logprobs"),
        (json!({"logprobs": true, "top_logprobs": 21}), "top_logprobs"),
    ] {
        assert_eq!(server.refusal(CHAT, chat(fields)).await["param"], param);
    }
}

#[tokio::test]
async fn a_long_wrong_value_is_quoted_in_part() {
    let body = completion(json!({"n": "é".repeat(10_000)}));
    let error = Server::writing("").refusal(COMPLETIONS, body).await;
    assert!(error["message"].as_str().unwrap().len() < 300);
}

#[tokio::test]
async fn what_is_not_implemented_is_refused_by_name() {
    let server = Server::writing("");
    let sound = json!([{"role": "user", "content": [{"type": "input_audio"}]}]);
    let call = json!([{"role": "assistant", "function_call": {"name": "f"}}]);
    for (path, body, param) in [
        (CHAT, chat(json!({"tools": [{"type": "custom"}]})), "tools[0].type"),
        (CHAT, chat(json!({"structured_outputs": {"grammar": ""}})), "structured_outputs.grammar"),
        (CHAT, json!({"messages": sound}), "messages[0].content[0].type"),
        (CHAT, json!({"messages": call}), "messages[0].function_call"),
        (COMPLETIONS, completion(json!({"best_of": 2})), "best_of"),
        (COMPLETIONS, completion(json!({"suffix": "x"})), "suffix"),
    ] {
        let error = server.refusal(path, body).await;
        assert_eq!(error["param"], param);
        assert_eq!(error["code"], "unsupported_parameter");
    }
}

#[tokio::test]
async fn nulls_no_ops_and_unknown_fields_change_nothing() {
    let server = Server::writing("");
    let names = "model temperature top_p top_k min_p n best_of stop stream stream_options echo \
        max_tokens max_completion_tokens logprobs top_logprobs logit_bias frequency_penalty \
        presence_penalty repetition_penalty ignore_eos tools response_format suffix";
    let nulls = names.split(' ').map(|name| (name, json!(null))).collect();
    let no_ops = json!({"tools": [], "tool_choice": "auto", "best_of": 1, "suffix": "", "stop": [],
        "response_format": {"type": "text", "json_schema": null}, "user": "u", "novelty": {"a": 1},
        "stream_options": {"include_usage": null}});
    for (path, body) in
        [(CHAT, chat(json!({"seed": 1}))), (COMPLETIONS, completion(json!({"seed": 1})))]
    {
        server.answer(path, body.clone()).await;
        let plain = server.generations();
        for fields in [&nulls, &no_ops] {
            server.answer(path, merged(body.clone(), serde_json::Value::clone(fields))).await;
            assert!(server.generations() == plain);
        }
    }
}

#[tokio::test]
async fn a_prompt_over_the_context_is_refused_with_both_counts_before_streaming() {
    let server = Server::writing("");
    for (fields, words) in [
        (json!({"prompt": "a".repeat(150)}), ["is 100 tokens", "151 tokens"]),
        (json!({"prompt": vec![97; 100]}), ["is 100 tokens", "100 tokens > 99"]),
        (
            json!({"prompt": "€".repeat(1 << 20)}),
            ["is 100 tokens", "131070 tokens > 99 maximum in its first part"],
        ),
    ] {
        let error = server.refusal(COMPLETIONS, merged(fields, json!({"stream": true}))).await;
        assert_eq!(error["code"], "context_length_exceeded");
        assert_mentions(&error, &[words[0], words[1], "this model's maximum context length is"]);
    }
    let body = json!({"messages": [{"role": "user", "content": "a".repeat(100)}], "max_tokens": 1});
    let error = read_json(server.post(MESSAGES, &body).await).await["error"].take();
    assert_mentions(&error, &["prompt is too long: 118 tokens > 99 maximum"]);
}

#[tokio::test]
async fn a_long_text_of_few_tokens_still_fits() {
    let mut tokenizer = byte_level_tokenizer();
    tokenizer["normalizer"] = json!({"type": "Strip", "strip_left": true, "strip_right": true});
    let server = Server::of(model(json!({"tokenizer.json": tokenizer})));
    let answer = server.answer(COMPLETIONS, json!({"prompt": " ".repeat(200_000) + "a"})).await;
    assert_eq!(answer["usage"]["prompt_tokens"], 2);
}

#[tokio::test]
async fn an_unknown_model_is_a_404_on_every_route() {
    let server = Server::writing("");
    for path in [CHAT, COMPLETIONS, "/tokenize", "/detokenize"] {
        let error = read_error(server.post(path, &json!({"model": "other"})).await, 404).await;
        assert_eq!(error["code"], "model_not_found");
        assert_mentions(&error, &["other", MODEL]);
    }
}

#[tokio::test]
async fn malformed_json_is_a_400() {
    let server = Server::writing("");
    let deep = "[".repeat(100_000);
    for body in
        [&b""[..], b"{\"prompt\":", b"[]", b"\xFF", br#"{"prompt":"\ud8"}"#, deep.as_bytes()]
    {
        let request = Request::post(COMPLETIONS).body(body.to_vec().into()).unwrap();
        assert_mentions(&read_error(server.send(request).await, 400).await, &["JSON"]);
    }
}
