use std::sync::Arc;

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
}

impl Readiness {
    pub fn new(node: &str) -> Self {
        Self { node: node.into(), waiting_for: Arc::new(Mutex::new(Some("its start".into()))) }
    }

    pub fn set(&self, waiting_for: Option<String>) {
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

/// `/healthz`, `/readyz` and `/metrics`.
pub fn routes(readiness: Readiness, registry: Registry) -> Router {
    let ready = move || async move {
        match readiness.waiting_for() {
            None => (StatusCode::OK, "ready\n".into()),
            Some(what) => (StatusCode::SERVICE_UNAVAILABLE, format!("waiting for {what}\n")),
        }
    };
    let metrics = move || async move {
        match TextEncoder::new().encode_to_string(&registry.gather()) {
            Ok(text) => ([(CONTENT_TYPE, TEXT_FORMAT)], text).into_response(),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        }
    };
    Router::new()
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
}
