//! Weights as a checkpoint holds them, and the order in which devices pack their rows.

use half::f16;

use crate::error::{Error, Result, check_index, check_shape};
use crate::format::{BLOCK, MatrixShape, MlpShape, WeightFormat};

/// The element type of a tensor in a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

impl Dtype {
    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

/// A row-major, little-endian matrix as a checkpoint holds it. A row is one output.
pub struct Tensor {
    pub(crate) dtype: Dtype,
    columns: usize,
    bytes: Vec<u8>,
    /// For each row, or empty.
    bias: Vec<f32>,
}

impl Tensor {
    pub fn new(dtype: Dtype, rows: usize, columns: usize, bytes: Vec<u8>) -> Result<Self> {
        check_index("tensor", "element", 0, rows * columns)?;
        check_shape("tensor", "bytes", rows * columns * dtype.bytes(), bytes.len())?;
        Ok(Self { dtype, columns, bytes, bias: Vec::new() })
    }

    pub fn from_floats(values: &[f32], columns: usize) -> Result<Self> {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self::new(Dtype::F32, values.len() / columns.max(1), columns, bytes)
    }

    pub fn with_bias(self, bias: &Self) -> Result<Self> {
        let bias = bias.to_floats()?;
        check_shape("tensor", "biases", self.rows(), bias.len())?;
        Ok(Self { bias, ..self })
    }

    pub(crate) fn has_bias(&self) -> bool {
        !self.bias.is_empty()
    }

    pub fn rows(&self) -> usize {
        self.bytes.len() / (self.columns * self.dtype.bytes())
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Row by row. All are finite.
    pub fn to_floats(&self) -> Result<Vec<f32>> {
        let mut vector = vec![0.0; self.rows() * self.columns];
        vector.chunks_mut(self.columns).enumerate().for_each(|(row, out)| self.read_row(row, out));
        let finite = vector.iter().all(|value| value.is_finite());
        finite.then_some(vector).ok_or(Error::NonFinite("f32"))
    }

    #[inline(always)]
    pub(crate) fn row_bytes(&self, row: usize) -> &[u8] {
        let length = self.columns * self.dtype.bytes();
        &self.bytes[row * length..][..length]
    }

    #[inline(always)]
    pub(crate) fn read_row(&self, row: usize, out: &mut [f32]) {
        let bytes = self.row_bytes(row);
        match self.dtype {
            Dtype::Bf16 => {
                for (value, raw) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f32::from_bits(u32::from(u16::from_le_bytes(*raw)) << 16);
                }
            }
            Dtype::F16 => {
                for (value, raw) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f16::from_le_bytes(*raw).to_f32();
                }
            }
            Dtype::F32 => {
                for (value, raw) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f32::from_le_bytes(*raw);
                }
            }
        }
    }
}

/// Where a packed row comes from: a tensor and a row of it, or nowhere for padding.
pub(crate) type Source<'a> = Option<(&'a Tensor, usize)>;

pub(crate) fn bias_of(source: &Source) -> f32 {
    source.and_then(|(tensor, row)| tensor.bias.get(row).copied()).unwrap_or(0.0)
}

/// The rows of all parts in turn, and their columns.
pub(crate) fn stack(parts: &[Tensor]) -> Result<(Vec<Source<'_>>, usize)> {
    let columns = parts.first().map_or(0, Tensor::columns);
    let mut sources = Vec::new();
    for part in parts {
        check_shape("write_rows", "columns", columns, part.columns())?;
        sources.extend((0..part.rows()).map(|row| Some((part, row))));
    }
    Ok((sources, columns))
}

/// The gate and up projections in turns of `run` rows, padded to whole blocks; and the down one.
pub(crate) fn interleave_mlp(
    parts: &[Tensor; 3],
    format: WeightFormat,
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
        (row < inner).then_some(([gate, up][index / run % 2], row))
    });
    let has_bias = parts.iter().any(Tensor::has_bias);
    let shapes = MlpShape { width, inner, format, has_bias, swiglu: Default::default() }.matrices();
    Ok([
        (shapes[0], gate_up.collect()),
        (shapes[1], (0..width).map(|row| Some((down, row))).collect()),
    ])
}
