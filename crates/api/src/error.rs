//! Every way that a request fails, in OpenAI's error shape.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use trackyard_generation::Failure;
use trackyard_service::NoRoom;

pub(crate) const TOO_LONG: &str = "context_length_exceeded";
const OVERFLOW: &str = "prompt is too long: ";
const INVALID_IMAGE: &str = "invalid_image";
const INVALID_FILE: &str = "invalid_file";
pub(crate) const UNSUPPORTED: &str = "unsupported_parameter";

/// A request's failure. The message may quote the request, so it goes to the client and never to a
/// log.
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

    /// Creates a 400 whose message is the parameter's name followed by `complaint`.
    pub fn invalid(param: &str, complaint: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format!("`{param}` {complaint}")).with_param(param)
    }

    /// Creates the 400 for a schema, a regex or a grammar that the model cannot be held to.
    pub(crate) fn unenforceable(param: &str, cause: impl std::fmt::Display) -> Self {
        Self::invalid(param, format!("cannot be enforced: {cause}"))
    }

    /// Creates the error for a prompt over the context. Claude Code and LangChain know an overflow
    /// by the first words, and LiteLLM by those after them. `detail` says how `tokens` were
    /// counted.
    pub(crate) fn too_long(param: &str, tokens: usize, detail: &str, context: usize) -> Self {
        let most = context.saturating_sub(1);
        let message = format!(
            "{OVERFLOW}{tokens} tokens > {most} maximum{detail}; this model's maximum context \
             length is {context} tokens, with the answer"
        );
        Self::new(StatusCode::BAD_REQUEST, message).with_param(param).with_code(TOO_LONG)
    }

    /// Gives an attachment's refusal its code, unless it has one.
    pub(crate) fn of_attachment(self, is_image: bool) -> Self {
        Self {
            code: self.code.or(Some(if is_image { INVALID_IMAGE } else { INVALID_FILE })),
            ..self
        }
    }

    pub(crate) fn is_too_long(&self) -> bool {
        self.code == Some(TOO_LONG)
    }

    pub(crate) fn is_unsupported(&self) -> bool {
        self.code == Some(UNSUPPORTED)
    }

    pub(crate) fn is_bad_request(&self) -> bool {
        self.status == StatusCode::BAD_REQUEST
    }

    pub(crate) fn param(&self) -> Option<&str> {
        self.param.as_deref()
    }

    /// Returns the message without the parameter's name.
    pub(crate) fn complaint(&self) -> &str {
        let start = format!("`{}` ", self.param().unwrap_or_default());
        self.message.strip_prefix(&start).unwrap_or(&self.message)
    }

    /// Returns what the log says of the failure. Only the refusals of a key, an origin and a full
    /// queue are known to quote nothing of the request.
    pub(crate) fn cause(&self) -> String {
        if [401, 403, 429].contains(&self.status.as_u16()) {
            return self.message.clone();
        }
        let kind = self.code.or(self.status.canonical_reason()).unwrap_or_default();
        // The rest of a parameter's path has the client's own names.
        match self.param().and_then(|param| param.split(['.', '[']).next()) {
            Some(field) => format!("{kind} in `{field}`"),
            None => kind.into(),
        }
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

    /// Renames the parameter in an error of a translated request. Each pair is a part of the
    /// parameter's name, and the client's word for that part.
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
        // Claude Code looks for these words, and then shortens the conversation or drops the file.
        // Otherwise it would send the same again with every later message.
        let start = match self.code {
            Some(TOO_LONG) if !self.message.starts_with(OVERFLOW) => OVERFLOW,
            Some(INVALID_IMAGE) => "Could not process image: ",
            Some(INVALID_FILE) => "Could not process PDF: ",
            _ => "",
        };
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
        // The middleware of Anthropic's routes finds the error here, and writes it in their shape.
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
