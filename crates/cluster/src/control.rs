//! Answers the calls on a control stream: the node's record, load, host and link surveys.

use std::sync::Arc;

use tokio::sync::{Mutex, watch};
use trackyard_wire::LinkReport;
use trackyard_wire::control::{Context, Control, HostReport, Load, RECORD_WAIT};

use crate::{Member, Node, records};

#[derive(Clone)]
pub(crate) struct Answers {
    node: Node,
    /// The node's record. The receiver remembers which version this stream has been sent.
    member: Arc<Mutex<watch::Receiver<Member>>>,
    load: Arc<dyn Fn() -> Load + Send + Sync>,
}

impl Answers {
    pub fn new(node: &Node, load: Arc<dyn Fn() -> Load + Send + Sync>) -> Self {
        let mut member = node.member.subscribe();
        member.mark_changed();
        Self { node: node.clone(), member: Arc::new(Mutex::new(member)), load }
    }
}

impl Control for Answers {
    async fn record(self, _: Context) -> String {
        let mut member = self.member.lock().await;
        let _ = tokio::time::timeout(RECORD_WAIT, member.changed()).await;
        // A record always encodes, and the peer would refuse an empty one.
        records::encode(&*member.borrow_and_update()).unwrap_or_default()
    }

    async fn load(self, _: Context) -> Load {
        (self.load)()
    }

    async fn host(self, _: Context) -> HostReport {
        self.node.host()
    }

    async fn survey(self, _: Context, member: String) -> Result<LinkReport, String> {
        self.node.survey(&member).await.map_err(|cause| cause.to_string())
    }
}
