//! The routes, and what every request passes on its way to one.

mod auth;
mod generate;
pub mod intake;
mod models;
mod request_id;
mod tokenize;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::Response;
use axum::routing::{get, post};

use crate::backend::Backend;
use crate::error::ApiError;
use crate::metrics::RequestMetrics;
use crate::output::Runner;
use crate::request::{Object, Served, check_model};
use crate::text::TextModel;
use intake::Intake;

pub struct ApiConfig {
    /// The id that clients give as `model`.
    pub model_name: String,
    pub api_key: Option<String>,
}

/// The whole API, with the routes of `protected` behind the same key.
pub fn routes(
    config: ApiConfig,
    text: TextModel,
    backend: Arc<dyn Backend>,
    metrics: Arc<RequestMetrics>,
    protected: Router,
) -> Router {
    let api = Api {
        model_name: config.model_name,
        started: chrono::Utc::now().timestamp(),
        intake: Intake::new(),
        runner: Runner { backend, text: Arc::new(text), metrics: metrics.clone() },
    };
    let mut router = Router::new()
        .route("/v1/chat/completions", post(generate::chat))
        .route("/v1/completions", post(generate::completion))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::retrieve))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .with_state(Arc::new(api))
        .merge(protected)
        .method_not_allowed_fallback(wrong_method);
    if let Some(key) = config.api_key {
        router = router.route_layer(from_fn_with_state(Arc::from(key), auth::require_key));
    }
    router
        .fallback(no_route)
        .layer(from_fn_with_state(metrics, count_response))
        .layer(from_fn(request_id::identify))
}

struct Api {
    model_name: String,
    /// In seconds of Unix time.
    started: i64,
    intake: Intake,
    runner: Runner,
}

impl Api {
    /// Runs `work` on a worker thread, with the body and the model that it names.
    async fn process<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        work: impl FnOnce(&Object, &Served) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let api = self.clone();
        let result = self.intake.process(body, move |body| {
            if let Some(model) = body.string("model")? {
                check_model(model, &api.model_name)?;
            }
            let Runner { text, backend, .. } = &api.runner;
            work(body, &Served { text, context_tokens: backend.context_tokens() })
        });
        result.await
    }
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
    // The route's pattern, never the path, so that clients cannot mint label values.
    let matched = request.extensions().get::<MatchedPath>().cloned();
    let route = matched.as_ref().map_or("unmatched", MatchedPath::as_str);
    let response = next.run(request).await;
    metrics.http_requests.with_label_values(&[route, response.status().as_str()]).inc();
    response
}
