//! The tensors of a checkpoint or an adapter by name, and the fingerprint that identifies them.

use std::collections::BTreeMap;
use std::ops::Bound;

use sha2::{Digest, Sha256};

use super::location::{DtypeSet, Location};
use crate::{Error, Result};

/// The number of places at which a fingerprint samples each tensor. Headers alone would not do,
/// since fine-tunes share them.
const FINGERPRINT_SAMPLES: usize = 16;
/// The number of reads above which a fingerprint takes fewer samples, down to one for each tensor.
/// Every node has to make these reads.
const FINGERPRINT_READS: usize = 16_384;
const FINGERPRINT_SAMPLE_BYTES: usize = 256;

#[derive(Default)]
pub(crate) struct TensorIndex(BTreeMap<String, Location>);

impl TensorIndex {
    pub fn insert(&mut self, location: Location) {
        self.0.insert(location.name.clone(), location);
    }

    /// Returns the index under other names. Each location keeps the name that its file has.
    pub fn renamed(self, rename: impl Fn(&str) -> String) -> Self {
        Self(self.0.into_iter().map(|(name, location)| (rename(&name), location)).collect())
    }

    pub fn get(&self, name: &str) -> Option<&Location> {
        self.0.get(name)
    }

    pub fn find(&self, name: &str) -> Result<&Location> {
        self.get(name).ok_or_else(|| Error::missing(name))
    }

    /// Finds a tensor, and checks that it has one of the `allowed` types.
    pub fn find_typed(&self, name: &str, allowed: DtypeSet) -> Result<&Location> {
        let location = self.find(name)?;
        if !allowed.dtypes.contains(&location.dtype.as_str()) {
            let cause = format!("its type is {}, not {}", location.dtype, allowed.description);
            return Err(Error::tensor(name, cause));
        }
        Ok(location)
    }

    /// Finds a tensor, and checks that it has one of the `allowed` types and this shape.
    pub fn find_shaped(&self, name: &str, allowed: DtypeSet, shape: &[usize]) -> Result<&Location> {
        let location = self.find_typed(name, allowed)?;
        if location.shape != shape {
            let cause = format!("its shape is {:?}, but the config says {shape:?}", location.shape);
            return Err(Error::tensor(name, cause));
        }
        Ok(location)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn starting_with<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let later = self.0.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        later.map(|(name, _)| name.as_str()).take_while(move |name| name.starts_with(prefix))
    }

    /// Returns whether the files have a tensor, whole or as a compressed checkpoint's pieces.
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name) || self.starting_with(&format!("{name}[")).next().is_some()
    }

    /// Returns the digest of all checksums. Every tensor must have them.
    pub fn checksums_digest(&self) -> Result<String> {
        let mut digest = blake3::Hasher::new();
        for Location { file, checksums, .. } in self.0.values() {
            let checksums =
                checksums.as_ref().ok_or_else(|| Error::file(&file.path, "it has no checksums"))?;
            digest.update(checksums.digits.as_bytes());
        }
        Ok(digest.finalize().to_string())
    }

    /// Hashes the config and samples of every tensor. Cluster records hold this fingerprint, so it
    /// must not change between releases.
    pub fn fingerprint(&self, config: &[u8]) -> Result<String> {
        let mut digest = Sha256::new_with_prefix(config);
        let samples = (FINGERPRINT_READS / self.0.len().max(1)).clamp(1, FINGERPRINT_SAMPLES);
        for (name, location) in &self.0 {
            let bytes = location.bytes;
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
