//! `trackyard router`: runs the API and the placement controller.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use trackyard_cluster::{Cluster, LEASE, Node, NodeOptions, Role, View};
use trackyard_model::Checkpoint;
use trackyard_wire::Credentials;

use super::options::seconds;
use super::process::any_address;
use crate::flags;
use crate::front_end::FrontEnd;

/// The least time that a router waits for etcd's first answer. It also starts without an answer.
const FIRST_VIEW_LIMIT: Duration = Duration::from_secs(1);

/// Returns the commit at which the cluster serves a hub model. Without that commit, a router could
/// not start again once the model's branch has moved.
async fn served_commit(mut cluster: Cluster, model: &str, start_wait: Duration) -> Option<String> {
    let mut wait_for = async |condition: fn(&View) -> bool, limit| {
        let waiting = async {
            while !condition(&cluster.view()) {
                cluster.changed().await;
            }
            cluster.view()
        };
        tokio::time::timeout(limit, waiting).await.ok()
    };
    wait_for(|view| view.outage.is_none(), start_wait.max(FIRST_VIEW_LIMIT)).await?;
    // An etcd that was restarted along with this router is empty until the older routers find it.
    let view = wait_for(|view| view.model.is_some(), start_wait.min(2 * LEASE)).await?;
    let record = view.model.as_ref()?;
    Checkpoint::pinned_revision(model, &record.source, &record.pin).map(String::from)
}

pub async fn router(flags: flags::Router) -> Result<()> {
    let privacy = flags.mode.privacy();
    let policy = flags.mode.enter()?.map(|(policy, _)| policy);
    let credentials = Credentials::read(&flags.membership.tls_dir)?;
    let cluster = flags.membership.connect().await?;
    let start_wait = seconds(flags.start_wait);
    let mut api = flags.api;
    let vllm_metrics = api.vllm_metrics;
    let loading = async {
        if api.revision.is_none() && !flags.replace_model && Checkpoint::is_on_hub(&api.model) {
            api.revision = served_commit(cluster.clone(), &api.model, start_wait).await;
        }
        FrontEnd::new(api, privacy, policy.as_ref()).await
    };
    // Signals are handled before the model loads, since a container's first process does not end
    // on a signal that it does not handle.
    let mut options = flags.membership.node_options(Role::Router, credentials)?;
    options.endpoint.attestor = policy.clone().map(|policy| Arc::new(policy) as _);
    let Some(loaded) = options.shutdown.run_until_cancelled(loading).await else { return Ok(()) };
    let (mut front_end, _) = loaded?;
    front_end.served.record.allow_mixed_numerics = flags.allow_mixed_numerics;
    front_end.served.record.weights_version = flags.weights_version;
    let routing = trackyard_router::Options {
        replicas: flags.replicas.get(),
        // The counts of private nodes are too coarse to follow.
        rebalance: (flags.rebalance > 0 && privacy.shows_exact_counts())
            .then(|| seconds(flags.rebalance)),
        repair_wait: seconds(flags.repair_wait),
        start_wait,
        vllm_metrics,
        replace_model: flags.replace_model,
    };
    // The router only makes links, to nodes anywhere.
    let listen = (any_address(), 0).into();
    front_end.run(Node::new(cluster, NodeOptions { listen, privacy, ..options })?, routing).await
}
