//! A scripted backend, and a client for the routes over it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use axum::body::Body;
use axum::http::Request;
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Router};
use futures::{FutureExt, StreamExt, stream};
use http_body_util::BodyExt;
use prometheus::{Registry, TextEncoder};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::sleep;
use tower::ServiceExt;
use trackyard_generation::{Event, Failure, FinishReason, Generation, ScoredToken};
use trackyard_privacy::Privacy;
use trackyard_service::Account;

use super::fixtures::{TEMPLATE, ids, model_with_template};
use crate::{AdapterName, ApiConfig, Backend, EventStream, ModelNames, TextModel, routes};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";
pub const MODEL: &str = "maker/tiny";
pub const CONTEXT: usize = 100;

type Play = dyn Fn(&Generation) -> Result<EventStream, Failure> + Send + Sync;

pub struct Script {
    play: Box<Play>,
    pub context_tokens: usize,
    /// How long each admission takes.
    pub delay: Duration,
    pub stop: Notify,
    received: Mutex<Vec<Generation>>,
    /// A counter of live streams, each of which holds a clone.
    alive: Arc<()>,
}

impl Script {
    pub fn new(
        play: impl Fn(&Generation) -> Result<EventStream, Failure> + Send + Sync + 'static,
    ) -> Self {
        Self {
            play: Box::new(play),
            context_tokens: CONTEXT,
            delay: Duration::ZERO,
            stop: Notify::new(),
            received: Mutex::default(),
            alive: Arc::default(),
        }
    }

    /// Behaves as a track would whose model always writes `tokens`.
    pub fn writing(tokens: Vec<u32>) -> Self {
        Self::new(move |generation| {
            let score = |&id: &u32| scored(id, generation.top_logprobs);
            let scores = generation.score_prompt && generation.generated.is_empty();
            let prompt = generation.prompt[1..].iter().filter(|_| scores);
            let mut events: Vec<_> = prompt.map(score).map(Event::Prompt).collect();
            let mut reason = FinishReason::Length;
            let tokens = tokens.iter().take(generation.max_tokens as usize);
            for id in tokens.skip(generation.generated.len()) {
                events.push(Event::Token(score(id)));
                if generation.end_tokens.contains(id) {
                    reason = FinishReason::EndToken;
                    break;
                }
            }
            events.push(Event::Finished(reason));
            Ok(stream::iter(events).boxed())
        })
    }

    /// Interrupts each attempt after the next of these numbers of events, until the list runs out.
    pub fn interrupted(self, cuts: &[usize]) -> Self {
        let cuts = Mutex::new(VecDeque::from(cuts.to_vec()));
        Self::new(move |generation| {
            let events = (self.play)(generation)?;
            let Some(cut) = cuts.lock().unwrap().pop_front() else { return Ok(events) };
            let lost = Event::Failed(Failure::Interrupted("lost a track".into()));
            Ok(events.take(cut).chain(stream::iter([lost])).boxed())
        })
    }

    /// Delays each event by `milliseconds`.
    pub fn paced(self, milliseconds: u64) -> Self {
        let slowly = move |event| sleep(Duration::from_millis(milliseconds)).map(|()| event);
        Self::new(move |generation| Ok((self.play)(generation)?.then(slowly).boxed()))
    }

    /// Gives the backend a context that holds any test's tools.
    pub fn with_large_context(self) -> Self {
        Self { context_tokens: 10_000, ..self }
    }

    /// Writes `text`, then never another event.
    pub fn stalling_after(text: &'static str) -> Self {
        Self::new(move |_| Ok(stream::iter(token_events(text)).chain(stream::pending()).boxed()))
    }
}

#[async_trait]
impl Backend for Script {
    fn context_tokens(&self) -> usize {
        self.context_tokens
    }

    fn adapters(&self) -> Vec<AdapterName> {
        Vec::new()
    }

    async fn generate(&self, generations: Vec<Generation>) -> Result<Vec<EventStream>, Failure> {
        if !self.delay.is_zero() {
            sleep(self.delay).await;
        }
        let nameless = |generation| Generation {
            request_id: String::new(),
            cache_scope: Default::default(),
            ..generation
        };
        self.received.lock().unwrap().extend(generations.iter().cloned().map(nameless));
        let start = |generation| {
            let alive = self.alive.clone();
            let events = (self.play)(generation)?;
            Ok(events.inspect(move |_| assert!(Arc::strong_count(&alive) > 1)).boxed())
        };
        generations.iter().map(start).collect()
    }

    async fn resume(&self, generation: Generation) -> Result<EventStream, Failure> {
        Ok(self.generate(vec![generation]).await?.remove(0))
    }

    async fn stopped(&self) -> Failure {
        self.stop.notified().await;
        Failure::Unavailable("the backend has stopped".into())
    }
}

pub fn logprob(id: u32) -> f32 {
    -1.0 - id as f32 / 7.0
}

/// Returns a scored token whose alternatives are `A`, `B` and so on.
pub fn scored(id: u32, alternatives: u8) -> ScoredToken {
    let top = (0..alternatives).map(|rank| (u32::from(b'A' + rank), -0.25 - f32::from(rank)));
    ScoredToken { id, logprob: logprob(id), top: top.collect() }
}

pub fn token_events(text: &str) -> Vec<Event> {
    ids(text).into_iter().map(|id| Event::Token(scored(id, 0))).collect()
}

pub struct Server {
    pub router: Router,
    pub account: Account,
    pub script: Arc<Script>,
    registry: Registry,
}

impl Server {
    pub fn with(text: TextModel, script: Script, api_key: Option<&str>) -> Self {
        let config = ApiConfig {
            names: ModelNames::new(&[MODEL.into(), "claude-*".into(), "tiny".into()], ""),
            keys: crate::ApiKeys::one("default", api_key),
            origins: Vec::new(),
            guard: None,
            privacy: Privacy::Plain,
            fetcher: Default::default(),
        };
        let (script, registry) = (Arc::new(script), Registry::new());
        let protected = Router::new().route("/v1/cluster", get(async || "{}"));
        let metrics = trackyard_metrics::Metrics::new(&registry, "n");
        let metrics = crate::RequestMetrics::new(&metrics, "m", false).unwrap();
        let router = routes(config, text, script.clone(), metrics.into(), protected, Router::new());
        let account = Account::separate();
        Self { router: router.layer(Extension(account.clone())), account, script, registry }
    }

    pub fn new(script: Script) -> Self {
        Self::with(model_with_template(TEMPLATE), script, None)
    }

    pub fn writing(text: &str) -> Self {
        Self::new(Script::writing(ids(text)))
    }

    pub fn of(text: TextModel) -> Self {
        Self::with(text, Script::writing(Vec::new()), None)
    }

    pub async fn send(&self, request: Request<Body>) -> Response {
        self.router.clone().oneshot(request).await.unwrap()
    }

    /// Posts `body` without a content type.
    pub async fn post(&self, path: &str, body: &Value) -> Response {
        self.send(Request::post(path).body(body.to_string().into()).unwrap()).await
    }

    pub async fn get(&self, path: &str) -> Response {
        self.send(Request::get(path).body(Body::empty()).unwrap()).await
    }

    pub async fn answer(&self, path: &str, body: Value) -> Value {
        let response = self.post(path, &body).await;
        let (status, answer) = (response.status(), read_json(response).await);
        assert_eq!(status, 200, "{body} gave {answer}");
        answer
    }

    pub async fn refusal(&self, path: &str, body: Value) -> Value {
        read_error(self.post(path, &body).await, 400).await
    }

    /// Returns the chunks of a stream that ends with `[DONE]`.
    pub async fn chunks(&self, path: &str, body: Value) -> Vec<Value> {
        let response = self.post(path, &merged(body, json!({"stream": true}))).await;
        let mut events = read_events(response).await;
        assert_eq!(events.pop().unwrap(), "[DONE]");
        events.iter().map(|event| serde_json::from_str(event).unwrap()).collect()
    }

    /// Returns the events of a stream in one of the APIs that name them.
    pub async fn events(&self, path: &str, body: Value) -> Vec<Value> {
        let response = self.post(path, &merged(body, json!({"stream": true}))).await;
        read_events(response).await.iter().map(|event| event.parse().unwrap()).collect()
    }

    /// Returns the text that the backend gets for this request.
    pub async fn prompt(&self, path: &str, body: Value) -> String {
        self.answer(path, body).await;
        let tokens = self.generations().pop().unwrap().prompt;
        self.answer("/detokenize", json!({"tokens": tokens})).await["prompt"]
            .as_str()
            .unwrap()
            .into()
    }

    /// Returns what has reached the backend since the last call.
    pub fn generations(&self) -> Vec<Generation> {
        std::mem::take(&mut self.script.received.lock().unwrap())
    }

    pub fn live_streams(&self) -> usize {
        Arc::strong_count(&self.script.alive) - 1
    }

    /// Returns the metrics as text, without the labels that all series have.
    pub fn metrics(&self) -> String {
        let text = TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap();
        let common = r#"model_name="m",node="n""#;
        let forms = [format!("{{{common}}}"), format!(",{common}"), format!("{common},")];
        forms.iter().fold(text, |text, form| text.replace(form, ""))
    }
}

pub fn merged(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

pub fn chat(fields: Value) -> Value {
    merged(json!({"messages": [{"role": "user", "content": "hi"}]}), fields)
}

pub fn completion(fields: Value) -> Value {
    merged(json!({"prompt": "hi"}), fields)
}

/// Returns the strings at `pointer` in the chunks' choices, in order.
pub fn pieces<'a>(chunks: &'a [Value], pointer: &str) -> Vec<&'a str> {
    chunks.iter().filter_map(|chunk| chunk["choices"][0].pointer(pointer)?.as_str()).collect()
}

/// Returns the legacy logprobs of the chunks, joined.
pub fn joined_logprobs(chunks: &[Value]) -> Value {
    let join = |name: &str| {
        let lists = chunks.iter().map(|chunk| &chunk["choices"][0]["logprobs"][name]);
        (name.to_owned(), lists.flat_map(|list| list.as_array().unwrap().clone()).collect())
    };
    let names = ["tokens", "token_logprobs", "top_logprobs", "text_offset"];
    Value::Object(names.into_iter().map(join).collect())
}

pub fn assert_mentions(error: &Value, words: &[&str]) {
    let message = error["message"].as_str().unwrap();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

pub async fn read_text(response: Response) -> String {
    String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().into()).unwrap()
}

pub async fn read_json(response: Response) -> Value {
    serde_json::from_str(&read_text(response).await).unwrap()
}

pub async fn read_events(response: Response) -> Vec<String> {
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let text = read_text(response).await;
    text.lines().filter_map(|line| line.strip_prefix("data: ")).map(String::from).collect()
}

/// Checks the status and OpenAI's error shape.
pub async fn read_error(response: Response, status: u16) -> Value {
    let (actual, mut body) = (response.status(), read_json(response).await);
    assert_eq!(actual, status, "{body}");
    let names: Vec<_> = body["error"].as_object().unwrap().keys().collect();
    assert_eq!(names, ["message", "type", "param", "code"]);
    body["error"].take()
}
