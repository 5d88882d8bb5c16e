//! Reads ranges of a weights file: from the cache if it has the file, and else from the hub.

use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::blob::Blob;
use super::retry::{Failure, Retry};
use super::snapshot::Snapshot;
use crate::disk::{length, read_local, unfinished_file, within};
use crate::{Error, Result, progress, write_whole};

/// A weights file in a repository on the hub.
#[derive(Clone)]
pub(crate) struct HubFile {
    pub snapshot: Arc<Snapshot>,
    pub name: String,
    /// Whether ranges stay on disk for the next start. A node that keeps none has other sources to
    /// try, so it hears of a failure soon.
    pub keeps_ranges: bool,
}

/// Joins the ranges that touch or overlap. It bridges no gap, since that is another node's share.
fn joined<'a>(ranges: impl Iterator<Item = &'a Range<u64>>) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = ranges.cloned().collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, run| {
        let touches = next.start <= run.end;
        if touches {
            run.end = run.end.max(next.end);
        }
        touches
    });
    ranges
}

/// Keeps a range on disk. It does not sync, since the checksum reveals damage from a crash.
fn write_range(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = unfinished_file(path)?;
    file.write_all(bytes)?;
    file.write_all(&crc32fast::hash(bytes).to_le_bytes())?;
    Ok(file.persist(path).map(drop)?)
}

impl HubFile {
    /// Returns the file's length on the hub. It is kept with the ranges, which are of no use to a
    /// reader of a GGUF header without it.
    pub fn length(&self) -> Result<u64> {
        let Self { snapshot, name, .. } = self;
        let path = snapshot.cache.ranges(&snapshot.commit, name).join("length");
        if let Some(kept) = std::fs::read_to_string(&path).ok().and_then(|it| it.parse().ok()) {
            return Ok(kept);
        }
        let untold = || Failure::Permanent("the hub does not tell its size".into());
        let length = self.retry().run(|| snapshot.downloader.link(name)?.size.ok_or_else(untold));
        let length = length.map_err(|cause| snapshot.failed(name, cause))?;
        if self.keeps_ranges {
            write_whole(&path, length.to_string().as_bytes())?;
        }
        Ok(length)
    }

    fn retry(&self) -> Retry {
        if self.keeps_ranges { self.snapshot.downloader.patient_retry() } else { Retry::brief() }
    }

    pub fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Vec<u8>>> {
        let Self { snapshot, name, .. } = self;
        let path = snapshot.folder.join(name);
        if !path.exists() {
            return self.fetch(ranges);
        }
        let Some(blob) = snapshot.cache.linked_blob(&snapshot.commit, name) else {
            return read_local(&path, ranges);
        };
        let read = || blob.read(ranges).map_err(|cause| Error::file(&path, cause));
        if let Some(bytes) = read()? {
            return Ok(bytes);
        }
        snapshot.obtain(name, Blob::verify)?;
        read()?.ok_or_else(|| Error::file(&path, "damaged weights file: it fails its checksums"))
    }

    fn kept_path(&self, range: &Range<u64>) -> PathBuf {
        let folder = self.snapshot.cache.ranges(&self.snapshot.commit, &self.name);
        folder.join(format!("{}-{}", range.start, range.end))
    }

    /// Reads a range from the disk. Its CRC-32 follows it, unless the first release wrote it.
    fn kept(&self, range: &Range<u64>) -> Option<Vec<u8>> {
        let mut bytes = std::fs::read(self.kept_path(range)).ok()?;
        let (own, sum) = bytes.split_at_checked(length(range))?;
        if !sum.is_empty() && sum != crc32fast::hash(own).to_le_bytes() {
            return None;
        }
        bytes.truncate(length(range));
        progress::advance(bytes.len() as u64);
        Some(bytes)
    }

    fn fetch(&self, ranges: &[Range<u64>]) -> Result<Vec<Vec<u8>>> {
        let Self { snapshot, name, keeps_ranges } = self;
        let mut found: Vec<_> = ranges.iter().map(|range| self.kept(range)).collect();
        let lacking = ranges.iter().zip(&found).filter(|(_, bytes)| bytes.is_none());
        for run in joined(lacking.map(|(range, _)| range)) {
            let (retry, mut bytes) = (self.retry(), Vec::new());
            let fetched = snapshot.downloader.transfer(name, run.clone(), retry, &mut |more| {
                bytes.extend_from_slice(more);
                Ok(())
            });
            fetched.map_err(|cause| snapshot.failed(name, cause))?;
            for (range, found) in ranges.iter().zip(&mut found) {
                if found.is_none() && run.start <= range.start && range.end <= run.end {
                    let own = &bytes[within(range, &run)];
                    if *keeps_ranges {
                        let path = self.kept_path(range);
                        write_range(&path, own).map_err(|cause| Error::file(&path, cause))?;
                    }
                    *found = Some(own.into());
                }
            }
        }
        Ok(found.into_iter().flatten().collect())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn neighbours_are_joined_and_gaps_are_not() {
        let ranges = [20..30, 0..10, 31..40, 10..20, 32..35, 38..41];
        assert_eq!(super::joined(ranges.iter()), [0..30, 31..41]);
    }
}
