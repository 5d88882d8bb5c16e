//! `/v1/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde_json::{Value, json};

use super::Api;
use crate::backend::AdapterName;
use crate::error::ApiError;
use crate::request::find_model;

pub async fn list(State(api): State<Arc<Api>>) -> Json<Value> {
    let all = [None].into_iter().chain(api.runner.backend.adapters().into_iter().map(Some));
    Json(json!({"object": "list", "data": all.map(|it| describe(&api, it)).collect::<Vec<_>>()}))
}

pub async fn retrieve(
    State(api): State<Arc<Api>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|cause| ApiError::new(cause.status(), cause.body_text()))?;
    Ok(Json(describe(&api, find_model(&id, &api.model_name, api.runner.backend.adapters())?)))
}

fn describe(api: &Api, adapter: Option<AdapterName>) -> Value {
    json!({
        "id": adapter.as_ref().map_or(&api.model_name, |adapter| &adapter.name),
        "object": "model",
        "created": api.started,
        "owned_by": "trackyard",
        "parent": adapter.map(|_| &api.model_name),
        "max_model_len": api.runner.backend.context_tokens(),
    })
}
