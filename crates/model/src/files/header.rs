//! Reads the headers of safetensors files into a [`TensorIndex`].

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::Metadata;

use super::checksums::Checksums;
use super::index::TensorIndex;
use super::location::Location;
use super::weights_file::WeightsFile;
use crate::folder::files_in;
use crate::{Error, Result};

/// The limit that the safetensors format sets on a header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Returns the offset at which the tensors' data starts, and the header.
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

/// Returns a file's length as its header gives it.
pub(crate) fn safetensors_bytes(file: &WeightsFile) -> Result<u64> {
    read_header(file).map(|(data_start, header)| data_start + header.data_len() as u64)
}

/// Indexes the tensors of all the weights files of a local checkpoint.
pub(crate) fn index_folder(folder: &Path) -> Result<TensorIndex> {
    index_files(folder, files_in(folder)?)
}

/// Indexes the tensors of some files of a local folder.
pub(crate) fn index_files(
    folder: &Path,
    names: impl IntoIterator<Item = String>,
) -> Result<TensorIndex> {
    index_safetensors(names.into_iter().map(|name| WeightsFile::new(folder.join(name), None)))
}

pub(crate) fn index_safetensors(
    files: impl IntoIterator<Item = WeightsFile>,
) -> Result<TensorIndex> {
    let mut index = TensorIndex::default();
    for file in files.into_iter().map(Arc::new) {
        let (data_start, header) = read_header(&file)?;
        let mut next_checksums = Checksums::splitter(&header);
        for (name, info) in BTreeMap::from_iter(header.tensors()) {
            let (start, end) = info.data_offsets;
            index.insert(Location {
                file: file.clone(),
                start: data_start.saturating_add(start as u64),
                bytes: end - start,
                checksums: next_checksums(&name, end - start),
                name,
                dtype: info.dtype.to_string(),
                shape: info.shape.clone(),
            });
        }
    }
    Ok(index)
}
