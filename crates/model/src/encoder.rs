//! What an image encoder computes and where its weights are. `docs/vision.md` has the definition.
//!
//! The encoder takes one square tile at a time, as a grid of patches, and gives embedding rows for
//! the language model.

use trackyard_kernels::{AttentionShape, WeightFormat};

use crate::{MatrixSpec, Slice};

#[derive(Clone, Debug)]
pub struct EncoderSpec {
    /// The token whose embeddings are replaced by a tile's rows.
    pub placeholder: u32,
    /// The side of a patch, in pixels.
    pub patch_side: usize,
    /// The side of a tile, in patches.
    pub tile_side: usize,
    /// The side of an attention window, in patches.
    pub window_side: usize,
    /// The side of the square that is merged into one token, in patches.
    pub merged_side: usize,
    pub shape: AttentionShape,
    pub epsilon: f32,
    /// The patch embedding. Its inputs are a patch's pixels, by channel and then by row.
    pub patches: MatrixSpec,
    /// The position embedding, with a row for each patch.
    pub positions: MatrixSpec,
    /// The register tokens, with a row for each as it enters the first layer.
    pub registers: Option<MatrixSpec>,
    pub layers: Vec<EncoderLayerSpec>,
    /// The last layer norm's weight and bias.
    pub final_norm: [Slice; 2],
    /// The projection into the language model, from the concatenated states of a token's patches.
    pub connector: MatrixSpec,
}

#[derive(Clone, Debug)]
pub struct EncoderLayerSpec {
    /// Whether a patch attends to the whole tile, instead of to its window.
    pub is_global: bool,
    /// The layer norms before attention and before the feed-forward, each as a weight and a bias.
    pub norms: [[Slice; 2]; 2],
    /// The QKV projection, attention's output projection, and the two matrices around the GELU.
    pub matrices: [MatrixSpec; 4],
}

impl EncoderSpec {
    /// Returns the side of a tile in pixels.
    pub fn tile_pixels(&self) -> usize {
        self.tile_side * self.patch_side
    }

    pub fn tile_tokens(&self) -> usize {
        (self.tile_side / self.merged_side).pow(2)
    }

    pub fn register_count(&self) -> usize {
        self.registers.as_ref().map_or(0, |table| table.shape().rows)
    }

    fn matrices(&self) -> impl Iterator<Item = &MatrixSpec> {
        let others = [&self.patches, &self.positions, &self.connector].into_iter();
        self.layers.iter().flat_map(|layer| &layer.matrices).chain(others).chain(&self.registers)
    }

    /// Returns the memory for the weights, and for one tile's states, queries, keys and values.
    pub fn bytes(&self) -> u64 {
        let floats = 6 * self.tile_side.pow(2) * self.shape.query_width();
        (self.matrices().map(|it| it.shape().bytes()).sum::<usize>() + 4 * floats) as u64
    }

    /// Returns every slice that the encoder reads, except the matrices' biases.
    pub(crate) fn slices(&self) -> impl Iterator<Item = (&Slice, Option<WeightFormat>)> {
        let norms = self.layers.iter().flat_map(|layer| &layer.norms).chain([&self.final_norm]);
        let matrices =
            self.matrices().flat_map(|it| it.parts.iter().map(|part| (part, Some(it.format))));
        norms.flatten().map(|slice| (slice, None)).chain(matrices)
    }
}
