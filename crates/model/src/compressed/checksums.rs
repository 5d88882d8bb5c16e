//! A checksum for each mebibyte of each tensor, so that a node checks just what it reads.

use std::ops::Range;

use safetensors::tensor::Metadata;

/// In a file's metadata: all its checksums in hexadecimal, tensor by tensor in order of their names.
pub(super) const KEY: &str = "trackyard_checksums";
const CHUNK_BYTES: usize = 1 << 20;
const DIGITS: usize = 16;

/// Those of one tensor.
pub(crate) struct Checksums {
    name: String,
    pub digits: String,
}

fn checksum(name: &str, chunk: usize, bytes: &[u8]) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(format!("{name} {chunk}\n").as_bytes()).update(bytes);
    hasher.finalize().to_hex()[..DIGITS].into()
}

pub(super) fn of(name: &str, bytes: &[u8]) -> String {
    bytes
        .chunks(CHUNK_BYTES)
        .enumerate()
        .map(|(chunk, bytes)| checksum(name, chunk, bytes))
        .collect()
}

impl Checksums {
    /// Deals a file's checksums out to its tensors, which must be asked for in order of their names.
    pub fn dealer(header: &Metadata) -> impl FnMut(&str, usize) -> Option<Self> {
        let mut all = header.metadata().as_ref().and_then(|all| all.get(KEY)).map(|it| it.chars());
        move |name, bytes| {
            let digits = all.as_mut()?.take(bytes.div_ceil(CHUNK_BYTES) * DIGITS).collect();
            Some(Self { name: name.into(), digits })
        }
    }

    /// What has to be read to check `wanted`, of a tensor with so many bytes.
    pub fn cover(wanted: &Range<usize>, bytes: usize) -> Range<usize> {
        wanted.start / CHUNK_BYTES * CHUNK_BYTES
            ..wanted.end.next_multiple_of(CHUNK_BYTES).min(bytes)
    }

    pub fn check(&self, start: usize, bytes: &[u8]) -> Result<(), String> {
        let is_whole = |(chunk, bytes): (usize, &[u8])| {
            self.digits.get(chunk * DIGITS..(chunk + 1) * DIGITS)
                == Some(&checksum(&self.name, chunk, bytes))
        };
        let is_whole = (start / CHUNK_BYTES..).zip(bytes.chunks(CHUNK_BYTES)).all(is_whole);
        is_whole
            .then_some(())
            .ok_or_else(|| format!("damaged weights file: {} fails its checksum", self.name))
    }
}
