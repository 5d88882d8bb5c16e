//! One repository at one commit, and the files of it that the cache must have.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::OnceCell;

use super::blob::{Blob, Check};
use super::cache::Cache;
use super::client::{Link, is_hex};
use super::download::Downloader;
use super::retry::{Failure, Retry};
use super::settings::Settings;
use crate::disk::is_inside;
use crate::folder::{INDEX_FILE, SINGLE_FILE, indexed_files};
use crate::{Error, Result, write_whole};

const COMMIT_DIGITS: usize = 40;
/// The files that may hold the tokenizer. Kimi K2 has only the second.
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

/// Returns whether a model's name has the form `owner/name`.
pub(crate) fn is_hub_id(model: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

/// One repository at one commit.
pub(crate) struct Snapshot {
    pub(super) downloader: Downloader,
    pub(super) cache: Cache,
    id: String,
    pub commit: String,
    pub folder: PathBuf,
    /// Whether the hub could not be asked for the commit, which therefore came from the cache.
    is_unreachable: bool,
    text_files: OnceCell<()>,
}

async fn blocking<T: Send + 'static>(
    id: &str,
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(job).await.map_err(|cause| Error::model(id, cause))?
}

impl Snapshot {
    /// Resolves `revision` by fetching a file at the top of the repository.
    pub async fn open(id: &str, revision: &str, file: &'static str) -> Result<Self> {
        let (own_id, revision) = (id.to_owned(), revision.to_owned());
        blocking(id, move || {
            let snapshot = Self::resolve(&own_id, &revision, file)?;
            snapshot.obtain_required(file)?;
            if let Err(cause) = snapshot.cache.set_commit(&revision, &snapshot.commit) {
                tracing::warn!("the cache does not note the commit of {own_id}: {cause}");
            }
            Ok(snapshot)
        })
        .await
    }

    /// Returns the snapshot of a known commit, without making a request.
    pub fn at(id: &str, commit: &str) -> Result<Self> {
        if !is_hex(commit) {
            return Err(Error::model(id, format!("{commit:?} is not a commit")));
        }
        let settings = Settings::from_environment().map_err(|cause| Error::model(id, cause))?;
        let cache = Cache::new(&settings.cache, id);
        Ok(Self {
            id: id.into(),
            commit: commit.into(),
            folder: cache.snapshot(commit),
            is_unreachable: settings.is_offline,
            text_files: OnceCell::new(),
            downloader: Downloader::new(settings, cache.clone(), id, commit),
            cache,
        })
    }

    fn resolve(id: &str, revision: &str, file: &str) -> Result<Self> {
        if revision.len() == COMMIT_DIGITS && is_hex(revision) {
            return Self::at(id, revision);
        }
        if revision.is_empty() || !is_inside(revision) {
            return Err(Error::model(id, format!("{revision:?} is not a revision")));
        }
        let settings = Settings::from_environment().map_err(|cause| Error::model(id, cause))?;
        let cache = Cache::new(&settings.cache, id);
        let cached = cache.commit_of(revision).filter(|it| cache.snapshot(it).join(file).exists());
        let ask = || settings.resolve(id, revision, file);
        let answer = if cached.is_some() { ask() } else { Retry::brief().run(ask) };
        match (answer, cached) {
            (Ok(link), _) => {
                let snapshot = Self::at(id, &link.commit)?;
                snapshot.downloader.remember(file, link);
                Ok(snapshot)
            }
            (Err(cause @ (Failure::Missing { .. } | Failure::NoRevision)), _)
            | (Err(cause), None) => {
                Err(Error::model(id, format!("cannot download {file} at {revision}: {cause}")))
            }
            (Err(cause), Some(commit)) => {
                if !settings.is_offline {
                    tracing::warn!("using the cached commit {commit} of {id}: {cause}");
                }
                let is_unreachable = !matches!(cause, Failure::Limited(_));
                Ok(Self { is_unreachable, ..Self::at(id, &commit)? })
            }
        }
    }

    pub(super) fn failed(&self, name: &str, cause: Failure) -> Error {
        Error::model(&self.id, format!("cannot download {name} at {}: {cause}", self.commit))
    }

    fn has(&self, name: &str) -> bool {
        self.folder.join(name).exists()
    }

    /// Returns whether the cache knows if the commit has this file.
    fn is_known(&self, name: &str) -> bool {
        self.has(name) || self.cache.absence(&self.commit, name).exists()
    }

    /// Asks the hub for a file's link. Returns `None` if the commit has no such file.
    fn find(&self, name: &str, retry: Retry) -> Result<Option<Arc<Link>>, Failure> {
        match retry.run(|| self.downloader.link(name)) {
            Err(Failure::Missing { commit }) => {
                if commit.as_ref() == Some(&self.commit) {
                    // A cache that cannot be written only costs this request again.
                    let _ = write_whole(&self.cache.absence(&self.commit, name), &[]);
                }
                Ok(None)
            }
            link => link.map(Some),
        }
    }

    /// Makes sure that the snapshot has a copy of the file that passes `check`, if the commit has
    /// the file. A commit never changes, so what the cache knows of one needs no request.
    pub(super) fn obtain(&self, name: &str, check: Check) -> Result<bool> {
        let (path, is_cached) = (self.folder.join(name), self.has(name));
        if is_cached {
            let blob = self.cache.linked_blob(&self.commit, name);
            if blob.map_or(Ok(true), |it| check(&it)).map_err(|cause| Error::file(&path, cause))? {
                return Ok(true);
            }
        } else if self.is_known(name) {
            return Ok(false);
        }
        let download = |link: Arc<Link>| self.downloader.download(name, &link, check);
        let found = self
            .find(name, self.downloader.patient_retry())
            .and_then(|it| it.map(download).transpose());
        let damaged = "it is damaged, since it does not have the hub's digest";
        match found {
            Ok(None) if is_cached => Err(Error::file(&path, damaged)),
            Err(cause) if is_cached => {
                Err(Error::file(&path, format!("{damaged}, and cannot be replaced: {cause}")))
            }
            Err(cause) => Err(self.failed(name, cause)),
            Ok(found) => {
                if is_cached {
                    tracing::warn!(
                        "{name} was damaged in the cache, and has been downloaded again"
                    );
                }
                Ok(found.is_some())
            }
        }
    }

    fn obtain_required(&self, name: &str) -> Result<()> {
        let missing = || self.failed(name, Failure::Missing { commit: None });
        self.obtain(name, Blob::is_sound)?.then_some(()).ok_or_else(missing)
    }

    pub async fn require(self: &Arc<Self>, name: &str) -> Result<()> {
        let (snapshot, name) = (self.clone(), name.to_owned());
        blocking(&self.id, move || snapshot.obtain_required(&name)).await
    }

    /// Downloads the tokenizer and the files that go with it.
    ///
    /// The tokenizer comes last, so a cache that has it has all the rest, whether or not it notes
    /// which files do not exist. Such a cache is enough when the hub cannot be asked.
    fn obtain_text_files(&self) -> Result<()> {
        let cached_tokenizer = TOKENIZER_FILES.into_iter().find(|name| self.has(name));
        let mut is_unreachable = self.is_unreachable;
        let mut unknown = Vec::new();
        for name in OPTIONAL_TEXT_FILES {
            if cached_tokenizer.is_some() && !self.is_known(name) {
                match (!is_unreachable).then(|| self.find(name, Retry::brief())) {
                    Some(Ok(Some(_))) => {}
                    Some(Ok(None)) => continue,
                    Some(Err(_)) | None => {
                        is_unreachable = true;
                        unknown.push(name);
                        continue;
                    }
                }
            }
            self.obtain(name, Blob::is_sound)?;
        }
        if !unknown.is_empty() {
            let (id, unknown) = (&self.id, unknown.join(", "));
            tracing::info!("the hub cannot be asked, so {id} is taken to have no {unknown}");
        }
        let [usual, other] = TOKENIZER_FILES;
        let first = cached_tokenizer.unwrap_or(usual);
        match self.obtain(first, Blob::is_sound)? || self.obtain(other, Blob::is_sound)? {
            true => Ok(()),
            false => Err(self.failed(usual, Failure::Missing { commit: None })),
        }
    }

    pub async fn fetch_text_files(self: &Arc<Self>) -> Result<()> {
        let snapshot = self.clone();
        let fetch = || blocking(&self.id, move || snapshot.obtain_text_files());
        self.text_files.get_or_try_init(fetch).await.copied()
    }

    pub async fn weight_files(self: &Arc<Self>) -> Result<BTreeSet<String>> {
        let snapshot = self.clone();
        blocking(&self.id, move || {
            // The cache does not always note that there is no index, and the hub may be down now.
            let is_single = snapshot.has(SINGLE_FILE)
                || snapshot.cache.ranges(&snapshot.commit, SINGLE_FILE).exists();
            match !is_single && snapshot.obtain(INDEX_FILE, Blob::is_sound)? {
                true => indexed_files(&snapshot.folder.join(INDEX_FILE)),
                false => Ok([SINGLE_FILE.into()].into()),
            }
        })
        .await
    }
}
