//! The routes behind `doctor --url`. They take members' ids, never addresses.

use anyhow::{Context, Result, anyhow};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Serialize;
use serde_json::json;
use tokio::sync::Mutex;
use trackyard_cluster::{Node, Peers, SURVEY_LIMIT};
use trackyard_wire::control::{ControlClient, within};

type RouteState = State<(Node, Peers)>;

/// The name that stands for the id of whichever router answers, since several may share an address.
pub const THIS_ROUTER: &str = "router";

/// Returns the control client of a node, or `None` for this router itself.
fn control(peers: &Peers, id: &str) -> Result<Option<ControlClient>> {
    let peer = peers.peek().live.get(id).map(|peer| peer.control.clone());
    (id != THIS_ROUTER).then(|| peer.context("this router has no link to that node")).transpose()
}

fn respond(result: Result<impl Serialize>) -> Response {
    match result {
        Ok(report) => Json(report).into_response(),
        Err(cause) => {
            let body = json!({"error": {"message": cause.to_string(), "type": "server_error"}});
            (StatusCode::BAD_GATEWAY, Json(body)).into_response()
        }
    }
}

async fn host(State((node, peers)): RouteState, Path(id): Path<String>) -> Response {
    let report = async {
        Ok(match control(&peers, &id)? {
            Some(control) => control.host(within(SURVEY_LIMIT)).await?,
            None => node.host(),
        })
    };
    respond(report.await)
}

async fn link(
    State((node, peers)): RouteState,
    Path((from, to)): Path<(String, String)>,
) -> Response {
    // A survey fills a link and its buffers, so clients must not be able to run many at once.
    static TURN: Mutex<()> = Mutex::const_new(());
    let _turn = TURN.lock().await;
    let report = async {
        match control(&peers, &from)? {
            Some(control) => {
                control.survey(within(2 * SURVEY_LIMIT), to).await?.map_err(|e| anyhow!(e))
            }
            None => node.survey(&to).await,
        }
    };
    respond(report.await)
}

pub(crate) fn routes(node: &Node, peers: Peers) -> Router {
    Router::new()
        .route("/v1/cluster/nodes/{id}/host", get(host))
        .route("/v1/cluster/nodes/{id}/links/{peer}", post(link))
        .with_state((node.clone(), peers))
}
