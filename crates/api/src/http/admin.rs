//! What the routes that manage adapters share with the rest of the API.

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::Response;
use trackyard_service::Account;

use super::auth::require_key;
use super::body::read_body;
use super::fallbacks::wrong_method;
use super::intake::not_json;
use super::tree::TreeSize;
use crate::error::ApiError;
use crate::json::sanitize;
use crate::keys::ApiKeys;
use crate::request::Object;

/// The limit on an admin request's body. A name and a path are so small that a connection's own
/// charge covers them.
const MAX_BODY_BYTES: usize = 16 << 10;

/// Puts `routes` behind the admin key. Without a key, the routes refuse everyone.
pub fn behind_admin_key(routes: Router, key: Option<String>) -> Router {
    let routes = routes.method_not_allowed_fallback(wrong_method);
    match key {
        Some(key) => {
            routes.route_layer(from_fn_with_state(ApiKeys::one("admin", Some(&key)), require_key))
        }
        None => routes.route_layer(from_fn(refuse)),
    }
}

async fn refuse(_: Request, _: Next) -> Result<Response, ApiError> {
    Err(ApiError::new(StatusCode::FORBIDDEN, "this route is off, since there is no --admin-key"))
}

/// The body of `POST /v1/adapters`.
pub struct NewAdapter {
    pub name: String,
    pub path: String,
}

impl NewAdapter {
    pub(super) fn read(body: &Object) -> Result<Self, ApiError> {
        let string = |name| body.require(name)?.string().map(String::from);
        Ok(Self { name: string("name")?, path: string("path")? })
    }

    pub async fn receive(body: Body) -> Result<Self, ApiError> {
        let mut body = read_body(body, MAX_BODY_BYTES, &Account::separate()).await?;
        sanitize(&mut body.bytes);
        TreeSize::of(&body.bytes).map_err(not_json)?;
        Self::read(&Object::root(&serde_json::from_slice(&body.bytes).map_err(not_json)?)?)
    }
}
