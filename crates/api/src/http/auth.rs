//! The API key check.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;

use crate::error::ApiError;

pub async fn require_key(
    State(key): State<Arc<str>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let message = match given_key(request.headers()) {
        Some(token) if token.ct_eq(key.as_bytes()).into() => return Ok(next.run(request).await),
        Some(_) => "the API key is wrong",
        None => "an API key is required, as `Authorization: Bearer KEY`",
    };
    Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
}

/// Returns the key that a request carries. Anthropic's clients send it in a header of their own.
pub fn given_key(headers: &HeaderMap) -> Option<&[u8]> {
    bearer_token(headers).or_else(|| headers.get("x-api-key").map(|key| key.as_bytes()))
}

fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"Bearer ";
    let value = headers.get(header::AUTHORIZATION)?;
    let (scheme, token) = value.as_bytes().split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME).then_some(token.trim_ascii_start())
}
