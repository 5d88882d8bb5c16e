//! A quantized row of weights, independent of how a device or a file lays it out.

mod rounding;
mod stored;

use half::{bf16, f16};

use crate::affine::FP4_LEVELS;
use crate::astc;
use crate::format::{BLOCK, Palette, WeightFormat};

/// One row of quantized weights: a code for each column, and a scale for each span of columns.
/// Its format is neither bf16 nor affine.
#[derive(Clone)]
pub struct CodedRow {
    pub(crate) format: WeightFormat,
    pub(crate) columns: usize,
    /// The code of each column, padded to whole spans and blocks. A code is a byte in two's
    /// complement for `q8`, the level plus 8 for `q4`, and otherwise an index.
    pub codes: Vec<u8>,
    /// The scale of each span: an f16, the exponent bits of an f32, two ASTC endpoints, or the
    /// index of a multiplier.
    pub spans: Vec<u16>,
    /// The row's scale, if the format has row scales.
    pub scale: bf16,
    pub palette: Palette,
}

impl CodedRow {
    pub fn new(format: WeightFormat, columns: usize) -> Self {
        let spans = columns.next_multiple_of(BLOCK).div_ceil(format.span());
        let (codes, spans) = (vec![0; spans * format.span()], vec![0; spans]);
        Self { format, columns, codes, spans, scale: bf16::ZERO, palette: Palette::default() }
    }

    /// Dequantizes the weight in `column`.
    pub fn weight(&self, column: usize) -> f32 {
        let (code, span) = (self.codes[column], self.spans[column / self.format.span()]);
        let (level, scale) = match self.format {
            WeightFormat::Q8 => ((code as i8).into(), f16::from_bits(span).to_f32()),
            WeightFormat::Q4 => (i32::from(code) - 8, f16::from_bits(span).to_f32()),
            WeightFormat::Mxfp4 => {
                (FP4_LEVELS[usize::from(code)].into(), f32::from_bits(u32::from(span) << 23))
            }
            WeightFormat::Astc => {
                let luminance = astc::luminance(span.to_le_bytes(), code);
                (i32::from(luminance) - astc::ZERO, self.scale.to_f32())
            }
            _ => {
                let multiplier = f32::from(self.palette.multipliers[usize::from(span)]);
                (self.palette.levels[usize::from(code)].into(), multiplier * self.scale.to_f32())
            }
        };
        level as f32 * scale
    }

    /// Returns the codes of block `index`, and the last span that starts in or before it. ASTC
    /// spans start four columns later in each block, until a ninth block has no start.
    #[inline(always)]
    pub(crate) fn block(&self, index: usize) -> (&[u8; BLOCK], u16) {
        let last = index * BLOCK + BLOCK - 1;
        let span = if self.format == WeightFormat::Astc { last / astc::TEXELS } else { index };
        (&self.codes.as_chunks().0[index], self.spans[span])
    }

    /// Returns whether every weight is finite.
    #[inline(always)]
    pub fn is_finite(&self) -> bool {
        let largest = |mask: u16| self.spans.iter().fold(0, |most, span| most.max(span & mask));
        match self.format {
            WeightFormat::Q8 | WeightFormat::Q4 => f16::from_bits(largest(0x7fff)).is_finite(),
            WeightFormat::Mxfp4 => largest(0xff) < 251,
            _ => (self.scale.to_f32() * 8192.0).is_finite(),
        }
    }
}
