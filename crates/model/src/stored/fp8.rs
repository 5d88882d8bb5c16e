//! FP8 (E4M3) weights, with a scale for each block of a matrix in a second tensor. They decode to
//! f32.

use std::ops::Range;

use trackyard_kernels::{Dtype, Tensor};

use super::floats::{float_type, from_e8m0, to_floats};
use super::format::{StoredFormat, StoredTensor, WEIGHT};
use crate::config::check_size;
use crate::digest::ExtentBytes;
use crate::files::{DtypeSet, Extent, Location, TensorIndex};
use crate::{Error, Result, Slice};

const E4M3: &str = "F8_E4M3";
pub(super) const E4M3_TYPES: DtypeSet = DtypeSet { description: E4M3, dtypes: &[E4M3] };
const SCALE_TYPES: DtypeSet = DtypeSet {
    description: "a float or an exponent",
    dtypes: &["BF16", "F16", "F32", "U8", "F8_E8M0"],
};
pub(super) const MAX_BLOCK_SIDE: usize = 1 << 20;

/// The rows and columns of weights that share a scale.
#[derive(Clone, Copy, Debug)]
struct Block {
    rows: usize,
    columns: usize,
}

/// One way in which a tensor's scales may be stored.
#[derive(Clone, Copy, Debug)]
struct Scales {
    /// The suffix that turns a tensor's name into the name of its scales.
    suffix: &'static str,
    /// The block size, or `None` where a whole matrix has one scale.
    block: Option<Block>,
}

#[derive(Debug)]
pub(super) struct Fp8 {
    scales: Scales,
    /// The way to look for first.
    preferred: Option<Scales>,
}

impl Fp8 {
    pub fn new(suffix: &'static str, sides: Option<[usize; 2]>) -> Result<Self, String> {
        for side in sides.into_iter().flatten() {
            check_size("weight_block_size", side, MAX_BLOCK_SIDE)?;
        }
        let block = sides.map(|[rows, columns]| Block { rows, columns });
        Ok(Self { scales: Scales { suffix, block }, preferred: None })
    }

    /// Returns the format that has these scales where a tensor has them, and otherwise `other`'s.
    pub fn or(self, other: Self) -> Self {
        Self { preferred: Some(self.scales), ..other }
    }
}

impl StoredFormat for Fp8 {
    fn recognises(&self, index: &TensorIndex, name: &str) -> bool {
        index.get(name).is_some_and(|location| location.dtype == E4M3)
    }

    fn open<'a>(
        &self,
        index: &'a TensorIndex,
        slice: &Slice,
    ) -> Result<Box<dyn StoredTensor + 'a>> {
        let values = index.find_shaped(&slice.tensor, E4M3_TYPES, &slice.shape)?;
        let (matrix_rows, columns) = (slice.matrix_rows(), slice.stored_columns());
        let name_of = |scales: Scales| {
            // The shards of a table may share the scale of the whole table.
            let whole = slice.tensor.rsplit_once(".shard_").map(|(table, _)| table);
            let shared = whole.map(|table| format!("{table}{WEIGHT}{}", scales.suffix));
            shared
                .filter(|it| index.has(it))
                .unwrap_or(format!("{}{}", slice.tensor, scales.suffix))
        };
        let own = self.preferred.filter(|it| index.has(&name_of(*it))).unwrap_or(self.scales);
        let name = name_of(own);
        let count = |shape: &[usize]| shape.iter().product::<usize>();
        let scales = index.find_typed(&name, SCALE_TYPES)?;
        let has_one_each = count(&scales.shape) == count(slice.stack_shape());
        let block = if has_one_each {
            Block { rows: matrix_rows, columns }
        } else {
            own.block
                .ok_or_else(|| Error::tensor(&name, "the config has no weight_block_size for it"))?
        };
        if !has_one_each {
            let grid = [matrix_rows.div_ceil(block.rows), columns.div_ceil(block.columns)];
            index.find_shaped(&name, SCALE_TYPES, &[slice.stack_shape(), &grid].concat())?;
        }
        Ok(Box::new(Fp8Tensor { values, scales, block, matrix_rows, columns }))
    }
}

struct Fp8Tensor<'a> {
    values: &'a Location,
    scales: &'a Location,
    block: Block,
    /// The rows of one matrix. Blocks start anew with each matrix that the tensor stacks.
    matrix_rows: usize,
    columns: usize,
}

impl Fp8Tensor<'_> {
    /// Returns the indices of one row's scales among all the tensor's scales.
    fn scales_of(&self, row: usize) -> Range<usize> {
        let down = self.matrix_rows.div_ceil(self.block.rows);
        let across = self.columns.div_ceil(self.block.columns);
        let (matrix, row) = (row / self.matrix_rows, row % self.matrix_rows);
        let first = (matrix * down + row / self.block.rows) * across;
        first..first + across
    }

    fn decode_scales(&self, bytes: Vec<u8>) -> Vec<f32> {
        let Some(dtype) = float_type(&self.scales.dtype) else {
            return bytes.into_iter().map(from_e8m0).collect();
        };
        let count = bytes.len() / dtype.bytes();
        // A scale that is not finite is reported along with its weights, when they are packed.
        to_floats(dtype, bytes).unwrap_or_else(|_| vec![f32::NAN; count])
    }
}

impl StoredTensor for Fp8Tensor<'_> {
    fn extents(&self, rows: &Range<usize>) -> Vec<Extent<'_>> {
        let scales = self.scales_of(rows.start).start..self.scales_of(rows.end - 1).end;
        let scale_bytes = float_type(&self.scales.dtype).map_or(1, Dtype::bytes);
        vec![self.values.extent(rows, self.columns), self.scales.extent(&scales, scale_bytes)]
    }

    fn decode(
        &self,
        rows: Range<usize>,
        bytes: &mut ExtentBytes,
    ) -> trackyard_kernels::Result<Tensor> {
        let codes = bytes.take();
        let scales = self.decode_scales(bytes.take());
        let first_scale = self.scales_of(rows.start).start;
        let values: [f32; 256] = std::array::from_fn(|byte| from_e4m3(byte as u8));
        let mut out = Vec::with_capacity(codes.len());
        for (row, codes) in rows.clone().zip(codes.chunks(self.columns)) {
            let scales = &scales[self.scales_of(row).start - first_scale..];
            for (block, scale) in codes.chunks(self.block.columns).zip(scales) {
                out.extend(
                    block.iter().map(|&byte| (values[usize::from(byte)] * scale).to_le_bytes()),
                );
            }
        }
        Tensor::new(Dtype::F32, rows.len(), self.columns, out.into_flattened())
    }
}

fn from_e4m3(byte: u8) -> f32 {
    let (exponent, fraction) = (byte >> 3 & 0xf, f32::from(byte & 7) / 8.0);
    let magnitude = match exponent {
        _ if byte & 0x7f == 0x7f => f32::NAN,
        0 => fraction / 64.0,
        _ => (1.0 + fraction) * from_e8m0(exponent + 120),
    };
    if byte < 0x80 { magnitude } else { -magnitude }
}
