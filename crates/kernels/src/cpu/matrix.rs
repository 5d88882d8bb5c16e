//! Weights as the CPU kernels read them.
//!
//! Sixteen rows are interleaved into a panel, so that a SIMD lane is one output row and walks the
//! columns in order. No sum ever crosses lanes, which makes a row's result independent of the
//! tile that it is computed in. Two panels make a strip, the unit of parallel work.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::bf16;

use super::affine;
use super::blocks::{Bf16Block, Block, Header, for_format};
use super::handle::Cpu;
use super::memory::Region;
use super::pool::Disjoint;
use super::simd::{LANES, kernel};
use crate::format::BLOCK;
use crate::mlp::Piece;
use crate::tensor::{RowReader, Source, TensorRow, bias_of, check_forms};
use crate::{CodedRow, Error, MatrixShape, Result};

#[inline(always)]
fn pack_row<B: Block>(row: &CodedRow, lane: usize, blocks: &mut [B]) {
    for (index, block) in blocks.iter_mut().enumerate() {
        let (codes, span) = row.block(index);
        block.set(lane, codes, span);
    }
}

kernel! {
    /// Packs the rows of one panel into `out`. Returns `None` if a weight does not fit the format.
    fn pack_panel(
        _simd,
        shape: MatrixShape,
        sources: &[Source],
        reader: &mut RowReader,
        out: &mut [u8],
    ) -> Option<()> {
        let (header, rest) = out.split_at_mut(shape.format.header_bytes());
        let block_bytes = shape.columns.div_ceil(BLOCK) * shape.format.block_bytes();
        for (lane, source) in sources.iter().enumerate() {
            // Padding keeps its zero bytes, which mean zero in every format.
            let Some(TensorRow { tensor, row: index }) = *source else { continue };
            for_format!(
                shape.format,
                {
                    let row = reader.floats(tensor, index);
                    for (block, values) in cast_slice_mut(rest).iter_mut().zip(row) {
                        Bf16Block::set(block, lane, values).then_some(())?;
                    }
                },
                format => affine::pack_row(format, reader.affine(format, tensor, index)?, lane, rest)?,
                {
                    let row = reader.coded(tensor, index)?;
                    pack_row::<B>(row, lane, cast_slice_mut(&mut rest[..block_bytes]));
                    if let [Header { scales, palette }] = cast_slice_mut(header) {
                        (scales[lane], *palette) = (row.scale.to_bits(), row.palette);
                    }
                }
            );
        }
        Some(())
    }
}

pub struct Matrix {
    pub(super) shape: MatrixShape,
    /// The biases of each strip, or empty if there are none.
    pub(super) bias: Vec<[f32; BLOCK]>,
    /// The weights, in one part for each NUMA node. All parts but the last have `part_panels`
    /// panels.
    parts: Vec<Region>,
    part_panels: usize,
    panel_bytes: usize,
}

impl Matrix {
    pub(super) fn zeros(cpu: &Cpu, shape: MatrixShape) -> Result<Self> {
        let MatrixShape { rows, columns, format, has_bias } = shape;
        let (strips, panel_bytes) = (rows.div_ceil(BLOCK), format.panel_bytes(columns));
        let (part_panels, mut parts) = (2 * strips.div_ceil(cpu.arenas.len()).max(1), Vec::new());
        for (node, first) in (0..2 * strips).step_by(part_panels).enumerate() {
            let mut part =
                cpu.arenas[node].allocate(part_panels.min(2 * strips - first) * panel_bytes)?;
            cpu.pool.nodes().place(node, part.bytes_mut());
            parts.push(part);
        }
        let bias = vec![[0.0; BLOCK]; if has_bias { strips } else { 0 }];
        Ok(Self { shape, bias, parts, part_panels, panel_bytes })
    }

    /// Packs `sources` from row `first` on, which must start a panel. Every source must have the
    /// matrix's columns.
    pub(super) fn write(&mut self, cpu: &Cpu, first: usize, sources: &[Source]) -> Result<()> {
        let Self { part_panels, panel_bytes, shape, .. } = *self;
        check_forms(sources, shape.format, shape.columns)?;
        let biases = self.bias.as_flattened_mut().iter_mut().skip(first);
        biases.zip(sources).for_each(|(bias, source)| *bias = bias_of(source));
        let panels: Vec<_> = (first / LANES..).zip(sources.chunks(LANES)).collect();
        let parts: Vec<_> =
            self.parts.iter_mut().map(|part| Disjoint::new(part.bytes_mut())).collect();
        let fits = AtomicBool::new(true);
        cpu.pool.run(panels.len(), |range| {
            let mut reader = RowReader::new(shape.format, shape.columns);
            for &(panel, sources) in &panels[range] {
                // SAFETY: each panel belongs to one task.
                let out = unsafe {
                    parts[panel / part_panels].slice(panel % part_panels * panel_bytes, panel_bytes)
                };
                if pack_panel(cpu.isa, shape, sources, &mut reader, out).is_none() {
                    fits.store(false, Relaxed);
                }
            }
        });
        fits.into_inner().then_some(()).ok_or(Error::NonFinite(shape.format.name()))
    }

    pub(crate) fn piece(&self, piece: Piece) -> &[u8] {
        match piece {
            Piece::Weights(panel) => self.panel_bytes(panel, 1),
            Piece::Biases(panel) => cast_slice(&self.bias.as_flattened()[panel * LANES..][..LANES]),
        }
    }

    pub(super) fn piece_mut(&mut self, piece: Piece) -> &mut [u8] {
        match piece {
            Piece::Weights(panel) => {
                let part = self.parts[panel / self.part_panels].bytes_mut();
                &mut part[panel % self.part_panels * self.panel_bytes..][..self.panel_bytes]
            }
            Piece::Biases(panel) => {
                cast_slice_mut(&mut self.bias.as_flattened_mut()[panel * LANES..][..LANES])
            }
        }
    }

    /// Returns the NUMA node that holds a strip.
    pub(super) fn node_of(&self, strip: usize) -> usize {
        2 * strip / self.part_panels
    }

    pub(super) fn strips(&self) -> usize {
        self.shape.rows.div_ceil(BLOCK)
    }

    #[inline(always)]
    fn panel_bytes(&self, first: usize, count: usize) -> &[u8] {
        let start = first % self.part_panels * self.panel_bytes;
        &self.parts[first / self.part_panels].bytes()[start..][..count * self.panel_bytes]
    }

    #[inline(always)]
    pub(super) fn strip_bytes(&self, strip: usize) -> &[u8] {
        self.panel_bytes(2 * strip, 2)
    }

    /// Returns a panel's header and blocks. `B` must be the block type of this matrix's format.
    #[inline(always)]
    pub(super) fn panel<B: Pod>(&self, index: usize) -> (Option<&Header>, &[B]) {
        let (header, rest) = self.panel_bytes(index, 1).split_at(self.shape.format.header_bytes());
        let blocks = &rest[..self.shape.columns.div_ceil(BLOCK) * size_of::<B>()];
        (cast_slice(header).first(), cast_slice(blocks))
    }

    fn coded_row<B: Block>(&self, row: usize) -> CodedRow {
        let (format, lane) = (self.shape.format, row % LANES);
        let (header, blocks) = self.panel::<B>(row / LANES);
        let mut row = CodedRow::new(format, self.shape.columns);
        for (start, block) in (0..).step_by(BLOCK).zip(blocks) {
            let (codes, span) = block.get(lane);
            row.codes[start..][..BLOCK].copy_from_slice(&codes);
            row.spans[(start + BLOCK - 1) / format.span()] = span;
        }
        if let Some(Header { scales, palette }) = header {
            (row.scale, row.palette) = (bf16::from_bits(scales[lane]), *palette);
        }
        row
    }

    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        for_format!(
            self.shape.format,
            {
                let blocks = self.panel::<Bf16Block>(row / LANES).1;
                for (at, out) in out.iter_mut().enumerate() {
                    *out = blocks[at / BLOCK].weight(row % LANES, at % BLOCK);
                }
            },
            format => affine::read_row(format, self.panel_bytes(row / LANES, 1), row % LANES, out),
            {
                let row = self.coded_row::<B>(row);
                out.iter_mut().enumerate().for_each(|(column, out)| *out = row.weight(column));
            }
        )
    }
}
