//! A coded row as files hold it: its codes, its spans, and its scale if it has one. Fields fill
//! each byte from its lowest bit. An ASTC block stands for a span and its codes.

use half::bf16;

use super::CodedRow;
use crate::format::BLOCK;
use crate::{WeightFormat, astc};

impl WeightFormat {
    /// Returns the bytes of a stored row's three parts: its codes, its spans and its scale. An
    /// affine row has its spans among its codes.
    pub(crate) fn stored_parts(self, columns: usize) -> [usize; 3] {
        let (spans, scale) =
            (columns.div_ceil(self.span()), 2 * usize::from(self.has_row_scales()));
        match self {
            Self::Affine(format) => {
                let [super_blocks, factor] = format.row_parts(columns);
                [super_blocks, 0, factor]
            }
            Self::Astc => [spans * astc::BYTES, 0, scale],
            _ => [
                spans * BLOCK * self.code_bits() / 8,
                (spans * self.span_bits()).div_ceil(8),
                scale,
            ],
        }
    }

    pub fn stored_row_bytes(self, columns: usize) -> usize {
        self.stored_parts(columns).iter().sum()
    }
}

/// Unpacks fields of `BITS` bits into one byte each.
#[inline(always)]
fn unpack_fields<const BITS: usize>(stored: &[u8], codes: &mut [u8]) {
    for (stored, codes) in stored.as_chunks::<BITS>().0.iter().zip(codes.as_chunks_mut::<8>().0) {
        let mut word = [0; 8];
        word[..BITS].copy_from_slice(stored);
        // Each of three rounds splits the runs of fields in two, and moves the upper half up.
        let mut word = u64::from_le_bytes(word);
        for (count, starts) in [(4, 1), (2, 1 | 1 << 32), (1, 0x0001_0001_0001_0001_u64)] {
            let lower = starts * ((1 << (count * BITS)) - 1);
            word = word & lower | (word >> (count * BITS) & lower) << (8 * count);
        }
        *codes = word.to_le_bytes();
    }
}

impl CodedRow {
    /// Reads a stored row, which must be [`WeightFormat::stored_row_bytes`] long.
    #[inline(always)]
    pub(crate) fn read(&mut self, stored: &[u8]) {
        let [code_bytes, span_bytes, _] = self.format.stored_parts(self.columns);
        let (codes, rest) = stored.split_at(code_bytes);
        let (spans, scale) = rest.split_at(span_bytes);
        self.scale = bf16::from_le_bytes(scale.try_into().unwrap_or_default());
        if self.format == WeightFormat::Astc {
            let blocks = codes.as_chunks().0.iter().zip(self.codes.as_chunks_mut().0);
            for ((block, codes), span) in blocks.zip(&mut self.spans) {
                *span = astc::unpack(block, codes);
            }
            return;
        }
        match self.format.code_bits() {
            2 => unpack_fields::<2>(codes, &mut self.codes),
            3 => unpack_fields::<3>(codes, &mut self.codes),
            4 => unpack_fields::<4>(codes, &mut self.codes),
            _ => self.codes.copy_from_slice(codes),
        }
        for (index, span) in self.spans.iter_mut().enumerate() {
            *span = match self.format.span_bits() {
                4 => u16::from(spans[index / 2] >> (index % 2 * 4) & 0xf),
                8 => spans[index].into(),
                _ => u16::from_le_bytes(spans.as_chunks().0[index]),
            };
        }
    }

    /// Appends the row to `out` in its stored form.
    pub fn write(&self, out: &mut Vec<u8>) {
        fn fields<T: Copy + Into<u128>>(values: &[T], bits: usize, out: &mut Vec<u8>) {
            for eight in values.chunks(8) {
                let word = eight.iter().rfold(0, |word, &value| word << bits | value.into());
                out.extend_from_slice(&word.to_le_bytes()[..(eight.len() * bits).div_ceil(8)]);
            }
        }
        if self.format == WeightFormat::Astc {
            let blocks = self.spans.iter().zip(self.codes.as_chunks().0);
            let blocks = blocks.take(self.columns.div_ceil(astc::TEXELS));
            blocks.for_each(|(&span, codes)| out.extend(astc::pack(span, codes)));
        } else {
            fields(&self.codes, self.format.code_bits(), out);
            fields(&self.spans, self.format.span_bits(), out);
        }
        out.extend(self.scale.to_le_bytes().into_iter().filter(|_| self.format.has_row_scales()));
    }
}
