//! The live page. Its files hold no data, so they need no key; what they fetch does.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;

/// The page's content security policy: nothing loads from elsewhere, and no string can become
/// markup or code.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! files {
    ($($name:literal: $kind:literal,)*) => {
        [$((concat!("/page/", $name), $kind, include_str!(concat!("../page/", $name))),)*]
    };
}

pub(crate) fn routes() -> Router {
    let index = ("/", "text/html; charset=utf-8", include_str!("../page/index.html"));
    let files = files! {
        "style.css": "text/css",
        "icon.svg": "image/svg+xml",
        "main.js": "text/javascript",
        "api.js": "text/javascript",
        "dom.js": "text/javascript",
        "map.js": "text/javascript",
        "heat.js": "text/javascript",
        "figures.js": "text/javascript",
        "attach.js": "text/javascript",
        "chat.js": "text/javascript",
    };
    files.into_iter().chain([index]).fold(Router::new(), |router, (path, kind, text)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
