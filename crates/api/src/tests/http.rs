//! Keys, bodies and the small routes.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::Request;
use axum::routing::get;
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::time::sleep;

use super::fixtures::*;
use super::harness::*;
use crate::http::intake::MAX_TEXT_BYTES;

#[tokio::test]
async fn the_key_guards_every_route_but_those_merged_later() {
    let mut server = Server::with(model(json!({})), Script::writing(Vec::new()), Some("key"));
    server.router = server.router.merge(Router::new().route("/healthz", get(async || "ok")));
    assert_eq!(server.get("/healthz").await.status(), 200);
    for path in [CHAT, COMPLETIONS, "/tokenize", "/detokenize"] {
        read_error(server.post(path, &json!({})).await, 401).await;
    }
    for path in ["/v1/models", "/v1/models/maker/tiny", "/v1/cluster"] {
        assert_eq!(read_error(server.get(path).await, 401).await["code"], "invalid_api_key");
        for (header, status) in [
            ("Bearer key", 200),
            ("bearer key", 200),
            ("Bearer ke", 401),
            ("Bearer keys", 401),
            ("Digest key", 401),
            ("key", 401),
        ] {
            let request = Request::get(path).header("authorization", header);
            assert_eq!(server.send(request.body(Body::empty()).unwrap()).await.status(), status);
        }
    }
}

#[tokio::test]
async fn unknown_routes_and_methods_get_openai_errors() {
    let server = Server::writing("");
    read_error(server.get("/v1/nothing").await, 404).await;
    read_error(server.get(CHAT).await, 405).await;
    read_error(server.post("/v1/cluster", &json!({})).await, 405).await;
}

#[tokio::test]
async fn models_are_listed_and_found_by_ids_with_slashes() {
    let server = Server::writing("");
    let list = read_json(server.get("/v1/models").await).await;
    assert_eq!(list["data"][0]["id"], MODEL);
    assert_eq!(list["data"][0]["max_model_len"], CONTEXT);
    for path in ["/v1/models/maker/tiny", "/v1/models/maker%2Ftiny"] {
        assert_eq!(read_json(server.get(path).await).await, list["data"][0]);
    }
    read_error(server.get("/v1/models/maker").await, 404).await;
    read_error(server.get("/v1/models/%FF").await, 400).await;
}

#[tokio::test]
async fn tokenize_takes_a_prompt_or_messages() {
    let server = Server::writing("");
    let answer =
        server.answer("/tokenize", json!({"prompt": " ", "return_token_strs": true})).await;
    let expected = json!({"count": 2, "max_model_len": CONTEXT, "tokens": [BEGIN, 32],
        "token_strs": ["<s>", "Ġ"]});
    assert_eq!(answer, expected);

    let answer = server.answer("/tokenize", chat(json!({}))).await;
    server.answer(CHAT, chat(json!({}))).await;
    assert_eq!(answer["tokens"], json!(server.generations()[0].prompt));
    assert_mentions(&server.refusal("/tokenize", json!({})).await, &["prompt", "messages"]);
}

#[tokio::test]
async fn detokenize_undoes_tokenize() {
    let server = Server::writing("");
    let text: String = ('\0'..'\u{200}').chain("€🚂</s>".chars()).collect();
    let body = json!({"prompt": text, "add_special_tokens": false});
    let tokens = server.answer("/tokenize", body).await["tokens"].take();
    assert_eq!(server.answer("/detokenize", json!({"tokens": tokens})).await["prompt"], text);

    assert_eq!(server.answer("/detokenize", json!({"tokens": [97, 299]})).await["prompt"], "a");
    assert_eq!(server.refusal("/detokenize", json!({"tokens": [300]})).await["param"], "tokens[0]");
}

#[tokio::test]
async fn json_is_accepted_as_curl_sends_it() {
    let request = Request::post(COMPLETIONS)
        .header("content-type", "application/x-www-form-urlencoded")
        .body(completion(json!({})).to_string().into());
    assert_eq!(Server::writing("").send(request.unwrap()).await.status(), 200);
}

#[tokio::test]
async fn a_body_over_the_limit_is_a_413_even_if_it_never_ends() {
    let server = Server::writing("");
    let padded = |size: usize| {
        let json = completion(json!({})).to_string();
        Request::post(COMPLETIONS).body((" ".repeat(size - json.len()) + &json).into()).unwrap()
    };
    assert_eq!(server.send(padded(MAX_TEXT_BYTES)).await.status(), 200);
    let error = read_error(server.send(padded(MAX_TEXT_BYTES + 1)).await, 413).await;
    assert_mentions(&error, &["4194304", "4194305"]);

    let endless = stream::repeat(Ok::<_, Infallible>(Bytes::from(vec![b' '; 1 << 20])));
    let request = Request::post(COMPLETIONS).body(Body::from_stream(endless)).unwrap();
    read_error(server.send(request).await, 413).await;
}

#[tokio::test(start_paused = true)]
async fn a_body_times_out_only_when_it_stops_arriving() {
    let server = Server::writing("");
    let slowly = async |byte| {
        sleep(Duration::from_secs(20)).await;
        Ok::<_, Infallible>(Bytes::from(vec![byte]))
    };
    let bytes = || stream::iter(completion(json!({})).to_string().into_bytes()).then(slowly);
    let post = |body| server.send(Request::post(COMPLETIONS).body(body).unwrap());
    assert_eq!(post(Body::from_stream(bytes())).await.status(), 200);
    read_error(post(Body::from_stream(bytes().take(3).chain(stream::pending()))).await, 408).await;
}
