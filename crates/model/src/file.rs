//! A weights file that is read by byte range, on this machine or on the hub.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use tempfile::NamedTempFile;

use crate::hub::Remote;
use crate::manifest::FileSums;
use crate::{Error, Result, progress};

#[derive(Clone)]
pub(crate) struct WeightsFile {
    pub path: PathBuf,
    /// Set for a file of the hub, which need not be at `path`.
    pub remote: Option<Remote>,
    /// What every read is held to.
    pub sums: Option<FileSums>,
}

/// By their names in a folder.
pub(crate) type Files = BTreeMap<String, WeightsFile>;

/// Starts the name of a file until it is whole.
pub const UNFINISHED_PREFIX: &str = ".trackyard-unfinished-";

/// A file beside `path` that is to take its place, readable by whoever the umask allows.
pub(crate) fn unfinished_file(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    tempfile::Builder::new()
        .prefix(UNFINISHED_PREFIX)
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
}

/// Writes a file whole or not at all.
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let mut file = unfinished_file(path)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        io::Result::Ok(file.persist(path).map(drop)?)
    };
    write().map_err(|cause| Error::file(path, cause))
}

/// Whether a relative path stays within the folder that it is joined to.
pub(crate) fn is_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

pub(crate) fn read_at(file: &File, range: &Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length(range)];
    file.read_exact_at(&mut bytes, range.start)?;
    progress::advance(bytes.len() as u64);
    Ok(bytes)
}

pub(crate) fn read_local(path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Vec<u8>>> {
    File::open(path)
        .and_then(|file| ranges.iter().map(|range| read_at(&file, range)).collect())
        .map_err(|cause| Error::file(path, cause))
}

impl WeightsFile {
    pub fn new(path: PathBuf, remote: Option<Remote>) -> Self {
        Self { path, remote, sums: None }
    }

    /// Known only for a file on this machine.
    pub fn bytes(&self) -> Result<Option<u64>> {
        let is_here = self.remote.is_none() || self.path.exists();
        let metadata = is_here.then(|| self.path.metadata()).transpose();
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
        match &self.remote {
            Some(remote) => remote.read(ranges),
            None => read_local(&self.path, ranges),
        }
    }
}

pub(crate) fn length(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}

/// Where `inner` lies among the bytes of `outer`.
pub(crate) fn within(inner: &Range<u64>, outer: &Range<u64>) -> Range<usize> {
    (inner.start - outer.start) as usize..(inner.end - outer.start) as usize
}
