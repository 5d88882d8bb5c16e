//! The tiles of `product.cu`, their kernels, and the choice among them.

use super::compile::{Compiler, Program, source};
use super::driver::{Gpu, Kernel};
use crate::combine::MAX_STEPS;
use crate::format::BLOCK;
use crate::{Error, Result, WeightFormat};

/// Refuses a format that `weights.cuh` does not know. Every matrix needs its format's kernels
/// first, so no other code here meets such a format.
pub(super) fn check_format(format: WeightFormat) -> Result<()> {
    if WeightFormat::ALL.contains(&format) {
        return Ok(());
    }
    Err(Error::Device(format!(
        "--device cuda cannot compute in {format} weights; \
         pass --weights q8, q4 or bf16 to round them, or use --device cpu"
    )))
}

/// Returns the number by which `weights.cuh` knows a format.
pub(super) fn format_id(format: WeightFormat) -> usize {
    match format {
        WeightFormat::Mxfp4 => 3,
        WeightFormat::Astc => 6,
        _ if format.is_palette() => 32 + format.code_bits(),
        _ => format.code_bits(),
    }
}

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
    /// Returns the tiles for a format. The largest tile has no registers to spare for the tables of
    /// formats with row scales.
    pub fn for_format(format: WeightFormat) -> &'static [Self] {
        &TILES[..TILES.len() - usize::from(format.has_row_scales())]
    }

    pub fn program(self, format: WeightFormat) -> Program<3> {
        let columns = self.stage_blocks * BLOCK;
        let stage = self.panels * self.stage_blocks * format.block_bytes()
            + self.tokens * (2 * columns + 16);
        Program {
            source: source!("product.cu"),
            kernels: ["product", "activate", "contribute"],
            threads: 32 * (self.panels / self.warp_panels) * (self.tokens / self.warp_tokens),
            shared_bytes: self.stages * stage,
            constants: vec![
                ("BITS", format_id(format)),
                ("PANELS", self.panels),
                ("TOKENS", self.tokens),
                ("WARP_PANELS", self.warp_panels),
                ("WARP_TOKENS", self.warp_tokens),
                ("STAGE_BLOCKS", self.stage_blocks),
                ("STAGES", self.stages),
                ("MAX_STEPS", MAX_STEPS as usize),
            ],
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

#[derive(Clone, Copy)]
pub(super) struct TileKernels {
    pub product: Kernel,
    pub activate: Kernel,
    pub contribute: Kernel,
}

/// One format's kernels, for each of the first tiles that fit this GPU's shared memory.
pub struct ProductKernels(pub(super) Vec<TileKernels>);

impl ProductKernels {
    pub(super) fn load(compiler: &Compiler, gpu: &Gpu, format: WeightFormat) -> Result<Self> {
        check_format(format)?;
        let programs = Tile::for_format(format).iter().map(|tile| tile.program(format));
        let kernels = programs.take_while(|p| p.shared_bytes <= gpu.shared_bytes).map(|program| {
            let [product, activate, contribute] = compiler.load(gpu, &program)?;
            Ok(TileKernels { product, activate, contribute })
        });
        kernels.collect::<Result<_>>().map(Self)
    }
}
