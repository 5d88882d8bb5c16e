//! Reads a request's body within a limit on its size.

use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use futures::TryStreamExt;
use tokio::time::timeout;
use trackyard_service::Account;

use crate::buffer::Buffer;
use crate::error::ApiError;

/// A refused body is read on for this many bytes and thrown away, since a client that is cut off
/// while it sends reports a broken connection instead of the status.
const MAX_DRAINED_BYTES: usize = 64 << 20;
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

pub(super) fn too_large(what: &str, most: usize, bytes: usize) -> ApiError {
    let message = format!("{what} must have at most {most} bytes, but has at least {bytes}");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// Reads a body of at most `most_bytes`. Only what has arrived is charged, so a client gains
/// nothing by announcing a body that it does not send.
pub async fn read_body(
    body: Body,
    most_bytes: usize,
    account: &Account,
) -> Result<Buffer, ApiError> {
    let mut chunks = body.into_data_stream();
    let (mut kept, mut received) = (Ok(Buffer::new(account.nothing())), 0);
    while received <= most_bytes + MAX_DRAINED_BYTES {
        let chunk = timeout(SILENCE_LIMIT, chunks.try_next()).await.map_err(|_| {
            let message = format!("no more of the body arrived for {SILENCE_LIMIT:?}");
            ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
        })?;
        let chunk = chunk.map_err(|cause| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the body could not be read: {cause}"))
        })?;
        let Some(chunk) = chunk else { break };
        received += chunk.len();
        if received > most_bytes {
            kept = Err(too_large("the body", most_bytes, received));
        }
        kept = kept.and_then(|mut buffer| Ok(buffer.push(&chunk).map(|()| buffer)?));
    }
    kept
}
