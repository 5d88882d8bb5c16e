//! A node's readiness, and the routes for health and metrics.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::http::{StatusCode, header::CONTENT_TYPE};
use axum::response::IntoResponse;
use axum::routing::get;
use parking_lot::Mutex;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};

/// Whether a node can do its job, and if not, what it waits for. Changes are logged.
#[derive(Clone)]
pub struct Readiness {
    node: Arc<str>,
    waiting_for: Arc<Mutex<Option<String>>>,
    has_started: Arc<AtomicBool>,
}

impl Readiness {
    pub fn new(node: &str) -> Self {
        let waiting_for = Arc::new(Mutex::new(Some("its start".into())));
        Self { node: node.into(), waiting_for, has_started: Arc::default() }
    }

    /// Records whether the node has done its own part, and can only be waiting for others. Being
    /// ready implies this.
    pub fn set_started(&self, has_started: bool) {
        self.has_started.store(has_started, Ordering::Relaxed);
    }

    pub fn set(&self, waiting_for: Option<String>) {
        self.has_started.fetch_or(waiting_for.is_none(), Ordering::Relaxed);
        let mut current = self.waiting_for.lock();
        if *current != waiting_for {
            match &waiting_for {
                Some(what) => tracing::info!("{} is waiting for {what}", self.node),
                None => tracing::info!("{} is ready", self.node),
            }
            *current = waiting_for;
        }
    }

    pub fn wait_for(&self, what: impl Into<String>) {
        self.set(Some(what.into()));
    }

    pub fn waiting_for(&self) -> Option<String> {
        self.waiting_for.lock().clone()
    }
}

fn verdict(waiting_for: Option<String>) -> (StatusCode, String) {
    match waiting_for {
        None => (StatusCode::OK, "ready\n".into()),
        Some(what) => (StatusCode::SERVICE_UNAVAILABLE, format!("waiting for {what}\n")),
    }
}

/// Returns the routes `/healthz`, `/health`, `/readyz`, `/readyz/node` and `/metrics`.
pub fn routes(readiness: Readiness, registry: Registry) -> Router {
    let own = readiness.clone();
    let started = move || async move {
        verdict(own.waiting_for().filter(|_| !own.has_started.load(Ordering::Relaxed)))
    };
    let ready = move || async move { verdict(readiness.waiting_for()) };
    let metrics = move || async move {
        match TextEncoder::new().encode_to_string(&registry.gather()) {
            Ok(text) => ([(CONTENT_TYPE, TEXT_FORMAT)], text).into_response(),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        }
    };
    Router::new()
        .route("/healthz", get(|| async { "ok\n" }))
        // This is vLLM's name for the route, which load testers and gateways ask.
        .route("/health", get(ready.clone()))
        .route("/readyz", get(ready))
        .route("/readyz/node", get(started))
        .route("/metrics", get(metrics))
}
