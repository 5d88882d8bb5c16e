//! Reads request bodies and works on them off the async threads, within fixed bounds.

use std::cell::Cell;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use futures::TryStreamExt;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use trackyard_wire::generation::Failure;

use crate::error::ApiError;
use crate::request::{Object, attached_bytes};

const MAX_BODY_BYTES: usize = 32 << 20;
/// Of a body without its images and files: about a million tokens of English.
pub const MAX_TEXT_BYTES: usize = 4 << 20;

/// A refused body is read on up to this size and thrown away, since a client that is cut off
/// while it sends reports a broken connection instead of the status.
const MAX_DRAINED_BYTES: usize = 64 << 20;

const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// For all bodies that are being read or wait for a worker.
pub const BUFFER_BYTES: usize = 256 << 20;

/// What a request counts for beyond its body, which also bounds the number of small ones.
const OVERHEAD_BYTES: usize = 32 << 10;

/// Tokenizing needs cores that the model wants, and up to 300 times the text's size in memory. So a
/// body takes a worker for each share of the largest size.
const WORKERS: usize = 4;

pub struct Intake {
    buffer: Arc<Semaphore>,
    workers: Arc<Semaphore>,
}

/// A request's hold on the workers.
pub struct Turn {
    workers: Arc<Semaphore>,
    permit: Cell<Option<OwnedSemaphorePermit>>,
    text_bytes: usize,
    client: Weak<()>,
}

async fn take_workers(workers: &Arc<Semaphore>, bytes: usize) -> Option<OwnedSemaphorePermit> {
    let shares = bytes.div_ceil(MAX_TEXT_BYTES / WORKERS).clamp(1, WORKERS);
    workers.clone().acquire_many_owned(shares as u32).await.ok()
}

impl Turn {
    pub fn is_abandoned(&self) -> bool {
        self.client.strong_count() == 0
    }

    /// Leaves the workers to others during `wait`, which also says how much text it has added.
    pub fn step_aside<T>(&self, wait: impl FnOnce() -> (T, usize)) -> T {
        self.permit.take();
        let (result, added_bytes) = wait();
        let taking = take_workers(&self.workers, self.text_bytes + added_bytes);
        self.permit.set(Handle::current().block_on(taking));
        result
    }
}

fn too_large(what: &str, most: usize, bytes: usize) -> ApiError {
    let message = format!("{what} must have at most {most} bytes, but has at least {bytes}");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

impl Intake {
    pub fn new() -> Self {
        Self {
            buffer: Arc::new(Semaphore::new(BUFFER_BYTES)),
            workers: Arc::new(Semaphore::new(WORKERS)),
        }
    }

    /// Reads `body` as a JSON object, whatever its content type, and runs `work` on it.
    pub async fn process<T: Send + 'static>(
        &self,
        body: Body,
        work: impl FnOnce(&Object, &Turn) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (bytes, reserved) =
            tokio::time::timeout(BODY_TIMEOUT, self.read(body)).await.map_err(|_| {
                let message = format!("the body did not arrive within {BODY_TIMEOUT:?}");
                ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
            })??;
        let waiting = Arc::new(());
        let (workers, client) = (self.workers.clone(), Arc::downgrade(&waiting));
        let permit = take_workers(&workers, bytes.len()).await.into();
        let task = tokio::task::spawn_blocking(move || {
            // The work goes on if the client leaves, so it must hold the permits itself.
            let _reserved = reserved;
            let json = serde_json::from_slice(&bytes).map_err(|cause| {
                ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not JSON: {cause}"))
            })?;
            let text_bytes = bytes.len().saturating_sub(attached_bytes(&json));
            if text_bytes > MAX_TEXT_BYTES {
                let what = "the body, without its images and files,";
                return Err(too_large(what, MAX_TEXT_BYTES, text_bytes));
            }
            drop(bytes);
            work(&Object::root(&json)?, &Turn { workers, permit, text_bytes, client })
        });
        task.await.map_err(|_| ApiError::internal("the request could not be processed"))?
    }

    async fn read(&self, body: Body) -> Result<(Vec<u8>, OwnedSemaphorePermit), ApiError> {
        let mut reserved = self.reserve(OVERHEAD_BYTES);
        let mut chunks = body.into_data_stream().map_err(|cause| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the body could not be read: {cause}"))
        });
        let mut bytes = Vec::new();
        let mut received = 0;
        while received <= MAX_DRAINED_BYTES
            && let Some(chunk) = chunks.try_next().await?
        {
            received += chunk.len();
            if received <= MAX_BODY_BYTES {
                let more = |mut all: OwnedSemaphorePermit| {
                    all.merge(self.reserve(chunk.len())?);
                    Ok(all)
                };
                reserved = reserved.and_then(more);
            }
            match reserved.is_ok() && received <= MAX_BODY_BYTES {
                true => bytes.extend_from_slice(&chunk),
                false => bytes = Vec::new(),
            }
        }
        if received > MAX_BODY_BYTES {
            return Err(too_large("the body", MAX_BODY_BYTES, received));
        }
        Ok((bytes, reserved?))
    }

    fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Failure> {
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX);
        let permit = self.buffer.clone().try_acquire_many_owned(bytes);
        permit.map_err(|_| Failure::Overloaded("too many requests wait to be tokenized".into()))
    }
}
