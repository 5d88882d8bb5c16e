//! The shape of a SwiGLU block, and the order in which devices export its weights.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::error::{Result, check_shape};
use crate::format::{BLOCK, Encoding, MatrixShape, PANEL_ROWS, WeightFormat};
use crate::low_rank::{LoraShape, LoraUpdate, LowRank};
use crate::row_ops::GELU;
use crate::tensor::Tensor;

/// The parameters of the gated activation `gate × sigmoid(slope × gate + cubic × gate³) × (up +
/// offset)`. It first clamps `gate` to at most `limit`, and `up` to ±`limit`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Swiglu {
    pub slope: f32,
    pub cubic: f32,
    pub limit: f32,
    pub offset: f32,
}

impl Swiglu {
    /// Returns the activation whose gate is GELU, in its tanh approximation.
    pub fn gelu() -> Self {
        Self { slope: GELU[0], cubic: GELU[1], ..Self::default() }
    }
}

impl Default for Swiglu {
    fn default() -> Self {
        Self { slope: 1.0, cubic: 0.0, limit: f32::INFINITY, offset: 0.0 }
    }
}

/// The size and formats of a SwiGLU block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MlpShape {
    pub width: usize,
    pub inner: usize,
    /// The formats of the gate, up and down projections.
    pub formats: [WeightFormat; 3],
    pub has_bias: bool,
    pub swiglu: Swiglu,
    /// The rank of each matrix's recovery (see [`crate::LoadWeights::set_recovery`]), or zero.
    pub recovery_rank: usize,
}

impl MlpShape {
    /// Returns the shape of a block with these gate, up and down projections.
    pub fn of(parts: &[Tensor; 3], formats: [WeightFormat; 3], swiglu: Swiglu) -> Result<Self> {
        let [gate, up, down] = parts;
        let (inner, width) = (gate.rows(), gate.columns());
        check_shape("load_mlp", "up rows", inner, up.rows())?;
        check_shape("load_mlp", "up columns", width, up.columns())?;
        check_shape("load_mlp", "down rows", width, down.rows())?;
        check_shape("load_mlp", "down columns", inner, down.columns())?;
        let has_bias = parts.iter().any(Tensor::has_bias);
        Ok(Self { width, inner, formats, has_bias, swiglu, recovery_rank: 0 })
    }

    /// Returns the shapes of the gate, up and down projections.
    pub(crate) fn matrices(self) -> [MatrixShape; 3] {
        let Self { width, inner, formats, has_bias, .. } = self;
        std::array::from_fn(|part| {
            let (rows, columns) = if part < 2 { (inner, width) } else { (width, inner) };
            MatrixShape { rows, columns, format: formats[part], has_bias }
        })
    }

    /// Checks that the block can take activations of this encoding and width. Its inner
    /// activations have the same encoding.
    pub(crate) fn check_input(self, encoding: Encoding, width: usize) -> Result<()> {
        let mut matrices = self.matrices().into_iter().zip([width, width, self.inner]);
        matrices.try_for_each(|(shape, width)| shape.check_input("mlp", encoding, width))
    }

    /// Returns the pieces of the three matrices in the order of an exported block, each with the
    /// index of its matrix. The panels of the gate and up projections alternate, and then their
    /// biases do. The down projection's panels and biases follow.
    pub(crate) fn pieces(self) -> impl Iterator<Item = (usize, Piece)> {
        let run = move |matrices: Range<usize>, rows: usize| {
            let panels = 0..rows.next_multiple_of(BLOCK) / PANEL_ROWS;
            let biases = panels.clone().filter(move |_| self.has_bias).map(Piece::Biases);
            let pieces = panels.map(Piece::Weights).chain(biases);
            pieces.flat_map(move |piece| matrices.clone().map(move |matrix| (matrix, piece)))
        };
        run(0..2, self.inner).chain(run(2..3, self.width))
    }

    fn recovery_bytes(self) -> [usize; 2] {
        let shapes = LoraShape::of_mlp(self.width, self.inner);
        shapes.map(|shape| LowRank::bytes(shape, self.recovery_rank))
    }

    pub fn bytes(self) -> usize {
        self.matrices().map(MatrixShape::bytes).iter().chain(&self.recovery_bytes()).sum()
    }

    /// Splits an exported block into its [`MlpShape::pieces`] and the recovery that follows them.
    pub(crate) fn split(self, packed: &[u8]) -> Result<(&[u8], LoraUpdate)> {
        check_shape("import_mlp", "bytes", self.bytes(), packed.len())?;
        let [first, second] = self.recovery_bytes();
        let (pieces, recovery) = packed.split_at(packed.len() - first - second);
        let [first, second] = <[&[u8]; 2]>::from(recovery.split_at(first)).map(|own| {
            LowRank::from_words(own.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
        });
        Ok((pieces, [first?, second?]))
    }
}

/// The weights or the biases of the panel with this index.
#[derive(Clone, Copy)]
pub(crate) enum Piece {
    Weights(usize),
    Biases(usize),
}
