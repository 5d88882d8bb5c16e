//! The formats of weights in memory, and of the activations that they take.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use crate::affine::Affine;
pub use crate::block::BLOCK;
use crate::error::{Error, Result, check_index, check_shape};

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
    /// 36 weights in an ASTC block of 128 bits, and a scale for each row.
    Astc,
    /// Indices of two, three or four bits into a [`Palette`], a 4-bit multiplier for each 32 of
    /// them, and a scale for each row.
    Palette2,
    Palette3,
    Palette4,
    /// The exact values of a quantized checkpoint.
    Affine(Affine),
}

/// The largest magnitude of a palette's level. It lets AVX2 add four products in 16 bits.
pub const MAX_PALETTE_LEVEL: i8 = 31;

/// The lookup tables of a palette format. A weight is its level, times its span's multiplier, times
/// its row's scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Palette {
    pub levels: [i8; 16],
    pub multipliers: [i8; 16],
}

/// The number of rows that devices interleave into a panel.
pub(crate) const PANEL_ROWS: usize = 16;
/// The size of the header that starts a panel, in a format with row scales. It holds those scales
/// and a palette.
pub(crate) const HEADER_BYTES: usize = 2 * PANEL_ROWS + size_of::<Palette>();

impl WeightFormat {
    /// The formats that floats of any shape can be rounded to. The rest are in [`Affine::ALL`].
    pub const ALL: [Self; 8] = [
        Self::Bf16,
        Self::Q8,
        Self::Q4,
        Self::Mxfp4,
        Self::Astc,
        Self::Palette2,
        Self::Palette3,
        Self::Palette4,
    ];
    pub const PALETTES: [Self; 3] = [Self::Palette2, Self::Palette3, Self::Palette4];

    /// Returns every format, the affine ones included.
    pub fn every() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().chain(Affine::ALL.map(Self::Affine))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Q8 => "q8",
            Self::Q4 => "q4",
            Self::Mxfp4 => "mxfp4",
            Self::Astc => "astc",
            Self::Palette2 => "palette2",
            Self::Palette3 => "palette3",
            Self::Palette4 => "palette4",
            Self::Affine(format) => format.layout().name,
        }
    }

    /// Returns the bits of one weight's code in memory.
    pub fn code_bits(self) -> usize {
        match self {
            Self::Bf16 => 16,
            Self::Q8 => 8,
            Self::Q4 | Self::Mxfp4 | Self::Palette4 => 4,
            Self::Astc | Self::Palette3 => 3,
            Self::Palette2 => 2,
            Self::Affine(format) => format.layout().block_words(),
        }
    }

    /// Returns the length of a span: the consecutive weights of a row that share a scale.
    pub fn span(self) -> usize {
        match self {
            Self::Astc => crate::astc::TEXELS,
            Self::Affine(format) => format.layout().span,
            _ => BLOCK,
        }
    }

    /// Returns the bits of one span's scale.
    pub(crate) fn span_bits(self) -> usize {
        match self {
            Self::Bf16 => 0,
            Self::Q8 | Self::Q4 | Self::Astc => 16,
            Self::Mxfp4 => 8,
            Self::Palette2 | Self::Palette3 | Self::Palette4 => 4,
            Self::Affine(format) => 8 * format.layout().block_bytes() / format.layout().spans(),
        }
    }

    /// Returns the columns at whose multiples a coded row can be cut, if it can be cut at all.
    pub fn cut_columns(self) -> Option<usize> {
        match self {
            Self::Q8 | Self::Q4 | Self::Mxfp4 => Some(BLOCK),
            Self::Affine(format) => Some(format.super_block_columns()),
            Self::Bf16 | Self::Astc | Self::Palette2 | Self::Palette3 | Self::Palette4 => None,
        }
    }

    pub fn is_palette(self) -> bool {
        Self::PALETTES.contains(&self)
    }

    pub fn has_row_scales(self) -> bool {
        self == Self::Astc || self.is_palette()
    }

    /// Returns the encoding of the activations that a product with this format consumes.
    pub fn encoding(self) -> Encoding {
        match self {
            Self::Bf16 => Encoding::F32,
            _ => Encoding::Int8,
        }
    }

    pub(crate) fn header_bytes(self) -> usize {
        if self.has_row_scales() { HEADER_BYTES } else { 0 }
    }

    /// Returns the bytes of 32 columns of a panel, in a format that is not affine.
    pub(crate) fn block_bytes(self) -> usize {
        PANEL_ROWS * (BLOCK * self.code_bits() + self.span_bits()) / 8
    }

    /// Returns the bytes of a panel. They are a multiple of 16, since a GPU copies 16 at a time.
    pub(crate) fn panel_bytes(self, columns: usize) -> usize {
        if let Self::Affine(format) = self {
            return PANEL_ROWS * format.row_parts(columns).iter().sum::<usize>();
        }
        (self.header_bytes() + columns.div_ceil(BLOCK) * self.block_bytes()).next_multiple_of(16)
    }

    pub fn matrix_bytes(self, rows: usize, columns: usize) -> usize {
        rows.next_multiple_of(BLOCK) / PANEL_ROWS * self.panel_bytes(columns)
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The size and format of a matrix. A row is one output, and a column is one input.
#[derive(Clone, Copy, Debug)]
pub struct MatrixShape {
    pub rows: usize,
    pub columns: usize,
    pub format: WeightFormat,
    /// Whether each output has an f32 bias.
    pub has_bias: bool,
}

impl MatrixShape {
    pub fn bytes(self) -> usize {
        let biases = if self.has_bias { self.rows.next_multiple_of(BLOCK) } else { 0 };
        self.format.matrix_bytes(self.rows, self.columns) + biases * size_of::<f32>()
    }

    /// Checks that the matrix can be multiplied by activations of this encoding and width.
    pub(crate) fn check_input(
        self,
        operation: &'static str,
        encoding: Encoding,
        width: usize,
    ) -> Result<()> {
        if self.format.encoding() != encoding {
            let cause = format!("{operation}: {} weights, {} input", self.format, encoding.name());
            return Err(Error::Encoding(cause));
        }
        check_shape(operation, "width", self.columns, width)
    }

    pub(crate) fn check_rows(self, first: usize, count: usize, columns: usize) -> Result<()> {
        check_shape("write_rows", "columns", self.columns, columns)?;
        check_shape("write_rows", "first row", first.next_multiple_of(BLOCK), first)?;
        check_index("write_rows", "row", (first + count).wrapping_sub(1), self.rows)
    }

    /// Returns how many heads of `outputs` rows the matrix has, after checking that it takes rows
    /// of this `width` head by head.
    pub(crate) fn heads(self, outputs: usize, width: usize) -> Result<usize> {
        check_shape("product_by_head", "biases", 0, self.has_bias.into())?;
        let heads = self.rows.checked_div(outputs.next_multiple_of(BLOCK)).unwrap_or(0);
        check_shape("product_by_head", "width", heads * self.columns, width)?;
        let rows = heads * outputs.next_multiple_of(BLOCK);
        check_shape("product_by_head", "rows", rows, self.rows).map(|()| heads)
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

    /// Returns the size of one row of `width` values on the wire.
    pub fn row_bytes(self, width: usize) -> usize {
        let block_bytes = match self {
            Self::F32 => 4 * BLOCK,
            Self::Int8 => 4 + BLOCK,
        };
        width.div_ceil(BLOCK) * block_bytes
    }
}
