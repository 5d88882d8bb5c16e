//! Images, in the form that a model's encoder takes.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// A square of an image, as large as the model's encoder takes them.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Tile {
    /// The pixels row by row, each as a red, a green and a blue byte.
    pub pixels: Bytes,
    /// The factor and the offset that turn each colour's byte into the encoder's input.
    pub levels: [(f32, f32); 3],
    /// The hash of the pixels alone, since a model has only one set of levels.
    pub digest: [u8; 32],
}

impl Tile {
    pub fn new(pixels: Bytes, levels: [(f32, f32); 3]) -> Self {
        Self { digest: blake3::hash(&pixels).into(), pixels, levels }
    }
}
