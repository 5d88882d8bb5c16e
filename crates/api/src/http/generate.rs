//! The routes that generate, which differ only in how they read a request and write an answer.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use tokio::time::Instant;

use super::Api;
use super::auth::given_key;
use super::request_id::RequestId;
use crate::error::ApiError;
use crate::request::{Object, Served, ValidRequest};
use crate::response::{Dialect, Reply};

pub type Validate = fn(&Object, &Served) -> Result<ValidRequest, ApiError>;

pub fn route<D: Dialect>(validate: Validate) -> MethodRouter<Arc<Api>> {
    post(move |State(api), Extension(id), headers, body| {
        generate::<D>(api, id, headers, body, validate)
    })
}

pub fn read(
    body: &Object,
    served: &Served,
    key: &[u8],
    validate: Validate,
) -> Result<ValidRequest, ApiError> {
    let salt = body.string("cache_salt")?.unwrap_or_default();
    Ok(validate(body, served)?.within([key, salt.as_bytes()], served.adapter.as_ref()))
}

async fn generate<D: Dialect>(
    api: Arc<Api>,
    RequestId(id): RequestId,
    headers: HeaderMap,
    body: Body,
    validate: Validate,
) -> Result<Response, ApiError> {
    let (arrival, shared, reply_id) = (Instant::now(), api.clone(), id.clone());
    let request = api.process(body, move |body, served| {
        served.check_capacity()?;
        // A key counts even where none is required: a gateway in front may have checked it.
        let request = read(body, served, given_key(&headers).unwrap_or_default(), validate)?;
        let model = served.adapter.as_ref().map_or(&shared.model_name, |adapter| &adapter.name);
        let reply = Reply::new::<D>((&request, body), &reply_id, model, shared.runner.text.clone());
        Ok((request, reply))
    });
    let (request, reply) = request.await?;
    reply.send::<D>(api.runner.start(request, &id, arrival).await?).await
}
