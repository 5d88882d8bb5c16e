//! A manifest's entry for one checkpoint or adapter.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::files::{
    FileHashes, HASHED_CHUNK_BYTES, Hash, WeightsFile, WeightsFiles, check_failed, hash,
};

const READ_BYTES: u64 = 32 * HASHED_CHUNK_BYTES;

fn hash_file(file: &WeightsFile, bytes: u64) -> Result<FileHashes> {
    let mut chunks = Vec::new();
    for start in (0..bytes).step_by(READ_BYTES as usize) {
        let read = file.read(start, READ_BYTES.min(bytes - start) as usize)?;
        chunks.extend(read.chunks(HASHED_CHUNK_BYTES as usize).map(hash));
    }
    Ok(FileHashes { bytes, chunks })
}

/// The hashes of the config and the weights files of a checkpoint or an adapter.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Listing {
    config: Hash,
    files: BTreeMap<String, FileHashes>,
}

impl Listing {
    /// Reads and hashes the files. `length` gives the length of one.
    pub fn of(
        config: &str,
        files: &WeightsFiles,
        length: impl Fn(&WeightsFile) -> Result<u64>,
    ) -> Result<Self> {
        let hashes = files.iter().map(|(name, it)| Ok((name.clone(), hash_file(it, length(it)?)?)));
        Ok(Self { config: hash(config.as_bytes()), files: hashes.collect::<Result<_>>()? })
    }

    pub fn check_config(&self, config: &str) -> Result<(), String> {
        let is_listed = hash(config.as_bytes()) == self.config;
        is_listed.then_some(()).ok_or_else(|| check_failed("its config is not the policy's"))
    }

    /// Makes every later read of these files check its bytes against the listing.
    pub fn enforce(&self, files: &mut WeightsFiles) -> Result<(), String> {
        if !files.keys().eq(self.files.keys()) {
            return Err(check_failed("it has other files than the policy's"));
        }
        let pairs = files.values_mut().zip(self.files.values());
        pairs.for_each(|(file, hashes)| file.hashes = Some(hashes.clone()));
        Ok(())
    }
}
