//! The routes between a proxy and the tracks, whose requests and answers the router cannot read.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{any, get, post};
use axum::{Json, Router};
use futures::{StreamExt, TryStreamExt};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use trackyard_api::{ApiError, Backend};
use trackyard_seal::MAX_ENVELOPE_BYTES;
use trackyard_seal::relay::{ROUTES, ServedModel, Track};
use trackyard_wire::generation::Failure;

use crate::Served;
use crate::tracks::Tracks;

/// For all envelopes that have not reached their tracks.
const BUFFER_BYTES: usize = 4 * MAX_ENVELOPE_BYTES;
/// An envelope expires by then.
const BODY_LIMIT: Duration = Duration::from_secs(300);
const NONCE_LIMIT: Duration = Duration::from_secs(30);

/// The config, the tokenizer and the rest that a front end reads, by name.
pub type TextFiles = BTreeMap<String, Bytes>;

struct Relay {
    tracks: Arc<Tracks>,
    files: TextFiles,
    model_name: String,
    buffer: Semaphore,
}

type Here = State<Arc<Relay>>;

fn bad_body(cause: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, format!("the body could not be read: {cause}"))
}

async fn model(State(relay): Here) -> Json<ServedModel> {
    let (name, context_tokens) = (relay.model_name.clone(), relay.tracks.context_tokens());
    Json(ServedModel { name, context_tokens })
}

async fn file(State(relay): Here, Path(name): Path<String>) -> Result<Bytes, ApiError> {
    let missing = || ApiError::new(StatusCode::NOT_FOUND, "the router's model has no such file");
    relay.files.get(&name).cloned().ok_or_else(missing)
}

async fn list(State(relay): Here) -> Json<Vec<Track>> {
    Json(relay.tracks.list())
}

/// For a new request, which may have to wait for a repair or be refused.
async fn admit(State(relay): Here) -> Result<Json<Vec<Track>>, ApiError> {
    relay.tracks.admission.enter().await?;
    Ok(Json(relay.tracks.list()))
}

async fn evidence(
    State(relay): Here,
    Path(id): Path<String>,
    body: Body,
) -> Result<Bytes, ApiError> {
    let nonce = timeout(NONCE_LIMIT, to_bytes(body, 32)).await.map_err(bad_body)?;
    let nonce = nonce.ok().and_then(|nonce| nonce[..].try_into().ok());
    let nonce = nonce.ok_or_else(|| bad_body("a nonce has 32 bytes"))?;
    relay.tracks.evidence(&id, nonce).await.map_err(refusal)
}

/// A proxy tries again only where a track was lost.
fn refusal(failure: Failure) -> ApiError {
    match failure {
        Failure::Interrupted(cause) => ApiError::new(StatusCode::BAD_GATEWAY, cause),
        other => other.into(),
    }
}

impl Relay {
    async fn read(&self, body: Body) -> Result<(Bytes, Vec<SemaphorePermit<'_>>), ApiError> {
        let (mut chunks, mut envelope, mut room) =
            (body.into_data_stream(), Vec::new(), Vec::new());
        while let Some(chunk) = chunks.try_next().await.map_err(bad_body)? {
            if envelope.len() + chunk.len() > MAX_ENVELOPE_BYTES {
                let message = format!("an envelope may have {MAX_ENVELOPE_BYTES} bytes");
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            let more =
                self.buffer.try_acquire_many((chunk.len() + size_of::<SemaphorePermit>()) as u32);
            room.push(more.map_err(|_| Failure::Overloaded("too many envelopes wait".into()))?);
            envelope.extend_from_slice(&chunk);
        }
        Ok((envelope.into(), room))
    }
}

async fn generate(
    State(relay): Here,
    Path(id): Path<String>,
    body: Body,
) -> Result<Body, ApiError> {
    let (envelope, _room) = timeout(BODY_LIMIT, relay.read(body)).await.map_err(bad_body)??;
    let chunks = relay.tracks.relay(&id, envelope).await.map_err(refusal)?;
    Ok(Body::from_stream(chunks.map(Ok::<_, Infallible>)))
}

pub(crate) fn routes(tracks: Arc<Tracks>, served: &Served, model_name: &str) -> Router {
    let Some(files) = served.text_files.clone() else {
        let refuse =
            async || ApiError::new(StatusCode::NOT_FOUND, "it does not run with --private");
        return Router::new().route(&format!("{ROUTES}/{{*rest}}"), any(refuse));
    };
    let (model_name, buffer) = (model_name.into(), Semaphore::new(BUFFER_BYTES));
    let routes = [
        ("model", get(model)),
        ("files/{*name}", get(file)),
        ("tracks", get(list).post(admit)),
        ("tracks/{id}/evidence", post(evidence)),
        ("tracks/{id}/generate", post(generate)),
    ];
    let add = |all: Router<_>, (path, route)| all.route(&format!("{ROUTES}/{path}"), route);
    let relay = Relay { tracks, files, model_name, buffer };
    routes.into_iter().fold(Router::new(), add).with_state(Arc::new(relay))
}
