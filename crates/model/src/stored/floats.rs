//! Tensors of BF16, F16 or F32 values, and the conversions that other formats use for scales.

use std::ops::Range;

use trackyard_kernels::{Dtype, Tensor};

use super::format::StoredTensor;
use crate::digest::ExtentBytes;
use crate::files::{DtypeSet, Extent, Location, TensorIndex};
use crate::{Error, Result, Slice};

/// The types of a plain checkpoint's weights. FP8 is among them so that it gets an error of its own
/// where no config declares it.
const WEIGHT_TYPES: DtypeSet = DtypeSet {
    description: "BF16, F16, F32 or F8_E4M3",
    dtypes: &["BF16", "F16", "F32", "F8_E4M3"],
};

pub(super) const FLOAT_TYPES: DtypeSet =
    DtypeSet { description: "BF16, F16 or F32", dtypes: &["BF16", "F16", "F32"] };

/// Returns the kernels' type for a container's name of a float type.
pub(crate) fn float_type(dtype: &str) -> Option<Dtype> {
    match dtype {
        "BF16" => Some(Dtype::Bf16),
        "F16" => Some(Dtype::F16),
        "F32" => Some(Dtype::F32),
        _ => None,
    }
}

/// Converts little-endian values to f32. It fails unless all of them are finite.
pub(crate) fn to_floats(dtype: Dtype, bytes: Vec<u8>) -> trackyard_kernels::Result<Vec<f32>> {
    Tensor::new(dtype, 1, bytes.len() / dtype.bytes(), bytes)?.to_floats()
}

/// Decodes an E8M0 scale, which is a power of two.
pub(super) fn from_e8m0(exponent: u8) -> f32 {
    if exponent == u8::MAX { f32::NAN } else { 2_f64.powi(i32::from(exponent) - 127) as f32 }
}

pub(crate) struct FloatTensor<'a> {
    values: &'a Location,
    dtype: Dtype,
    columns: usize,
}

impl<'a> FloatTensor<'a> {
    /// Returns `None` unless `values` has a float type.
    pub fn new(values: &'a Location, columns: usize) -> Option<Self> {
        Some(Self { values, dtype: float_type(&values.dtype)?, columns })
    }

    /// Opens a tensor that no quantized format has recognised.
    pub(super) fn open(index: &'a TensorIndex, slice: &Slice) -> Result<Self> {
        let values = index.find_shaped(&slice.tensor, WEIGHT_TYPES, &slice.shape)?;
        Self::new(values, slice.stored_columns()).ok_or_else(|| {
            Error::tensor(&slice.tensor, "it is FP8, but no quantization_config says so")
        })
    }
}

impl StoredTensor for FloatTensor<'_> {
    fn extents(&self, rows: &Range<usize>) -> Vec<Extent<'_>> {
        vec![self.values.extent(rows, self.columns * self.dtype.bytes())]
    }

    fn decode(
        &self,
        rows: Range<usize>,
        bytes: &mut ExtentBytes,
    ) -> trackyard_kernels::Result<Tensor> {
        Tensor::new(self.dtype, rows.len(), self.columns, bytes.take())
    }
}
