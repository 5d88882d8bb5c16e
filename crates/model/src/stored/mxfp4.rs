//! MXFP4: 4-bit codes, and an exponent for each block of 32 in a second tensor. It decodes to bf16,
//! exactly.

use std::ops::Range;

use serde_json::Value;
use trackyard_kernels::{BLOCK, Dtype, Tensor};

use super::floats::from_e8m0;
use super::format::{StoredFormat, StoredTensor};
use crate::digest::ExtentBytes;
use crate::files::{DtypeSet, Extent, Location, TensorIndex};
use crate::{Error, Result, Slice};

/// The end of the name of a tensor of MXFP4 codes.
pub(crate) const CODES_SUFFIX: &str = "_blocks";
/// The magnitude that each code's low three bits stand for. The fourth bit is the sign.
const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// Returns whether a `quantization_config` declares MXFP4.
pub(crate) fn is_declared(settings: &Value) -> bool {
    settings["quant_method"] == "mxfp4"
}

/// gpt-oss has the codes in `NAME_blocks`, and the exponents in `NAME_scales`.
#[derive(Debug)]
pub(super) struct Mxfp4;

impl StoredFormat for Mxfp4 {
    fn recognises(&self, _: &TensorIndex, name: &str) -> bool {
        name.ends_with(CODES_SUFFIX)
    }

    fn open<'a>(
        &self,
        index: &'a TensorIndex,
        slice: &Slice,
    ) -> Result<Box<dyn StoredTensor + 'a>> {
        let (rows, columns) = (slice.matrix_rows(), slice.stored_columns());
        let find = |name: &str, last: &[usize]| {
            index.find_shaped(name, DtypeSet::BYTES, &[slice.stack_shape(), last].concat())
        };
        let stem = slice.tensor.strip_suffix(CODES_SUFFIX).unwrap_or(&slice.tensor);
        Ok(Box::new(Mxfp4Tensor {
            codes: find(&slice.tensor, &[rows, columns / BLOCK, BLOCK / 2])?,
            exponents: find(&format!("{stem}_scales"), &[rows, columns / BLOCK])?,
            columns,
        }))
    }
}

/// DeepSeek V4 has the codes in a weight of bytes, and the exponents where FP8 has its scales.
#[derive(Debug)]
pub(super) struct Fp4AmongFp8;

impl StoredFormat for Fp4AmongFp8 {
    fn recognises(&self, index: &TensorIndex, name: &str) -> bool {
        index.get(name).is_some_and(|location| location.dtype == "I8")
            && index.get(&format!("{name}_scale_inv")).is_some()
    }

    fn open<'a>(
        &self,
        index: &'a TensorIndex,
        slice: &Slice,
    ) -> Result<Box<dyn StoredTensor + 'a>> {
        let (rows, columns) = (slice.matrix_rows(), slice.stored_columns());
        if !columns.is_multiple_of(BLOCK) {
            return Err(Error::tensor(
                &slice.tensor,
                "it is FP4, but its rows are not whole blocks",
            ));
        }
        let find = |name: &str, types, last: usize| {
            index.find_shaped(name, types, &[slice.stack_shape(), &[rows, last]].concat())
        };
        let codes = DtypeSet { description: "I8", dtypes: &["I8"] };
        let exponents = DtypeSet { description: "an exponent", dtypes: &["F8_E8M0", "U8"] };
        Ok(Box::new(Mxfp4Tensor {
            codes: find(&slice.tensor, codes, columns / 2)?,
            exponents: find(&format!("{}_scale_inv", slice.tensor), exponents, columns / BLOCK)?,
            columns,
        }))
    }
}

struct Mxfp4Tensor<'a> {
    codes: &'a Location,
    exponents: &'a Location,
    columns: usize,
}

impl StoredTensor for Mxfp4Tensor<'_> {
    fn extents(&self, rows: &Range<usize>) -> Vec<Extent<'_>> {
        vec![
            self.codes.extent(rows, self.columns / 2),
            self.exponents.extent(rows, self.columns / BLOCK),
        ]
    }

    fn decode(
        &self,
        rows: Range<usize>,
        bytes: &mut ExtentBytes,
    ) -> trackyard_kernels::Result<Tensor> {
        let codes = bytes.take();
        let exponents = bytes.take();
        Tensor::new(Dtype::Bf16, rows.len(), self.columns, to_bf16(&codes, &exponents))
    }
}

/// Unpacks blocks to the bytes of bf16 values. A byte has its first code in its low half.
fn to_bf16(codes: &[u8], exponents: &[u8]) -> Vec<u8> {
    let table = |exponent: usize| -> [[u8; 2]; 16] {
        std::array::from_fn(|code| {
            let magnitude = MAGNITUDES[code % 8] * from_e8m0(exponent as u8);
            ((magnitude.to_bits() >> 16) as u16 | (code as u16 & 8) << 12).to_le_bytes()
        })
    };
    let tables: [_; 256] = std::array::from_fn(table);
    let mut out = Vec::with_capacity(codes.len());
    for (block, &exponent) in codes.chunks(BLOCK / 2).zip(exponents) {
        let table = &tables[usize::from(exponent)];
        out.extend(
            block.iter().map(|&two| [two & 0xf, two >> 4].map(|code| table[usize::from(code)])),
        );
    }
    out.into_flattened().into_flattened()
}
