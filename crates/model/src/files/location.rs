//! Where a tensor's bytes are, and how ranges of them are read and checked.

use std::ops::Range;
use std::sync::Arc;

use super::checksums::Checksums;
use super::weights_file::WeightsFile;
use crate::{Error, Result};

/// One tensor of a weights file, as the file's header describes it.
pub(crate) struct Location {
    pub file: Arc<WeightsFile>,
    /// The offset of the tensor's first byte in the file.
    pub start: u64,
    pub bytes: usize,
    pub name: String,
    /// The container's name for the tensor's type, such as `BF16`. Digests cover this text.
    pub dtype: String,
    pub shape: Vec<usize>,
    /// The tensor's checksums, which only a compressed checkpoint has.
    pub checksums: Option<Checksums>,
}

/// The types that a tensor may have.
#[derive(Clone, Copy)]
pub(crate) struct DtypeSet {
    /// The words with which an error names the set.
    pub description: &'static str,
    pub dtypes: &'static [&'static str],
}

impl DtypeSet {
    pub const BYTES: Self = Self { description: "U8", dtypes: &["U8"] };
}

/// A byte range within one tensor.
pub(crate) struct Extent<'a> {
    pub location: &'a Location,
    pub bytes: Range<usize>,
}

impl Location {
    /// Returns the extent of a run of the tensor's items, such as rows, of `item_bytes` bytes each.
    pub fn extent(&self, items: &Range<usize>, item_bytes: usize) -> Extent<'_> {
        Extent { location: self, bytes: items.start * item_bytes..items.end * item_bytes }
    }

    pub fn whole(&self) -> Extent<'_> {
        Extent { location: self, bytes: 0..self.bytes }
    }

    pub fn read_whole(&self) -> Result<Vec<u8>> {
        Ok(read_extents(&[self.whole()])?.remove(0))
    }

    pub(super) fn in_file(&self, bytes: Range<usize>) -> Range<u64> {
        self.start + bytes.start as u64..self.start + bytes.end as u64
    }
}

impl Extent<'_> {
    /// Returns the range that has to be read in order to check this extent's checksums.
    fn cover(&self) -> Range<usize> {
        match self.location.checksums {
            Some(_) => Checksums::cover(&self.bytes, self.location.bytes),
            None => self.bytes.clone(),
        }
    }

    /// Checks the bytes of [`Extent::cover`], and trims them to the extent.
    fn checked(&self, mut cover: Vec<u8>) -> Result<Vec<u8>> {
        let (Location { file, checksums, .. }, start) = (self.location, self.cover().start);
        if let Some(checksums) = checksums {
            checksums.check(start, &cover).map_err(|cause| Error::file(&file.path, cause))?;
            cover.drain(..self.bytes.start - start);
            cover.truncate(self.bytes.len());
        }
        Ok(cover)
    }
}

/// Reads extents together, so that neighbours in a file on the hub take one request.
pub(crate) fn read_extents(extents: &[Extent]) -> Result<Vec<Vec<u8>>> {
    let mut read = Vec::new();
    for run in extents.chunk_by(|a, b| Arc::ptr_eq(&a.location.file, &b.location.file)) {
        let covers: Vec<_> = run.iter().map(|it| it.location.in_file(it.cover())).collect();
        for (extent, cover) in run.iter().zip(run[0].location.file.read_ranges(&covers)?) {
            read.push(extent.checked(cover)?);
        }
    }
    Ok(read)
}
