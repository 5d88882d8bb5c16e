//! A compressed checkpoint's checksums, one for each mebibyte of each tensor.
//!
//! With checksums this fine, a node checks just what it reads.

use std::ops::Range;

use safetensors::tensor::Metadata;

/// The key in a file's metadata that holds all its checksums in hexadecimal, tensor by tensor in
/// the order of their names.
pub(crate) const KEY: &str = "trackyard_checksums";
const CHUNK_BYTES: usize = 1 << 20;
const DIGITS: usize = 16;

/// The checksums of one tensor.
pub(crate) struct Checksums {
    name: String,
    pub digits: String,
}

fn checksum(name: &str, chunk: usize, bytes: &[u8]) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(format!("{name} {chunk}\n").as_bytes()).update(bytes);
    hasher.finalize().to_hex()[..DIGITS].into()
}

/// Returns the checksums of a whole tensor, in hexadecimal.
pub(crate) fn of(name: &str, bytes: &[u8]) -> String {
    bytes
        .chunks(CHUNK_BYTES)
        .enumerate()
        .map(|(chunk, bytes)| checksum(name, chunk, bytes))
        .collect()
}

impl Checksums {
    /// Returns a function that splits off a tensor's checksums, given its name and its length.
    /// The tensors must be asked for in the order of their names.
    pub fn splitter(header: &Metadata) -> impl FnMut(&str, usize) -> Option<Self> {
        let mut all = header.metadata().as_ref().and_then(|all| all.get(KEY)).map(|it| it.chars());
        move |name, bytes| {
            let digits = all.as_mut()?.take(bytes.div_ceil(CHUNK_BYTES) * DIGITS).collect();
            Some(Self { name: name.into(), digits })
        }
    }

    /// Returns the range that has to be read to check `wanted`, in a tensor of `bytes` bytes.
    pub fn cover(wanted: &Range<usize>, bytes: usize) -> Range<usize> {
        wanted.start / CHUNK_BYTES * CHUNK_BYTES
            ..wanted.end.next_multiple_of(CHUNK_BYTES).min(bytes)
    }

    pub fn check(&self, start: usize, bytes: &[u8]) -> Result<(), String> {
        let is_intact = |(chunk, bytes): (usize, &[u8])| {
            self.digits.get(chunk * DIGITS..(chunk + 1) * DIGITS)
                == Some(&checksum(&self.name, chunk, bytes))
        };
        let is_intact = (start / CHUNK_BYTES..).zip(bytes.chunks(CHUNK_BYTES)).all(is_intact);
        is_intact
            .then_some(())
            .ok_or_else(|| format!("damaged weights file: {} fails its checksum", self.name))
    }
}
