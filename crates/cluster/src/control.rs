//! What a node answers on a control stream.

use std::sync::Arc;

use tokio::sync::{Mutex, watch};
use trackyard_wire::control::{Context, Control, Load, RECORD_WAIT};

use crate::{Member, records};

#[derive(Clone)]
pub(crate) struct Answers {
    /// Remembers what this stream has been told.
    member: Arc<Mutex<watch::Receiver<Member>>>,
    load: Arc<dyn Fn() -> Load + Send + Sync>,
}

impl Answers {
    pub fn new(member: &watch::Sender<Member>, load: Arc<dyn Fn() -> Load + Send + Sync>) -> Self {
        let mut member = member.subscribe();
        member.mark_changed();
        Self { member: Arc::new(Mutex::new(member)), load }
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
}
