//! What an image encoder computes and where its weights are. `docs/vision.md` has the definition.
//!
//! It takes one square tile at a time, as a grid of patches, and gives rows for the language model.

use trackyard_kernels::{AttentionShape, WeightFormat};

use crate::{MatrixSpec, Slice};

#[derive(Clone, Debug)]
pub struct EncoderSpec {
    /// The token whose rows a tile's take the place of.
    pub placeholder: u32,
    /// The sides of a patch in pixels; and of a tile, a window and one token's square in patches.
    pub patch_side: usize,
    pub tile_side: usize,
    pub window_side: usize,
    pub merged_side: usize,
    pub shape: AttentionShape,
    pub epsilon: f32,
    /// From a patch's pixels: by channel, then by row.
    pub patches: MatrixSpec,
    /// A row for each patch.
    pub positions: MatrixSpec,
    /// A row for each register, as it enters the first layer.
    pub registers: Option<MatrixSpec>,
    pub layers: Vec<EncoderLayerSpec>,
    /// Every norm is a weight and a bias.
    pub final_norm: [Slice; 2],
    /// From the states of one token's patches, side by side.
    pub connector: MatrixSpec,
}

#[derive(Clone, Debug)]
pub struct EncoderLayerSpec {
    /// Whether a patch attends to the whole tile, instead of to its window.
    pub is_global: bool,
    /// Before attention, and before the feed-forward.
    pub norms: [[Slice; 2]; 2],
    /// Queries, keys and values; attention's output; and those before and after the GELU.
    pub matrices: [MatrixSpec; 4],
}

impl EncoderSpec {
    /// Of a tile's side.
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

    /// Of its weights, and of a tile's states, queries, keys and values.
    pub fn bytes(&self) -> u64 {
        let floats = 6 * self.tile_side.pow(2) * self.shape.query_width();
        (self.matrices().map(|it| it.shape().bytes()).sum::<usize>() + 4 * floats) as u64
    }

    /// Without the matrices' biases.
    pub(crate) fn slices(&self) -> impl Iterator<Item = (&Slice, Option<WeightFormat>)> {
        let norms = self.layers.iter().flat_map(|layer| &layer.norms).chain([&self.final_norm]);
        let matrices =
            self.matrices().flat_map(|it| it.parts.iter().map(|part| (part, Some(it.format))));
        norms.flatten().map(|slice| (slice, None)).chain(matrices)
    }
}
