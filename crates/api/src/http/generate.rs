//! The routes that generate, which differ only in how they read a request and write an answer.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use futures::FutureExt;
use tokio::time::Instant;
use trackyard_service::{Account, ReadAhead};

use super::auth::given_key;
use super::request_id::RequestId;
use super::state::Api;
use crate::error::ApiError;
use crate::output::Client;
use crate::request::{Object, RequestContext, ValidRequest};
use crate::request_log::RequestLog;
use crate::response::{AnswerWriter, Reply};

pub type Validate = fn(&Object, &RequestContext) -> Result<ValidRequest, ApiError>;

pub fn route<D: AnswerWriter>(validate: Validate) -> MethodRouter<Arc<Api>> {
    post(move |State(api), Extension(id), Extension(account), Extension(log), headers, body| {
        generate::<D>(api, id, account, log, headers, body, validate)
    })
}

pub fn read(
    body: &Object,
    ctx: &RequestContext,
    key: &[u8],
    validate: Validate,
) -> Result<ValidRequest, ApiError> {
    let salt = body.string("cache_salt")?.unwrap_or_default();
    Ok(validate(body, ctx)?.with_cache_scope(key, salt.as_bytes(), ctx.adapter.as_ref()))
}

async fn generate<D: AnswerWriter>(
    api: Arc<Api>,
    RequestId(id): RequestId,
    account: Account,
    log: RequestLog,
    headers: HeaderMap,
    body: Body,
    validate: Validate,
) -> Result<Response, ApiError> {
    let (arrival, shared, reply_id) = (Instant::now(), api.clone(), id.clone());
    let request = api.process(body, &account, move |body, ctx, worker| {
        ctx.check_capacity()?;
        // A key counts even where none is required: a gateway in front may have checked it.
        let request = read(body, ctx, given_key(&headers).unwrap_or_default(), validate)?;
        let model = shared.model_name(body)?;
        let held = worker.allowance.keep(worker.copy_bytes + request.held_bytes);
        let text = shared.runner.text.clone();
        let reply = Reply::new::<D>(&request, body, &reply_id, model, text, held);
        Ok((worker.allowance.keep(request.admission_bytes), request, reply))
    });
    let (admission, mut request, reply) = request.await?;
    if let Some(trial) = request.trial.take() {
        trial.run().await?;
    }
    let (read_ahead, backend) = (ReadAhead::default(), api.runner.backend.clone());
    let client = Client { account, log, is_behind: read_ahead.is_behind() };
    let start = async move {
        let _admission = admission;
        api.runner.start(request, &id, arrival, client).await
    };
    let stopped = async move { backend.stopped().await };
    reply.send::<D>(start.boxed(), read_ahead, stopped.boxed()).await
}
