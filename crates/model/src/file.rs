//! A weights file that is read by byte range, on this machine or on the hub.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::runtime::Handle;

use crate::hub::Snapshot;
use crate::{Error, Result};

pub(crate) struct Remote {
    pub snapshot: Arc<Snapshot>,
    pub name: String,
    pub runtime: Handle,
    /// Whether ranges stay on disk for the next start.
    pub keep: bool,
}

pub(crate) struct WeightsFile {
    pub path: PathBuf,
    /// Used while there is nothing at `path`.
    pub remote: Option<Remote>,
}

/// Whole or not at all.
fn write_new(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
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
            write_new(&path, &bytes).map_err(|cause| Error::file(&path, cause))?;
        }
        Ok(bytes)
    }
}

impl WeightsFile {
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
        if let Some(remote) = self.remote() {
            return remote.read(start, len);
        }
        let mut bytes = vec![0; len];
        let read = File::open(&self.path).and_then(|file| file.read_exact_at(&mut bytes, start));
        read.map_err(|cause| Error::file(&self.path, cause))?;
        Ok(bytes)
    }
}
