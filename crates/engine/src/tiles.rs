//! The images of the requests on a track, as tiles that are each encoded once.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use trackyard_generation::{Failure, PrefixKey, Tile};
use trackyard_kernels::Input;
use trackyard_model::EncoderSpec;

/// The most memory for the pixels of all requests that run or wait.
const MAX_HELD_BYTES: usize = 1 << 30;

#[derive(Clone, Copy)]
pub struct TileShape {
    pub bytes: usize,
    pub tokens: usize,
}

impl TileShape {
    pub(crate) fn of(encoder: &EncoderSpec) -> Self {
        Self { bytes: 3 * encoder.tile_pixels().pow(2), tokens: encoder.tile_tokens() }
    }
}

pub(crate) struct HeldTile {
    pub tile: Tile,
    /// The encoder's result, with a row for each of the tile's tokens.
    pub rows: OnceLock<Vec<f32>>,
}

/// A tile's name is its request's cache scope and its digest. Requests share a tile if they could
/// share a prefix, so timing tells them nothing new.
type Name = (PrefixKey, [u8; 32]);

#[derive(Default)]
pub struct TileStore(Mutex<HashMap<Name, Weak<HeldTile>>>);

/// The tiles of one prompt.
#[derive(Default)]
pub struct Tiles {
    /// Each tile, with its first position.
    pub(crate) placed: Vec<(u32, Tile)>,
    held: Vec<(Range<usize>, Arc<HeldTile>)>,
}

impl TileStore {
    /// Keeps a prompt's tiles, which must have `shape`, for as long as the result lives.
    pub fn hold(
        &self,
        scope: PrefixKey,
        mut placed: Vec<(u32, Tile)>,
        shape: Option<TileShape>,
    ) -> Result<Tiles, Failure> {
        let Some(shape) = shape.filter(|_| !placed.is_empty()) else { return Ok(Tiles::default()) };
        let mut all = self.0.lock();
        all.retain(|_, tile| tile.strong_count() > 0);
        if (all.len() + placed.len()) * shape.bytes > MAX_HELD_BYTES {
            return Err(Failure::Overloaded("the track has no room for more images".into()));
        }
        let hold = |(position, tile): &mut (u32, Tile)| {
            let known = all.entry((scope, tile.digest)).or_default();
            let new = || Arc::new(HeldTile { tile: tile.clone(), rows: OnceLock::new() });
            let held = known.upgrade().unwrap_or_else(new);
            // Taking the held tile's pixels frees the request's own copy.
            (*known, *tile) = (Arc::downgrade(&held), held.tile.clone());
            (*position as usize..*position as usize + shape.tokens, held)
        };
        Ok(Tiles { held: placed.iter_mut().map(hold).collect(), placed })
    }
}

impl Tiles {
    /// Returns the tiles that are not encoded yet, and that `position` or a later one needs.
    pub(crate) fn missing(&self, position: usize) -> impl Iterator<Item = &Arc<HeldTile>> {
        let ahead = self.held.iter().filter(move |(positions, _)| positions.end > position);
        ahead.map(|(_, tile)| tile).filter(|tile| tile.rows.get().is_none())
    }

    /// Returns the model's input at a position, whose tile must be encoded if it has one.
    pub(crate) fn input(&self, position: usize, token: u32) -> Input<'_> {
        let index = self.held.partition_point(|(positions, _)| positions.end <= position);
        let row = self.held.get(index).and_then(|(positions, tile)| {
            let rows = tile.rows.get()?;
            rows.chunks(rows.len() / positions.len()).nth(position.checked_sub(positions.start)?)
        });
        row.map_or(Input::Token(token), Input::Embedding)
    }
}
