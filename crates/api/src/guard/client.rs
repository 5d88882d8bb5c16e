//! Sends chat requests to the guard's OpenAI-compatible API.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Client, Url, redirect};
use serde_json::{Value, json};

const VERDICT_LIMIT: Duration = Duration::from_secs(30);
const MAX_VERDICT_BYTES: usize = 1 << 20;

pub fn is_word_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-".contains(c)
}

/// Returns the content of a message that has an image and a text.
pub fn with_image(jpeg: &[u8], text: &str) -> Value {
    let url = format!("data:image/jpeg;base64,{}", BASE64_STANDARD.encode(jpeg));
    json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}])
}

pub fn words(reply: &str) -> impl Iterator<Item = &str> {
    reply.split(|c| !is_word_character(c)).filter(|word| !word.is_empty())
}

pub struct GuardClient {
    http: Client,
    /// The URL of the guard's chat completions.
    url: Url,
    model: Option<String>,
    key: Option<String>,
}

impl GuardClient {
    /// Creates a client for the API whose base is `url`.
    pub fn new(mut url: Url, model: Option<String>, key: Option<String>) -> Result<Self, String> {
        if !["http", "https"].contains(&url.scheme()) {
            return Err("the guard's URL must start with http:// or https://".into());
        }
        let base = Some(url.path().trim_end_matches('/')).filter(|path| !path.is_empty());
        url.set_path(&format!("{}/chat/completions", base.unwrap_or("/v1")));
        let http = Client::builder().timeout(VERDICT_LIMIT).redirect(redirect::Policy::none());
        Ok(Self { http: http.build().map_err(|cause| cause.to_string())?, url, model, key })
    }

    /// Builds a chat request with one message.
    pub fn chat(&self, content: Value) -> Value {
        let messages = json!([{"role": "user", "content": content}]);
        let mut body = json!({"messages": messages, "temperature": 0, "max_tokens": 1024});
        if let Some(model) = &self.model {
            body["model"] = model.as_str().into();
        }
        body
    }

    /// Sends a chat request to the guard, and returns the text of its reply.
    pub async fn ask(&self, question: Value) -> Result<String, String> {
        let failed = |cause: reqwest::Error| match cause {
            _ if cause.is_timeout() => format!("it gave no verdict in {VERDICT_LIMIT:?}"),
            _ if cause.is_connect() => "it cannot be reached".into(),
            _ => cause.without_url().to_string(),
        };
        let mut request = self.http.post(self.url.clone()).json(&question);
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        let (mut response, mut body) = (request.send().await.map_err(failed)?, Vec::new());
        if !response.status().is_success() {
            return Err(format!("it answered with {}", response.status()));
        }
        while body.len() <= MAX_VERDICT_BYTES
            && let Some(chunk) = response.chunk().await.map_err(failed)?
        {
            body.extend_from_slice(&chunk);
        }
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        Ok(body["choices"][0]["message"]["content"].as_str().unwrap_or_default().into())
    }
}
