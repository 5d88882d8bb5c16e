//! Fast quantization of floats to each format, for weights as they load.
//!
//! It is meant for `q8`, `q4` and MXFP4. The other formats get good codes only from the
//! compressor's search, so their rounding here serves only checks and benchmarks.

use std::array::from_fn;

use half::{bf16, f16};

use super::CodedRow;
use crate::format::{BLOCK, MAX_PALETTE_LEVEL, Palette};
use crate::operand::{Int8Block, largest_magnitude, round_small};
use crate::{WeightFormat, astc};

type Codes = [u8; BLOCK];

#[inline(always)]
fn to_q8(values: &[f32; BLOCK], codes: &mut Codes) -> u16 {
    let quantized = Int8Block::quantize(values);
    *codes = bytemuck::cast(quantized.values);
    f16::from_f32(quantized.scale).to_bits()
}

/// The value of largest magnitude gets level -8, the end that has no mirror image. The scale is
/// then fitted to the levels by least squares.
#[inline(always)]
fn to_q4(values: &[f32; BLOCK], codes: &mut Codes) -> u16 {
    let largest = largest_magnitude(values);
    let positive = values.iter().fold(false, |found, &value| found | (value == largest));
    let mut scale = largest / if positive { -8.0 } else { 8.0 };
    *codes = [8; BLOCK];
    if scale.is_normal() {
        let inverse = 1.0 / scale;
        let (mut along, mut norm) = ([0.0_f32; 8], 0);
        for (codes, values) in
            codes.as_chunks_mut::<8>().0.iter_mut().zip(values.as_chunks::<8>().0)
        {
            for index in 0..8 {
                let level = round_small(values[index] * inverse).min(7);
                codes[index] = (level + 8) as u8;
                along[index] += values[index] * level as f32;
                norm += level * level;
            }
        }
        scale = along.iter().sum::<f32>() / norm as f32;
    }
    f16::from_f32(scale).to_bits()
}

/// The value of largest magnitude gets level 8 or 12, which loses nothing of a block that was
/// MXFP4 before. The exponent is that of half the format's scale, since levels count halves.
#[inline(always)]
fn to_mxfp4(values: &[f32; BLOCK], codes: &mut Codes) -> u16 {
    let exponent = (largest_magnitude(values).to_bits() >> 23).max(4) - 3;
    let inverse = f32::from_bits((254 - exponent) << 23);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = u8::from(*value < 0.0) << 3;
        for halfway in [0.5, 1.5, 2.5, 3.5, 5.0, 7.0, 10.0] {
            *code += u8::from(value.abs() * inverse > halfway);
        }
    }
    exponent as u16
}

impl CodedRow {
    /// Quantizes `values`, which are padded with zeros to whole blocks, into this row.
    #[inline(always)]
    pub(crate) fn round(&mut self, values: &[[f32; BLOCK]]) {
        let blocks = values.iter().zip(self.codes.as_chunks_mut().0).zip(&mut self.spans);
        // This is a macro because a closure would not get the caller's instruction set.
        macro_rules! each_block {
            ($round:ident) => {
                for ((values, codes), span) in blocks {
                    *span = $round(values, codes);
                }
            };
        }
        match self.format {
            WeightFormat::Q8 => each_block!(to_q8),
            WeightFormat::Q4 => each_block!(to_q4),
            WeightFormat::Mxfp4 => each_block!(to_mxfp4),
            WeightFormat::Astc => self.round_to_astc(values.as_flattened()),
            _ => self.round_to_palette(values.as_flattened()),
        }
    }

    fn round_to_astc(&mut self, values: &[f32]) {
        self.scale = bf16::from_f32(largest_magnitude(values) / (astc::ZERO - 1) as f32);
        let inverse = self.scale.to_f32().recip();
        let spans = values.chunks(astc::TEXELS).zip(self.codes.chunks_mut(astc::TEXELS));
        for ((values, codes), span) in spans.zip(&mut self.spans) {
            let ends =
                [f32::min, f32::max].map(|end| values.iter().copied().fold(0.0, end) * inverse);
            *span = u16::from_le_bytes(ends.map(astc::endpoint));
            for (code, value) in codes.iter_mut().zip(values) {
                *code =
                    (((value * inverse - ends[0]) * 5.0 / (ends[1] - ends[0]) + 0.5) as u8).min(5);
            }
        }
    }

    /// Quantizes to a palette of evenly spaced levels and multipliers. Every other multiplier is
    /// negative.
    fn round_to_palette(&mut self, values: &[f32]) {
        let (last, most) = ((1_u8 << self.format.code_bits()) - 1, f32::from(MAX_PALETTE_LEVEL));
        let step = 2.0 * most / f32::from(last);
        self.palette = Palette {
            levels: from_fn(|code| (code as f32 * step - most).min(most).round() as i8),
            multipliers: from_fn(|index| (index as i8 + 1) * [7, -7][index % 2]),
        };
        let largest = largest_magnitude(values);
        self.scale = bf16::from_f32(largest / (most * 7.0 * 16.0));
        let spans = values.chunks(BLOCK).zip(self.codes.chunks_mut(BLOCK));
        for ((values, codes), span) in spans.zip(&mut self.spans) {
            *span = ((largest_magnitude(values) / largest * 16.0) as u16).min(15);
            let scale =
                f32::from(self.palette.multipliers[usize::from(*span)]) * self.scale.to_f32();
            for (code, value) in codes.iter_mut().zip(values) {
                *code = (((value / scale + most) / step + 0.5) as u8).min(last);
            }
        }
    }
}
