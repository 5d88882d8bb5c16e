//! Weights as a checkpoint holds them, and the order in which devices pack their rows.

use half::f16;

use crate::error::{Error, Result, check_index, check_shape};
use crate::format::BLOCK;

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
}

impl Tensor {
    pub fn new(dtype: Dtype, rows: usize, columns: usize, bytes: Vec<u8>) -> Result<Self> {
        check_index("tensor", "element", 0, rows * columns)?;
        check_shape("tensor", "bytes", rows * columns * dtype.bytes(), bytes.len())?;
        Ok(Self { dtype, columns, bytes })
    }

    pub fn rows(&self) -> usize {
        self.bytes.len() / (self.columns * self.dtype.bytes())
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Its one row.
    pub(crate) fn to_vector(&self) -> Result<Vec<f32>> {
        check_shape("load_vector", "rows", 1, self.rows())?;
        let mut vector = vec![0.0; self.columns];
        self.read_row(0, &mut vector);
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

/// The rows of all parts in turn, and their columns.
pub(crate) fn stack(parts: &[Tensor]) -> Result<(Vec<Source<'_>>, usize)> {
    let columns = parts.first().map_or(0, Tensor::columns);
    let mut sources = Vec::new();
    for part in parts {
        check_shape("load_matrix", "columns", columns, part.columns())?;
        sources.extend((0..part.rows()).map(|row| Some((part, row))));
    }
    Ok((sources, columns))
}

/// The gate and up projections in turns of `run` rows, padded to whole blocks; and the down one.
pub(crate) fn interleave_mlp(parts: &[Tensor; 3], run: usize) -> Result<[Vec<Source<'_>>; 2]> {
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
    Ok([gate_up.collect(), (0..width).map(|row| Some((down, row))).collect()])
}
