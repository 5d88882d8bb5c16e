//! A weights file that is read by byte range, on this machine or on the hub.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use super::file_hashes::FileHashes;
use crate::disk::{read_local, within};
use crate::hub::HubFile;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct WeightsFile {
    pub path: PathBuf,
    /// The file on the hub that this one stands for, in which case `path` need not exist.
    pub hub_file: Option<HubFile>,
    /// A manifest's hashes, against which every read is checked.
    pub hashes: Option<FileHashes>,
}

/// The weights files of a checkpoint or an adapter, by their names in its folder.
pub(crate) type WeightsFiles = BTreeMap<String, WeightsFile>;

impl WeightsFile {
    pub fn new(path: PathBuf, hub_file: Option<HubFile>) -> Self {
        Self { path, hub_file, hashes: None }
    }

    /// Returns the file's length, which is known only for a file on this machine.
    pub fn bytes(&self) -> Result<Option<u64>> {
        let is_here = self.hub_file.is_none() || self.path.exists();
        let metadata = is_here.then(|| self.path.metadata()).transpose();
        Ok(metadata.map_err(|cause| Error::file(&self.path, cause))?.map(|found| found.len()))
    }

    /// Returns the file's length, for which it may have to ask the hub.
    pub fn length(&self) -> Result<u64> {
        match (self.bytes()?, &self.hub_file) {
            (None, Some(hub_file)) => hub_file.length(),
            (bytes, _) => Ok(bytes.unwrap_or_default()),
        }
    }

    pub fn read(&self, start: u64, len: usize) -> Result<Vec<u8>> {
        let range = start..start.saturating_add(len as u64);
        Ok(self.read_ranges(&[range])?.remove(0))
    }

    /// Reads byte ranges. This call blocks, so it must not run on the network thread.
    pub fn read_ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Vec<u8>>> {
        let Some(hashes) = &self.hashes else { return self.read_unchecked(ranges) };
        let refusal = |cause| Error::file(&self.path, cause);
        let covers = ranges.iter().map(|range| hashes.cover(range.clone()).map_err(refusal));
        let covers = covers.collect::<Result<Vec<_>>>()?;
        let checked = |((range, cover), bytes): ((&Range<u64>, &Range<u64>), Vec<u8>)| {
            hashes.check(cover.start, &bytes).map_err(refusal)?;
            Ok(bytes[within(range, cover)].into())
        };
        ranges.iter().zip(&covers).zip(self.read_unchecked(&covers)?).map(checked).collect()
    }

    fn read_unchecked(&self, ranges: &[Range<u64>]) -> Result<Vec<Vec<u8>>> {
        match &self.hub_file {
            Some(hub_file) => hub_file.read(ranges),
            None => read_local(&self.path, ranges),
        }
    }
}
