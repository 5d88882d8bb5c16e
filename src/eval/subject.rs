//! The subject of an evaluation: a server, or a model that this process serves meanwhile.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::StatusCode;
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use trackyard_kernels::KvFormat;
use trackyard_model::{Checkpoint, Weights};

use crate::client::{Client, printable};
use crate::flags::{Api, Eval, Scheduling, Serve, Server};
use crate::roles::serve_until;

/// The longest wait for an answer, which is not streamed and may queue behind long prompts.
const SILENCE_LIMIT: Duration = Duration::from_secs(3600);
const BUSY_STATUSES: [u16; 4] = [429, 502, 503, 504];
/// The pauses before each new attempt at a request that found the server busy.
const RETRY_SECONDS: [u64; 7] = [1, 2, 4, 8, 16, 32, 64];
const READY_POLL: Duration = Duration::from_millis(50);

pub struct Connection {
    client: Client,
    model: Value,
}

impl Connection {
    async fn open(server: Server, model: Option<String>) -> Result<Self> {
        let model = match model {
            Some(name) => name.into(),
            None => Client::new(server.clone())?.model().await?,
        };
        ensure!(model.is_string(), "{} lists no model; name one", server.url);
        Ok(Self { client: Client::with_silence_limit(server, SILENCE_LIMIT)?, model })
    }

    pub fn name(&self) -> String {
        printable(self.model.as_str().unwrap_or_default())
    }
}

impl trackyard_eval::Server for Connection {
    async fn post(&self, path: &str, mut body: Value) -> Result<Value> {
        body["model"] = self.model.clone();
        let mut pauses = RETRY_SECONDS.into_iter();
        loop {
            let reply = self.client.post(path, &body).await;
            let is_busy = |error: &anyhow::Error| {
                error
                    .downcast_ref()
                    .is_some_and(|it: &StatusCode| BUSY_STATUSES.contains(&it.as_u16()))
            };
            match pauses.next().filter(|_| reply.as_ref().is_err_and(is_busy)) {
                Some(seconds) => sleep(Duration::from_secs(seconds)).await,
                None => return reply?.json().await.context("the server's reply is not JSON"),
            }
        }
    }
}

pub struct Local {
    pub checkpoint: Checkpoint,
    pub kv_format: KvFormat,
}

pub enum Subject {
    Remote(Connection),
    Local(Box<Local>),
}

fn local_flags(Local { checkpoint, kv_format }: &Local, flags: &Eval) -> Serve {
    let api = Api {
        model: checkpoint.source.clone(),
        revision: checkpoint.revision().map(String::from),
        weights: Some(checkpoint.spec.weights),
        tracks: 1,
        served_model_name: Vec::new(),
        max_model_len: None,
        host: Ipv4Addr::LOCALHOST.into(),
        port: 0,
        access: Default::default(),
        vllm_metrics: false,
        adapter: Vec::new(),
        fetch_host: Vec::new(),
        admin_key: None,
        guard: Default::default(),
    };
    Serve {
        api,
        invite: Default::default(),
        expert_nodes: 0,
        expert_device: None,
        compute: flags.compute.clone(),
        scheduling: Scheduling { kv_format: *kv_format, ..flags.scheduling.clone() },
        drafting: Default::default(),
        attestation: Default::default(),
    }
}

impl Subject {
    async fn remote(url: &str, api_key: &Option<String>, model: &Option<String>) -> Result<Self> {
        let server = Server { url: url.into(), api_key: api_key.clone() };
        Connection::open(server, model.clone()).await.map(Self::Remote)
    }

    async fn local(
        model: &str,
        asked: Option<Weights>,
        default: Weights,
        kv_format: KvFormat,
    ) -> Result<Self> {
        let mut found = Checkpoint::find(model, None, asked).await?;
        let is_quantized = found.spec.is_compressed() || found.spec.weights == Weights::Stored;
        if asked.is_none() && !is_quantized {
            found = Checkpoint::pinned(&found.source, &found.pin, &found.config, Some(default))?;
        }
        Ok(Self::Local(Local { checkpoint: found, kv_format }.into()))
    }

    /// Returns the subject to measure, followed by the reference if there is one.
    pub async fn all(flags: &Eval) -> Result<Vec<Self>> {
        let other = &flags.reference;
        let is_url = other.reference.as_ref().is_some_and(|name| name.contains("://"));
        ensure!(flags.url.is_none() || flags.weights.is_none(), "--weights is not for a --url");
        ensure!(
            !is_url || other.reference_weights.is_none(),
            "--reference-weights is not for a URL"
        );
        let mut all = vec![match &flags.url {
            Some(url) => Self::remote(url, &flags.api_key, &flags.model).await?,
            None => {
                let model = flags.model.as_deref().unwrap_or_default();
                Self::local(model, flags.weights, Weights::Q8, flags.scheduling.kv_format).await?
            }
        }];
        if let Some(name) = &other.reference {
            let reference = match is_url {
                true => Self::remote(name, &other.reference_key, &other.reference_model).await,
                false => {
                    Self::local(name, other.reference_weights, Weights::Bf16, KvFormat::F16).await
                }
            };
            all.push(reference.context("--reference")?);
        }
        Ok(all)
    }

    pub fn as_local(&self) -> Option<&Local> {
        if let Self::Local(local) = self { Some(local) } else { None }
    }

    /// Runs `work` against the subject's API. A local model is served until `work` ends.
    pub async fn with_server<T>(
        &self,
        flags: &Eval,
        work: impl AsyncFnOnce(&Connection) -> Result<T>,
    ) -> Result<T> {
        let local = match self {
            Self::Remote(connection) => return work(connection).await,
            Self::Local(local) => local,
        };
        let stop = CancellationToken::new();
        let (sender, address) = oneshot::channel();
        let serving = serve_until(local_flags(local, flags), |address| {
            let _ = sender.send(address);
            Ok(stop.clone())
        });
        let asking = async {
            let _stop = stop.clone().drop_guard();
            let server = Server { url: address.await?.to_string(), api_key: None };
            let connection =
                Connection::open(server, Some(local.checkpoint.source.clone())).await?;
            // If a node cannot start, `serving` fails, which ends this wait too.
            while connection.client.get("/v1/cluster").await?["ready"] != true {
                sleep(READY_POLL).await;
            }
            work(&connection).await
        };
        tokio::try_join!(biased; serving, asking).map(|((), result)| result)
    }
}
