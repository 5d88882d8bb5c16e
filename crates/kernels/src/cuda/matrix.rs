//! Weights on the GPU. The host packs them, in the same panels as for the CPU.

use std::sync::Arc;

use super::buffer::Buffer;
use super::driver::Address;
use super::formats::format_id;
use super::handle::Cuda;
use super::mirrored::mirrored;
use super::tiles::ProductKernels;
use crate::format::{BLOCK, PANEL_ROWS};
use crate::mlp::Piece;
use crate::{LoadWeights, MatrixShape, Result, Tensor};

mirrored! {
    struct MatrixView {
        weights: Address,
        biases: Address,
        stride_bytes: u32,
        panels: u32,
        blocks: u32,
        format: u32,
    }
}

impl MatrixView {
    /// Returns the view of a matrix whose panels start at `weights` and follow each other, and are
    /// followed by its biases.
    pub fn at(weights: Address, shape: MatrixShape) -> Self {
        let MatrixShape { rows, columns, format, has_bias } = shape;
        Self {
            weights,
            biases: if has_bias { weights + format.matrix_bytes(rows, columns) as u64 } else { 0 },
            stride_bytes: format.panel_bytes(columns) as u32,
            panels: panels_of(rows) as u32,
            blocks: columns.div_ceil(BLOCK) as u32,
            format: format_id(format) as u32,
        }
    }
}

/// Returns the panels of so many rows, which are padded to whole blocks.
pub(super) fn panels_of(rows: usize) -> usize {
    rows.next_multiple_of(BLOCK) / PANEL_ROWS
}

pub struct Matrix {
    pub(super) shape: MatrixShape,
    pub(super) view: MatrixView,
    pub(super) products: Arc<ProductKernels>,
    _weights: Buffer,
}

impl Matrix {
    pub(super) fn new(cuda: &Cuda, shape: MatrixShape) -> Result<Self> {
        let products = cuda.products(shape.format)?;
        let weights = Buffer::new(&cuda.queue, shape.bytes())?;
        Ok(Self {
            shape,
            view: MatrixView::at(weights.address, shape),
            products,
            _weights: weights,
        })
    }

    /// Packs the rows of `parts` from row `first` on.
    pub(super) fn write(&mut self, cuda: &Cuda, first: usize, parts: &[Tensor]) -> Result<()> {
        let rows = parts.iter().map(Tensor::rows).sum();
        self.shape.check_rows(first, rows, parts.first().map_or(0, Tensor::columns))?;
        let mut packed = cuda.host.new_matrix(MatrixShape { rows, ..self.shape })?;
        cuda.host.write_rows(&mut packed, 0, parts)?;
        let upload = |to: Address, piece: fn(usize) -> Piece| {
            let pieces: Vec<_> = (0..panels_of(rows)).map(|at| packed.piece(piece(at))).collect();
            cuda.queue.upload(to + (first / PANEL_ROWS * pieces[0].len()) as u64, &pieces.concat())
        };
        if self.shape.has_bias {
            upload(self.view.biases, Piece::Biases)?;
        }
        upload(self.view.weights, Piece::Weights)
    }
}
