//! How a checkpoint stores a tensor's values: as floats, as FP8 with a scale for each block, or as
//! MXFP4. The last two are turned into floats, exactly, as they are read.

use std::ops::Range;

use safetensors::Dtype as Type;
use trackyard_kernels::{BLOCK, Dtype, Tensor};

use crate::digest::Stored;
use crate::tensors::{Extent, Location, Tensors};
use crate::{Error, Result, Slice};

/// Ends the name of a tensor of MXFP4 codes.
pub(crate) const MXFP4_SUFFIX: &str = "_blocks";
const MXFP4_VALUES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// A config's `quantization_config`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Quantization {
    #[default]
    None,
    /// With the rows and columns that share a scale, unless a whole matrix does, and the end of the
    /// scales' name.
    Fp8(Option<[usize; 2]>, &'static str),
    Mxfp4,
    /// Whatever that says, since the checkpoint has been compressed.
    Pieces,
}

pub(crate) struct Storage<'a> {
    values: &'a Location,
    /// Of one matrix, where the tensor has several.
    rows: usize,
    columns: usize,
    form: Form<'a>,
}

enum Form<'a> {
    Floats(Dtype),
    Fp8 { scales: &'a Location, block: [usize; 2] },
    Mxfp4 { exponents: &'a Location },
}

pub(crate) fn float_type(stored: Type) -> Option<Dtype> {
    match stored {
        Type::BF16 => Some(Dtype::Bf16),
        Type::F16 => Some(Dtype::F16),
        Type::F32 => Some(Dtype::F32),
        _ => None,
    }
}

fn power_of_two(exponent: u8) -> f32 {
    if exponent == u8::MAX { f32::NAN } else { 2_f64.powi(i32::from(exponent) - 127) as f32 }
}

fn from_e4m3(byte: u8) -> f32 {
    let (exponent, fraction) = (byte >> 3 & 0xf, f32::from(byte & 7) / 8.0);
    let magnitude = match exponent {
        _ if byte & 0x7f == 0x7f => f32::NAN,
        0 => fraction / 64.0,
        _ => (1.0 + fraction) * power_of_two(exponent + 120),
    };
    if byte < 0x80 { magnitude } else { -magnitude }
}

/// Checks that a tensor has this shape, and a type for which `is_right` holds.
pub(crate) fn checked<'a>(
    tensors: &'a Tensors,
    name: &str,
    shape: Option<&[usize]>,
    (types, is_right): (&str, fn(Type) -> bool),
) -> Result<&'a Location> {
    let location = tensors.find(name)?;
    let (found, dtype) = (&location.info.shape, location.info.dtype);
    if !is_right(dtype) {
        return Err(Error::tensor(name, format!("its type is {dtype}, not {types}")));
    }
    match shape.filter(|shape| shape != found) {
        Some(shape) => Err(Error::tensor(
            name,
            format!("its shape is {found:?}, but the config says {shape:?}"),
        )),
        None => Ok(location),
    }
}

impl<'a> Storage<'a> {
    pub fn of(tensors: &'a Tensors, slice: &Slice, quantization: Quantization) -> Result<Self> {
        let (name, shape, columns) = (&slice.tensor, &slice.shape[..], slice.stored_columns());
        let (leading, rows) = match shape {
            [leading @ .., rows, _] => (leading, *rows),
            _ => (&[][..], 1),
        };
        let within = |last: &[usize]| [leading, last].concat();
        if let Some(stem) = name.strip_suffix(MXFP4_SUFFIX) {
            let bytes = |name: &str, last: &[usize]| {
                checked(tensors, name, Some(&within(last)), ("U8", |it| it == Type::U8))
            };
            let values = bytes(name, &[rows, columns / BLOCK, BLOCK / 2])?;
            let exponents = bytes(&format!("{stem}_scales"), &[rows, columns / BLOCK])?;
            return Ok(Self { values, rows, columns, form: Form::Mxfp4 { exponents } });
        }
        let is_weight = |it| float_type(it).is_some() || it == Type::F8_E4M3;
        let values = checked(tensors, name, Some(shape), ("BF16, F16, F32 or F8_E4M3", is_weight))?;
        let form = match (float_type(values.info.dtype), quantization) {
            (Some(dtype), _) => Form::Floats(dtype),
            (None, Quantization::Fp8(block, suffix)) => {
                let name = format!("{name}{suffix}");
                let grid = block
                    .map(|[high, wide]| within(&[rows.div_ceil(high), columns.div_ceil(wide)]));
                let is_scale =
                    |it| float_type(it).is_some() || [Type::U8, Type::F8_E8M0].contains(&it);
                let scales =
                    checked(tensors, &name, grid.as_deref(), ("a float or an exponent", is_scale))?;
                let count = |shape: &[usize]| shape.iter().product::<usize>();
                if block.is_none() && count(&scales.info.shape) != count(leading) {
                    return Err(Error::tensor(&name, "the config has no weight_block_size for it"));
                }
                Form::Fp8 { scales, block: block.unwrap_or([rows, columns]) }
            }
            (None, _) => {
                return Err(Error::tensor(name, "it is FP8, but no quantization_config says so"));
            }
        };
        Ok(Self { values, rows, columns, form })
    }

    /// Of what [`Storage::decode`] returns.
    pub fn dtype(&self) -> Dtype {
        match self.form {
            Form::Floats(dtype) => dtype,
            Form::Fp8 { .. } => Dtype::F32,
            Form::Mxfp4 { .. } => Dtype::Bf16,
        }
    }

    /// What holds these rows, which are counted through all its matrices.
    pub fn extents(&self, rows: &Range<usize>) -> Vec<Extent<'a>> {
        let values = |row_bytes| self.values.extent(rows, row_bytes);
        match self.form {
            Form::Floats(dtype) => vec![values(self.columns * dtype.bytes())],
            Form::Fp8 { scales, block } => {
                let own = self.scales_of(rows.start, block).start
                    ..self.scales_of(rows.end - 1, block).end;
                let bytes = float_type(scales.info.dtype).map_or(1, Dtype::bytes);
                vec![values(self.columns), scales.extent(&own, bytes)]
            }
            Form::Mxfp4 { exponents } => {
                vec![values(self.columns / 2), exponents.extent(rows, self.columns / BLOCK)]
            }
        }
    }

    /// Takes the bytes of the rows' [`Storage::extents`].
    pub fn decode(&self, rows: Range<usize>, stored: &mut Stored) -> Vec<u8> {
        let values = stored.take();
        match self.form {
            Form::Floats(_) => values,
            Form::Fp8 { scales, block } => {
                self.scale_fp8(&values, rows, &fp8_scales(scales.info.dtype, stored.take()), block)
            }
            Form::Mxfp4 { .. } => unpack_mxfp4(&values, &stored.take()),
        }
    }

    /// The places of one row's scales among all the tensor's.
    fn scales_of(&self, row: usize, [high, wide]: [usize; 2]) -> Range<usize> {
        let (down, across) = (self.rows.div_ceil(high), self.columns.div_ceil(wide));
        let first = (row / self.rows * down + row % self.rows / high) * across;
        first..first + across
    }

    fn scale_fp8(
        &self,
        stored: &[u8],
        rows: Range<usize>,
        scales: &[f32],
        block @ [_, wide]: [usize; 2],
    ) -> Vec<u8> {
        let first_scale = |row| self.scales_of(row, block).start;
        let first = first_scale(rows.start);
        let values: [f32; 256] = std::array::from_fn(|byte| from_e4m3(byte as u8));
        let mut out = Vec::with_capacity(stored.len());
        for (row, stored) in rows.zip(stored.chunks(self.columns)) {
            for (block, scale) in stored.chunks(wide).zip(&scales[first_scale(row) - first..]) {
                out.extend(
                    block.iter().map(|&byte| (values[usize::from(byte)] * scale).to_le_bytes()),
                );
            }
        }
        out.into_flattened()
    }
}

fn fp8_scales(dtype: Type, bytes: Vec<u8>) -> Vec<f32> {
    let Some(dtype) = float_type(dtype) else {
        return bytes.into_iter().map(power_of_two).collect();
    };
    let count = bytes.len() / dtype.bytes();
    // A scale that is not finite is named along with its weights, when they are packed.
    let scales = Tensor::new(dtype, 1, count, bytes).and_then(|it| it.to_floats());
    scales.unwrap_or_else(|_| vec![f32::NAN; count])
}

/// To bf16. A byte has its first code in the low half.
fn unpack_mxfp4(codes: &[u8], exponents: &[u8]) -> Vec<u8> {
    let table = |exponent: usize| -> [[u8; 2]; 16] {
        std::array::from_fn(|code| {
            let magnitude = MXFP4_VALUES[code % 8] * power_of_two(exponent as u8);
            ((magnitude.to_bits() >> 16) as u16 | (code as u16 & 8) << 12).to_le_bytes()
        })
    };
    let (tables, mut out): ([_; 256], _) =
        (std::array::from_fn(table), Vec::with_capacity(codes.len()));
    for (block, &exponent) in codes.chunks(BLOCK / 2).zip(exponents) {
        let table = &tables[usize::from(exponent)];
        out.extend(
            block.iter().map(|&two| [two & 0xf, two >> 4].map(|code| table[usize::from(code)])),
        );
    }
    out.into_flattened().into_flattened()
}
