//! The API key check.

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use crate::error::ApiError;
use crate::keys::ApiKeys;
use crate::request_log::RequestLog;

pub async fn require_key(
    State(keys): State<ApiKeys>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let message = match given_key(request.headers()).map(|key| keys.name_of(key)) {
        Some(Some(name)) => {
            if let Some(log) = request.extensions().get::<RequestLog>() {
                log.note_key(name);
            }
            return Ok(next.run(request).await);
        }
        Some(None) => "the API key is wrong",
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
