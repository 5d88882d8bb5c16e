//! A weights file that is read by byte range, on this machine or on the hub.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::runtime::Handle;

use crate::hub::Snapshot;
use crate::manifest::FileSums;
use crate::{Error, Result, progress};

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
            progress::advance(len as u64);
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

    pub fn read(&self, start: u64, len: usize) -> Result<Vec<u8>> {
        let range = start..start.saturating_add(len as u64);
        Ok(self.read_ranges(&[range])?.remove(0))
    }

    /// It blocks, so it must not run on the network thread.
    pub fn read_ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Vec<u8>>> {
        let Some(sums) = &self.sums else { return self.read_unchecked(ranges) };
        let refusal = |cause| Error::file(&self.path, cause);
        let covers = ranges.iter().map(|range| sums.cover(range.clone()).map_err(refusal));
        let covers = covers.collect::<Result<Vec<_>>>()?;
        let checked = |((range, cover), bytes): ((&Range<u64>, &Range<u64>), Vec<u8>)| {
            sums.check(cover.start, &bytes).map_err(refusal)?;
            Ok(bytes[within(range, cover)].into())
        };
        ranges.iter().zip(&covers).zip(self.read_unchecked(&covers)?).map(checked).collect()
    }

    fn read_unchecked(&self, ranges: &[Range<u64>]) -> Result<Vec<Vec<u8>>> {
        if let Some(remote) = self.remote() {
            return ranges.iter().map(|it| remote.read(it.start, length(it))).collect();
        }
        let read = |file: &File, range: &Range<u64>| {
            let mut bytes = vec![0; length(range)];
            file.read_exact_at(&mut bytes, range.start)?;
            progress::advance(bytes.len() as u64);
            Ok(bytes)
        };
        File::open(&self.path)
            .and_then(|file| ranges.iter().map(|range| read(&file, range)).collect())
            .map_err(|cause| Error::file(&self.path, cause))
    }
}

pub(crate) fn length(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}

/// Where `inner` lies among the bytes of `outer`.
pub(crate) fn within(inner: &Range<u64>, outer: &Range<u64>) -> Range<usize> {
    (inner.start - outer.start) as usize..(inner.end - outer.start) as usize
}
