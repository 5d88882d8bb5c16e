//! Launches the dense products of `product.cu`.

use super::driver::{Address, Kernel};
use super::handle::Cuda;
use super::matrix::{Matrix, MatrixView};
use super::mirrored::mirrored;
use super::rows::{Operand, Rows};
use super::tiles::{TILES, Tile, TileKernels};
use crate::format::{BLOCK, PANEL_ROWS};
use crate::{Result, Swiglu};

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

/// Rows of bf16 in device memory, each padded with zeros to whole blocks.
#[derive(Clone, Copy)]
pub(super) struct Bf16Rows {
    pub address: Address,
    pub count: usize,
    pub width: usize,
}

impl Bf16Rows {
    pub fn stride(self) -> usize {
        self.width.next_multiple_of(BLOCK)
    }
}

impl From<&Operand> for Bf16Rows {
    fn from(operand: &Operand) -> Self {
        Self { address: operand.decoded.address, count: operand.rows, width: operand.width }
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
    let index = Tile::choose(&cuda.queue.gpu, matrix.products.0.len(), panels, heads, rows);
    let grid = [panels.div_ceil(TILES[index].panels), heads * rows.div_ceil(TILES[index].tokens)];
    let (input, input_stride) = (input.address, input.stride() as u32);
    let product = Product { input, input_stride, rows: rows as u32, ..product };
    cuda.queue.launch(kernel(matrix.products.0[index]), grid, &product);
}

pub(super) fn product(cuda: &Cuda, matrix: &Matrix, input: Bf16Rows, out: &mut Rows) -> Result<()> {
    by_head(cuda, matrix, 1, matrix.shape.rows, input, out)
}

/// Multiplies each head by its own `outputs` rows of the matrix. `input` has a row for each head of
/// each row of `out`.
pub(super) fn by_head(
    cuda: &Cuda,
    matrix: &Matrix,
    heads: usize,
    outputs: usize,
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
