//! The memory that one request may take, and clients that do not read.

use std::time::Duration;

use axum::http::Request;
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::fixtures::*;
use super::harness::*;

fn with_context(mut script: Script, context_tokens: usize) -> Server {
    script.context_tokens = context_tokens;
    Server::new(script)
}

/// Returns a server whose backend writes 5,000 letters, one in each millisecond.
fn steady_writer() -> Server {
    let script = Script::writing((0..5000).map(|it| 97 + it % 26).collect()).paced(1);
    with_context(script, 10_000)
}

#[tokio::test(start_paused = true)]
async fn a_client_that_pauses_gives_up_its_generations_and_still_gets_its_whole_answer() {
    let body = completion(
        json!({"n": 2, "max_tokens": 5000, "echo": true, "logprobs": 1, "stream": true}),
    );
    let choices = |text: &str| {
        let events = text.lines().filter_map(|line| line.strip_prefix("data: {"));
        let choice = |event| format!("{{{event}").parse::<Value>().unwrap()["choices"][0].take();
        let mut choices: Vec<_> = events.map(choice).collect();
        choices.sort_by_key(|choice| choice["index"].as_u64());
        choices
    };
    let server = steady_writer();
    let expected = choices(&read_text(server.post(COMPLETIONS, &body).await).await);
    assert_eq!((expected.len(), server.generations().len()), (10_002, 2));

    let mut frames = server.post(COMPLETIONS, &body).await.into_body().into_data_stream();
    let mut text = String::new();
    for frames_to_read in [3000, usize::MAX] {
        sleep(Duration::from_secs(3600)).await;
        assert_eq!(server.live_streams(), 0);
        let metrics = server.metrics();
        assert!(metrics.contains("requests_paused 2") && metrics.contains("requests_running 0"));
        let mut some = frames.by_ref().take(frames_to_read);
        while let Some(frame) = some.next().await {
            text.push_str(str::from_utf8(&frame.unwrap()).unwrap());
        }
    }
    assert!(text.ends_with("data: [DONE]\n\n") && choices(&text) == expected);
    assert_eq!(server.generations().len(), 6);
    assert!(server.metrics().contains("resumptions_total 0"));
    drop(frames);
    assert!(server.account.charge(240 << 20).is_ok(), "a charge was not returned");
}

#[tokio::test]
async fn a_long_echo_comes_in_several_events_that_add_up_to_the_whole() {
    let server = with_context(Script::writing(Vec::new()), 10_000);
    let body = json!({"prompt": "ab".repeat(1200), "echo": true, "logprobs": 1, "max_tokens": 0});
    let chunks = server.chunks(COMPLETIONS, body.clone()).await;
    let whole = &server.answer(COMPLETIONS, body).await["choices"][0];
    assert_eq!(chunks.len(), 3);
    assert_eq!(pieces(&chunks, "/text").concat(), whole["text"]);
    assert_eq!(joined_logprobs(&chunks), whole["logprobs"]);
    assert_eq!(pieces(&chunks[..2], "/finish_reason"), [""; 0]);
    assert_eq!(pieces(&chunks, "/finish_reason"), ["length"]);
}

#[tokio::test]
async fn json_that_would_make_a_huge_tree_is_refused_also_within_strings() {
    let (server, nested) = (Server::writing(""), format!("[{}[]]", "[[]],".repeat(100_000)));
    let call = json!({"function": {"name": "f", "arguments": format!("{{\"a\":{nested}}}")}});
    for body in [
        format!(r#"{{"ignored": {nested}}}"#),
        format!(r#"{{"prompt": {nested}}}"#),
        chat(json!({"guided_json": nested})).to_string(),
        json!({"messages": [{"role": "assistant", "tool_calls": [call]}]}).to_string(),
    ] {
        let response = server.send(Request::post(CHAT).body(body.into()).unwrap()).await;
        assert_mentions(&read_error(response, 413).await, &["240 MiB", "JSON values"]);
    }
    let hidden = chat(json!({"a": {"$serde_json::private::RawValue": nested}}));
    assert_mentions(&server.refusal(CHAT, hidden).await, &["reserved"]);
}

#[tokio::test]
async fn copies_and_scores_that_cannot_fit_are_refused_before_any_is_computed() {
    let server = with_context(Script::writing(Vec::new()), 1 << 20);
    let copies = json!({"prompt": vec![1; 200_000], "n": 128});
    assert_mentions(&read_error(server.post(COMPLETIONS, &copies).await, 413).await, &["choices"]);
    let scores = json!({"prompt": vec![1; 5000], "n": 128, "echo": true, "logprobs": 20});
    assert_mentions(&server.refusal(COMPLETIONS, scores).await, &["stream it"]);
    assert!(server.generations().is_empty());
}

#[tokio::test]
async fn an_unstreamed_answer_ends_when_it_outgrows_its_memory() {
    let endless = |_: &_| {
        let token = trackyard_generation::Event::Token(scored(97, 20));
        Ok(futures::stream::repeat(token).boxed())
    };
    let body = completion(json!({"logprobs": 20}));
    assert_mentions(
        &Server::new(Script::new(endless)).refusal(COMPLETIONS, body).await,
        &["stream it"],
    );
}

#[tokio::test]
async fn a_template_cannot_multiply_a_request_without_limit() {
    let deep = (0..100).fold(json!(vec![0; 60_000]), |inner, _| json!([inner]));
    for (template, value) in [
        ("{{ (x | tojson(indent=4))[:9] }}", deep),
        ("{% for _ in range(99) %}{{ x }}{% endfor %}", "a".repeat(200_000).into()),
    ] {
        let body = chat(json!({"chat_template_kwargs": {"x": value}}));
        let error = Server::of(model_with_template(template)).refusal("/tokenize", body).await;
        assert_mentions(&error, &["more than 10485760 bytes"]);
    }
}
