//! `/v1/adapters`, behind a key of its own.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{delete, get};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::time::{error::Elapsed, timeout};
use trackyard_api::{ApiError, ModelNames, NewAdapter, behind_admin_key};
use trackyard_cluster::AdapterRecord;

use super::{
    AdapterCatalog, AdapterOptions, FindAdapter, LOADING_SUFFIX, check_adapter_name, insert,
};

/// How long a request to add an adapter waits for the nodes. The answer then says what is still
/// missing, and loading goes on.
const LOAD_LIMIT: Duration = Duration::from_secs(50);

struct Admin {
    catalog: Arc<AdapterCatalog>,
    find: FindAdapter,
    names: ModelNames,
}

pub(crate) fn routes(
    catalog: Arc<AdapterCatalog>,
    options: AdapterOptions,
    names: &ModelNames,
) -> Router {
    let admin = Admin { catalog, find: options.find, names: names.clone() };
    let routes = Router::new()
        .route("/v1/adapters", get(list).post(add))
        .route("/v1/adapters/{*name}", delete(remove));
    behind_admin_key(routes.with_state(Arc::new(admin)), options.admin_key)
}

fn unchanged(cause: anyhow::Error) -> ApiError {
    let is_outage = cause.is::<Elapsed>();
    let status = if is_outage { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::CONFLICT };
    ApiError::new(status, cause.to_string())
}

impl Admin {
    fn describe(&self, name: &str, record: &AdapterRecord) -> Value {
        let missing = self.catalog.waiting_for(record.id(), record.has_experts);
        json!({
            "name": name, "path": record.source, "revision": record.pin,
            "ready": missing.is_none(), "waiting_for": missing,
        })
    }

    /// Waits until the nodes have the adapter. Fails with the cause if a node cannot load it.
    async fn until_loaded(&self, record: &AdapterRecord) -> Result<(), String> {
        let mut peers = self.catalog.peers.clone();
        loop {
            peers.table();
            self.catalog.trouble(record.id()).map_or(Ok(()), Err)?;
            if self.catalog.waiting_for(record.id(), record.has_experts).is_none() {
                return Ok(());
            }
            peers.changed().await;
        }
    }

    async fn add(&self, NewAdapter { name, path }: NewAdapter) -> Result<Value, ApiError> {
        let refused = |param| move |cause| ApiError::invalid(param, format!("is refused: {cause}"));
        check_adapter_name(&name, &self.names).map_err(refused("name"))?;
        let record = (self.find)(path).await.map_err(refused("path"))?;
        // Requests for an adapter of that name go on with it until the nodes have the new one.
        let staged = format!("{name}{LOADING_SUFFIX}");
        self.catalog.change(|all| insert(all, &staged, &record)).await.map_err(unchanged)?;
        let loaded = timeout(LOAD_LIMIT, self.until_loaded(&record)).await.unwrap_or(Ok(()));
        let settled = self.catalog.change(|all| {
            all.remove(&staged);
            if loaded.is_ok() { insert(all, &name, &record) } else { Ok(()) }
        });
        settled.await.map_err(unchanged)?;
        loaded.map_err(anyhow::Error::msg).map_err(refused("path"))?;
        Ok(self.describe(&name, &record))
    }
}

async fn list(State(admin): State<Arc<Admin>>) -> Json<Value> {
    let adapters = admin.catalog.current();
    let all: Vec<_> = adapters.by_name.iter().map(|(name, it)| admin.describe(name, it)).collect();
    Json(json!({"object": "list", "data": all}))
}

async fn add(State(admin): State<Arc<Admin>>, body: Body) -> Result<Json<Value>, ApiError> {
    let new = NewAdapter::receive(body).await?;
    // A client that leaves must not leave a change half made.
    let added = tokio::spawn(async move { admin.add(new).await }).await;
    added.map_err(|_| ApiError::internal("the adapter could not be added"))?.map(Json)
}

async fn remove(
    State(admin): State<Arc<Admin>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(name) = name.map_err(|cause| ApiError::new(cause.status(), cause.body_text()))?;
    if !admin.catalog.current().by_name.contains_key(&name) {
        return Err(ApiError::new(StatusCode::NOT_FOUND, format!("there is no adapter {name:?}")));
    }
    let removed = admin.catalog.change(|all| {
        all.remove(&name);
        Ok(())
    });
    removed.await.map_err(unchanged)?;
    Ok(Json(json!({"name": name, "deleted": true})))
}
