//! The state that the routes share, and the way from a body to its validation.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use tokio::sync::OnceCell;
use trackyard_service::Account;

use super::intake::{Intake, Worker};
use crate::attachments::{Attachment, AttachmentReader};
use crate::error::ApiError;
use crate::names::ModelNames;
use crate::output::Runner;
use crate::request::{Allowance, Object, ReadFiles, RequestContext};

/// The state that all routes share.
pub struct Api {
    pub names: ModelNames,
    /// The time at which the API started, in seconds of Unix time.
    pub started: i64,
    intake: Intake,
    reader: AttachmentReader,
    pub runner: Runner,
    /// The OpenAPI description, which is written at its first request.
    pub description: OnceCell<Bytes>,
}

impl Api {
    pub fn new(names: ModelNames, reader: AttachmentReader, runner: Runner) -> Self {
        let started = chrono::Utc::now().timestamp();
        Self { names, started, intake: Intake::new(), reader, runner, description: OnceCell::new() }
    }

    /// Runs `work` on a worker thread, with the body and the model that it names.
    pub async fn process<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        account: &Account,
        work: impl FnOnce(&Object, &RequestContext, &Worker) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let api = self.clone();
        let work = move |body: &Object, worker: &Worker| {
            let Runner { text, backend, .. } = &api.runner;
            let read = |attachments: &[Attachment]| {
                worker.release_during(|| {
                    let (images, context) = (text.images.as_ref(), backend.context_tokens());
                    let decoded_files =
                        api.reader.read(attachments, images, context, &worker.allowance);
                    let text_bytes = decoded_files.iter().flatten().map(|it| it.text.len()).sum();
                    (decoded_files, text_bytes)
                })
            };
            work(body, &api.request_context(body, &read, &worker.allowance)?, worker)
        };
        self.intake.process(body, account, work).await
    }

    pub fn request_context<'a>(
        &'a self,
        body: &Object,
        read: ReadFiles<'a>,
        allowance: &'a Allowance,
    ) -> Result<RequestContext<'a>, ApiError> {
        let Runner { text, backend, metrics, .. } = &self.runner;
        let adapter = self.names.find(self.model_name(body)?, backend.adapters())?;
        Ok(RequestContext {
            text,
            context_tokens: backend.context_tokens(),
            adapter,
            read_files: read,
            allowance,
            metrics,
        })
    }

    /// Returns the name of the model that a body asks for.
    pub fn model_name<'a>(&'a self, body: &Object<'a>) -> Result<&'a str, ApiError> {
        Ok(body.string("model")?.unwrap_or(&self.names.own))
    }
}
