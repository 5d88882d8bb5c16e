//! The id that follows a request through the logs of its router and its tracks.

use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;

const HEADER: HeaderName = HeaderName::from_static("x-request-id");
const MAX_LENGTH: usize = 128;

#[derive(Clone)]
pub struct RequestId(pub String);

/// Gives a request its id. The client's or a gateway's id is kept if it is plain enough for a log.
pub async fn identify(mut request: Request, next: Next) -> Response {
    let is_plain = |id: &&str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.:=/+".contains(c);
        (1..=MAX_LENGTH).contains(&id.len()) && id.chars().all(is_allowed)
    };
    let given = request.headers().get(HEADER).and_then(|id| id.to_str().ok()).filter(is_plain);
    let id = given.map_or_else(|| format!("{:032x}", rand::random::<u128>()), String::from);
    let header = HeaderValue::from_str(&id).ok().map(|value| (HEADER, value));
    request.extensions_mut().insert(RequestId(id));
    let mut response = next.run(request).await;
    response.headers_mut().extend(header);
    response
}
