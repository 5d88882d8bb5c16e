//! NVFP4: floats of four bits, an E4M3 scale for each 16 of them, and an f32 factor for the matrix.

use std::ops::Range;

use trackyard_kernels::{Affine, BLOCK, Dtype, Form, Palette, Tensor, WeightFormat};

use super::floats::{FLOAT_TYPES, float_type, to_floats};
use super::format::{StoredFormat, StoredTensor, module_of};
use super::fp8::E4M3_TYPES;
use super::packing::split_nibbles;
use crate::digest::ExtentBytes;
use crate::files::{DtypeSet, Extent, Location, TensorIndex};
use crate::{Error, Result, Slice};

const FORMAT: WeightFormat = WeightFormat::Affine(Affine::Nvfp4);
/// The columns that share a scale.
const SPAN: usize = 16;

/// The names of a module's codes and of its factor, which differ between tools.
#[derive(Clone, Copy, Debug)]
pub(super) struct Nvfp4 {
    codes: &'static str,
    factor: &'static str,
    /// Whether scales are divided by the factor, instead of multiplied.
    is_divisor: bool,
}

impl Nvfp4 {
    pub const MODELOPT: Self =
        Self { codes: "weight", factor: "weight_scale_2", is_divisor: false };
    pub const COMPRESSED_TENSORS: Self =
        Self { codes: "weight_packed", factor: "weight_global_scale", is_divisor: true };
}

impl StoredFormat for Nvfp4 {
    fn marker(&self) -> Option<&'static str> {
        Some(self.factor)
    }

    fn exact_format(&self, _: usize) -> Result<Option<WeightFormat>, String> {
        Ok(Some(FORMAT))
    }

    fn recognises(&self, index: &TensorIndex, name: &str) -> bool {
        index.has(&format!("{}.{}", module_of(name), self.factor))
    }

    fn open<'a>(
        &self,
        index: &'a TensorIndex,
        slice: &Slice,
    ) -> Result<Box<dyn StoredTensor + 'a>> {
        let (rows, columns) = (slice.shape_rows(), slice.stored_columns());
        let name = |part: &str| format!("{}.{part}", module_of(&slice.tensor));
        if !columns.is_multiple_of(BLOCK) {
            let cause = format!("NVFP4 needs a multiple of {BLOCK} columns, and it has {columns}");
            return Err(Error::tensor(&slice.tensor, cause));
        }
        if let Some(scale) = index.get(&name("pre_quant_scale")) {
            return Err(Error::tensor(&scale.name, "a scale for the inputs is not supported"));
        }
        let factor = index.find_typed(&name(self.factor), FLOAT_TYPES)?;
        if factor.shape.iter().any(|size| *size != 1) {
            return Err(Error::tensor(
                &factor.name,
                format!("its shape is {:?}, not one number", factor.shape),
            ));
        }
        Ok(Box::new(Nvfp4Tensor {
            codes: index.find_shaped(&name(self.codes), DtypeSet::BYTES, &[rows, columns / 2])?,
            scales: index.find_shaped(
                &name("weight_scale"),
                E4M3_TYPES,
                &[rows, columns / SPAN],
            )?,
            factor,
            is_divisor: self.is_divisor,
            columns,
        }))
    }
}

struct Nvfp4Tensor<'a> {
    codes: &'a Location,
    scales: &'a Location,
    factor: &'a Location,
    is_divisor: bool,
    columns: usize,
}

impl StoredTensor for Nvfp4Tensor<'_> {
    fn extents(&self, rows: &Range<usize>) -> Vec<Extent<'_>> {
        let (codes, scales) = (self.columns / 2, self.columns / SPAN);
        vec![self.codes.extent(rows, codes), self.scales.extent(rows, scales), self.factor.whole()]
    }

    fn decode(
        &self,
        rows: Range<usize>,
        bytes: &mut ExtentBytes,
    ) -> trackyard_kernels::Result<Tensor> {
        let (codes, scales) = (bytes.take(), bytes.take());
        let stored =
            to_floats(float_type(&self.factor.dtype).unwrap_or(Dtype::F32), bytes.take())?[0];
        let factor = if self.is_divisor { stored.recip() } else { stored };
        let mut out = Vec::with_capacity(rows.len() * FORMAT.stored_row_bytes(self.columns));
        for (codes, scales) in
            codes.chunks(self.columns / 2).zip(scales.chunks(self.columns / SPAN))
        {
            Affine::Nvfp4.write_row(self.columns, factor, &mut out, &mut |block, parts| {
                split_nibbles(&codes.as_chunks::<{ BLOCK / 2 }>().0[block], &mut parts.codes);
                let own = scales.as_chunks::<2>().0[block].map(u8::cast_signed);
                parts.scale_multipliers[..2].copy_from_slice(&own);
            });
        }
        Tensor::of_form(Form::Coded(FORMAT, Palette::default()), rows.len(), self.columns, out)
    }
}
