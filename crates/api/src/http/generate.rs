//! `/v1/chat/completions` and `/v1/completions`.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use tokio::time::Instant;

use super::Api;
use super::request_id::RequestId;
use crate::error::ApiError;
use crate::request::{self, Object, Served, ValidRequest};
use crate::response::{Chat, Completion, Reply, Shape};

pub async fn chat(
    State(api): State<Arc<Api>>,
    Extension(id): Extension<RequestId>,
    body: Body,
) -> Result<Response, ApiError> {
    generate::<Chat>(api, id, body, request::chat::validate).await
}

pub async fn completion(
    State(api): State<Arc<Api>>,
    Extension(id): Extension<RequestId>,
    body: Body,
) -> Result<Response, ApiError> {
    generate::<Completion>(api, id, body, request::completion::validate).await
}

async fn generate<S: Shape>(
    api: Arc<Api>,
    RequestId(id): RequestId,
    body: Body,
    validate: fn(&Object, &Served) -> Result<ValidRequest, ApiError>,
) -> Result<Response, ApiError> {
    let arrival = Instant::now();
    let request = api.process(body, move |body, served| {
        served.check_capacity()?;
        validate(body, served)
    });
    let request = request.await?;
    let reply = Reply::new::<S>(&request, &id, &api.model_name, api.runner.text.clone());
    let deltas = api.runner.start(request, &id, arrival).await?;
    reply.send::<S>(deltas).await
}
