//! Every way that a request fails, in OpenAI's error shape.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use trackyard_service::NoRoom;
use trackyard_wire::generation::Failure;

/// The message may quote the request, so it goes to the client and never to a log.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    /// A 400 whose message is the parameter's name followed by `complaint`.
    pub fn invalid(param: &str, complaint: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format!("`{param}` {complaint}")).with_param(param)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Failure::Internal(message.into()).into()
    }

    pub fn with_param(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// For a request that was translated: each pair is part of a parameter's name, and the client's
    /// word for it.
    pub(crate) fn renamed(self, names: &[(&str, &str)]) -> Self {
        let Some(old) = &self.param else { return self };
        let new = names.iter().fold(old.clone(), |name, (from, to)| name.replacen(from, to, 1));
        let message = self.message.replacen(&format!("`{old}`"), &format!("`{new}`"), 1);
        Self { message, param: Some(new), ..self }
    }

    pub(crate) fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        // Its clients look for these words, and then shorten the conversation.
        let start =
            if self.code == Some("context_length_exceeded") { "prompt is too long: " } else { "" };
        json!({"type": "error", "error": {"type": kind, "message": format!("{start}{self}")}})
    }

    pub(crate) fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        let (status, code) = match failure {
            Failure::Invalid(_) => (StatusCode::BAD_REQUEST, "invalid_request"),
            Failure::Overloaded(_) => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            Failure::Unavailable(_) | Failure::Interrupted(_) => {
                (StatusCode::SERVICE_UNAVAILABLE, "unavailable")
            }
            Failure::Internal(_) => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
        };
        Self::new(status, failure.to_string()).with_code(code)
    }
}

fn memory_is_full() -> Failure {
    Failure::Overloaded("other requests hold the memory that this one needs".into())
}

impl From<NoRoom> for ApiError {
    fn from(refusal: NoRoom) -> Self {
        let NoRoom::TooLarge { bytes, most } = refusal else { return memory_is_full().into() };
        let message = format!(
            "a request may take {} MiB of memory, but this one needs at least {}; send fewer JSON \
             values, files or choices",
            most >> 20,
            bytes.div_ceil(1 << 20)
        );
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }
}

pub fn no_room_for_answer(refusal: NoRoom) -> Failure {
    let NoRoom::TooLarge { most, .. } = refusal else { return memory_is_full() };
    Failure::Invalid(format!(
        "the answer needs more than the {} MiB of memory that one may take; stream it, or ask for \
         fewer tokens, choices or logprobs",
        most >> 20
    ))
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        // For a route that has another shape.
        response.extensions_mut().insert(self.clone());
        let (name, value) = match self.status {
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
