//! `/v1/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde_json::{Value, json};

use super::Api;
use crate::error::ApiError;
use crate::request::check_model;

pub async fn list(State(api): State<Arc<Api>>) -> Json<Value> {
    Json(json!({"object": "list", "data": [describe(&api)]}))
}

pub async fn retrieve(
    State(api): State<Arc<Api>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|cause| ApiError::new(cause.status(), cause.body_text()))?;
    check_model(&id, &api.model_name)?;
    Ok(Json(describe(&api)))
}

fn describe(api: &Api) -> Value {
    json!({
        "id": api.model_name,
        "object": "model",
        "created": api.started,
        "owned_by": "trackyard",
        "max_model_len": api.runner.backend.context_tokens(),
    })
}
