//! The images of the requests on a track, as tiles that are each encoded once.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use trackyard_generation::{Failure, PrefixKey, Tile};
use trackyard_kernels::Input;

/// For the pixels of all requests that run or wait.
const MAX_HELD_BYTES: usize = 1 << 30;

#[derive(Clone, Copy)]
pub(crate) struct TileShape {
    pub bytes: usize,
    pub tokens: usize,
}

pub(crate) struct HeldTile {
    pub tile: Tile,
    /// What the encoder has made of it: a row for each of its tokens.
    pub rows: OnceLock<Vec<f32>>,
}

/// A scope and a digest. Requests share a tile if they could share a prefix, so timing tells them
/// nothing new.
type Name = (PrefixKey, [u8; 32]);

#[derive(Default)]
pub(crate) struct TileStore(Mutex<HashMap<Name, Weak<HeldTile>>>);

/// Those of one prompt.
#[derive(Default)]
pub(crate) struct Tiles {
    /// Each after its first position.
    pub placed: Vec<(u32, Tile)>,
    held: Vec<(Range<usize>, Arc<HeldTile>)>,
}

impl TileStore {
    /// They have this shape, if there are any.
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
            // So that a second copy of the pixels is freed.
            (*known, *tile) = (Arc::downgrade(&held), held.tile.clone());
            (*position as usize..*position as usize + shape.tokens, held)
        };
        Ok(Tiles { held: placed.iter_mut().map(hold).collect(), placed })
    }
}

impl Tiles {
    /// Those that the positions from this one on still wait for.
    pub fn missing(&self, position: usize) -> impl Iterator<Item = &Arc<HeldTile>> {
        let ahead = self.held.iter().filter(move |(positions, _)| positions.end > position);
        ahead.map(|(_, tile)| tile).filter(|tile| tile.rows.get().is_none())
    }

    /// Of a position that waits for no tile.
    pub fn input(&self, position: usize, token: u32) -> Input<'_> {
        let index = self.held.partition_point(|(positions, _)| positions.end <= position);
        let row = self.held.get(index).and_then(|(positions, tile)| {
            let rows = tile.rows.get()?;
            rows.chunks(rows.len() / positions.len()).nth(position.checked_sub(positions.start)?)
        });
        row.map_or(Input::Token(token), Input::Embedding)
    }
}
