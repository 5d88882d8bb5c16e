//! Downloads from the Hugging Face hub: whole files into its standard cache, or ranges of them.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::IsTerminal;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tokio::time::timeout;

use crate::tensors::{INDEX_FILE, SINGLE_FILE, indexed_files};
use crate::{Error, Result, progress};

/// The client has no timeout of its own, so a download that gains nothing for this long is ended.
const STALL_LIMIT: Duration = Duration::from_secs(120);
/// Kimi K2 has only the second.
pub(crate) const TOKENIZER_FILES: [&str; 2] = ["tokenizer.json", "tiktoken.model"];
pub(crate) const OPTIONAL_TEXT_FILES: [&str; 8] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
];

struct Bar(ProgressBar);

impl Bar {
    fn reach(&self, bytes: u64) {
        progress::advance(bytes.saturating_sub(self.0.position()));
        self.0.set_position(bytes);
    }
}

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
                files.iter().for_each(|file| self.reach(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.reach(*bytes_completed);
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
    fn unresolved(id: &str, revision: &str) -> Result<Self> {
        let client = HFClient::new().map_err(|cause| Error::model(id, cause))?;
        let offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        Ok(Self { client, id: id.into(), offline, commit: revision.into(), folder: PathBuf::new() })
    }

    /// Resolves `revision` by fetching a file at the top of the repository.
    pub async fn open(id: &str, revision: &str, file: &str) -> Result<Self> {
        let mut snapshot = Self::unresolved(id, revision)?;
        snapshot.folder = snapshot.require(file).await?;
        snapshot.folder.pop();
        snapshot.commit = snapshot.folder.file_name().unwrap_or_default().display().to_string();
        Ok(snapshot)
    }

    /// Makes no request.
    pub fn at(id: &str, commit: &str) -> Result<Self> {
        if commit.is_empty() || !commit.chars().all(|c| c.is_ascii_hexdigit()) {
            return Err(Error::model(id, format!("{commit:?} is not a commit")));
        }
        let mut snapshot = Self::unresolved(id, commit)?;
        let repository = format!("models--{}", id.replace('/', "--"));
        snapshot.folder =
            snapshot.client.cache_dir().join(repository).join("snapshots").join(commit);
        Ok(snapshot)
    }

    pub async fn fetch_text_files(&self) -> Result<()> {
        for name in OPTIONAL_TEXT_FILES {
            self.fetch(name).await?;
        }
        let [usual, other] = TOKENIZER_FILES;
        if self.fetch(usual).await?.is_none() {
            self.fetch(other).await?.ok_or_else(|| self.missing(usual))?;
        }
        Ok(())
    }

    pub async fn weight_files(&self) -> Result<BTreeSet<String>> {
        // The client does not always remember that there is no index, and the hub may be down now.
        let is_single = [self.folder.join(SINGLE_FILE), self.ranges_of(SINGLE_FILE)]
            .iter()
            .any(|path| path.exists());
        match if is_single { None } else { self.fetch(INDEX_FILE).await? } {
            Some(index) => indexed_files(&index),
            None => Ok([SINGLE_FILE.into()].into()),
        }
    }

    /// Where ranges that have been read may be kept.
    pub fn ranges_of(&self, name: &str) -> PathBuf {
        self.client.cache_dir().join(".trackyard-ranges").join(&self.commit).join(name)
    }

    pub async fn read_range(&self, name: &str, range: Range<u64>) -> Result<Vec<u8>> {
        if self.offline {
            return Err(self.missing(name));
        }
        let failed = |cause: &dyn ToString| {
            Error::model(&self.id, format!("cannot download {name}: {}", cause.to_string()))
        };
        let stalled = |_| failed(&format!("no data for {STALL_LIMIT:?}"));
        let (owner, repository) = hf_hub::split_id(&self.id);
        let repository = self.client.model(owner, repository);
        let request = repository.download_file_stream().filename(name).revision(&self.commit);
        let reply = timeout(STALL_LIMIT, request.range(range.clone()).send()).await;
        let (_, mut body) = reply.map_err(stalled)?.map_err(|cause| failed(&cause))?;
        let (length, mut bytes) = ((range.end - range.start) as usize, Vec::new());
        // The client never looks whether the server has obeyed the range.
        while bytes.len() <= length {
            let piece = timeout(STALL_LIMIT, body.try_next()).await.map_err(stalled)?;
            let Some(piece) = piece.map_err(|cause| failed(&cause))? else { break };
            progress::advance(piece.len() as u64);
            bytes.extend_from_slice(&piece);
        }
        let wrong = format!("the hub did not answer with the {length} bytes of a range");
        if bytes.len() == length { Ok(bytes) } else { Err(failed(&wrong)) }
    }

    fn missing(&self, name: &str) -> Error {
        let cause = if self.offline {
            format!("{name} is not in the cache, and HF_HUB_OFFLINE is set")
        } else {
            format!("the hub has no {name} for it at revision {}", self.commit)
        };
        Error::model(&self.id, cause)
    }

    pub async fn require(&self, name: &str) -> Result<PathBuf> {
        self.fetch(name).await?.ok_or_else(|| self.missing(name))
    }

    /// `None` if there is no such file.
    async fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        // A commit never changes, so what the cache knows of one needs no request.
        if self.folder != Path::new("") {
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
