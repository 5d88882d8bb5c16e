//! `/v1/chat/completions` and `/v1/completions`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use tokio::time::Instant;

use super::Api;
use crate::error::ApiError;
use crate::request::{self, Object, Served, ValidRequest};
use crate::response::{Chat, Completion, Reply, Shape};

pub async fn chat(State(api): State<Arc<Api>>, body: Body) -> Result<Response, ApiError> {
    generate::<Chat>(api, body, request::chat::validate).await
}

pub async fn completion(State(api): State<Arc<Api>>, body: Body) -> Result<Response, ApiError> {
    generate::<Completion>(api, body, request::completion::validate).await
}

async fn generate<S: Shape>(
    api: Arc<Api>,
    body: Body,
    validate: fn(&Object, &Served) -> Result<ValidRequest, ApiError>,
) -> Result<Response, ApiError> {
    let arrival = Instant::now();
    let request = api.process(body, move |body, served| {
        served.check_capacity()?;
        validate(body, served)
    });
    let request = request.await?;
    let reply = Reply::new::<S>(&request, &api.model_name, api.runner.text.clone());
    let deltas = api.runner.start(request, arrival).await?;
    reply.send::<S>(deltas).await
}
