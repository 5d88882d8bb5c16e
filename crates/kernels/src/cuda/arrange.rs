//! Lays quantized rows out as `weights.cuh` has them. The GPU quantizes floats itself, in
//! `pack.cu`.

use half::{bf16, f16};

use crate::format::{BLOCK, PANEL_ROWS};
use crate::tensor::{RowReader, Source, TensorRow};
use crate::{CodedRow, Error, MatrixShape, Result, WeightFormat};

/// A writer of bit fields into words that start as zeros.
struct BitWriter<'a>(&'a mut [u32]);

impl BitWriter<'_> {
    fn put(&mut self, first_bit: usize, value: impl Into<u32>) {
        self.0[first_bit / 32] |= value.into() << (first_bit % 32);
    }

    /// Writes one weight's code. As in `weights.cuh`, a panel's row is `g` if `side` is 0, and
    /// `g + 8` if it is 1.
    fn put_code(&mut self, format: WeightFormat, panel_row: usize, column: usize, code: u8) {
        let (g, side) = (panel_row % 8, panel_row / 8);
        let (lane, step, second) = (4 * g + column % 8 / 2, column / 8, column % 2);
        let (bits, pair) = (format.code_bits(), 2 * step + side);
        let nibble = 4 * (step % 2 + 2 * second + 4 * (step / 2));
        if !format.has_row_scales() {
            let (word, place) = (pair * bits / 16, pair * bits % 16);
            self.put(16 * bits * lane + 32 * word + place + 16 * second, code);
        } else if bits == 4 {
            self.put(64 * lane + 32 * side + nibble, code);
        } else {
            self.put(32 * lane + nibble + 2 * side, code & 3);
            if bits == 3 {
                self.put(32 * (32 + lane / 2) + nibble + 2 * (lane % 2) + side, code >> 2);
            }
        }
    }

    fn put_row(&mut self, row: &CodedRow, panel_row: usize) {
        let (format, place) = (row.format, 2 * (panel_row % 8) + panel_row / 8);
        let (header, blocks) = self.0.split_at_mut(format.header_bytes() / 4);
        if format.has_row_scales() {
            BitWriter(header).put(16 * place, row.scale.to_bits());
            bytemuck::cast_slice_mut(&mut header[PANEL_ROWS / 2..])
                .copy_from_slice(bytemuck::bytes_of(&row.palette));
        }
        for (index, block) in blocks.chunks_exact_mut(format.block_bytes() / 4).enumerate() {
            let mut block = BitWriter(block);
            let (codes, span) = row.block(index);
            for (column, &code) in codes.iter().enumerate() {
                block.put_code(format, panel_row, column, code);
            }
            let span = match format {
                WeightFormat::Q8 | WeightFormat::Q4 => {
                    bf16::from_f32(f16::from_bits(span).to_f32()).to_bits()
                }
                // The GPU's MXFP4 levels count wholes, where the CPU's count halves.
                WeightFormat::Mxfp4 => span + 1,
                _ => span,
            };
            block.put(PANEL_ROWS * BLOCK * format.code_bits() + format.span_bits() * place, span);
        }
    }
}

/// Returns `sources` packed into whole panels.
pub(super) fn arrange(shape: MatrixShape, sources: &[Source]) -> Result<Vec<u32>> {
    let MatrixShape { columns, format, .. } = shape;
    let (mut reader, words) = (RowReader::new(format, columns), format.panel_bytes(columns) / 4);
    let mut panels = vec![0; sources.len().div_ceil(PANEL_ROWS) * words];
    for (panel, sources) in panels.chunks_mut(words).zip(sources.chunks(PANEL_ROWS)) {
        for (panel_row, source) in sources.iter().enumerate() {
            let Some(TensorRow { tensor, row: index }) = *source else { continue };
            let row = reader.coded(tensor, index).ok_or(Error::NonFinite(format.name()))?;
            BitWriter(panel).put_row(row, panel_row);
        }
    }
    Ok(panels)
}
