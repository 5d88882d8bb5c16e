//! Downloads from the Hugging Face hub into its standard cache.

use std::fs::File;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use crate::tensors::{INDEX_FILE, SINGLE_FILE, indexed_files};
use crate::{Error, Result};

/// The client has no timeout of its own, so a download that gains nothing for this long is ended.
const STALL_LIMIT: Duration = Duration::from_secs(120);
const OPTIONAL_TEXT_FILES: [&str; 4] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
];

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                self.0.set_length(*total_bytes);
                if !std::io::stderr().is_terminal() {
                    let size = HumanBytes(*total_bytes);
                    tracing::info!("downloading {} ({size})", self.0.message());
                }
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed);
            }
            DownloadEvent::Complete => {}
        }
    }
}

async fn stalled(bar: &ProgressBar) {
    loop {
        let before = bar.position();
        tokio::time::sleep(STALL_LIMIT).await;
        if bar.position() == before {
            return;
        }
    }
}

/// One repository at one commit.
pub(crate) struct Snapshot {
    client: HFClient,
    id: String,
    offline: bool,
    pub commit: String,
    pub folder: PathBuf,
}

impl Snapshot {
    /// Resolves `revision` by fetching the config.
    pub async fn open(id: &str, revision: &str) -> Result<Self> {
        let client = HFClient::new().map_err(|cause| Error::model(id, cause))?;
        let offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let (commit, folder) = (revision.into(), PathBuf::new());
        let mut snapshot = Self { client, id: id.into(), offline, commit, folder };
        snapshot.folder = snapshot.require("config.json").await?;
        snapshot.folder.pop();
        snapshot.commit = snapshot.folder.file_name().unwrap_or_default().display().to_string();
        Ok(snapshot)
    }

    pub async fn fetch_text_files(&self) -> Result<()> {
        for name in OPTIONAL_TEXT_FILES {
            self.fetch(name).await?;
        }
        self.require("tokenizer.json").await.map(drop)
    }

    pub async fn fetch_weights(&self) -> Result<()> {
        if !self.folder.join(INDEX_FILE).exists() && self.fetch(SINGLE_FILE).await?.is_some() {
            return Ok(());
        }
        let index = self.fetch(INDEX_FILE).await?;
        let index = index.ok_or_else(|| self.missing(&format!("{SINGLE_FILE} or its index")))?;
        for name in indexed_files(&index)? {
            self.require(&name).await?;
        }
        Ok(())
    }

    fn missing(&self, name: &str) -> Error {
        let cause = if self.offline {
            format!("{name} is not in the cache, and HF_HUB_OFFLINE is set")
        } else {
            format!("the hub has no {name} for it at revision {}", self.commit)
        };
        Error::model(&self.id, cause)
    }

    async fn require(&self, name: &str) -> Result<PathBuf> {
        self.fetch(name).await?.ok_or_else(|| self.missing(name))
    }

    /// `None` if there is no such file.
    async fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        // A commit never changes, so what the cache knows of one needs no request.
        if self.folder.is_dir() {
            match self.download(name, true).await {
                Ok(path) => return Ok(Some(path)),
                Err(HFError::EntryNotFound { .. }) => return Ok(None),
                Err(_) => {}
            }
        }
        let _lock = if self.offline { None } else { self.lock(name).await };
        match self.download(name, self.offline).await {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(cause) => Err(Error::model(&self.id, format!("cannot download {name}: {cause}"))),
        }
    }

    async fn download(&self, name: &str, cache_only: bool) -> hf_hub::HFResult<PathBuf> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::no_length().with_style(style).with_message(name.to_owned());
        let (owner, repository) = hf_hub::split_id(&self.id);
        let repository = self.client.model(owner, repository);
        let download = repository
            .download_file()
            .filename(name)
            .revision(&self.commit)
            .local_files_only(cache_only)
            .progress(Progress::from(Arc::new(Bar(bar.clone()))))
            .send();
        let result = tokio::select! {
            result = download => result,
            () = stalled(&bar) => Err(HFError::Other(format!("no data for {STALL_LIMIT:?}"))),
        };
        bar.finish_and_clear();
        result
    }

    /// Makes nodes that share a cache take turns: the client's own lock gives up after ten seconds.
    /// A cache that cannot be written needs no lock.
    async fn lock(&self, name: &str) -> Option<File> {
        let folder = self.client.cache_dir().join(".locks");
        let path = folder.join(format!("trackyard--{}--{name}.lock", self.id).replace('/', "--"));
        let (id, name) = (self.id.clone(), name.to_owned());
        let take = move |folder: &Path| {
            std::fs::create_dir_all(folder)?;
            let file = File::create(path)?;
            if file.try_lock().is_err() {
                tracing::info!("waiting for another node to fetch {name} of {id}");
                file.lock()?;
            }
            std::io::Result::Ok(file)
        };
        tokio::task::spawn_blocking(move || take(&folder).ok()).await.ok().flatten()
    }
}
