//! Tensors of whole numbers, such as a table of experts for each token.
//!
//! A float cannot hold every 64-bit number, so each is read as its four digits of 16 bits.

use std::ops::Range;

use trackyard_kernels::Tensor;

use super::format::StoredTensor;
use crate::digest::ExtentBytes;
use crate::files::{DtypeSet, Extent, Location, TensorIndex};
use crate::{Result, Slice};

/// The number of digits in each number, of which the lowest comes first.
pub(crate) const DIGITS: usize = 4;
const TYPES: DtypeSet = DtypeSet { description: "I32 or I64", dtypes: &["I32", "I64"] };

pub(crate) fn to_digits(number: u64) -> [f32; DIGITS] {
    std::array::from_fn(|digit| f32::from((number >> (16 * digit)) as u16))
}

pub(crate) fn from_digits(digits: &[f32]) -> u64 {
    digits.iter().rev().fold(0, |number, &digit| number << 16 | u64::from(digit as u16))
}

pub(crate) struct WholeNumbers<'a> {
    values: &'a Location,
    number_bytes: usize,
    columns: usize,
}

impl<'a> WholeNumbers<'a> {
    /// Opens the tensor `name`, which holds the numbers of a [`Slice::whole_numbers`].
    pub fn open(index: &'a TensorIndex, name: &str, slice: &Slice) -> Result<Self> {
        let values = index.find_shaped(name, TYPES, &slice.shape[..slice.shape.len() - 1])?;
        let number_bytes = if values.dtype == "I32" { 4 } else { 8 };
        Ok(Self { values, number_bytes, columns: slice.stored_columns() })
    }
}

impl StoredTensor for WholeNumbers<'_> {
    fn extents(&self, rows: &Range<usize>) -> Vec<Extent<'_>> {
        vec![self.values.extent(rows, self.columns / DIGITS * self.number_bytes)]
    }

    fn decode(
        &self,
        _: Range<usize>,
        bytes: &mut ExtentBytes,
    ) -> trackyard_kernels::Result<Tensor> {
        let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |all, &it| all << 8 | u64::from(it));
        let digits: Vec<_> =
            bytes.take().chunks(self.number_bytes).map(number).flat_map(to_digits).collect();
        Tensor::from_floats(&digits, self.columns)
    }
}
