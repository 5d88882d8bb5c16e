//! The names of cached prefixes, which routers and tracks work out alike.

use serde::{Deserialize, Serialize};

/// Prefixes are cached in whole steps of this many tokens.
pub const STEP_TOKENS: usize = 16;
/// The most keys that a track is asked about at once.
pub const MAX_ASKED_KEYS: usize = 32;

/// A hash of a scope and of all tokens up to some point.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PrefixKey([u8; 32]);

impl PrefixKey {
    /// That of no tokens. Requests share prefixes only if they agree on all these parts.
    pub fn scope(parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("trackyard prefix scope");
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        Self(hasher.finalize().into())
    }

    /// The key after each whole step of `tokens`.
    pub fn chain(self, tokens: &[u32]) -> impl Iterator<Item = Self> {
        tokens.as_chunks::<STEP_TOKENS>().0.iter().scan(self, |key, step| {
            key.0 = blake3::keyed_hash(&key.0, step.map(u32::to_le_bytes).as_flattened()).into();
            Some(*key)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_depends_on_the_scope_and_on_every_earlier_token() {
        let keys = |parts: &[&[u8]], changed: usize| {
            let tokens: Vec<_> = (0..50).map(|at| u32::from(at == changed)).collect();
            PrefixKey::scope(parts).chain(&tokens).collect::<Vec<_>>()
        };
        let agree = |other: Vec<PrefixKey>| {
            other.iter().zip(keys(&[b"ab", b"c"], 49)).map(|(a, b)| *a == b).collect::<Vec<_>>()
        };
        assert_eq!(agree(keys(&[b"ab", b"c"], 48)), [true; 3]);
        assert_eq!(agree(keys(&[b"ab", b"c"], 16)), [true, false, false]);
        assert_eq!(agree(keys(&[b"a", b"bc"], 49)), [false; 3]);
    }
}
