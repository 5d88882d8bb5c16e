//! Which web pages may call the API from a browser.
//!
//! A browser sends a page's POST to any address without asking, and only hides the answer. So where
//! no key is required, the server itself has to refuse pages that the operator has not listed.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::header::{HOST, ORIGIN, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use reqwest::Url;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use crate::error::ApiError;

const PREFLIGHT_LIFETIME: Duration = Duration::from_secs(600);

/// A page's scheme, host and port as a browser writes them, or `*` for all pages.
#[derive(Clone, PartialEq)]
pub struct Origin(String);

impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if text == "*" {
            return Ok(Self(text.into()));
        }
        let url = Url::parse(text).ok().filter(|url| {
            url.has_host() && url.username().is_empty() && ["", "/"].contains(&url.path())
        });
        let url = url.filter(|_| !text.contains(['*', '?', '#']));
        let url = url.ok_or("expected a scheme and a host, such as https://chat.example:8443")?;
        Ok(Self(url.as_str().trim_end_matches('/').into()))
    }
}

impl Origin {
    pub fn is_any(&self) -> bool {
        self.0 == "*"
    }

    fn matches(&self, origin: &HeaderValue) -> bool {
        self.is_any() || origin == &self.0
    }
}

pub fn cors(listed: Arc<[Origin]>) -> CorsLayer {
    let is_listed = move |origin: &HeaderValue, _: &_| listed.iter().any(|it| it.matches(origin));
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(is_listed))
        .allow_methods(AllowMethods::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([RETRY_AFTER, HeaderName::from_static("x-request-id")])
        .allow_private_network(true)
        .max_age(PREFLIGHT_LIFETIME)
}

/// Returns whether a request comes from a page that another server has sent.
fn is_from_other_page(origin: &HeaderValue, headers: &HeaderMap) -> bool {
    // A sandboxed frame's origin is `null`, which is no URL.
    let Some(url) = origin.to_str().ok().and_then(|it| Url::parse(it).ok()) else { return true };
    let Some(authority) =
        ["http://", "https://"].iter().find_map(|it| url.as_str().strip_prefix(it))
    else {
        // Desktop programs and browser extensions have schemes of their own.
        return false;
    };
    // Anybody's domain can be made to resolve to this machine, and then matches the Host header.
    let is_unforgeable = url.domain().is_none_or(|name| name == "localhost");
    !(is_unforgeable
        && headers.get(HOST).is_some_and(|host| host == authority.trim_end_matches('/')))
}

pub async fn refuse_other_pages(
    State(listed): State<Arc<[Origin]>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let unlisted = request.headers().get(ORIGIN).filter(|it| !listed.iter().any(|l| l.matches(it)));
    if unlisted.is_some_and(|origin| is_from_other_page(origin, request.headers())) {
        let message = "this server has no API key, so a web page may call it only if --cors-origin \
                       lists the page's origin";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message).with_code("origin_not_allowed"));
    }
    Ok(next.run(request).await)
}
