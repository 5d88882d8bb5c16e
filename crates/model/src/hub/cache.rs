//! One repository's part of the cache, with the layout and the locks of `huggingface_hub`.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::blob::Blob;
use super::client::is_hex;
use crate::disk::UNFINISHED_PREFIX;
use crate::{Result, progress, write_whole};

const LOCK_POLL: Duration = Duration::from_millis(100);
/// How long to wait for a lock whose download does not grow. Its holder may be waiting out the
/// hub's rate limit, or verifying a large file.
const LOCK_PATIENCE: Duration = Duration::from_secs(900);
const INCOMPLETE: &str = ".incomplete";

#[derive(Clone)]
pub(super) struct Cache {
    root: PathBuf,
    repository: PathBuf,
    locks: PathBuf,
}

fn is_gguf(name: &str) -> bool {
    Path::new(name).extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf"))
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map(|()| parent)
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self {
            root: root.into(),
            repository: root.join(&name),
            locks: root.join(".locks").join(name),
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.repository.join("snapshots").join(commit)
    }

    /// Returns the folder in which fetched ranges of a file may be kept. A GGUF file's are in the
    /// repository's folder, so that the hub's own tools delete them with it. Those of safetensors
    /// stay where earlier releases have kept them.
    pub fn ranges(&self, commit: &str, name: &str) -> PathBuf {
        let parent = if is_gguf(name) { &self.repository } else { &self.root };
        parent.join(".trackyard-ranges").join(commit).join(name)
    }

    /// Returns the path of the list of all the files that the commit has.
    pub fn listing(&self, commit: &str) -> PathBuf {
        self.repository.join(".trackyard-files").join(commit)
    }

    /// Returns the path of the empty file that notes that the commit has no file of this name.
    pub fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.repository.join(".no_exist").join(commit).join(name)
    }

    /// Returns the commit that a branch or a tag had when the hub was last asked.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let commit = fs::read_to_string(self.repository.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_hex(commit))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit || self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        write_whole(&self.repository.join("refs").join(revision), commit.as_bytes())
    }

    pub fn blob(&self, name: &str, etag: &str) -> Blob {
        let checksums = self.repository.join(".trackyard-checksums").join(etag);
        let is_weights = name.ends_with(".safetensors") || is_gguf(name);
        Blob {
            path: self.repository.join("blobs").join(etag),
            etag: etag.into(),
            checksums: is_weights.then_some(checksums),
        }
    }

    /// Returns the blob that a snapshot's file links to. A copied cache may have plain files.
    pub fn linked_blob(&self, commit: &str, name: &str) -> Option<Blob> {
        let path = self.snapshot(commit).join(name);
        let target = fs::read_link(&path)
            .ok()
            .filter(|it| it.parent().is_some_and(|it| it.ends_with("blobs")))?;
        Some(Blob { path, ..self.blob(name, target.file_name()?.to_str()?) })
    }

    /// Returns the partial file of a blob's download, which outlives the downloading process.
    pub fn incomplete(&self, blob: &Blob) -> io::Result<Blob> {
        let path = create_parent(&blob.path)?.join(format!("{}{INCOMPLETE}", blob.etag));
        Ok(Blob { path, ..blob.clone() })
    }

    pub fn link(&self, commit: &str, name: &str, blob: &Blob) -> io::Result<()> {
        let path = self.snapshot(commit).join(name);
        let up = "../".repeat(2 + name.matches('/').count());
        let target = Path::new(&up).join("blobs").join(&blob.etag);
        let mut link = tempfile::Builder::new();
        let link = link
            .prefix(UNFINISHED_PREFIX)
            .make_in(create_parent(&path)?, |at| symlink(&target, at))?;
        Ok(link.persist(path)?)
    }

    /// Returns how many bytes of a blob any program has downloaded so far.
    fn incomplete_bytes(&self, etag: &str) -> u64 {
        let entries = fs::read_dir(self.repository.join("blobs")).into_iter().flatten().flatten();
        let own = entries.filter(|entry| {
            entry
                .file_name()
                .to_str()
                .is_some_and(|it| it.starts_with(etag) && it.ends_with(INCOMPLETE))
        });
        own.filter_map(|entry| Some(entry.metadata().ok()?.len())).sum()
    }

    /// Takes the right to write a blob, and waits for it while another download of the blob grows.
    pub fn lock(&self, name: &str, etag: &str) -> io::Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        create_parent(&path)?;
        let mut waiting: Option<(u64, Instant)> = None;
        loop {
            let file = File::options().append(true).create(true).open(&path)?;
            match file.try_lock() {
                // Some programs delete a lock's file as they give it back.
                Ok(()) if file.metadata()?.nlink() > 0 => return Ok(file),
                Ok(()) | Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(cause)) => return Err(cause),
            }
            let bytes = self.incomplete_bytes(etag);
            let (seen, since) = waiting.get_or_insert_with(|| {
                tracing::info!("waiting for another process to download {name}");
                (bytes, Instant::now())
            });
            if bytes != *seen {
                progress::advance(bytes.saturating_sub(*seen));
                (*seen, *since) = (bytes, Instant::now());
            } else if since.elapsed() > LOCK_PATIENCE {
                let cause =
                    format!("another process holds {}, and downloads nothing", path.display());
                return Err(io::Error::other(cause));
            }
            std::thread::sleep(LOCK_POLL);
        }
    }
}
