//! A hash of every mebibyte of a model and its adapters, which a private node checks each read by.
//!
//! With hashes this fine, a node still reads only its share, and it notices a file that changes
//! after the start.

mod create;
mod listing;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub(crate) use self::listing::Listing;
use crate::files::check_failed;

/// The first bytes of a serialized manifest, which give the version of its format.
const TAG: &[u8; 8] = b"TYSUMS01";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// The name of the weight format that the model must be served in.
    weights: String,
    model: Listing,
    /// Each adapter's listing, by the adapter's pin.
    adapters: BTreeMap<String, Listing>,
}

impl Manifest {
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_extend(self, TAG.to_vec()).unwrap_or_default()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(TAG)?).ok()
    }

    pub(crate) fn model(&self, weights: &str) -> Result<&Listing, String> {
        let cause = || {
            check_failed(format!("it is served in {weights}, and the policy's is {}", self.weights))
        };
        (weights == self.weights).then_some(&self.model).ok_or_else(cause)
    }

    pub(crate) fn adapter(&self, pin: &str) -> Result<&Listing, String> {
        self.adapters.get(pin).ok_or_else(|| check_failed("it is not in the policy"))
    }
}
