//! Reads byte ranges of local files, and writes files atomically.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Component, Path};

use tempfile::NamedTempFile;

use crate::{Error, Result, progress};

/// The prefix of a file's name while it is still being written.
pub const UNFINISHED_PREFIX: &str = ".trackyard-unfinished-";

/// Creates a file beside `path` that is to replace it, readable by whoever the umask allows.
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

/// Returns whether a relative path stays within the folder that it is joined to.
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

pub(crate) fn length(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}

/// Returns where `inner` lies among the bytes of `outer`.
pub(crate) fn within(inner: &Range<u64>, outer: &Range<u64>) -> Range<usize> {
    (inner.start - outer.start) as usize..(inner.end - outer.start) as usize
}
