//! One repository at one commit, and the files of it that the cache must have.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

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
pub(crate) const OPTIONAL_TEXT_FILES: [&str; 10] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
    "encoding/encoding_dsv32.py",
    "encoding/encoding_dsv4.py",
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

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == COMMIT_DIGITS && is_hex(revision)
}

/// Refuses a revision that could not be a file's name in the cache.
pub(super) fn check_revision(id: &str, revision: &str) -> Result<()> {
    let refusal = || Error::model(id, format!("{revision:?} is not a revision"));
    (!revision.is_empty() && is_inside(revision)).then_some(()).ok_or_else(refusal)
}

/// One repository at one commit.
pub(crate) struct Snapshot {
    pub(super) downloader: Downloader,
    pub(super) cache: Cache,
    pub id: String,
    pub commit: String,
    pub folder: PathBuf,
    /// Whether the hub could not be asked for the commit, which therefore came from the cache.
    pub(super) is_unreachable: bool,
}

/// Runs a job that may read files or ask the hub, away from the network thread.
pub(crate) async fn blocking<T: Send + 'static>(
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
            let snapshot = Self::open_if_it_has(&own_id, &revision, file)?;
            snapshot.ok_or_else(|| Self::missing(&own_id, &revision, file))
        })
        .await
    }

    /// Blocks to do what [`Snapshot::open`] does. Returns `None` if the revision lacks the file.
    pub fn open_if_it_has(id: &str, revision: &str, file: &str) -> Result<Option<Self>> {
        let Some(snapshot) = Self::resolve(id, revision, file)? else { return Ok(None) };
        if !snapshot.obtain(file, Blob::is_sound)? {
            return Ok(None);
        }
        snapshot.note_revision(revision);
        Ok(Some(snapshot))
    }

    /// Returns the error for a file that a revision does not have.
    pub fn missing(id: &str, revision: &str, file: &str) -> Error {
        let cause = Failure::Missing { commit: None };
        Error::model(id, format!("cannot download {file} at {revision}: {cause}"))
    }

    /// Notes in the cache that a branch or a tag has this commit.
    pub(super) fn note_revision(&self, revision: &str) {
        if let Err(cause) = self.cache.set_commit(revision, &self.commit) {
            tracing::warn!("the cache does not note the commit of {}: {cause}", self.id);
        }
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
            downloader: Downloader::new(settings, cache.clone(), id, commit),
            cache,
        })
    }

    fn resolve(id: &str, revision: &str, file: &str) -> Result<Option<Self>> {
        if is_commit(revision) {
            return Self::at(id, revision).map(Some);
        }
        check_revision(id, revision)?;
        let settings = Settings::from_environment().map_err(|cause| Error::model(id, cause))?;
        let cache = Cache::new(&settings.cache, id);
        let cached = cache.commit_of(revision).filter(|it| cache.snapshot(it).join(file).exists());
        let ask = || settings.resolve(id, revision, file);
        let answer = if cached.is_some() { ask() } else { Retry::brief().run(ask) };
        match (answer, cached) {
            (Ok(link), _) => {
                let snapshot = Self::at(id, &link.commit)?;
                snapshot.downloader.remember(file, link);
                Ok(Some(snapshot))
            }
            (Err(Failure::Missing { .. }), _) => Ok(None),
            (Err(cause @ Failure::NoRevision), _) | (Err(cause), None) => {
                Err(Error::model(id, format!("cannot download {file} at {revision}: {cause}")))
            }
            (Err(cause), Some(commit)) => {
                if !settings.is_offline {
                    tracing::warn!("using the cached commit {commit} of {id}: {cause}");
                }
                let is_unreachable = !matches!(cause, Failure::Limited(_));
                Ok(Some(Self { is_unreachable, ..Self::at(id, &commit)? }))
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

    /// Downloads a file that few repositories have. If the hub cannot be asked, the cache decides.
    pub fn obtain_optional(&self, name: &str) -> Result<()> {
        let is_listed = || self.kept_names().map(|names| names.iter().any(|it| it == name));
        let is_found =
            || !self.is_unreachable && matches!(self.find(name, Retry::brief()), Ok(Some(_)));
        if self.is_known(name) || is_listed().unwrap_or_else(is_found) {
            self.obtain(name, Blob::is_sound)?;
        }
        Ok(())
    }

    /// Downloads the tokenizer and the files that go with it.
    ///
    /// The tokenizer comes last, so a cache that has it has all the rest, whether or not it notes
    /// which files do not exist. Such a cache is enough when the hub cannot be asked.
    pub fn obtain_text_files(&self) -> Result<()> {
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

    /// Returns whether the cache has a part of the commit's one safetensors file.
    fn has_single_file(&self) -> bool {
        self.has(SINGLE_FILE) || self.cache.ranges(&self.commit, SINGLE_FILE).exists()
    }

    /// Returns whether the cache shows that the commit has safetensors files.
    pub(super) fn has_safetensors(&self) -> bool {
        self.has_single_file() || self.has(INDEX_FILE)
    }

    pub fn safetensors_files(&self) -> Result<BTreeSet<String>> {
        // The cache does not always note that there is no index, and the hub may be down now.
        match !self.has_single_file() && self.obtain(INDEX_FILE, Blob::is_sound)? {
            true => indexed_files(&self.folder.join(INDEX_FILE)),
            false => Ok([SINGLE_FILE.into()].into()),
        }
    }
}
