//! The shape of a SwiGLU block, and the order in which devices pack and export its weights.

use bytemuck::{Pod, Zeroable};

use crate::error::{Result, check_shape};
use crate::format::{BLOCK, MatrixShape, WeightFormat};
use crate::low_rank::{LoraShape, LoraUpdate, LowRank};
use crate::tensor::{Source, Tensor, TensorRow};

/// The parameters of the SwiGLU activation, `gate × sigmoid(slope × gate) × (up + offset)`. It
/// first clamps `gate` to at most `limit`, and `up` to ±`limit`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Swiglu {
    pub slope: f32,
    pub limit: f32,
    pub offset: f32,
}

impl Default for Swiglu {
    fn default() -> Self {
        Self { slope: 1.0, limit: f32::INFINITY, offset: 0.0 }
    }
}

/// The size and formats of a SwiGLU block.
#[derive(Clone, Copy, Debug)]
pub struct MlpShape {
    pub width: usize,
    pub inner: usize,
    /// The format of the gate and up projections, and the format of the down projection.
    pub formats: [WeightFormat; 2],
    pub has_bias: bool,
    pub swiglu: Swiglu,
    /// The rank of each matrix's recovery (see [`crate::LoadWeights::set_recovery`]), or zero.
    pub recovery_rank: usize,
}

impl MlpShape {
    /// Returns the shapes of the interleaved gate and up projections, and of the down projection.
    pub(crate) fn matrices(self) -> [MatrixShape; 2] {
        let shapes = LoraShape::of_mlp(self.width, self.inner);
        std::array::from_fn(|half| {
            let LoraShape { outputs: rows, inputs: columns } = shapes[half];
            MatrixShape { rows, columns, format: self.formats[half], has_bias: self.has_bias }
        })
    }

    fn recovery_bytes(self) -> [usize; 2] {
        let shapes = LoraShape::of_mlp(self.width, self.inner);
        shapes.map(|shape| LowRank::bytes(shape, self.recovery_rank))
    }

    pub fn bytes(self) -> usize {
        self.matrices().map(MatrixShape::bytes).iter().chain(&self.recovery_bytes()).sum()
    }

    /// Splits an exported block into its two matrices and the recovery that follows them.
    pub(crate) fn split(self, mut packed: &[u8]) -> Result<([&[u8]; 2], LoraUpdate)> {
        let [first, second] = self.recovery_bytes();
        let [second, first] = [second, first].map(|bytes| {
            let own = packed.split_off(packed.len().saturating_sub(bytes)..).unwrap_or_default();
            LowRank::from_words(own.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
        });
        let matrices = packed.split_at(self.matrices()[0].bytes().min(packed.len()));
        Ok((matrices.into(), [first?, second?]))
    }
}

/// Returns the shapes and rows of a SwiGLU block's two matrices. The first alternates `run` rows of
/// the gate projection with `run` rows of the up projection, padded to whole blocks. The second is
/// the down projection.
pub(crate) fn interleave_mlp(
    parts: &[Tensor; 3],
    formats: [WeightFormat; 2],
    run: usize,
) -> Result<[(MatrixShape, Vec<Source<'_>>); 2]> {
    let [gate, up, down] = parts;
    let (inner, width) = (gate.rows(), gate.columns());
    check_shape("load_mlp", "up rows", inner, up.rows())?;
    check_shape("load_mlp", "up columns", width, up.columns())?;
    check_shape("load_mlp", "down rows", width, down.rows())?;
    check_shape("load_mlp", "down columns", inner, down.columns())?;
    let gate_up = (0..2 * inner.next_multiple_of(BLOCK)).map(|index| {
        let row = index / (2 * run) * run + index % run;
        (row < inner).then_some(TensorRow { tensor: [gate, up][index / run % 2], row })
    });
    let has_bias = parts.iter().any(Tensor::has_bias);
    let swiglu = Swiglu::default();
    let shapes = MlpShape { width, inner, formats, has_bias, swiglu, recovery_rank: 0 }.matrices();
    Ok([
        (shapes[0], gate_up.collect()),
        (shapes[1], (0..width).map(|row| Some(TensorRow { tensor: down, row })).collect()),
    ])
}
