//! Calls that are off the token path, through tarpc.

use std::time::Duration;

use futures::StreamExt;
use quinn::{RecvStream, SendStream};
use serde::{Deserialize, Serialize};
pub use tarpc::context::Context;
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Json;
use tokio::io::Join;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

/// How long a node holds back its answer to `record`, while the record stays the same.
pub const RECORD_WAIT: Duration = Duration::from_secs(20);
const MAX_CALLS: usize = 16;

/// A node's counters, since its start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Load {
    /// Tokens through a track, or (token, expert) pairs on an expert node.
    pub tokens: u64,
    /// Sequences on a track, running or waiting.
    pub sequences: u64,
    /// On an expert node, the tokens of each track, layer and expert.
    pub shards: Vec<([usize; 3], u64)>,
    /// The bytes of weights that its calls have met, counted once for each token and some times
    /// for their reading, and the time that this took.
    pub work: f64,
    pub busy_seconds: f64,
}

#[tarpc::service]
pub trait Control {
    /// The node's own record, as soon as it differs from the one that was last given on this link.
    async fn record() -> String;
    async fn load() -> Load;
}

/// The codec limits a message to 8 MB.
fn framed(
    send: SendStream,
    receive: RecvStream,
) -> Framed<Join<RecvStream, SendStream>, LengthDelimitedCodec> {
    Framed::new(tokio::io::join(receive, send), LengthDelimitedCodec::new())
}

pub(crate) fn client(send: SendStream, receive: RecvStream) -> ControlClient {
    let transport = tarpc::serde_transport::new(framed(send, receive), Json::default());
    ControlClient::new(tarpc::client::Config::default(), transport).spawn()
}

/// The context of a call that may take `limit`.
pub fn within(limit: Duration) -> Context {
    let mut context = tarpc::context::current();
    context.deadline = std::time::Instant::now() + limit;
    context
}

pub struct Server {
    pub(crate) send: SendStream,
    pub(crate) receive: RecvStream,
}

impl Server {
    pub async fn answer(self, answers: impl Control + Clone + 'static) {
        let framed = framed(self.send, self.receive);
        let transport = tarpc::serde_transport::new(framed, Json::default());
        let calls = BaseChannel::with_defaults(transport).execute(answers.serve());
        calls.for_each_concurrent(MAX_CALLS, |call| call).await;
    }
}
