//! The routes, and what every request passes on its way to one.

mod admin;
mod auth;
mod body;
mod fallbacks;
mod generate;
pub mod intake;
mod models;
mod openapi;
mod origins;
mod request_id;
mod state;
mod table;
mod tokenize;
mod tree;

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Json, Router};
use trackyard_privacy::Privacy;
use trackyard_service::ClientAddress;

use crate::attachments::{AttachmentReader, Fetcher};
use crate::backend::Backend;
use crate::error::ApiError;
use crate::guard::Guard;
use crate::keys::ApiKeys;
use crate::metrics::RequestMetrics;
use crate::names::ModelNames;
use crate::output::Runner;
use crate::request_log::{RequestHead, RequestLog};
use crate::text::TextModel;
pub use admin::{NewAdapter, behind_admin_key};
pub use body::read_body;
use fallbacks::{no_route, unsealed, wrong_method};
pub use origins::Origin;
use request_id::RequestId;
use state::Api;

/// The operator's settings for the front end.
pub struct ApiConfig {
    pub names: ModelNames,
    pub keys: ApiKeys,
    /// The web pages that may call the API.
    pub origins: Vec<Origin>,
    pub guard: Option<Guard>,
    pub fetcher: Fetcher,
    /// The privacy mode. In private mode, every route that takes a prompt refuses without reading
    /// it.
    pub privacy: Privacy,
}

/// Builds the whole API. The routes of `protected` go behind the API key too, and those of `admin`
/// have their own key.
pub fn routes(
    config: ApiConfig,
    text: TextModel,
    backend: Arc<dyn Backend>,
    metrics: Arc<RequestMetrics>,
    protected: Router,
    admin: Router,
) -> Router {
    let (text, guard) = (Arc::new(text), config.guard.map(Arc::new));
    let reader = AttachmentReader::new(config.fetcher, guard.clone());
    let runner = Runner { backend, text, metrics: metrics.clone(), guard };
    let api = Arc::new(Api::new(config.names, reader, runner));
    let mut router = table::all()
        .into_iter()
        .fold(Router::new(), |router, route| {
            router.route(
                route.path,
                if config.privacy.seals_requests() { any(unsealed) } else { route.handler },
            )
        })
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::retrieve))
        .with_state(api.clone())
        .merge(protected)
        .method_not_allowed_fallback(wrong_method);
    let listed: Arc<[Origin]> = config.origins.into();
    router = match config.keys.are_required() {
        true => router.route_layer(from_fn_with_state(config.keys, auth::require_key)),
        false => {
            router.route_layer(from_fn_with_state(listed.clone(), origins::refuse_other_pages))
        }
    };
    router = router
        .merge(admin)
        .route("/openapi.json", get(openapi::serve).with_state(api.clone()))
        // Claude Code opens its connection with this.
        .route("/api/hello", get(async || ()))
        .fallback(no_route)
        .layer(from_fn_with_state(api, until_stopped))
        .layer(from_fn(in_anthropic_shape));
    if !listed.is_empty() {
        router = router.layer(origins::cors(listed));
    }
    router
        .layer(from_fn_with_state((metrics, config.privacy), record))
        .layer(from_fn(request_id::identify))
}

/// Gives a request that has no answer yet the failure of a backend that stops.
async fn until_stopped(State(api): State<Arc<Api>>, request: Request, next: Next) -> Response {
    tokio::select! {
        biased;
        failure = api.runner.backend.stopped() => ApiError::from(failure).into_response(),
        response = next.run(request) => response,
    }
}

async fn in_anthropic_shape(request: Request, next: Next) -> Response {
    let is_theirs = request.uri().path().starts_with("/v1/messages");
    let (head, body) = next.run(request).await.into_parts();
    match head.extensions.get::<ApiError>().filter(|_| is_theirs).map(ApiError::anthropic_body) {
        Some(error) => (head, Json(error)).into_response(),
        None => Response::from_parts(head, body),
    }
}

/// Counts a request, and gives it its line in the log. A private router logs nobody's requests.
async fn record(
    State((metrics, privacy)): State<(Arc<RequestMetrics>, Privacy)>,
    mut request: Request,
    next: Next,
) -> Response {
    // The label is the route's pattern, never the path, so that clients cannot mint label values.
    let matched = request.extensions().get::<MatchedPath>().cloned();
    let route = matched.as_ref().map_or("unmatched", MatchedPath::as_str);
    let head = RequestHead {
        id: request.extensions().get::<RequestId>().map(|id| id.0.clone()).unwrap_or_default(),
        address: request.extensions().get::<ClientAddress>().map(|address| address.0),
        method: request.method().clone(),
        route: route.into(),
    };
    let log = RequestLog::new(head, !privacy.seals_requests());
    request.extensions_mut().insert(log.clone());
    let response = next.run(request).await;
    log.note_status(response.status());
    if let Some(error) = response.extensions().get::<ApiError>() {
        log.note_cause(error.cause());
    }
    metrics.http_requests.with_label_values(&[route, response.status().as_str()]).inc();
    response
}
