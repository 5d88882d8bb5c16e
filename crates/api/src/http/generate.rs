//! `/v1/chat/completions` and `/v1/completions`.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use tokio::time::Instant;
use trackyard_wire::prefix::PrefixKey;

use super::Api;
use super::auth::bearer_token;
use super::request_id::RequestId;
use crate::error::ApiError;
use crate::request::{self, Object, Served, ValidRequest};
use crate::response::{Chat, Completion, Reply, Shape};

pub async fn chat(
    State(api): State<Arc<Api>>,
    Extension(id): Extension<RequestId>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    generate::<Chat>(api, id, headers, body, request::chat::validate).await
}

pub async fn completion(
    State(api): State<Arc<Api>>,
    Extension(id): Extension<RequestId>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    generate::<Completion>(api, id, headers, body, request::completion::validate).await
}

async fn generate<S: Shape>(
    api: Arc<Api>,
    RequestId(id): RequestId,
    headers: HeaderMap,
    body: Body,
    validate: fn(&Object, &Served) -> Result<ValidRequest, ApiError>,
) -> Result<Response, ApiError> {
    let arrival = Instant::now();
    let request = api.process(body, move |body, served| {
        served.check_capacity()?;
        // A key counts even where none is required: a gateway in front may have checked it.
        let key = bearer_token(&headers).unwrap_or_default();
        let salt = body.string("cache_salt")?.unwrap_or_default();
        Ok(validate(body, served)?.within(PrefixKey::scope(&[key, salt.as_bytes()])))
    });
    let request = request.await?;
    let reply = Reply::new::<S>(&request, &id, &api.model_name, api.runner.text.clone());
    let deltas = api.runner.start(request, &id, arrival).await?;
    reply.send::<S>(deltas).await
}
