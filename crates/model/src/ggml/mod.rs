//! The tensor types of GGUF files.
//!
//! This table is the only place that knows a type's number and size. `blocks.rs` and `grids.rs`
//! repack each quantized type into the format of the kernels that holds it exactly.

mod blocks;
mod grids;
#[cfg(test)]
mod tests;

use trackyard_kernels::{Affine, Dtype, Error, Form, Palette, Tensor, WeightFormat};

/// How a type's bytes become a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Coding {
    Floats(Dtype),
    Q8,
    Q4,
    Mxfp4,
    Affine(Affine),
    /// The bytes are no weights, and `stored/whole_numbers.rs` reads them.
    WholeNumbers,
}

/// A type that we can read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GgmlType {
    id: u32,
    name: &'static str,
    block_weights: usize,
    block_bytes: usize,
    coding: Coding,
}

const TYPES: [GgmlType; 23] = [
    GgmlType::new(0, "F32", 1, 4, Coding::Floats(Dtype::F32)),
    GgmlType::new(1, "F16", 1, 2, Coding::Floats(Dtype::F16)),
    GgmlType::new(2, "Q4_0", 32, 18, Coding::Q4),
    GgmlType::new(3, "Q4_1", 32, 20, Coding::Affine(Affine::Q4_1)),
    GgmlType::new(6, "Q5_0", 32, 22, Coding::Affine(Affine::Q5_0)),
    GgmlType::new(7, "Q5_1", 32, 24, Coding::Affine(Affine::Q5_1)),
    GgmlType::new(8, "Q8_0", 32, 34, Coding::Q8),
    GgmlType::new(10, "Q2_K", 256, 84, Coding::Affine(Affine::Q2K)),
    GgmlType::new(11, "Q3_K", 256, 110, Coding::Affine(Affine::Q3K)),
    GgmlType::new(12, "Q4_K", 256, 144, Coding::Affine(Affine::Q4K)),
    GgmlType::new(13, "Q5_K", 256, 176, Coding::Affine(Affine::Q5K)),
    GgmlType::new(14, "Q6_K", 256, 210, Coding::Affine(Affine::Q6K)),
    GgmlType::new(16, "IQ2_XXS", 256, 66, Coding::Affine(Affine::Iq2Xxs)),
    GgmlType::new(17, "IQ2_XS", 256, 74, Coding::Affine(Affine::Iq2Xs)),
    GgmlType::new(18, "IQ3_XXS", 256, 98, Coding::Affine(Affine::Iq3Xxs)),
    GgmlType::new(19, "IQ1_S", 256, 50, Coding::Affine(Affine::Iq1S)),
    GgmlType::new(20, "IQ4_NL", 32, 18, Coding::Affine(Affine::Iq4Nl)),
    GgmlType::new(21, "IQ3_S", 256, 110, Coding::Affine(Affine::Iq3S)),
    GgmlType::new(22, "IQ2_S", 256, 82, Coding::Affine(Affine::Iq2S)),
    GgmlType::new(23, "IQ4_XS", 256, 136, Coding::Affine(Affine::Iq4Xs)),
    GgmlType::new(29, "IQ1_M", 256, 56, Coding::Affine(Affine::Iq1M)),
    GgmlType::new(30, "BF16", 1, 2, Coding::Floats(Dtype::Bf16)),
    GgmlType::new(39, "MXFP4", 32, 17, Coding::Mxfp4),
];

/// The other types that llama.cpp has or once had.
const REFUSED: [(u32, &str); 20] = [
    (4, "Q4_2"),
    (5, "Q4_3"),
    (9, "Q8_1"),
    (15, "Q8_K"),
    (24, "I8"),
    (25, "I16"),
    (27, "I64"),
    (28, "F64"),
    (31, "Q4_0_4_4"),
    (32, "Q4_0_4_8"),
    (33, "Q4_0_8_8"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (36, "IQ4_NL_4_4"),
    (37, "IQ4_NL_4_8"),
    (38, "IQ4_NL_8_8"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
    (43, "F8_E4M3"),
];

impl GgmlType {
    pub const WHOLE_NUMBERS: Self = Self::new(26, "I32", 1, 4, Coding::WholeNumbers);

    const fn new(
        id: u32,
        name: &'static str,
        block_weights: usize,
        block_bytes: usize,
        coding: Coding,
    ) -> Self {
        Self { id, name, block_weights, block_bytes, coding }
    }

    /// Finds the type with this number in a file. The error is the name of a type that we refuse.
    pub fn from_id(id: u32) -> Result<Self, String> {
        TYPES.into_iter().chain([Self::WHOLE_NUMBERS]).find(|it| it.id == id).ok_or_else(|| {
            let refused = REFUSED.into_iter().find(|it| it.0 == id);
            refused.map_or_else(|| format!("type {id}"), |it| it.1.into())
        })
    }

    pub fn from_name(name: &str) -> Option<Self> {
        TYPES.into_iter().chain([Self::WHOLE_NUMBERS]).find(|it| it.name == name)
    }

    /// Returns llama.cpp's name, such as `Q4_K`. It is also a [`crate::files::Location`]'s `dtype`.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// Returns the size of a row, unless its length is no whole number of blocks.
    pub fn row_bytes(self, columns: usize) -> Option<usize> {
        let bytes = (columns / self.block_weights).checked_mul(self.block_bytes);
        bytes.filter(|_| columns.is_multiple_of(self.block_weights))
    }

    pub fn is_quantized(self) -> bool {
        self.block_weights > 1
    }

    /// Returns the format in memory that holds a quantized type's values exactly.
    pub fn exact_format(self) -> Option<WeightFormat> {
        match self.coding {
            Coding::Floats(_) | Coding::WholeNumbers => None,
            Coding::Affine(format) => Some(WeightFormat::Affine(format)),
            Coding::Q8 => Some(WeightFormat::Q8),
            Coding::Q4 => Some(WeightFormat::Q4),
            Coding::Mxfp4 => Some(WeightFormat::Mxfp4),
        }
    }

    /// Decodes whole rows, which keep their codes.
    pub fn decode(
        self,
        rows: usize,
        columns: usize,
        bytes: Vec<u8>,
    ) -> trackyard_kernels::Result<Tensor> {
        let expected = self.row_bytes(columns).and_then(|row| row.checked_mul(rows));
        if bytes.is_empty() || expected != Some(bytes.len()) {
            let (count, name) = (bytes.len(), self.name);
            let cause = format!("{count} bytes are not {rows} rows of {columns} {name} weights");
            return Err(Error::Encoding(cause));
        }
        let coded = |format| Form::Coded(format, Palette::default());
        let (form, bytes) = match self.coding {
            Coding::Floats(dtype) => (Form::Floats(dtype), bytes),
            Coding::WholeNumbers => return Err(Error::Encoding("I32 holds no weights".into())),
            Coding::Q8 => (coded(WeightFormat::Q8), blocks::to_q8(bytes, columns)),
            Coding::Q4 => (coded(WeightFormat::Q4), blocks::to_q4(bytes, columns)),
            Coding::Mxfp4 => (coded(WeightFormat::Mxfp4), blocks::to_mxfp4(bytes, columns)),
            Coding::Affine(format) => {
                (coded(WeightFormat::Affine(format)), blocks::to_affine(format, bytes)?)
            }
        };
        Tensor::of_form(form, rows, columns, bytes)
    }
}
