//! The formats of weights in memory, and of the activations that they take.

use std::{fmt, str::FromStr};

use bytemuck::{Pod, Zeroable};

use crate::error::{Error, check_index, check_shape};

/// Values that share one scale. Matrices are padded with zeros to a multiple of it, both ways.
pub const BLOCK: usize = 32;

/// The in-memory format of one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightFormat {
    Bf16,
    /// 32 signed bytes and an f16 scale: 8.5 bits per weight.
    Q8,
    /// 32 nibbles and an f16 scale: 4.5 bits per weight.
    Q4,
    /// 32 floats of four bits and a power of two: 4.25 bits per weight.
    Mxfp4,
}

/// Twice the value of each MXFP4 code.
pub(crate) const MXFP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

impl WeightFormat {
    pub const ALL: [Self; 4] = [Self::Bf16, Self::Q8, Self::Q4, Self::Mxfp4];
    /// Those to ask for. MXFP4 is only for weights that were trained to fit it.
    pub const CHOICES: [Self; 3] = [Self::Bf16, Self::Q8, Self::Q4];

    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Q8 => "q8",
            Self::Q4 => "q4",
            Self::Mxfp4 => "mxfp4",
        }
    }

    /// The form of activation that a product with this format consumes.
    pub fn encoding(self) -> Encoding {
        match self {
            Self::Bf16 => Encoding::F32,
            Self::Q8 | Self::Q4 | Self::Mxfp4 => Encoding::Int8,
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
            Self::Mxfp4 => BLOCK / 2 + 1,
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
        let found = Self::CHOICES.into_iter().find(|format| format.name() == name);
        found.ok_or_else(|| format!("unknown weight format {name:?}: use bf16, q8 or q4"))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MatrixShape {
    pub rows: usize,
    pub columns: usize,
    pub format: WeightFormat,
    /// An f32 that is added to each output.
    pub has_bias: bool,
}

impl MatrixShape {
    pub fn bytes(self) -> usize {
        let biases = if self.has_bias { self.rows.next_multiple_of(BLOCK) } else { 0 };
        self.format.matrix_bytes(self.rows, self.columns) + biases * size_of::<f32>()
    }

    pub(crate) fn check_rows(
        self,
        first: usize,
        count: usize,
        columns: usize,
    ) -> crate::Result<()> {
        check_shape("write_rows", "columns", self.columns, columns)?;
        check_shape("write_rows", "first row", first.next_multiple_of(BLOCK), first)?;
        check_index("write_rows", "row", (first + count).wrapping_sub(1), self.rows)
    }

    /// How many heads of `outputs` rows it has, if it takes rows of this `width` head by head.
    pub(crate) fn heads(self, outputs: usize, width: usize) -> crate::Result<usize> {
        check_shape("product_by_head", "biases", 0, self.has_bias.into())?;
        let heads = self.rows.checked_div(outputs.next_multiple_of(BLOCK)).unwrap_or(0);
        check_shape("product_by_head", "width", heads * self.columns, width)?;
        let rows = heads * outputs.next_multiple_of(BLOCK);
        check_shape("product_by_head", "rows", rows, self.rows).map(|()| heads)
    }
}

/// With the gate at most `limit` and up within ±`limit`: `gate × sigmoid(slope × gate) × (up + offset)`.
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

/// Of a SwiGLU block.
#[derive(Clone, Copy, Debug)]
pub struct MlpShape {
    pub width: usize,
    pub inner: usize,
    pub format: WeightFormat,
    pub has_bias: bool,
    pub swiglu: Swiglu,
}

impl MlpShape {
    /// The interleaved gate and up projections, and the down one.
    pub(crate) fn matrices(self) -> [MatrixShape; 2] {
        let Self { width, inner, format, has_bias, .. } = self;
        [(2 * inner.next_multiple_of(BLOCK), width), (width, inner)]
            .map(|(rows, columns)| MatrixShape { rows, columns, format, has_bias })
    }

    pub fn bytes(self) -> usize {
        self.matrices().map(MatrixShape::bytes).iter().sum()
    }

    /// The packed bytes of the two matrices.
    pub(crate) fn split(self, packed: &[u8]) -> (&[u8], &[u8]) {
        packed.split_at(self.matrices()[0].bytes().min(packed.len()))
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
