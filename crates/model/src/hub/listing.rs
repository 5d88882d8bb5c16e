//! Lists the files of a repository, since GGUF files have no fixed names.
//!
//! A commit never changes, so the cache keeps its list, and the hub is asked once for it.

use serde::Deserialize;

use super::cache::Cache;
use super::client::is_hex;
use super::retry::{Failure, Retry};
use super::settings::Settings;
use super::snapshot::{Snapshot, check_revision, is_commit};
use crate::config::read_json;
use crate::disk::is_inside;
use crate::folder::names_under;
use crate::{Error, Result, write_whole};

/// The part of the hub's description of a repository that we read.
#[derive(Deserialize)]
struct Description {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

fn ask(settings: &Settings, id: &str, revision: &str) -> Result<Description, Failure> {
    let description = serde_json::from_slice::<Description>(&settings.describe(id, revision)?);
    let description = description.ok().filter(|it| is_hex(&it.sha));
    description.ok_or_else(|| Failure::Permanent("the hub's answer is no list of files".into()))
}

impl Snapshot {
    /// Resolves `revision` by asking for its files, and returns their paths too. This call blocks.
    pub fn list(id: &str, revision: &str) -> Result<(Self, Vec<String>)> {
        check_revision(id, revision)?;
        let settings = Settings::from_environment().map_err(|cause| Error::model(id, cause))?;
        let cached = Self::list_cached(id, revision);
        let cached = match cached {
            Some(it) if is_commit(revision) && it.0.kept_names().is_some() => return Ok(it),
            cached => cached,
        };
        let ask = || ask(&settings, id, revision);
        match (if cached.is_some() { ask() } else { Retry::brief().run(ask) }, cached) {
            (Ok(description), _) => {
                let snapshot = Self::at(id, &description.sha)?;
                let names = snapshot.keep_names(description);
                snapshot.note_revision(revision);
                Ok((snapshot, names))
            }
            (Err(cause @ Failure::NoRevision), _) | (Err(cause), None) => {
                Err(Error::model(id, format!("cannot list its files at {revision}: {cause}")))
            }
            (Err(cause), Some((snapshot, names))) => {
                if !settings.is_offline {
                    tracing::warn!("using the cached commit {} of {id}: {cause}", snapshot.commit);
                }
                Ok((snapshot, names))
            }
        }
    }

    /// Returns what the cache knows of a revision's files. In a cache that another program has
    /// filled, those are the files that it has downloaded.
    pub fn list_cached(id: &str, revision: &str) -> Option<(Self, Vec<String>)> {
        check_revision(id, revision).ok()?;
        let cache = Cache::new(&Settings::from_environment().ok()?.cache, id);
        let commit =
            if is_commit(revision) { revision.into() } else { cache.commit_of(revision)? };
        let snapshot = Self::at(id, &commit).ok()?;
        let names = snapshot.kept_names().unwrap_or_else(|| names_under(&snapshot.folder));
        (!names.is_empty()).then_some((snapshot, names))
    }

    /// Returns the commit's files, unless it is known to have safetensors. It asks the hub at most
    /// once, and takes the files in the cache if that fails.
    pub fn names_unless_safetensors(&self) -> Option<Vec<String>> {
        let asked = || {
            let warn =
                |cause: &Failure| tracing::warn!("cannot list the files of {}: {cause}", self.id);
            let ask =
                || ask(&self.downloader.settings, &self.id, &self.commit).inspect_err(warn).ok();
            Some(self.keep_names((!self.is_unreachable).then(ask)??))
        };
        let names =
            || self.kept_names().or_else(asked).unwrap_or_else(|| names_under(&self.folder));
        (!self.has_safetensors()).then(names)
    }

    pub(super) fn kept_names(&self) -> Option<Vec<String>> {
        read_json(&self.cache.listing(&self.commit)).ok()
    }

    fn keep_names(&self, description: Description) -> Vec<String> {
        self.downloader.note_answer();
        let names = description.siblings.into_iter().map(|it| it.rfilename);
        let is_path = |name: &String| is_inside(name) && !name.contains(char::is_control);
        let names: Vec<_> = names.filter(is_path).collect();
        // A cache that cannot be written only costs this request again.
        let list = serde_json::to_vec(&names).unwrap_or_default();
        let _ = write_whole(&self.cache.listing(&self.commit), &list);
        // The hub's own tools take a commit without a snapshot for damage.
        let _ = std::fs::create_dir_all(&self.folder);
        names
    }
}
