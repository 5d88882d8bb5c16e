//! INT4 and INT8 weights, where a group of columns has a scale and a zero point: `pack-quantized`,
//! AWQ and GPTQ. A weight is `scale × (code - zero point)`.

use std::ops::Range;

use half::f16;
use trackyard_kernels::{Affine, BLOCK, Dtype, Form, Palette, Tensor, WeightFormat};

use super::floats::{FLOAT_TYPES, float_type, to_floats};
use super::format::{ADVICE, StoredFormat, StoredTensor, module_of};
use super::packing::{Packing, Size, split_nibbles};
use crate::config::check_size;
use crate::digest::ExtentBytes;
use crate::files::{DtypeSet, Extent, Location, TensorIndex};
use crate::{Result, Slice};

const WORDS: DtypeSet = DtypeSet { description: "I32", dtypes: &["I32"] };

#[derive(Clone, Copy, Debug)]
pub(super) struct Integers {
    packing: Packing,
    bits: usize,
    /// The columns of a group, or `None` where it is a whole row.
    group: Option<usize>,
    /// Whether every zero point is the middle of the codes' range.
    is_symmetric: bool,
}

impl Integers {
    pub fn new(
        packing: Packing,
        bits: usize,
        group: Option<usize>,
        is_symmetric: bool,
    ) -> Result<Self, String> {
        if ![4, 8].contains(&bits) {
            return Err(format!("weights of {bits} bits are not supported, only those of 4 and 8"));
        }
        check_size("group_size", group.unwrap_or(1), 1 << 20)?;
        Ok(Self { packing, bits, group, is_symmetric })
    }
}

impl StoredFormat for Integers {
    fn marker(&self) -> Option<&'static str> {
        Some(self.packing.names()[0])
    }

    fn exact_format(&self, columns: usize) -> Result<Option<WeightFormat>, String> {
        let group = self.group.unwrap_or(columns);
        let divides =
            |length: &usize| group.is_multiple_of(*length) && columns.is_multiple_of(*length);
        let plain_type = match self.packing {
            Packing::Rows { scale_type } if self.is_symmetric => scale_type,
            _ => None,
        };
        let format = match (self.bits, [128, 64, BLOCK].into_iter().find(divides), plain_type) {
            (_, None, _) => {
                return Err(format!(
                    "its groups of {group} in {columns} columns are not whole blocks of {BLOCK}; {ADVICE}"
                ));
            }
            (4, Some(BLOCK), Some(Dtype::F16)) => return Ok(Some(WeightFormat::Q4)),
            (4, Some(BLOCK), Some(Dtype::Bf16)) => Affine::Int4Bf16,
            (4, Some(BLOCK), _) => Affine::Int4G32,
            (4, Some(64), _) => Affine::Int4G64,
            (4, ..) => Affine::Int4G128,
            _ if !self.is_symmetric => {
                return Err(format!("no format in memory holds INT8 with zero points; {ADVICE}"));
            }
            (_, Some(BLOCK), _) => Affine::Int8G32,
            (_, Some(64), _) => Affine::Int8G64,
            _ => Affine::Int8G128,
        };
        Ok(Some(WeightFormat::Affine(format)))
    }

    fn recognises(&self, index: &TensorIndex, name: &str) -> bool {
        let codes = index.get(&format!("{}.{}", module_of(name), self.packing.names()[0]));
        codes.is_some_and(|codes| WORDS.dtypes.contains(&codes.dtype.as_str()))
    }

    fn open<'a>(
        &self,
        index: &'a TensorIndex,
        slice: &Slice,
    ) -> Result<Box<dyn StoredTensor + 'a>> {
        let (rows, columns) = (slice.shape_rows(), slice.stored_columns());
        let group = self.group.unwrap_or(columns);
        let size = Size { rows, columns, groups: columns.div_ceil(group), bits: self.bits };
        let names = self.packing.names().map(|name| format!("{}.{name}", module_of(&slice.tensor)));
        let find =
            |at: usize, types| index.find_shaped(&names[at], types, &self.packing.shapes(size)[at]);
        let (codes, scales) = (find(0, WORDS)?, find(1, FLOAT_TYPES)?);
        let has_zeros = !(self.packing.is_by_row() && self.is_symmetric);
        let zeros = has_zeros.then(|| find(2, WORDS)).transpose()?;
        let order = index.get(&names[3]).map(|_| index.find_shaped(&names[3], WORDS, &[columns]));

        let (format, scale_type) =
            (slice.kept_format, float_type(&scales.dtype).unwrap_or(Dtype::F32));
        let (packing, order) = (self.packing, order.transpose()?);
        Ok(Box::new(IntegerTensor {
            packing,
            size,
            group,
            format,
            codes,
            scales,
            scale_type,
            zeros,
            order,
        }))
    }
}

struct IntegerTensor<'a> {
    packing: Packing,
    size: Size,
    group: usize,
    /// The format to decode to, or `None` for floats.
    format: Option<WeightFormat>,
    codes: &'a Location,
    scales: &'a Location,
    scale_type: Dtype,
    zeros: Option<&'a Location>,
    /// The group of each column.
    order: Option<&'a Location>,
}

/// One row, with its codes still packed.
struct Row<'a> {
    codes: &'a [u8],
    /// Each group's scale and zero point.
    groups: &'a [(f32, u8)],
}

impl IntegerTensor<'_> {
    /// Refuses scales that would be rounded. Their type may be another than the config says, as long
    /// as their values fit.
    fn check_scales(&self, scales: &[f32]) -> trackyard_kernels::Result<()> {
        let Some(format) = self.format else { return Ok(()) };
        let fits = |scale: &f32| match format {
            WeightFormat::Q4 => f16::from_f32(*scale).to_f32() == *scale,
            WeightFormat::Affine(Affine::Int4Bf16) => scale.to_bits().trailing_zeros() >= 16,
            _ => scale.to_bits().trailing_zeros() >= f32::MANTISSA_DIGITS - f16::MANTISSA_DIGITS,
        };
        if scales.iter().all(fits) {
            return Ok(());
        }
        let dtype = &self.scales.dtype;
        let cause = format!(
            "its {dtype} scales do not fit {format}; correct the config's dtype, or {ADVICE}"
        );
        Err(refusal(&cause))
    }

    fn write_floats(&self, row: Row, out: &mut Vec<u8>) {
        let bits = self.size.bits;
        out.extend((0..self.size.columns).flat_map(|column| {
            let code = row.codes[column * bits / 8] >> (column * bits % 8) & u8::MAX >> (8 - bits);
            let (scale, zero_point) = row.groups[column / self.group];
            (scale * (f32::from(code) - f32::from(zero_point))).to_le_bytes()
        }));
    }

    /// The codes of `q4` are packed alike, and are followed by the scales.
    fn write_q4(row: Row, out: &mut Vec<u8>, blocks_per_group: usize) {
        out.extend(row.codes);
        let scales = row.groups.iter().map(|(scale, _)| f16::from_f32(*scale).to_le_bytes());
        let scales = scales.flat_map(|scale| std::iter::repeat_n(scale, blocks_per_group));
        out.extend(scales.take(2 * row.codes.len() / BLOCK).flatten());
    }

    fn write_affine(&self, format: Affine, row: Row, out: &mut Vec<u8>) {
        let (columns, bits) = (format.super_block_columns(), self.size.bits);
        format.write_row(self.size.columns, 1.0, out, &mut |index, parts| {
            (parts.group_scale, parts.zero_point) = row.groups[index * columns / self.group];
            let own = &row.codes[index * columns * bits / 8..][..columns * bits / 8];
            if bits == 4 {
                split_nibbles(own, &mut parts.codes);
            } else {
                parts.codes.iter_mut().zip(own).for_each(|(out, code)| *out = code ^ 0x80);
            }
        });
    }
}

fn refusal(cause: &str) -> trackyard_kernels::Error {
    trackyard_kernels::Error::Encoding(cause.into())
}

impl StoredTensor for IntegerTensor<'_> {
    /// In AWQ and GPTQ a row is spread over the whole tensor, so all of that is read.
    fn extents(&self, rows: &Range<usize>) -> Vec<Extent<'_>> {
        let own = [self.codes, self.scales].map(|tensor| match self.packing.is_by_row() {
            true => tensor.extent(rows, tensor.bytes / self.size.rows),
            false => tensor.whole(),
        });
        own.into_iter()
            .chain(self.zeros.into_iter().chain(self.order).map(Location::whole))
            .collect()
    }

    fn decode(
        &self,
        rows: Range<usize>,
        bytes: &mut ExtentBytes,
    ) -> trackyard_kernels::Result<Tensor> {
        let (size, middle) = (self.size, 1 << (self.size.bits - 1));
        let codes = self.packing.by_row(size, bytes.take(), &rows);
        let scales = to_floats(self.scale_type, bytes.take())?;
        self.check_scales(&scales)?;
        let zeros = self.zeros.map(|_| bytes.take());
        let order = self.order.map(|_| bytes.take()).unwrap_or_default();
        let mut order = order.as_chunks().0.iter().enumerate();
        if !order.all(|(column, group)| u32::from_le_bytes(*group) as usize == column / self.group)
        {
            return Err(refusal("its columns are in activation order, which is not supported"));
        }
        let form =
            self.format.map_or(Form::Floats(Dtype::F32), |it| Form::Coded(it, Palette::default()));
        let mut out = Vec::with_capacity(rows.len() * form.row_bytes(size.columns));
        let mut groups = vec![(0.0, middle); size.groups];
        for (row, codes) in rows.clone().zip(codes.chunks(4 * size.words(size.columns))) {
            for (group, (scale, zero_point)) in groups.iter_mut().enumerate() {
                *scale = scales[match self.packing.is_by_row() {
                    true => (row - rows.start) * size.groups + group,
                    false => group * size.rows + row,
                }];
                if let Some(zeros) = &zeros {
                    *zero_point = self.packing.zero_point(size, zeros.as_chunks().0, row, group);
                }
            }
            let row = Row { codes, groups: &groups };
            match self.format {
                None => self.write_floats(row, &mut out),
                Some(_) if size.bits == 8 && groups.iter().any(|group| group.1 != middle) => {
                    return Err(refusal(&format!(
                        "it has zero points, though its config says sym; {ADVICE}"
                    )));
                }
                Some(WeightFormat::Affine(format)) => self.write_affine(format, row, &mut out),
                Some(_) => Self::write_q4(row, &mut out, self.group / BLOCK),
            }
        }
        Tensor::of_form(form, rows.len(), size.columns, out)
    }
}
