//! A checkpoint's safetensors files.
//!
//! Tensors are read by byte range, not mapped: a node touches only its own share, the source never
//! counts as its memory, and a file that shrinks gives an error instead of a signal.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Range};
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::compressed::Checksums;
use crate::error::read_json;
use crate::file::{WeightsFile, is_inside};
use crate::{Error, Result};

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Fine-tunes share their headers, so a fingerprint reads this many places of each tensor; or
/// fewer, down to one, where every node would otherwise make more reads than the second number.
const FINGERPRINT_SAMPLES: usize = 16;
const FINGERPRINT_READS: usize = 16_384;
const FINGERPRINT_SAMPLE_BYTES: usize = 256;

/// The files that an index names.
pub(crate) fn indexed_files(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let files: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
    match files.iter().find(|name| !is_inside(name)) {
        Some(name) => Err(Error::file(index, format!("{name:?} is outside the model's folder"))),
        None => Ok(files),
    }
}

/// The weights files that a folder should have.
pub(crate) fn files_in(folder: &Path) -> Result<BTreeSet<String>> {
    if folder.join(SINGLE_FILE).exists() {
        Ok([SINGLE_FILE.into()].into())
    } else if folder.join(INDEX_FILE).exists() {
        indexed_files(&folder.join(INDEX_FILE))
    } else {
        Err(Error::file(folder, format!("has neither {SINGLE_FILE} nor {INDEX_FILE}")))
    }
}

pub(crate) struct Location {
    file: Arc<WeightsFile>,
    data_start: u64,
    pub name: String,
    pub info: TensorInfo,
    checksums: Option<Checksums>,
}

/// Some of a tensor's bytes.
pub(crate) struct Extent<'a> {
    pub location: &'a Location,
    pub bytes: Range<usize>,
}

impl Location {
    pub fn bytes(&self) -> usize {
        self.info.data_offsets.1 - self.info.data_offsets.0
    }

    /// Some of its items, which have `bytes` bytes each.
    pub fn extent(&self, items: &Range<usize>, bytes: usize) -> Extent<'_> {
        Extent { location: self, bytes: items.start * bytes..items.end * bytes }
    }

    pub fn whole(&self) -> Extent<'_> {
        Extent { location: self, bytes: 0..self.bytes() }
    }

    fn in_file(&self, bytes: Range<usize>) -> Range<u64> {
        let start = self.data_start + self.info.data_offsets.0 as u64;
        start + bytes.start as u64..start + bytes.end as u64
    }

    pub fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        Ok(read_extents(&[self.extent(&(offset..offset + len), 1)])?.remove(0))
    }
}

impl Extent<'_> {
    /// The bytes that have to be read to check these.
    fn cover(&self) -> Range<usize> {
        match self.location.checksums {
            Some(_) => Checksums::cover(&self.bytes, self.location.bytes()),
            None => self.bytes.clone(),
        }
    }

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

/// Reads them together, so that neighbours in a file on the hub take one request.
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

/// Returns where the data starts, and the header.
pub(crate) fn read_header(file: &WeightsFile) -> Result<(u64, Metadata)> {
    let damaged = |cause: String| Error::file(&file.path, format!("damaged weights file: {cause}"));
    let known_bytes = file.bytes()?;
    let file_bytes = known_bytes.unwrap_or(u64::MAX);
    if file_bytes < 8 {
        return Err(damaged(format!("only {file_bytes} bytes")));
    }
    let header_bytes = u64::from_le_bytes(*file.read(0, 8)?.first_chunk().unwrap_or(&[0; 8]));
    if !(1..=MAX_HEADER_BYTES.min(file_bytes - 8)).contains(&header_bytes) {
        return Err(damaged("it starts with no safetensors header".into()));
    }
    let header = file.read(8, header_bytes as usize)?;
    let header: Metadata = serde_json::from_slice(&header).map_err(|e| damaged(e.to_string()))?;
    let expected = (8 + header_bytes).saturating_add(header.data_len() as u64);
    if known_bytes.is_some_and(|bytes| bytes != expected) {
        return Err(damaged(format!("it has {file_bytes} bytes, but its header says {expected}")));
    }
    Ok((8 + header_bytes, header))
}

pub(crate) struct Tensors(BTreeMap<String, Location>);

impl Tensors {
    pub fn in_folder(folder: &Path) -> Result<Self> {
        Self::named(folder, files_in(folder)?)
    }

    pub fn named(folder: &Path, files: impl IntoIterator<Item = String>) -> Result<Self> {
        let file = |name| WeightsFile::new(folder.join(name), None);
        Self::open(files.into_iter().map(file))
    }

    pub fn open(files: impl IntoIterator<Item = WeightsFile>) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for file in files.into_iter().map(Arc::new) {
            let (data_start, header) = read_header(&file)?;
            let mut deal = Checksums::dealer(&header);
            for (name, info) in BTreeMap::from_iter(header.tensors()) {
                let checksums = deal(&name, info.data_offsets.1 - info.data_offsets.0);
                let (file, info) = (file.clone(), info.clone());
                tensors.insert(name.clone(), Location { file, data_start, name, info, checksums });
            }
        }
        Ok(Self(tensors))
    }

    pub fn find(&self, name: &str) -> Result<&Location> {
        self.0.get(name).ok_or_else(|| Error::missing(name))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn starting_with<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let later = self.0.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        later.map(|(name, _)| name.as_str()).take_while(move |name| name.starts_with(prefix))
    }

    /// Whole, or in pieces.
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name) || self.starting_with(&format!("{name}[")).next().is_some()
    }

    /// Of the checksums, which every tensor must have.
    pub fn digest(&self) -> Result<String> {
        let mut digest = blake3::Hasher::new();
        for Location { file, checksums, .. } in self.0.values() {
            let checksums =
                checksums.as_ref().ok_or_else(|| Error::file(&file.path, "it has no checksums"))?;
            digest.update(checksums.digits.as_bytes());
        }
        Ok(digest.finalize().to_string())
    }

    /// Cluster records hold this, so it must not change between releases.
    pub fn fingerprint(&self, config: &[u8]) -> Result<String> {
        let mut digest = Sha256::new_with_prefix(config);
        let samples = (FINGERPRINT_READS / self.0.len().max(1)).clamp(1, FINGERPRINT_SAMPLES);
        for (name, location) in &self.0 {
            let bytes = location.bytes();
            digest.update(name);
            digest.update((bytes as u64).to_le_bytes());
            let len = FINGERPRINT_SAMPLE_BYTES.min(bytes);
            for sample in 0..samples {
                let offset = (bytes - len) * sample / (samples - 1).max(1);
                digest
                    .update(location.file.read(location.in_file(offset..offset + len).start, len)?);
            }
        }
        Ok(format!("sha256:{:x}", digest.finalize()))
    }
}
