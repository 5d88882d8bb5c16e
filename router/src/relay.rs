//! The routes between a proxy and the tracks, whose requests and answers the router cannot read.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{any, get, post};
use axum::{Extension, Json, Router};
use futures::StreamExt;
use futures::future::ready;
use trackyard_api::{ApiError, Backend, Buffer, ModelNames, read_body};
use trackyard_generation::Failure;
use trackyard_privacy::Privacy;
use trackyard_seal::MAX_ENVELOPE_BYTES;
use trackyard_seal::relay::{ROUTES, ServedModel, Track};
use trackyard_service::{Account, ReadAhead};

use crate::tracks::Tracks;
use crate::{Served, TextFiles};

const NONCE_BYTES: usize = 32;

struct Relay {
    tracks: Arc<Tracks>,
    files: TextFiles,
    names: ModelNames,
}

type RouteState = State<Arc<Relay>>;

async fn model(State(relay): RouteState) -> Json<ServedModel> {
    let ModelNames { own: name, aliases } = relay.names.clone();
    Json(ServedModel { name, aliases, context_tokens: relay.tracks.context_tokens() })
}

async fn file(State(relay): RouteState, Path(name): Path<String>) -> Result<Bytes, ApiError> {
    let missing = || ApiError::new(StatusCode::NOT_FOUND, "the router's model has no such file");
    relay.files.get(&name).cloned().ok_or_else(missing)
}

async fn list(State(relay): RouteState) -> Json<Vec<Track>> {
    Json(relay.tracks.list())
}

/// Lists the tracks for a new request, which may have to wait for a repair or be refused.
async fn admit(State(relay): RouteState) -> Result<Json<Vec<Track>>, ApiError> {
    relay.tracks.admission.enter().await?;
    Ok(Json(relay.tracks.list()))
}

async fn evidence(
    State(relay): RouteState,
    Path(id): Path<String>,
    Extension(account): Extension<Account>,
    body: Body,
) -> Result<Bytes, ApiError> {
    let nonce = read_body(body, NONCE_BYTES, &account).await?.bytes.try_into().map_err(|_| {
        ApiError::new(StatusCode::BAD_REQUEST, format!("a nonce has {NONCE_BYTES} bytes"))
    })?;
    relay.tracks.evidence(&id, nonce).await.map_err(refusal)
}

/// Maps a failure to its status. A proxy tries again only where a track was lost.
fn refusal(failure: Failure) -> ApiError {
    match failure {
        Failure::Interrupted(cause) => ApiError::new(StatusCode::BAD_GATEWAY, cause),
        other => other.into(),
    }
}

async fn generate(
    State(relay): RouteState,
    Path(id): Path<String>,
    Extension(account): Extension<Account>,
    body: Body,
) -> Result<Body, ApiError> {
    let Buffer { bytes, charge: _charge } = read_body(body, MAX_ENVELOPE_BYTES, &account).await?;
    let chunks = relay.tracks.relay(&id, bytes.into()).await.map_err(refusal)?;
    // The router cannot resume a sealed answer. So it ends one that is not read or finds no room,
    // and the proxy asks for the rest.
    let read_ahead = ReadAhead::default();
    let mut is_behind = read_ahead.is_behind();
    let falls_behind = async move { drop(is_behind.wait_for(|it| *it).await) };
    let chunks = chunks.take_until(falls_behind).scan(account, |account, chunk| {
        ready(account.charge(size_of::<Bytes>() + chunk.len()).ok().map(|it| (chunk, it)))
    });
    Ok(Body::from_stream(read_ahead.run(chunks).map(|(chunk, _)| Ok::<_, Infallible>(chunk))))
}

pub(crate) fn routes(
    tracks: Arc<Tracks>,
    served: &Served,
    names: &ModelNames,
    privacy: Privacy,
) -> Router {
    if !privacy.seals_requests() {
        let refuse =
            async || ApiError::new(StatusCode::NOT_FOUND, "it does not run with --private");
        return Router::new().route(&format!("{ROUTES}/{{*rest}}"), any(refuse));
    }
    let routes = [
        ("model", get(model)),
        ("files/{*name}", get(file)),
        ("tracks", get(list).post(admit)),
        ("tracks/{id}/evidence", post(evidence)),
        ("tracks/{id}/generate", post(generate)),
    ];
    let add = |all: Router<_>, (path, route)| all.route(&format!("{ROUTES}/{path}"), route);
    let files = served.text_files.clone().unwrap_or_default();
    let relay = Relay { tracks, files, names: names.clone() };
    routes.into_iter().fold(Router::new(), add).with_state(Arc::new(relay))
}
