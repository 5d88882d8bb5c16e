//! Notices an engine that hangs while the node's network thread still answers.

use std::time::Duration;

use anyhow::{Result, ensure};
use trackyard_cluster::Node;
use trackyard_engine::Heartbeat;

/// Looks are counted, not timed, so that a pause of the whole process is no hang.
const LOOK_PAUSE: Duration = Duration::from_secs(1);
/// Routers take the streams elsewhere after so many silent looks. An engine beats in every layer.
const STALLED_LOOKS: u32 = 10;
/// The node exits after so many silent looks, to be started again.
const HUNG_LOOKS: u32 = 60;

/// Fails once the engine has had work, and no heartbeat, for too long.
pub(crate) async fn watch_engine(
    node: &Node,
    heartbeat: &Heartbeat,
    has_work: impl Fn() -> bool,
) -> Result<()> {
    let (mut silent_looks, mut readiness_before) = (0, None);
    loop {
        tokio::time::sleep(LOOK_PAUSE).await;
        let was_stalled = silent_looks >= STALLED_LOOKS;
        // A stalled engine loses its work to other tracks, which must not count as a recovery.
        let is_silent = !heartbeat.take() && (was_stalled || has_work());
        silent_looks = if is_silent { silent_looks + 1 } else { 0 };
        let trouble = || format!("its engine has not run for {:?}", silent_looks * LOOK_PAUSE);
        ensure!(silent_looks < HUNG_LOOKS, "{} stops: {}", node.id, trouble());
        if silent_looks == STALLED_LOOKS {
            tracing::warn!("{} is stalled: {}", node.id, trouble());
            node.member.send_modify(|member| member.trouble = Some("its engine is stalled".into()));
            readiness_before = node.readiness.waiting_for();
            node.readiness.wait_for("its stalled engine");
        } else if was_stalled && !is_silent {
            node.member.send_modify(|member| member.trouble = None);
            node.readiness.set(readiness_before.take());
        }
    }
}
