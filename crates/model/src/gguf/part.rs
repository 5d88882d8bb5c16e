//! Parses the header of one GGUF file, which is a whole model or a part of a split one.
//!
//! A file has a magic number, a version, the numbers of its tensors and keys, the keys with their
//! values, and each tensor's name, shape, type and offset. The tensors' bytes follow, aligned.

use std::sync::Arc;

use super::metadata::{self, Metadata};
use super::reader::Reader;
use crate::Result;
use crate::files::{Hash, Location, WeightsFile};
use crate::ggml::GgmlType;

/// The limit on a model's tensors. The largest models have fewer than 2,000.
pub(super) const MAX_TENSORS: u64 = 1 << 16;
const MAX_KEYS: u64 = 1 << 16;
const MAX_DIMENSIONS: u32 = 4;
/// The limit on a tensor's weights, and on its offset. It keeps sums of sizes from overflowing.
const MAX_SIZE: u64 = 1 << 44;
const DEFAULT_ALIGNMENT: u64 = 32;
const VERSIONS: [u32; 2] = [2, 3];
const MAGIC: &[u8] = b"GGUF";
const LFS_POINTER: &[u8] = b"version https://git-lfs";

pub(super) struct Part {
    pub metadata: Metadata,
    /// The tensors in the order of their bytes.
    pub tensors: Vec<Location>,
    /// The hash of the header's bytes.
    pub hash: Hash,
    /// The length that the file has, which is too short for its tensors if it was cut off.
    pub file_bytes: u64,
}

fn check_format(reader: &mut Reader) -> Result<()> {
    let start = reader.peek(reader.file_bytes.min(LFS_POINTER.len() as u64))?;
    if start == LFS_POINTER {
        return Err(reader.refusal("it is a Git LFS pointer, not the model; run git lfs pull"));
    }
    if !start.iter().zip(MAGIC).all(|(found, expected)| found == expected) {
        return Err(reader.refusal("it is not a GGUF file, since it does not start with GGUF"));
    }
    reader.take(MAGIC.len() as u64)?;
    match reader.u32()? {
        version if VERSIONS.contains(&version) => Ok(()),
        version if VERSIONS.contains(&version.swap_bytes()) => {
            Err(reader.refusal("it is big-endian, and only little-endian GGUF files are supported"))
        }
        version => {
            Err(reader.refusal(format!("it has GGUF version {version}; supported are 2 and 3")))
        }
    }
}

/// Reads one tensor's entry. Its `start` counts from the first tensor's bytes.
fn tensor(reader: &mut Reader, file: &Arc<WeightsFile>, alignment: u64) -> Result<Location> {
    let name = reader.name()?;
    let dimensions = reader.u32()?;
    if dimensions > MAX_DIMENSIONS {
        return Err(reader.damaged(format!("tensor {name} has {dimensions} dimensions")));
    }
    let mut shape = (0..dimensions).map(|_| reader.u64()).collect::<Result<Vec<_>>>()?;
    shape.reverse();
    let (kind, start) = (reader.u32()?, reader.u64()?);
    let kind = GgmlType::from_id(kind).map_err(|kind| {
        reader.refusal(format!("tensor {name} is stored as {kind}, which is not supported"))
    })?;
    let damaged = |cause: String| reader.damaged(format!("tensor {name} {cause}"));
    let weights = shape.iter().try_fold(1_u64, |weights, &size| weights.checked_mul(size));
    let weights = weights.filter(|weights| (1..=MAX_SIZE).contains(weights));
    let weights = weights.ok_or_else(|| damaged(format!("has the shape {shape:?}")))? as usize;
    let columns = shape.last().map_or(1, |&columns| columns as usize);
    let row_bytes = kind.row_bytes(columns).ok_or_else(|| {
        damaged(format!("has rows of {columns}, which are no whole blocks of {}", kind.name()))
    })?;
    if start > MAX_SIZE || !start.is_multiple_of(alignment) {
        return Err(damaged(format!("has the offset {start}, with an alignment of {alignment}")));
    }
    Ok(Location {
        file: file.clone(),
        start,
        bytes: weights / columns * row_bytes,
        name,
        dtype: kind.name().into(),
        shape: shape.into_iter().map(|size| size as usize).collect(),
        checksums: None,
    })
}

fn end_of(tensor: &Location) -> u64 {
    tensor.start + tensor.bytes as u64
}

impl Part {
    pub fn read(file: &Arc<WeightsFile>, keeps_vocabulary: bool) -> Result<Self> {
        let reader = &mut Reader::new(file)?;
        check_format(reader)?;
        let count = reader.count("tensors", MAX_TENSORS)?;
        let keys = reader.count("keys", MAX_KEYS)?;
        let metadata = metadata::read(reader, keys, keeps_vocabulary)?;
        let alignment = metadata.get("general.alignment");
        let alignment = alignment.map_or(Some(DEFAULT_ALIGNMENT), |value| value.as_u64());
        let alignment =
            alignment
                .filter(|it| it.is_power_of_two() && u32::try_from(*it).is_ok())
                .ok_or_else(|| reader.damaged("general.alignment is not a 32-bit power of two"))?;
        let tensors = (0..count).map(|_| tensor(reader, file, alignment));
        let mut tensors = tensors.collect::<Result<Vec<_>>>()?;
        let data_start = reader.position().next_multiple_of(alignment);
        tensors.iter_mut().for_each(|tensor| tensor.start += data_start);
        tensors.sort_by_key(|tensor| tensor.start);
        // Tensors that shared their bytes would let a small file fill any memory.
        if let Some([a, b]) = tensors.windows(2).find(|pair| end_of(&pair[0]) > pair[1].start) {
            return Err(reader.damaged(format!("tensors {} and {} overlap", a.name, b.name)));
        }
        Ok(Self { metadata, tensors, hash: reader.hash(), file_bytes: reader.file_bytes })
    }

    /// Returns the length that the file needs to hold all its tensors.
    pub fn needed_bytes(&self) -> u64 {
        self.tensors.last().map_or(0, end_of)
    }
}
