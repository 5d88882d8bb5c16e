//! Requests to a private router, whose every answer is bounded.

use std::time::Duration;

use bytes::Bytes;
use reqwest::{Method, Response, StatusCode, redirect};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;
use trackyard_generation::Failure;
use trackyard_seal::relay::{ROUTES, ServedModel, Track};

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// The time limit for what the router answers at once, and for a TPM's quote.
const SHORT_LIMIT: Duration = Duration::from_secs(20);
/// The time limit for large bodies.
pub(crate) const LONG_LIMIT: Duration = Duration::from_secs(600);
const MAX_FILE_BYTES: usize = 256 << 20;
const MAX_REPLY_BYTES: usize = 1 << 20;
const MAX_MESSAGE_CHARS: usize = 500;

/// An HTTP client for a private cluster's router.
pub struct Router {
    http: reqwest::Client,
    base: String,
    api_key: Option<String>,
}

impl Router {
    pub fn new(base: String, api_key: Option<String>) -> reqwest::Result<Self> {
        let http = reqwest::Client::builder().connect_timeout(CONNECT_LIMIT);
        Ok(Self { http: http.redirect(redirect::Policy::none()).build()?, base, api_key })
    }

    fn lost(&self, cause: impl Into<anyhow::Error>) -> Failure {
        Failure::Interrupted(format!("cannot reach {}: {}", self.base, cause.into().root_cause()))
    }

    async fn read(&self, mut response: Response, most: usize) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|cause| self.lost(cause))? {
            if bytes.len() + chunk.len() > most {
                return Err(Failure::Unavailable(format!("the router sent over {most} bytes")));
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    async fn send(&self, method: Method, path: &str, body: Bytes) -> Result<Response, Failure> {
        let mut request = self.http.request(method, format!("{}{ROUTES}/{path}", self.base));
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key);
        }
        let response = request.body(body).send().await.map_err(|cause| self.lost(cause))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = self.read(response, MAX_REPLY_BYTES).await?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let words = body["error"]["message"].as_str().unwrap_or(status.as_str()).chars();
        let words: String = words.filter(|c| !c.is_control()).take(MAX_MESSAGE_CHARS).collect();
        let message = format!("the router says: {words}");
        Err(match status {
            StatusCode::TOO_MANY_REQUESTS => Failure::Overloaded(message),
            StatusCode::BAD_GATEWAY => Failure::Interrupted(message),
            _ => Failure::Unavailable(message),
        })
    }

    async fn fetch(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
        limit: Duration,
        max_bytes: usize,
    ) -> Result<Vec<u8>, Failure> {
        let fetch = async { self.read(self.send(method, path, body).await?, max_bytes).await };
        timeout(limit, fetch).await.map_err(|cause| self.lost(cause))?
    }

    async fn json<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        limit: Duration,
    ) -> Result<T, Failure> {
        let body = self.fetch(method, path, Bytes::new(), limit, MAX_REPLY_BYTES).await?;
        let other = |_| Failure::Unavailable(format!("{} is no private router", self.base));
        serde_json::from_slice(&body).map_err(other)
    }

    pub async fn model(&self) -> Result<ServedModel, Failure> {
        self.json(Method::GET, "model", SHORT_LIMIT).await
    }

    pub async fn file(&self, name: &str) -> Result<Vec<u8>, Failure> {
        let path = format!("files/{name}");
        self.fetch(Method::GET, &path, Bytes::new(), LONG_LIMIT, MAX_FILE_BYTES).await
    }

    /// Lists the tracks. With `is_new`, the router may hold the request until the cluster is whole,
    /// or refuse it.
    pub(crate) async fn tracks(&self, is_new: bool) -> Result<Vec<Track>, Failure> {
        let list = || self.json::<Vec<Track>>(Method::GET, "tracks", SHORT_LIMIT);
        // A repair has no fixed length, so the wait lasts for as long as the router answers.
        let lost = async {
            loop {
                tokio::time::sleep(SHORT_LIMIT).await;
                list().await?;
            }
        };
        let mut tracks = match is_new {
            true => tokio::select! {
                held = self.json(Method::POST, "tracks", Duration::MAX) => held,
                lost = lost => lost,
            },
            false => list().await,
        }?;
        // Ids go into paths and logs.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-';
        tracks.retain(|it| (1..=64).contains(&it.id.len()) && it.id.chars().all(is_plain));
        Ok(tracks)
    }

    pub(crate) async fn evidence(&self, id: &str, nonce: [u8; 32]) -> Result<Vec<u8>, Failure> {
        let (path, nonce) = (format!("tracks/{id}/evidence"), nonce.to_vec().into());
        self.fetch(Method::POST, &path, nonce, SHORT_LIMIT, MAX_REPLY_BYTES).await
    }

    pub(crate) async fn generate(&self, id: &str, envelope: Bytes) -> Result<Response, Failure> {
        self.send(Method::POST, &format!("tracks/{id}/generate"), envelope).await
    }
}
