//! The names of cached prefixes, which routers and tracks work out alike.

use serde::{Deserialize, Serialize};

use crate::tile::Tile;

/// Prefixes are cached in whole steps of this many tokens.
pub const PREFIX_BLOCK_TOKENS: usize = 16;

/// A hash of a scope and of all tokens and tiles up to some point.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PrefixKey([u8; 32]);

/// A cache group's index, and the key of the tokens up to a page's end.
pub type PageName = (usize, PrefixKey);

impl PrefixKey {
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// The key of an empty prefix. Requests share prefixes only if they agree on all these parts.
    pub fn scope(parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("trackyard prefix scope");
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        Self(hasher.finalize().into())
    }

    /// Returns the key after each whole step of `tokens[first..]`. `self` is the key at `first`.
    pub fn chain(
        self,
        tokens: &[u32],
        first: usize,
        tiles: &[(u32, Tile)],
    ) -> impl Iterator<Item = Self> {
        let steps = tokens[first..].as_chunks::<PREFIX_BLOCK_TOKENS>().0.iter();
        steps.zip((first..).step_by(PREFIX_BLOCK_TOKENS)).scan(self, move |key, (step, start)| {
            let mut hasher = blake3::Hasher::new_keyed(&key.0);
            hasher.update(step.map(u32::to_le_bytes).as_flattened());
            let before = |end| tiles.partition_point(|(position, _)| (*position as usize) < end);
            for (position, tile) in &tiles[before(start)..before(start + PREFIX_BLOCK_TOKENS)] {
                hasher.update(&position.to_le_bytes()).update(&tile.digest);
            }
            key.0 = hasher.finalize().into();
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
            PrefixKey::scope(parts).chain(&tokens, 0, &[]).collect::<Vec<_>>()
        };
        let agree = |other: Vec<PrefixKey>| {
            other.iter().zip(keys(&[b"ab", b"c"], 49)).map(|(a, b)| *a == b).collect::<Vec<_>>()
        };
        assert_eq!(agree(keys(&[b"ab", b"c"], 48)), [true; 3]);
        assert_eq!(agree(keys(&[b"ab", b"c"], 16)), [true, false, false]);
        assert_eq!(agree(keys(&[b"a", b"bc"], 49)), [false; 3]);
    }

    #[test]
    fn a_tile_counts_from_the_step_in_which_it_starts() {
        let keys = |position, pixel| {
            let tile = Tile::new(vec![pixel].into(), Default::default());
            PrefixKey::default().chain(&[7; 48], 0, &[(position, tile)]).collect::<Vec<_>>()
        };
        let agree = |other: Vec<PrefixKey>| {
            other.iter().zip(keys(31, 0)).map(|(a, b)| *a == b).collect::<Vec<_>>()
        };
        assert_eq!(agree(keys(31, 0)), [true; 3]);
        assert_eq!(agree(keys(31, 1)), [true, false, false]);
        assert_eq!(agree(keys(30, 0)), [true, false, false]);
    }
}
