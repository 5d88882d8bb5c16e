//! A hash of every mebibyte of one file, as a manifest lists them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub(crate) const HASHED_CHUNK_BYTES: u64 = 1 << 20;

pub(crate) type Hash = [u8; blake3::OUT_LEN];

pub(crate) fn hash(bytes: &[u8]) -> Hash {
    blake3::hash(bytes).into()
}

/// Returns the message for something that differs from a manifest.
pub(crate) fn check_failed(cause: impl std::fmt::Display) -> String {
    format!("the weights check failed: {cause}")
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FileHashes {
    pub bytes: u64,
    pub chunks: Vec<Hash>,
}

impl FileHashes {
    /// Returns the range that has to be read to check `wanted`.
    pub fn cover(&self, wanted: Range<u64>) -> Result<Range<u64>, String> {
        let end = wanted
            .end
            .checked_next_multiple_of(HASHED_CHUNK_BYTES)
            .filter(|_| wanted.end <= self.bytes);
        let end = end.ok_or_else(|| check_failed("the policy's file is shorter"))?;
        Ok(wanted.start / HASHED_CHUNK_BYTES * HASHED_CHUNK_BYTES..end.min(self.bytes))
    }

    pub fn check(&self, start: u64, bytes: &[u8]) -> Result<(), String> {
        let mut chunks =
            (start / HASHED_CHUNK_BYTES..).zip(bytes.chunks(HASHED_CHUNK_BYTES as usize));
        match chunks.find(|(at, chunk)| self.chunks.get(*at as usize) != Some(&hash(chunk))) {
            Some((at, _)) => Err(check_failed(format!("mebibyte {at} is not the policy's"))),
            None => Ok(()),
        }
    }
}
