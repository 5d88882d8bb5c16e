//! The formats of weights in memory, and of the activations that they take.

use std::{fmt, str::FromStr};

use crate::error::{Error, check_shape};

/// Values that share one scale. Matrices are padded with zeros to a multiple of it, both ways.
pub(crate) const BLOCK: usize = 32;

/// The in-memory format of one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

    pub(crate) fn check_input(
        self,
        operation: &'static str,
        columns: usize,
        (encoding, width): (Encoding, usize),
    ) -> crate::Result<()> {
        if self.encoding() != encoding {
            let encoding = encoding.name();
            return Err(Error::Encoding(format!("{operation}: {self} weights, {encoding} input")));
        }
        check_shape(operation, "width", columns, width)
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

/// Of a SwiGLU block.
#[derive(Clone, Copy, Debug)]
pub struct MlpShape {
    pub width: usize,
    pub inner: usize,
    pub format: WeightFormat,
}

impl MlpShape {
    /// The rows and columns of the interleaved gate and up projections, and of the down one.
    pub(crate) fn matrices(self) -> [(usize, usize); 2] {
        [(2 * self.inner.next_multiple_of(BLOCK), self.width), (self.width, self.inner)]
    }

    /// The packed bytes of those two.
    pub(crate) fn split(self, packed: &[u8]) -> (&[u8], &[u8]) {
        let (rows, columns) = self.matrices()[0];
        packed.split_at(self.format.matrix_bytes(rows, columns).min(packed.len()))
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
