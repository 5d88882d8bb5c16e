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

use crate::{LinkReport, SocketReport};

/// How long a node holds back its answer to `record`, while the record stays the same.
pub const RECORD_WAIT: Duration = Duration::from_secs(20);
const MAX_CALLS: usize = 16;

/// A node's counters, since its start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Load {
    /// The time since the node began to serve.
    pub age_seconds: f64,
    /// Tokens through a track, or (token, expert) pairs on an expert node.
    pub tokens: u64,
    /// Sequences on a track, running or waiting.
    pub sequences: u64,
    /// The tokens of each track, layer and expert that the node runs itself.
    pub shards: Vec<([usize; 3], u64)>,
    /// The bytes of weights that the node's calls have met, counted once for each token and a few
    /// times more for reading them.
    pub work: f64,
    /// The time spent in calls, or on a track in steps.
    pub busy_seconds: f64,
    pub kv_pages: u64,
    pub kv_pages_used: u64,
    /// The tokens whose pages a lead has fetched, and those that it has computed a second time.
    pub fetched_tokens: u64,
    pub recomputed_tokens: u64,
    /// The pairs that a track has looked up in its expert cache, and those that it found there.
    pub expert_cache_queries: u64,
    pub expert_cache_hits: u64,
    /// A track's dispatches, and their seconds on the network, in queues and in compute.
    pub dispatches: u64,
    pub dispatch_seconds: [f64; 3],
    /// The number of sequences that a lead admits, running and waiting. Zero means that it does not
    /// say.
    pub places: u64,
    /// The resident memory of the node's process.
    pub resident_bytes: u64,
    /// The group's speed, which a lead reports once it has run a few steps.
    pub speed: Option<Speed>,
}

/// How fast a track group is. Work has five terms, which mean the same on all tracks of a model.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Speed {
    /// What the group's latest steps did, and how long they took.
    pub recent_work: [f64; 5],
    pub recent_seconds: f64,
    /// The time for one unit of each term.
    pub unit_seconds: [f64; 5],
    /// A prompt of `n` tokens takes `n` times the first and `n` squared times the second.
    pub prefill_seconds: [f64; 2],
    /// The time since the group's last step.
    pub idle_seconds: f64,
}

impl Speed {
    /// Returns the seconds that this group would take for `work`.
    pub fn predict(&self, work: [f64; 5]) -> f64 {
        work.iter().zip(self.unit_seconds).map(|(amount, seconds)| amount * seconds).sum()
    }

    pub fn predict_prefill(&self, tokens: usize) -> f64 {
        let ([linear, square], tokens) = (self.prefill_seconds, tokens as f64);
        tokens * (linear + tokens * square)
    }
}

/// What a node's surroundings allow it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostReport {
    pub socket: SocketReport,
    /// The CPU limit of the node's control group, in cores.
    pub cpu_limit: Option<f64>,
    /// The share of the scheduler's periods in which that limit stopped the node.
    pub cpu_throttled: f64,
}

#[tarpc::service]
pub trait Control {
    /// Returns the node's own record, as soon as it differs from the one that was last given on
    /// this link.
    async fn record() -> String;
    async fn load() -> Load;
    async fn host() -> HostReport;
    /// Measures a new link to the member with that id.
    async fn survey(member: String) -> Result<LinkReport, String>;
}

/// Frames a control stream. The codec limits a message to 8 MB.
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

/// Returns the context of a call that may take `limit`.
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
