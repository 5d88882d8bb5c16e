//! Launches the dense products of `product.cu`, and the look-ups of `embed.cu`.

use super::driver::Address;
use super::handle::Cuda;
use super::matrix::{Matrix, MatrixView, panels_of};
use super::mirrored::{NO_TOKEN, mirrored};
use super::operand::{InputRows, OperandView};
use super::rows::Rows;
use super::tiles::{ProductKernels, TILES, Tile};
use crate::error::{check_index, check_shape};
use crate::{Error, Input, Result};

mirrored! {
    struct Product {
        matrices: [MatrixView; 3],
        groups: Address,
        slots: Address,
        grid: Address,
        input: OperandView,
        out: Address,
        faulty: Address,
        deltas: Address,
        rows: u32,
        out_stride: u32,
        heads: u32,
        is_gate_up: u32,
    }
    struct Embed {
        table: MatrixView,
        grid: Address,
        tokens: Address,
        out: Address,
        width: u32,
        scale: f32,
    }
}

impl Product {
    /// Launches one format's kernel for a tile, on `groups` groups with matrices of at most `panels`
    /// panels.
    pub fn launch(
        self,
        cuda: &Cuda,
        kernels: &ProductKernels,
        tile: usize,
        panels: usize,
        groups: usize,
    ) {
        let grid = [panels.div_ceil(TILES[tile].panels) << self.is_gate_up, groups];
        cuda.queue.launch(kernels.tiles[tile], grid, &Self { grid: kernels.grid.address, ..self });
    }

    /// Launches one format's kernel on the product's own matrices.
    pub fn launch_dense(self, cuda: &Cuda, kernels: &ProductKernels, input: InputRows) {
        let panels = self.matrices[if self.is_gate_up == 1 { 0 } else { 2 }].panels as usize;
        let (heads, all_panels) = (self.heads as usize, panels << self.is_gate_up);
        let rows = input.count / heads;
        let tile = Tile::choose(&cuda.queue.gpu, kernels.tiles.len(), all_panels, heads, rows);
        let product = Self { input: input.view, rows: rows as u32, ..self };
        product.launch(cuda, kernels, tile, panels, heads * rows.div_ceil(TILES[tile].tokens));
    }
}

/// Multiplies each head by its own `outputs` rows of the matrix. `input` has a row for each head of
/// each row of `out`.
pub(super) fn by_head(
    cuda: &Cuda,
    matrix: MatrixView,
    kernels: &ProductKernels,
    heads: usize,
    outputs: usize,
    input: InputRows,
    out: &mut Rows,
) -> Result<()> {
    let product = Product {
        matrices: [MatrixView { panels: panels_of(outputs) as u32, ..matrix }; 3],
        out: out.reshape(cuda, input.count / heads, heads * outputs)?.values,
        out_stride: outputs as u32,
        heads: heads as u32,
        ..Product::default()
    };
    product.launch_dense(cuda, kernels, input);
    Ok(())
}

pub(super) fn embed(
    cuda: &Cuda,
    table: &Matrix,
    inputs: &[Input],
    scale: f32,
    out: &mut Rows,
) -> Result<()> {
    let unfit = || Error::Encoding(format!("an embedding cannot be {}", table.shape.format));
    let kernel = table.products.embed.ok_or_else(unfit)?;
    let view = out.reshape(cuda, inputs.len(), table.shape.columns)?;
    let mut tokens = Vec::with_capacity(inputs.len());
    for (row, input) in inputs.iter().enumerate() {
        tokens.push(match *input {
            Input::Token(token) => {
                check_index("embed", "token", token as usize, table.shape.rows)?;
                token
            }
            Input::Embedding(values) => {
                check_shape("embed", "width", table.shape.columns, values.len())?;
                let to = view.values + (row * size_of_val(values)) as u64;
                cuda.queue.upload(to, bytemuck::cast_slice(values))?;
                NO_TOKEN
            }
        });
    }
    let embed = Embed {
        table: table.view,
        grid: table.products.grid.address,
        tokens: out.sources.write(&cuda.queue, bytemuck::cast_slice(&tokens))?,
        out: view.values,
        width: out.width as u32,
        scale,
    };
    cuda.queue.launch(kernel, [out.count, 1], &embed);
    Ok(())
}
