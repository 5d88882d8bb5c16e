//! Failure, cancellation, keep-alive and metrics.

use std::time::Duration;

use axum::body::Body;
use futures::{StreamExt, stream};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, timeout};
use trackyard_generation::{Event, Failure, FinishReason};

use super::fixtures::ids;
use super::harness::*;

async fn next_frame(body: &mut Body) -> String {
    String::from_utf8(body.frame().await.unwrap().unwrap().into_data().unwrap().into()).unwrap()
}

fn writing_then(last: Option<Event>) -> Server {
    Server::new(Script::new(move |_| {
        Ok(stream::iter(token_events("a").into_iter().chain(last.clone())).boxed())
    }))
}

#[tokio::test]
async fn a_refusal_by_the_backend_has_its_status() {
    for (failure, status) in [
        (Failure::Invalid("why".into()), 400),
        (Failure::Overloaded("why".into()), 429),
        (Failure::Unavailable("why".into()), 503),
        (Failure::Internal("why".into()), 500),
    ] {
        let server = Server::new(Script::new(move |_| Err(failure.clone())));
        let response = server.post(CHAT, &chat(json!({"stream": true}))).await;
        assert_eq!(response.headers().contains_key("retry-after"), status == 429);
        assert_eq!(read_error(response, status).await["message"], "why");
    }
}

#[tokio::test]
async fn a_backend_without_capacity_is_unavailable() {
    let mut script = Script::writing(Vec::new());
    script.context_tokens = 0;
    read_error(Server::new(script).post(CHAT, &chat(json!({}))).await, 503).await;
}

#[tokio::test]
async fn a_generation_that_fails_or_breaks_off_is_an_error() {
    let failed = Event::Failed(Failure::Unavailable("shard lost".into()));
    for (last, status, word) in [(Some(failed), 503, "shard lost"), (None, 500, "before its end")] {
        let server = writing_then(last);
        let response = server.post(COMPLETIONS, &completion(json!({}))).await;
        assert_mentions(&read_error(response, status).await, &[word]);

        let response = server.post(COMPLETIONS, &completion(json!({"stream": true}))).await;
        let events = read_events(response).await;
        assert_eq!(events.len(), 2);
        assert_mentions(&serde_json::from_str::<Value>(&events[1]).unwrap()["error"], &[word]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_interruption_at_any_point_loses_and_repeats_nothing() {
    let probe = Server::writing("");
    probe.answer(COMPLETIONS, completion(json!({}))).await;
    let end = probe.generations()[0].end_tokens[0];
    let script = || Script::writing([ids("abc"), vec![end]].concat());
    for max_tokens in [0, 2, 9] {
        let fields =
            json!({"prompt": "hello", "echo": true, "logprobs": 2, "max_tokens": max_tokens});
        let whole = Server::new(script()).answer(COMPLETIONS, fields.clone()).await;
        for (first, second) in (0..9).flat_map(|first| (0..9).map(move |second| (first, second))) {
            let server = Server::new(script().interrupted(&[first, second]));
            let answer = server.answer(COMPLETIONS, fields.clone()).await;
            assert_eq!(
                (&answer["choices"], &answer["usage"]),
                (&whole["choices"], &whole["usage"])
            );
            let attempts = server.generations();
            assert!(attempts.iter().all(|attempt| attempt.sampling == attempts[0].sampling));
            assert!(first > 0 || attempts.len() > 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn resumptions_without_progress_come_to_an_end() {
    let server = |cuts: &[usize]| Server::new(Script::writing(ids("abcdef")).interrupted(cuts));
    let steady = server(&[1; 5]);
    assert_eq!(
        steady.answer(COMPLETIONS, completion(json!({}))).await["choices"][0]["text"],
        "abcdef"
    );
    assert!(steady.metrics().contains("trackyard_resumptions_total 5"));
    let response = server(&[0; 4]).post(COMPLETIONS, &completion(json!({}))).await;
    assert_mentions(&read_error(response, 503).await, &["lost a track"]);
}

#[tokio::test]
async fn missing_prompt_scores_are_an_error() {
    let server = writing_then(Some(Event::Finished(FinishReason::Length)));
    let response =
        server.post(COMPLETIONS, &completion(json!({"echo": true, "logprobs": 1}))).await;
    assert_mentions(&read_error(response, 500).await, &["scored 0"]);
}

#[tokio::test]
async fn one_failed_choice_cancels_the_others() {
    let server = Server::new(Script::new(|generation| match generation.sampling.choice {
        0 => Ok(stream::pending().boxed()),
        _ => Ok(stream::iter([Event::Failed(Failure::Internal("overflow".into()))]).boxed()),
    }));
    let response = server.post(COMPLETIONS, &completion(json!({"n": 2, "stream": true}))).await;
    let mut body = response.into_body();
    assert!(next_frame(&mut body).await.contains("overflow"));
    yield_now().await;
    assert_eq!(server.live_streams(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_stop_string_cancels_its_generation_at_once() {
    let server = Server::new(Script::new(|generation| {
        let text = if generation.sampling.choice == 0 { "." } else { "" };
        Ok(stream::iter(token_events(text)).chain(stream::pending()).boxed())
    }));
    let body = completion(json!({"n": 2, "stop": ".", "stream": true}));
    let mut body = server.post(COMPLETIONS, &body).await.into_body();
    assert!(next_frame(&mut body).await.contains(r#""finish_reason":"stop""#));
    assert_eq!(server.live_streams(), 1);

    let answer = server.answer(COMPLETIONS, completion(json!({"stop": "."})));
    assert!(timeout(Duration::from_secs(1), answer).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_client_that_leaves_cancels_its_generations() {
    let server = Server::new(Script::stalling_after("a"));
    let response = server.post(CHAT, &chat(json!({"n": 2, "stream": true}))).await;
    assert_eq!(server.live_streams(), 2);
    drop(response);
    yield_now().await;
    assert_eq!(server.live_streams(), 0);

    let mut unstreamed = Box::pin(server.answer(CHAT, chat(json!({}))));
    assert!(timeout(Duration::from_secs(1), &mut unstreamed).await.is_err());
    assert_eq!(server.live_streams(), 1);
    drop(unstreamed);
    assert_eq!(server.live_streams(), 0);
}

fn streamed_in_each_api() -> [(&'static str, Value); 4] {
    let fields = || json!({"stream": true, "max_tokens": 9});
    [
        (COMPLETIONS, completion(fields())),
        (CHAT, chat(fields())),
        ("/v1/messages", chat(fields())),
        ("/v1/responses", json!({"input": "hi", "stream": true})),
    ]
}

#[tokio::test(start_paused = true)]
async fn a_stream_gets_a_comment_every_ten_seconds_while_it_waits_for_admission_or_a_repair() {
    for (path, body) in streamed_in_each_api() {
        let mut script = Script::writing(ids("ab")).interrupted(&[1]);
        script.delay = Duration::from_secs(305);
        let (server, start) = (Server::new(script), Instant::now());
        let mut frames = server.post(path, &body).await.into_body().into_data_stream();
        assert_eq!(start.elapsed().as_secs(), 10);
        let (mut latest, mut text) = (Instant::now(), String::new());
        while let Some(frame) = frames.next().await {
            assert!(latest.elapsed() <= Duration::from_secs(10), "{path} was silent");
            latest = Instant::now();
            text.push_str(str::from_utf8(&frame.unwrap()).unwrap());
        }
        assert_eq!(start.elapsed().as_secs(), 610);
        assert!(text.contains(r#":"a""#) && text.contains(r#":"b""#), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_stops_ends_streams_and_answers_the_rest() {
    for (path, body) in streamed_in_each_api() {
        let server = Server::new(Script::stalling_after("a"));
        let streamed = read_events(server.post(path, &body).await);
        let whole = merged(body, json!({"stream": false}));
        let stop = async {
            sleep(Duration::from_secs(1)).await;
            server.script.stop.notify_waiters();
        };
        let (events, whole, ()) = tokio::join!(streamed, server.post(path, &whole), stop);
        assert!(events.last().unwrap().contains("has stopped"));
        assert_eq!(whole.status(), 503);
        assert_eq!(read_json(whole).await["type"] == "error", path == "/v1/messages");
    }
}

#[tokio::test(start_paused = true)]
async fn metrics_count_and_time_requests_without_their_text() {
    let server = Server::new(Script::new(|_| {
        let events = token_events("abc").into_iter().chain([Event::Finished(FinishReason::Length)]);
        let slowly = async |event| {
            sleep(Duration::from_secs(2)).await;
            event
        };
        Ok(stream::iter(events).then(slowly).boxed())
    }));
    server.answer(COMPLETIONS, json!({"prompt": "secret"})).await;
    server.get("/secret").await;
    server.get("/v1/models/secret").await;

    let metrics = server.metrics();
    for line in [
        r#"request_success_total{finished_reason="length"} 1"#,
        r#"request_success_total{finished_reason="stop"} 0"#,
        "prompt_tokens_total 7",
        "generation_tokens_total 3",
        "time_to_first_token_seconds_sum 2",
        "inter_token_latency_seconds_sum 4",
        "e2e_request_latency_seconds_sum 8",
        "request_decode_time_seconds_sum 6",
        "request_prompt_tokens_sum 7",
        "request_generation_tokens_sum 3",
        "num_requests_running 0",
        "num_requests_waiting 0",
        r#"http_requests_total{route="/v1/completions",status="200"} 1"#,
        r#"http_requests_total{route="/v1/models/{*id}",status="404"} 1"#,
        r#"http_requests_total{route="unmatched",status="404"} 1"#,
    ] {
        assert!(metrics.contains(&format!("\ntrackyard_{line}\n")), "no {line} in {metrics}");
    }
    assert!(!metrics.contains("secret"));
}
