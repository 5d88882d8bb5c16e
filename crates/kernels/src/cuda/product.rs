//! Launches the dense products of `product.cu`.

use super::compile::{Program, source};
use super::driver::{Address, Kernel};
use super::matrix::{Matrix, MatrixView, bits};
use super::rows::{Operand, Rows};
use super::{Cuda, mirrored};
use crate::combine::MAX_STEPS;
use crate::format::{BLOCK, PANEL_ROWS};
use crate::{Result, Swiglu, WeightFormat};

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
                ("BITS", bits(format)),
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
    pub fn choose(cuda: &Cuda, usable: usize, panels: usize, groups: usize, rows: usize) -> usize {
        let suits = |&index: &usize| {
            let tile = TILES[index];
            let blocks = panels.div_ceil(tile.panels) * groups * rows.div_ceil(tile.tokens);
            rows > TILES[index - 1].tokens && 2 * blocks >= cuda.queue.gpu.multiprocessors
        };
        (1..usable).rfind(suits).unwrap_or(0)
    }
}

mirrored! {
    struct Product {
        matrix: MatrixView,
        groups: Address,
        slots: Address,
        input: Address,
        out: Address,
        faulty: Address,
        deltas: Address,
        rows: u32,
        input_stride: u32,
        out_stride: u32,
        heads: u32,
        swiglu: Swiglu,
        delta_stride: u32,
    }
}

#[derive(Clone, Copy)]
pub(super) struct TileKernels {
    pub product: Kernel,
    pub activate: Kernel,
    pub contribute: Kernel,
}

/// One format's kernels, for each of the first tiles that fit this GPU's shared memory.
pub struct Products(pub(super) Vec<TileKernels>);

impl Products {
    pub(super) fn load(cuda: &Cuda, format: WeightFormat) -> Result<Self> {
        let gpu = &cuda.queue.gpu;
        let programs = Tile::for_format(format).iter().map(|tile| tile.program(format));
        let kernels = programs.take_while(|p| p.shared_bytes <= gpu.shared_bytes).map(|program| {
            let [product, activate, contribute] = cuda.compiler.load(gpu, &program)?;
            Ok(TileKernels { product, activate, contribute })
        });
        kernels.collect::<Result<_>>().map(Self)
    }
}

/// Rows of bf16 in device memory, each padded with zeros to whole blocks.
#[derive(Clone, Copy)]
pub(super) struct Bf16Rows {
    pub address: Address,
    pub count: usize,
    pub stride: usize,
}

impl From<&Operand> for Bf16Rows {
    fn from(operand: &Operand) -> Self {
        Self { address: operand.decoded.address, count: operand.rows, stride: operand.stride() }
    }
}

/// Launches `kernel` on `input`, with all other arguments from `product`. The matrix in `product`
/// is `matrix`, or one head of it.
pub(super) fn launch_dense(
    cuda: &Cuda,
    matrix: &Matrix,
    kernel: fn(TileKernels) -> Kernel,
    input: Bf16Rows,
    product: Product,
) {
    let (panels, heads) = (product.matrix.panels as usize, product.heads as usize);
    let rows = input.count / heads;
    let index = Tile::choose(cuda, matrix.products.0.len(), panels, heads, rows);
    let grid = [panels.div_ceil(TILES[index].panels), heads * rows.div_ceil(TILES[index].tokens)];
    let (input, input_stride) = (input.address, input.stride as u32);
    let product = Product { input, input_stride, rows: rows as u32, ..product };
    cuda.queue.launch(kernel(matrix.products.0[index]), grid, &product);
}

pub(super) fn product(cuda: &Cuda, matrix: &Matrix, input: Bf16Rows, out: &mut Rows) -> Result<()> {
    by_head(cuda, matrix, (1, matrix.shape.rows), input, out)
}

/// Multiplies each head by its own `outputs` rows of the matrix. `input` has a row for each head of
/// each row of `out`.
pub(super) fn by_head(
    cuda: &Cuda,
    matrix: &Matrix,
    (heads, outputs): (usize, usize),
    input: Bf16Rows,
    out: &mut Rows,
) -> Result<()> {
    let product = Product {
        matrix: MatrixView { panels: outputs.div_ceil(PANEL_ROWS) as u32, ..matrix.view() },
        out: out.reshape(cuda, input.count / heads, heads * outputs)?.values,
        out_stride: outputs as u32,
        heads: heads as u32,
        ..Product::default()
    };
    launch_dense(cuda, matrix, |kernels| kernels.product, input, product);
    Ok(())
}
