//! A hash of every mebibyte of a model and its adapters, to which a private node holds each read.
//!
//! So a node still reads only its share, and a file that changes after the start is noticed.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::file::{Files, WeightsFile};
use crate::tensors::read_header;
use crate::{Adapter, Checkpoint, Error, Fetch, Result};

/// The format's version.
const TAG: &[u8; 8] = b"TYSUMS01";
const CHUNK_BYTES: u64 = 1 << 20;
const READ_BYTES: u64 = 32 * CHUNK_BYTES;

type Hash = [u8; blake3::OUT_LEN];

fn hash(bytes: &[u8]) -> Hash {
    blake3::hash(bytes).into()
}

fn failed(cause: impl std::fmt::Display) -> String {
    format!("the weights check failed: {cause}")
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FileSums {
    bytes: u64,
    chunks: Vec<Hash>,
}

impl FileSums {
    fn of(file: &WeightsFile) -> Result<Self> {
        let (data_start, header) = read_header(file)?;
        let (bytes, mut chunks) = (data_start + header.data_len() as u64, Vec::new());
        for start in (0..bytes).step_by(READ_BYTES as usize) {
            let read = file.read(start, READ_BYTES.min(bytes - start) as usize)?;
            chunks.extend(read.chunks(CHUNK_BYTES as usize).map(hash));
        }
        Ok(Self { bytes, chunks })
    }

    /// What has to be read to check `wanted`.
    pub fn cover(&self, wanted: Range<u64>) -> Result<Range<u64>, String> {
        let end =
            wanted.end.checked_next_multiple_of(CHUNK_BYTES).filter(|_| wanted.end <= self.bytes);
        let end = end.ok_or_else(|| failed("the policy's file is shorter"))?;
        Ok(wanted.start / CHUNK_BYTES * CHUNK_BYTES..end.min(self.bytes))
    }

    pub fn check(&self, start: u64, bytes: &[u8]) -> Result<(), String> {
        let mut chunks = (start / CHUNK_BYTES..).zip(bytes.chunks(CHUNK_BYTES as usize));
        match chunks.find(|(at, chunk)| self.chunks.get(*at as usize) != Some(&hash(chunk))) {
            Some((at, _)) => Err(failed(format!("mebibyte {at} is not the policy's"))),
            None => Ok(()),
        }
    }
}

/// A checkpoint or an adapter.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Listing {
    config: Hash,
    files: BTreeMap<String, FileSums>,
}

impl Listing {
    fn of(config: &str, files: &Files) -> Result<Self> {
        let sums = files.iter().map(|(name, file)| Ok((name.clone(), FileSums::of(file)?)));
        Ok(Self { config: hash(config.as_bytes()), files: sums.collect::<Result<_>>()? })
    }

    pub fn check_config(&self, config: &str) -> Result<(), String> {
        let is_listed = hash(config.as_bytes()) == self.config;
        is_listed.then_some(()).ok_or_else(|| failed("its config is not the policy's"))
    }

    /// Their reads are checked from now on.
    pub fn hold(&self, files: &mut Files) -> Result<(), String> {
        if !files.keys().eq(self.files.keys()) {
            return Err(failed("it has other files than the policy's"));
        }
        let pairs = files.values_mut().zip(self.files.values());
        pairs.for_each(|(file, sums)| file.sums = Some(sums.clone()));
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    weights: String,
    model: Listing,
    /// By pin.
    adapters: BTreeMap<String, Listing>,
}

impl Manifest {
    /// Reads all their files.
    pub async fn of(checkpoint: &Checkpoint, adapters: Vec<Adapter>) -> Result<Self> {
        let (files, config) = (checkpoint.files(Fetch::Ranges).await?, checkpoint.config.clone());
        let weights = checkpoint.spec.weights.name().into();
        let list = move || {
            let adapters = adapters.iter().map(|adapter| {
                Ok((adapter.pin.clone(), Listing::of(&adapter.config_text, &adapter.files)?))
            });
            let adapters = adapters.collect::<Result<_>>()?;
            Ok(Self { weights, model: Listing::of(&config, &files)?, adapters })
        };
        let listed = tokio::task::spawn_blocking(list).await;
        listed.map_err(|cause| Error::model(&checkpoint.source, cause))?
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_extend(self, TAG.to_vec()).unwrap_or_default()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(TAG)?).ok()
    }

    pub(crate) fn model(&self, weights: &str) -> Result<&Listing, String> {
        let cause =
            || failed(format!("it is served in {weights}, and the policy's is {}", self.weights));
        (weights == self.weights).then_some(&self.model).ok_or_else(cause)
    }

    pub(crate) fn adapter(&self, pin: &str) -> Result<&Listing, String> {
        self.adapters.get(pin).ok_or_else(|| failed("it is not in the policy"))
    }
}
