//! The grammar that constrains an answer, and the vocabulary that it is read with.

use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Grammar {
    pub lark: String,
    /// The [`Spellings::digest`] of the vocabulary that the grammar was written for.
    pub spellings: [u8; 32],
}

/// Each token's bytes, and whether it is special. A grammar allows special tokens only by id.
#[derive(Clone, Serialize, Deserialize)]
pub struct Spellings(pub Vec<(Vec<u8>, bool)>);

impl Spellings {
    pub fn digest(&self) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new();
        for (bytes, is_special) in &self.0 {
            hasher
                .update(&bytes.len().to_le_bytes())
                .update(bytes)
                .update(&[u8::from(*is_special)]);
        }
        hasher.finalize().into()
    }
}
