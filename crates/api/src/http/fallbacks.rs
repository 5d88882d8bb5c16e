//! The handlers for requests that no route takes.

use axum::http::{Method, StatusCode, Uri};

use crate::error::ApiError;

pub async fn unsealed() -> ApiError {
    let message = "this cluster is private, and takes requests only through `trackyard proxy`";
    ApiError::new(StatusCode::FORBIDDEN, message).with_code("unsealed_request")
}

pub async fn no_route(uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
}

pub async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
