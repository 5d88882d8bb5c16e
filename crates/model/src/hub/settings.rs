//! The environment variables of `huggingface_hub`, which mean the same here.

use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;

const ENDPOINT: &str = "https://huggingface.co";
const RESOLVE_SECONDS: u64 = 10;
const SILENCE_SECONDS: u64 = 30;

pub(super) struct Settings {
    pub endpoint: Url,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub is_offline: bool,
    /// How long the hub may take to say where a file is.
    pub resolve_limit: Duration,
    /// How long a connection may bring no byte before another replaces it.
    pub silence_limit: Duration,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn home() -> PathBuf {
    std::env::home_dir().unwrap_or_default()
}

fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    Some(path.strip_prefix("~").map(|rest| home().join(rest)).unwrap_or(path))
}

fn seconds(name: &str, default: u64) -> Result<Duration, String> {
    let seconds = variable(name).map_or(Some(default), |it| it.parse().ok().filter(|&it| it > 0));
    seconds.map(Duration::from_secs).ok_or_else(|| format!("{name} is not a number of seconds"))
}

impl Settings {
    pub fn from_environment() -> Result<Self, String> {
        let endpoint = Url::parse(variable("HF_ENDPOINT").as_deref().unwrap_or(ENDPOINT)).ok();
        let endpoint = endpoint.filter(|url| ["http", "https"].contains(&url.scheme()));
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| home().join(".cache"));
        let root = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| root.join("token"));
        let token = variable("HF_TOKEN")
            .or_else(|| variable("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| std::fs::read_to_string(token_file).ok())
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        Ok(Self {
            endpoint: endpoint.ok_or("HF_ENDPOINT is not an http or https URL")?,
            token,
            cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or_else(|| root.join("hub")),
            is_offline: is_on("HF_HUB_OFFLINE"),
            resolve_limit: seconds("HF_HUB_ETAG_TIMEOUT", RESOLVE_SECONDS)?,
            silence_limit: seconds("HF_HUB_DOWNLOAD_TIMEOUT", SILENCE_SECONDS)?,
        })
    }
}
