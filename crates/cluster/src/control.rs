//! Answers the calls on a control stream: the node's record, load, host and link surveys.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{Mutex, watch};
use trackyard_wire::control::{Context, Control, HostReport, Load, RECORD_WAIT};
use trackyard_wire::{LinkReport, Stream};

use crate::{Member, Node, State, records};

impl Node {
    /// Accepts links from now on. Answers control calls and seeds, and gives the other streams to `serve`.
    pub async fn serve<F>(
        &self,
        load: impl Fn() -> Load + Send + Sync + 'static,
        serve: impl Fn(Stream) -> F + Clone + Send + 'static,
    ) where
        F: Future<Output = trackyard_wire::Result<()>> + Send,
    {
        self.member.send_if_modified(|member| {
            let starts = member.state == State::Starting;
            member.state = if starts { State::Serving } else { member.state };
            starts
        });
        let (node, start) = (self.clone(), Instant::now());
        let load = Arc::new(move || Load {
            age_seconds: start.elapsed().as_secs_f64(),
            resident_bytes: trackyard_service::resident_bytes(),
            ..load()
        });
        let serve = move |stream| {
            let (handler, serve) = (ControlHandler::new(&node, load.clone()), serve.clone());
            async move {
                match stream {
                    Stream::Control(server) => server.answer(handler).await,
                    Stream::Seed(channel) => {
                        if let Some(seeder) = handler.node.seeder.get() {
                            seeder(channel).await?;
                        }
                    }
                    other => serve(other).await?,
                }
                Ok(())
            }
        };
        self.endpoint.serve(serve).await;
    }
}

#[derive(Clone)]
struct ControlHandler {
    node: Node,
    /// The node's record. The receiver remembers which version this stream has been sent.
    member: Arc<Mutex<watch::Receiver<Member>>>,
    load: Arc<dyn Fn() -> Load + Send + Sync>,
}

impl ControlHandler {
    fn new(node: &Node, load: Arc<dyn Fn() -> Load + Send + Sync>) -> Self {
        let mut member = node.member.subscribe();
        member.mark_changed();
        Self { node: node.clone(), member: Arc::new(Mutex::new(member)), load }
    }
}

impl Control for ControlHandler {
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
