//! The routes under `/v1/models`, which list the model and its adapters.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde_json::{Value, json};

use super::state::Api;
use crate::error::ApiError;

pub async fn list(State(api): State<Arc<Api>>) -> Json<Value> {
    let own = api.names.exact().map(|name| describe(&api, name, false));
    let adapters = api.runner.backend.adapters();
    let all = own.chain(adapters.iter().map(|adapter| describe(&api, &adapter.name, true)));
    Json(json!({"object": "list", "data": all.collect::<Vec<_>>()}))
}

pub async fn retrieve(
    State(api): State<Arc<Api>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|cause| ApiError::new(cause.status(), cause.body_text()))?;
    let adapter = api.names.find(&id, api.runner.backend.adapters())?;
    Ok(Json(describe(&api, &id, adapter.is_some())))
}

fn describe(api: &Api, name: &str, is_adapter: bool) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": api.started,
        "owned_by": "trackyard",
        "parent": is_adapter.then_some(&api.names.own),
        "max_model_len": api.runner.backend.context_tokens(),
    })
}
