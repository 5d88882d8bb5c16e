//! The tensor types of GGUF files.

use trackyard_kernels::{Tensor, WeightFormat};

/// A type that we can read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GgmlType(&'static str, usize, usize);

const TYPES: [(u32, GgmlType); 4] = [
    (0, GgmlType("F32", 1, 4)),
    (1, GgmlType("F16", 1, 2)),
    (8, GgmlType("Q8_0", 32, 34)),
    (30, GgmlType("BF16", 1, 2)),
];

impl GgmlType {
    /// Finds the type with this number in a file. The error is the name of a type that we refuse.
    pub fn from_id(id: u32) -> Result<Self, String> {
        TYPES.iter().find(|it| it.0 == id).map(|it| it.1).ok_or_else(|| format!("type {id}"))
    }

    pub fn from_name(name: &str) -> Option<Self> {
        TYPES.iter().map(|it| it.1).find(|it| it.0 == name)
    }

    /// Returns llama.cpp's name, such as `Q4_K`. It is also a [`crate::files::Location`]'s `dtype`.
    pub fn name(self) -> &'static str {
        self.0
    }

    /// Returns the size of a row, unless its length is no whole number of blocks.
    pub fn row_bytes(self, columns: usize) -> Option<usize> {
        (columns / self.1).checked_mul(self.2).filter(|_| columns.is_multiple_of(self.1))
    }

    pub fn is_quantized(self) -> bool {
        self.1 > 1
    }

    /// Returns the format in memory that holds a quantized type's values exactly, if there is one.
    pub fn exact_format(self) -> Option<WeightFormat> {
        None
    }

    /// Decodes whole rows, which keep their codes if the type has an exact format.
    pub fn decode(
        self,
        rows: usize,
        columns: usize,
        bytes: Vec<u8>,
    ) -> trackyard_kernels::Result<Tensor> {
        use trackyard_kernels::Dtype;
        let dtype = match self.0 {
            "F32" => Dtype::F32,
            "F16" => Dtype::F16,
            _ => Dtype::Bf16,
        };
        Tensor::new(dtype, rows, columns, bytes)
    }
}
