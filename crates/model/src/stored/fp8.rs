//! FP8 (E4M3) weights, with a scale for each block of a matrix in a second tensor. They decode to
//! f32.

use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use trackyard_kernels::{Dtype, Tensor};

use super::floats::{float_type, from_e8m0, to_floats};
use super::format::{Declared, StoredFormat, StoredTensor};
use crate::config::{check_size, only, parse};
use crate::digest::ExtentBytes;
use crate::files::{DtypeSet, Extent, Location, TensorIndex};
use crate::{Error, Result, Slice};

const E4M3: &str = "F8_E4M3";
const VALUE_TYPES: DtypeSet = DtypeSet { description: E4M3, dtypes: &[E4M3] };
const SCALE_TYPES: DtypeSet = DtypeSet {
    description: "a float or an exponent",
    dtypes: &["BF16", "F16", "F32", "U8", "F8_E8M0"],
};
const MAX_BLOCK_SIDE: usize = 1 << 20;

/// The rows and columns of weights that share a scale.
#[derive(Clone, Copy, Debug)]
struct Block {
    rows: usize,
    columns: usize,
}

#[derive(Debug)]
struct Fp8 {
    /// The block size, or `None` where a whole matrix has one scale.
    block: Option<Block>,
    /// The suffix that turns a tensor's name into the name of its scales.
    scales_suffix: &'static str,
}

pub(super) fn declared(settings: &Value) -> Declared {
    let (sides, scales_suffix) = match settings["quant_method"].as_str() {
        Some("fp8") => (fp8_block_sides(settings)?, "_scale_inv"),
        Some("compressed-tensors") => (compressed_tensors_block_sides(settings)?, "_scale"),
        _ => return Ok(None),
    };
    for side in sides.into_iter().flatten() {
        check_size("weight_block_size", side, MAX_BLOCK_SIDE)?;
    }
    let block = sides.map(|[rows, columns]| Block { rows, columns });
    Ok(Some(Arc::new(Fp8 { block, scales_suffix })))
}

/// Reads the block size from a config whose `quant_method` is `fp8`.
fn fp8_block_sides(settings: &Value) -> Result<Option<[usize; 2]>, String> {
    #[derive(Deserialize)]
    struct Settings {
        #[serde(default = "usual_block")]
        weight_block_size: Option<[usize; 2]>,
    }
    fn usual_block() -> Option<[usize; 2]> {
        Some([128, 128])
    }
    only(settings, "fmt", &[json!("e4m3")])?;
    only(settings, "expert_dtype", &[json!("fp8")])?;
    Ok(parse::<Settings>(settings)?.weight_block_size)
}

/// Reads the block size from a config whose `quant_method` is `compressed-tensors`.
fn compressed_tensors_block_sides(settings: &Value) -> Result<Option<[usize; 2]>, String> {
    only(settings, "format", &[json!("float-quantized"), json!("naive-quantized")])?;
    only(settings, "transform_config", &[json!({})])?;
    only(&settings["sparsity_config"], "format", &[json!("dense")])?;
    // A group that differs from the first is found out by the shape of its scales.
    let group = settings["config_groups"].as_object().and_then(|all| all.values().next());
    let weights = &group.ok_or("config_groups is empty")?["weights"];
    only(weights, "type", &[json!("float")])?;
    only(weights, "symmetric", &[json!(true)])?;
    match weights["strategy"].as_str() {
        Some("tensor") => Ok(None),
        Some("channel") => Ok(Some([1, MAX_BLOCK_SIDE])),
        Some("block") => parse(&weights["block_structure"]).map(Some),
        _ => Err(format!("strategy {} is not supported", weights["strategy"])),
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
        let values = index.find_shaped(&slice.tensor, VALUE_TYPES, &slice.shape)?;
        let (matrix_rows, columns) = (slice.matrix_rows(), slice.stored_columns());
        let name = format!("{}{}", slice.tensor, self.scales_suffix);
        let scales = if let Some(block) = self.block {
            let grid = [matrix_rows.div_ceil(block.rows), columns.div_ceil(block.columns)];
            index.find_shaped(&name, SCALE_TYPES, &[slice.stack_shape(), &grid].concat())?
        } else {
            let scales = index.find_typed(&name, SCALE_TYPES)?;
            let count = |shape: &[usize]| shape.iter().product::<usize>();
            if count(&scales.shape) != count(slice.stack_shape()) {
                return Err(Error::tensor(&name, "the config has no weight_block_size for it"));
            }
            scales
        };
        let block = self.block.unwrap_or(Block { rows: matrix_rows, columns });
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
