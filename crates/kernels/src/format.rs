//! How weights are stored, in a checkpoint and in memory.

use std::{fmt, str::FromStr};

use half::f16;

/// Values that share one scale. Matrices are padded with zeros to a multiple of it, both ways.
pub(crate) const BLOCK: usize = 32;

/// The in-memory format of one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    Bf16,
    /// 32 signed bytes and an f16 scale: 8.5 bits per weight.
    Q8,
    /// 32 nibbles and an f16 scale: 4.5 bits per weight.
    Q4,
}

impl WeightFormat {
    pub const ALL: [Self; 3] = [Self::Bf16, Self::Q8, Self::Q4];

    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Q8 => "q8",
            Self::Q4 => "q4",
        }
    }

    /// The form of activation that a product with this format consumes.
    pub fn encoding(self) -> Encoding {
        match self {
            Self::Bf16 => Encoding::F32,
            Self::Q8 | Self::Q4 => Encoding::Int8,
        }
    }

    pub fn matrix_bytes(self, rows: usize, columns: usize) -> usize {
        let block_bytes = match self {
            Self::Bf16 => 2 * BLOCK,
            Self::Q8 => BLOCK + 2,
            Self::Q4 => BLOCK / 2 + 2,
        };
        rows.next_multiple_of(BLOCK) * columns.div_ceil(BLOCK) * block_bytes
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for WeightFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|format| format.name() == name);
        found.ok_or_else(|| format!("unknown weight format {name:?}: use bf16, q8 or q4"))
    }
}

/// The form in which activations enter a product, and travel to expert nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    F32,
    /// Blocks of 32 signed bytes with an f32 scale.
    Int8,
}

impl Encoding {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Int8 => "int8",
        }
    }

    /// The size of one row of `width` values on the wire.
    pub fn row_bytes(self, width: usize) -> usize {
        let block_bytes = match self {
            Self::F32 => 4 * BLOCK,
            Self::Int8 => 4 + BLOCK,
        };
        width.div_ceil(BLOCK) * block_bytes
    }
}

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
    dtype: Dtype,
    columns: usize,
    bytes: Vec<u8>,
}

impl Tensor {
    pub fn new(dtype: Dtype, rows: usize, columns: usize, bytes: Vec<u8>) -> crate::Result<Self> {
        crate::error::check_index("tensor", "element", 0, rows * columns)?;
        crate::error::check_shape("tensor", "bytes", rows * columns * dtype.bytes(), bytes.len())?;
        Ok(Self { dtype, columns, bytes })
    }

    pub fn rows(&self) -> usize {
        self.bytes.len() / (self.columns * self.dtype.bytes())
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub(crate) fn read_row(&self, row: usize, out: &mut [f32]) {
        let row_bytes = self.columns * self.dtype.bytes();
        let bytes = &self.bytes[row * row_bytes..][..row_bytes];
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
