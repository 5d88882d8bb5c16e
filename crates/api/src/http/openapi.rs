//! Serves `/openapi.json`. The schemas of bodies are what validation itself reads, in
//! `samples.json`, which has every kind of list item and every variant of a field.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde_json::{Value, json};
use trackyard_service::Account;

use super::admin::NewAdapter;
use super::state::Api;
use super::table;
use crate::error::ApiError;
use crate::request::{Allowance, Object, SchemaRecorder};

const SAMPLES: &str = include_str!("samples.json");
const ADAPTERS: &str = "/v1/adapters";
const WITHOUT_BODY: [[&str; 3]; 11] = [
    ["get", "/v1/models", "List the model and its adapters"],
    ["get", "/v1/models/{id}", "Describe one of them"],
    ["get", ADAPTERS, "List the adapters and their state; takes the admin key"],
    ["delete", "/v1/adapters/{name}", "Remove an adapter; takes the admin key"],
    ["get", "/v1/cluster", "The cluster's state"],
    ["get", "/healthz", "Whether the process works"],
    ["get", "/health", "Whether the cluster can serve"],
    ["get", "/readyz", "Whether the cluster can serve"],
    ["get", "/readyz/node", "Whether this node has started"],
    ["get", "/metrics", "Metrics for Prometheus"],
    ["get", "/openapi.json", "This description"],
];

fn operation(path: &str, summary: &str) -> Value {
    let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let parameter =
        |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
    json!({
        "summary": summary,
        "parameters": names.map(parameter).collect::<Vec<_>>(),
        "responses": {"200": {"description": "The answer"}, "default": {"description": "An error"}},
    })
}

fn with_body(
    mut operation: Value,
    samples: &Value,
    read: impl Fn(&Object) -> Result<(), ApiError>,
) -> Value {
    let recorder = SchemaRecorder::default();
    for sample in samples.as_array().into_iter().flatten() {
        // A model may refuse a sample, but only after its fields have been read.
        let _ = Object::recorded(sample, &recorder).and_then(|body| read(&body));
    }
    let body = json!({"schema": recorder.schema_at(""), "example": samples[0]});
    operation["requestBody"] = json!({"required": true, "content": {"application/json": body}});
    operation["responses"]["200"]["content"]["application/json"]["schema"]["type"] =
        "object".into();
    operation
}

fn describe(api: &Api) -> Value {
    let samples = SAMPLES.parse::<Value>().unwrap_or_default();
    let mut paths = json!({});
    let client = Arc::new(());
    let allowance = Allowance::new(Account::separate().nothing(), Arc::downgrade(&client));
    for table::Route { path, summary, read, can_stream, .. } in table::all() {
        let read = |body: &Object| {
            read(body, &api.request_context(body, &|_| Ok(Vec::new()), &allowance)?)
        };
        let mut post = with_body(operation(path, summary), &samples[path], read);
        if can_stream {
            post["responses"]["200"]["content"]["text/event-stream"] = json!({});
        }
        paths[path]["post"] = post;
    }
    let add = operation(ADAPTERS, "Add or replace an adapter; takes the admin key");
    paths[ADAPTERS]["post"] =
        with_body(add, &samples[ADAPTERS], |it| NewAdapter::read(it).map(drop));
    for [method, path, summary] in WITHOUT_BODY {
        paths[path][method] = operation(path, summary);
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Trackyard", "version": env!("CARGO_PKG_VERSION")},
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
        "paths": paths,
    })
}

/// Serves the description. The route needs no key, so all requests share one thread's work and one
/// copy of its result.
pub async fn serve(State(api): State<Arc<Api>>) -> Result<impl IntoResponse, ApiError> {
    let shared = api.clone();
    let write = || tokio::task::spawn_blocking(move || describe(&shared).to_string().into());
    let description = api.description.get_or_try_init(write).await;
    let description =
        description.map_err(|_| ApiError::internal("the description could not be made"))?;
    Ok(([(CONTENT_TYPE, "application/json")], description.clone()))
}
