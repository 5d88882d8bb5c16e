//! The tiles of `product.cu`, their kernels, and the choice among them.

use std::sync::Arc;

use super::buffer::Buffer;
use super::compile::{Compiler, Program, source};
use super::driver::{Gpu, Kernel};
use super::formats::{self, SuperBlockSize};
use super::operand::{QUAD_BLOCKS, row_bytes};
use super::programs;
use super::queue::Queue;
use crate::combine::MAX_STEPS;
use crate::format::BLOCK;
use crate::{Encoding, Error, Result, WeightFormat};

/// The part of a product that a block of threads computes, and that each of its warps does. The
/// choice of tile changes no bit.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub panels: usize,
    pub tokens: usize,
    warp_panels: usize,
    warp_tokens: usize,
    /// Blocks of columns are fetched this many at a time, into a ring of this many stages.
    stage_blocks: usize,
    stages: usize,
}

/// The tiles, from small to large. The first streams weights from as many warps as it can, and the
/// last spares the L2 cache.
pub(super) const TILES: [Tile; 4] = [
    Tile { panels: 2, tokens: 8, warp_panels: 1, warp_tokens: 8, stage_blocks: 4, stages: 5 },
    Tile { panels: 4, tokens: 32, warp_panels: 1, warp_tokens: 32, stage_blocks: 2, stages: 4 },
    Tile { panels: 8, tokens: 64, warp_panels: 2, warp_tokens: 64, stage_blocks: 2, stages: 3 },
    Tile { panels: 16, tokens: 128, warp_panels: 4, warp_tokens: 64, stage_blocks: 2, stages: 3 },
];

impl Tile {
    /// Returns the tiles for a format. The largest has no registers to spare for the integer sums
    /// and the scales of quantized weights.
    pub fn for_format(format: WeightFormat) -> &'static [Self] {
        &TILES[..TILES.len() - usize::from(format.encoding() == Encoding::Int8)]
    }

    pub fn program(self, format: WeightFormat) -> Program<1> {
        let (encoding, super_block) = (format.encoding(), SuperBlockSize::of(format));
        // A stage holds whole super-blocks and whole quads. The ring keeps about its size.
        let quad = if encoding == Encoding::Int8 { QUAD_BLOCKS } else { 1 };
        let stage_blocks = self.stage_blocks.max(super_block.blocks).max(quad);
        let stages = (self.stages * self.stage_blocks).div_ceil(stage_blocks).max(2);
        let stage_bytes = self.panels * stage_blocks / super_block.blocks * super_block.bytes
            + self.tokens * (row_bytes(encoding, stage_blocks * BLOCK) | 16);
        let own = [
            ("PANELS", self.panels),
            ("TOKENS", self.tokens),
            ("WARP_PANELS", self.warp_panels),
            ("WARP_TOKENS", self.warp_tokens),
            ("STAGE_BLOCKS", stage_blocks),
            ("STAGES", stages),
            ("MAX_STEPS", MAX_STEPS as usize),
        ];
        Program {
            source: source!("product.cu"),
            kernels: ["product"],
            threads: 32 * (self.panels / self.warp_panels) * (self.tokens / self.warp_tokens),
            shared_bytes: stages * stage_bytes,
            constants: formats::constants(format).into_iter().chain(own).collect(),
        }
    }

    /// Returns the index of the largest of the first `usable` tiles that `groups` groups of `rows`
    /// rows can fill, with enough blocks of threads to keep the GPU busy.
    pub fn choose(gpu: &Gpu, usable: usize, panels: usize, groups: usize, rows: usize) -> usize {
        let suits = |&index: &usize| {
            let tile = TILES[index];
            let blocks = panels.div_ceil(tile.panels) * groups * rows.div_ceil(tile.tokens);
            rows > TILES[index - 1].tokens && 2 * blocks >= gpu.multiprocessors
        };
        (1..usable).rfind(suits).unwrap_or(0)
    }
}

/// One format's kernels.
pub struct ProductKernels {
    /// The product for each of the first tiles that fit this GPU's shared memory.
    pub(super) tiles: Vec<Kernel>,
    /// The look-up of embeddings, which a format with row scales does not have.
    pub(super) embed: Option<Kernel>,
    /// The entries of the format's grid, if it has one.
    pub(super) grid: Buffer,
}

impl ProductKernels {
    pub(super) fn load(
        compiler: &Compiler,
        queue: &Arc<Queue>,
        format: WeightFormat,
    ) -> Result<Self> {
        let programs = Tile::for_format(format).iter().map(|tile| tile.program(format));
        let programs = programs.take_while(|it| it.shared_bytes <= queue.gpu.shared_bytes);
        let loaded =
            programs.map(|it| compiler.load(&queue.gpu, &it)).collect::<Result<Vec<_>>>()?;
        if loaded.is_empty() {
            return Err(Error::Device(format!(
                "the GPU has too little shared memory for {format}"
            )));
        }
        let embed = programs::embed(format).map(|it| compiler.load(&queue.gpu, &it)).transpose()?;
        let mut grid = Buffer::default();
        grid.write(queue, bytemuck::cast_slice(formats::grid_entries(format)))?;
        Ok(Self { tiles: loaded.into_flattened(), embed: embed.map(|[it]| it), grid })
    }
}
