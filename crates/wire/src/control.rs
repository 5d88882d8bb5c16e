//! Calls that are off the token path, through tarpc.

use std::sync::Arc;

use futures::StreamExt;
use quinn::{RecvStream, SendStream};
use serde::{Deserialize, Serialize};
use tarpc::context::Context;
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Json;
use tokio::io::Join;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

/// Who answers at an address. A record can outlive its node, and another can take the port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub id: String,
    /// The checkpoint and weight format that it has loaded.
    pub model: String,
    pub numerics: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Load {
    /// Since the start: tokens through a track, or (token, expert) pairs on an expert node.
    pub tokens: u64,
    /// Sequences on a track, running or waiting.
    pub sequences: u64,
}

#[tarpc::service]
pub trait Control {
    async fn describe() -> Description;
    async fn load() -> Load;
}

/// A node's answers.
#[derive(Clone)]
pub struct Answers {
    pub description: Description,
    pub load: Arc<dyn Fn() -> Load + Send + Sync>,
}

impl Control for Answers {
    async fn describe(self, _: Context) -> Description {
        self.description
    }

    async fn load(self, _: Context) -> Load {
        (self.load)()
    }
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
pub fn within(limit: std::time::Duration) -> Context {
    let mut context = tarpc::context::current();
    context.deadline = std::time::Instant::now() + limit;
    context
}

pub struct Server {
    pub(crate) send: SendStream,
    pub(crate) receive: RecvStream,
}

impl Server {
    pub async fn answer(self, answers: Answers) {
        let framed = framed(self.send, self.receive);
        let transport = tarpc::serde_transport::new(framed, Json::default());
        BaseChannel::with_defaults(transport).execute(answers.serve()).for_each(|call| call).await;
    }
}
