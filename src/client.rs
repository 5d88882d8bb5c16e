//! Requests to a router, for `status`, `chat`, `bench`, `doctor` and `eval`.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use eventsource_stream::Eventsource;
use futures::TryStreamExt;
use reqwest::{Method, Response};
use serde_json::Value;

use crate::flags::Server;

/// A stream has a comment every ten seconds, so this much silence means that the router is gone.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

pub struct Client {
    http: reqwest::Client,
    base: String,
    api_key: Option<String>,
}

impl Client {
    pub fn new(server: Server) -> Result<Self> {
        Self::with_silence_limit(server, SILENCE_LIMIT)
    }

    pub fn with_silence_limit(server: Server, limit: Duration) -> Result<Self> {
        let http = reqwest::Client::builder().read_timeout(limit).build()?;
        Ok(Self { http, base: server.base(), api_key: server.api_key })
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        Ok(self.send(Method::GET, path, None).await?.json().await?)
    }

    pub async fn post(&self, path: &str, body: &Value) -> Result<Response> {
        self.send(Method::POST, path, Some(body)).await
    }

    /// Returns the name of the first model that the server lists.
    pub async fn model(&self) -> Result<Value> {
        Ok(self.get("/v1/models").await?["data"][0]["id"].clone())
    }

    /// Calls `on_chunk` with each chunk of a streamed answer.
    pub async fn stream(
        &self,
        path: &str,
        body: &Value,
        mut on_chunk: impl FnMut(Value) -> Result<()>,
    ) -> Result<()> {
        let mut events = self.post(path, body).await?.bytes_stream().eventsource();
        while let Some(event) = events.try_next().await? {
            if event.data == "[DONE]" {
                return Ok(());
            }
            let chunk: Value = serde_json::from_str(&event.data)?;
            if let Some(message) = chunk["error"]["message"].as_str() {
                bail!("{message}");
            }
            on_chunk(chunk)?;
        }
        bail!("the answer broke off")
    }

    async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Response> {
        let mut request = self.http.request(method, format!("{}{path}", self.base));
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key);
        }
        if let Some(body) = body {
            request = request.json(body);
        }
        let response = request.send().await.map_err(|error| {
            anyhow!("cannot reach {}: {}", self.base, anyhow::Error::from(error).root_cause())
        })?;
        let status = response.status();
        if !status.is_success() {
            let body: Value = response.json().await.unwrap_or_default();
            let message = printable(body["error"]["message"].as_str().unwrap_or(path));
            return Err(anyhow!("{message}").context(status));
        }
        Ok(response)
    }
}

/// Keeps text from a model or a peer from acting on the terminal.
pub fn printable(text: &str) -> String {
    text.chars().filter(|&c| !c.is_control() || c == '\n' || c == '\t').collect()
}
