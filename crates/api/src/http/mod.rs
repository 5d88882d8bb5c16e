//! The routes, and what every request passes on its way to one.

mod admin;
mod auth;
mod body;
mod generate;
pub mod intake;
mod models;
mod openapi;
mod request_id;
mod table;
mod tokenize;
mod tree;

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{MatchedPath, Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Json, Router};
use tokio::sync::OnceCell;
use trackyard_privacy::Privacy;
use trackyard_service::Account;

use crate::attachments::{Attachment, Fetcher, Reader};
use crate::backend::Backend;
use crate::error::ApiError;
use crate::guard::Guard;
use crate::metrics::RequestMetrics;
use crate::names::ModelNames;
use crate::output::Runner;
use crate::request::{Allowance, Object, ReadFiles, Served};
use crate::text::TextModel;
pub use admin::{NewAdapter, behind_admin_key};
pub use body::read_body;
use intake::{Intake, Turn};

/// The operator's settings for the front end.
pub struct ApiConfig {
    pub names: ModelNames,
    pub api_key: Option<String>,
    pub guard: Option<Guard>,
    pub fetcher: Fetcher,
    /// In private mode, every route that takes a prompt refuses without reading it.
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
    let api = Arc::new(Api {
        names: config.names,
        started: chrono::Utc::now().timestamp(),
        intake: Intake::new(),
        reader: Reader::new(config.fetcher, guard.clone()),
        runner: Runner { backend, text, metrics: metrics.clone(), guard },
        description: OnceCell::new(),
    });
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
    if let Some(key) = config.api_key {
        router = router.route_layer(from_fn_with_state(Arc::from(key), auth::require_key));
    }
    router
        .merge(admin)
        .route("/openapi.json", get(openapi::serve).with_state(api.clone()))
        // Claude Code opens its connection with this.
        .route("/api/hello", get(async || ()))
        .fallback(no_route)
        .layer(from_fn_with_state(api, until_stopped))
        .layer(from_fn(in_anthropic_shape))
        .layer(from_fn_with_state(metrics, count_response))
        .layer(from_fn(request_id::identify))
}

/// The state that all routes share.
pub struct Api {
    names: ModelNames,
    /// The time at which the API started, in seconds of Unix time.
    started: i64,
    intake: Intake,
    reader: Reader,
    runner: Runner,
    /// The OpenAPI description, which is written at its first request.
    description: OnceCell<Bytes>,
}

impl Api {
    /// Runs `work` on a worker thread, with the body and the model that it names.
    async fn process<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        account: &Account,
        work: impl FnOnce(&Object, &Served, &Turn) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let api = self.clone();
        let work = move |body: &Object, turn: &Turn| {
            let Runner { text, backend, .. } = &api.runner;
            let read = |attachments: &[Attachment]| {
                turn.step_aside(|| {
                    let (images, context) = (text.images.as_ref(), backend.context_tokens());
                    let readings = api.reader.read(attachments, images, context, &turn.allowance);
                    let text_bytes = readings.iter().flatten().map(|it| it.text.len()).sum();
                    (readings, text_bytes)
                })
            };
            work(body, &api.served(body, &read, &turn.allowance)?, turn)
        };
        self.intake.process(body, account, work).await
    }

    fn served<'a>(
        &'a self,
        body: &Object,
        read: ReadFiles<'a>,
        allowance: &'a Allowance,
    ) -> Result<Served<'a>, ApiError> {
        let Runner { text, backend, metrics, .. } = &self.runner;
        let adapter = self.names.find(self.asked(body)?, backend.adapters())?;
        Ok(Served {
            text,
            context_tokens: backend.context_tokens(),
            adapter,
            read,
            allowance,
            metrics,
        })
    }

    /// Returns the name of the model that a body asks for.
    fn asked<'a>(&'a self, body: &Object<'a>) -> Result<&'a str, ApiError> {
        Ok(body.string("model")?.unwrap_or(&self.names.own))
    }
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

async fn unsealed() -> ApiError {
    let message = "this cluster is private, and takes requests only through `trackyard proxy`";
    ApiError::new(StatusCode::FORBIDDEN, message).with_code("unsealed_request")
}

async fn no_route(uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}

async fn count_response(
    State(metrics): State<Arc<RequestMetrics>>,
    request: Request,
    next: Next,
) -> Response {
    // The label is the route's pattern, never the path, so that clients cannot mint label values.
    let matched = request.extensions().get::<MatchedPath>().cloned();
    let route = matched.as_ref().map_or("unmatched", MatchedPath::as_str);
    let response = next.run(request).await;
    metrics.http_requests.with_label_values(&[route, response.status().as_str()]).inc();
    response
}
