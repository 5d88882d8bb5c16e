//! Works on request bodies off the async threads, within the memory that their clients may hold.

use std::cell::Cell;
use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use trackyard_service::Account;

use super::body::{read_body, too_large};
use super::tree::TreeSize;
use crate::buffer::Buffer;
use crate::error::ApiError;
use crate::json::sanitize;
use crate::request::{Allowance, Object, attached_bytes};

const MAX_BODY_BYTES: usize = 32 << 20;
/// The limit on a body without its images and files: about a million tokens of English.
pub const MAX_TEXT_BYTES: usize = 4 << 20;

/// The copies of a body that are charged. Parsing, translation to a chat, the template and the
/// grammar each make a copy of a body.
const COPIES: usize = 4;

/// The largest body of each queue, and the queue's workers. A body waits only for bodies of about
/// its own size, so large ones never hold up a small one.
const QUEUES: [(usize, usize); 5] =
    [(4 << 10, 2), (32 << 10, 2), (256 << 10, 2), (2 << 20, 2), (usize::MAX, 1)];

/// The queues in which bodies wait for a worker thread.
#[derive(Clone)]
pub struct Intake {
    queues: [Arc<Semaphore>; QUEUES.len()],
}

/// A request's hold on a worker.
pub struct Worker {
    intake: Intake,
    permit: Cell<Option<OwnedSemaphorePermit>>,
    text_bytes: usize,
    /// The memory of one copy of the body, without its files and token ids.
    pub copy_bytes: usize,
    pub allowance: Allowance,
}

impl Worker {
    /// Leaves the worker to others while `wait` runs. `wait` also returns the bytes of text that it
    /// has added to the request, which decide the queue to rejoin.
    pub fn release_during<T>(&self, wait: impl FnOnce() -> (T, usize)) -> T {
        self.permit.take();
        let (result, added_bytes) = wait();
        let taking = self.intake.take_worker(self.text_bytes + added_bytes);
        self.permit.set(Handle::current().block_on(taking));
        result
    }
}

pub fn not_json(cause: serde_json::Error) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not JSON: {cause}"))
}

impl Intake {
    pub fn new() -> Self {
        Self { queues: QUEUES.map(|(_, workers)| Arc::new(Semaphore::new(workers))) }
    }

    async fn take_worker(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let queue = QUEUES.partition_point(|(most, _)| *most < bytes);
        self.queues[queue].clone().acquire_owned().await.ok()
    }

    /// Reads `body` as a JSON object, whatever its content type, and runs `work` on it.
    pub async fn process<T: Send + 'static>(
        &self,
        body: Body,
        account: &Account,
        work: impl FnOnce(&Object, &Worker) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let Buffer { mut bytes, charge } = read_body(body, MAX_BODY_BYTES, account).await?;
        let waiting = Arc::new(());
        let (intake, client) = (self.clone(), Arc::downgrade(&waiting));
        let permit = self.take_worker(bytes.len()).await.into();
        // The work may go on after the client has left, so it holds the permit and the charge.
        let task = tokio::task::spawn_blocking(move || {
            sanitize(&mut bytes);
            let (allowance, tree) = (Allowance::new(charge, client), TreeSize::of(&bytes));
            let tree = tree.map_err(not_json)?;
            allowance.take(tree.id_bytes + COPIES * (tree.other_bytes + bytes.len()))?;
            let json = serde_json::from_slice(&bytes).map_err(not_json)?;
            let text_bytes = bytes.len().saturating_sub(attached_bytes(&json));
            if text_bytes > MAX_TEXT_BYTES {
                let what = "the body, without its images and files,";
                return Err(too_large(what, MAX_TEXT_BYTES, text_bytes));
            }
            drop(bytes);
            let copy_bytes = tree.other_bytes + text_bytes;
            let worker = Worker { intake, permit, text_bytes, copy_bytes, allowance };
            let result = Object::root(&json).and_then(|body| work(&body, &worker));
            // The tree is freed before its charge.
            drop(json);
            result
        });
        task.await.map_err(|_| ApiError::internal("the request could not be processed"))?
    }
}
