//! A weights file that is read by byte range, on this machine or on the hub.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::runtime::Handle;

use crate::hub::Snapshot;
use crate::manifest::FileSums;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Remote {
    pub snapshot: Arc<Snapshot>,
    pub name: String,
    pub runtime: Handle,
    /// Whether ranges stay on disk for the next start.
    pub keep: bool,
}

#[derive(Clone)]
pub(crate) struct WeightsFile {
    pub path: PathBuf,
    /// Used while there is nothing at `path`.
    pub remote: Option<Remote>,
    /// What every read is held to.
    pub sums: Option<FileSums>,
}

/// By their names in a folder.
pub(crate) type Files = BTreeMap<String, WeightsFile>;

/// Starts the name of a file until it is whole.
pub const UNFINISHED_PREFIX: &str = ".trackyard-unfinished-";

/// Whole or not at all, and readable by whoever the umask allows.
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        std::fs::create_dir_all(folder)?;
        let mut file = tempfile::Builder::new()
            .prefix(UNFINISHED_PREFIX)
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        std::io::Result::Ok(file.persist(path).map(drop)?)
    };
    write().map_err(|cause| Error::file(path, cause))
}

impl Remote {
    fn read(&self, start: u64, len: usize) -> Result<Vec<u8>> {
        let range = start..start.saturating_add(len as u64);
        let path = self.snapshot.ranges_of(&self.name).join(format!("{start}-{}", range.end));
        if let Some(bytes) = std::fs::read(&path).ok().filter(|bytes| bytes.len() == len) {
            return Ok(bytes);
        }
        let bytes = self.runtime.block_on(self.snapshot.read_range(&self.name, range))?;
        if self.keep {
            write_whole(&path, &bytes)?;
        }
        Ok(bytes)
    }
}

impl WeightsFile {
    pub fn new(path: PathBuf, remote: Option<Remote>) -> Self {
        Self { path, remote, sums: None }
    }

    fn remote(&self) -> Option<&Remote> {
        self.remote.as_ref().filter(|_| !self.path.exists())
    }

    /// Known only for a file on this machine.
    pub fn bytes(&self) -> Result<Option<u64>> {
        let metadata = self.remote().is_none().then(|| self.path.metadata()).transpose();
        Ok(metadata.map_err(|cause| Error::file(&self.path, cause))?.map(|found| found.len()))
    }

    /// It blocks, so it must not run on the network thread.
    pub fn read(&self, start: u64, len: usize) -> Result<Vec<u8>> {
        let Some(sums) = &self.sums else { return self.read_unchecked(start, len) };
        let refusal = |cause| Error::file(&self.path, cause);
        let cover = sums.cover(start..start.saturating_add(len as u64)).map_err(refusal)?;
        let bytes = self.read_unchecked(cover.start, (cover.end - cover.start) as usize)?;
        sums.check(cover.start, &bytes).map_err(refusal)?;
        Ok(bytes[(start - cover.start) as usize..][..len].into())
    }

    fn read_unchecked(&self, start: u64, len: usize) -> Result<Vec<u8>> {
        if let Some(remote) = self.remote() {
            return remote.read(start, len);
        }
        let mut bytes = vec![0; len];
        let read = File::open(&self.path).and_then(|file| file.read_exact_at(&mut bytes, start));
        read.map_err(|cause| Error::file(&self.path, cause))?;
        Ok(bytes)
    }
}
