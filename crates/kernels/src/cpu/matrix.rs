//! Weights as the CPU kernels read them.
//!
//! Sixteen rows are interleaved into a panel, so that a SIMD lane is one output row and walks the
//! columns in order. No sum ever crosses lanes, which makes a row's result independent of the
//! tile that it is computed in. Two panels make a strip, the unit of parallel work.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Cpu;
use super::blocks::{Bf16Block, Block, Mxfp4Block, Q4Block, Q8Block};
use super::memory::Region;
use super::pool::Disjoint;
use super::simd::{LANES, kernel};
use crate::error::check_shape;
use crate::format::BLOCK;
use crate::tensor::{Source, bias_of};
use crate::{Error, MatrixShape, Result, WeightFormat};

#[inline(always)]
fn pack_panel_as<B: Block>(sources: &[Source], row: &mut [[f32; BLOCK]], out: &mut [u8]) -> bool {
    let blocks: &mut [B] = bytemuck::cast_slice_mut(out);
    let mut fits = true;
    for (lane, source) in sources.iter().enumerate() {
        // Padding keeps its zero bytes, which mean zero in every format.
        let Some((tensor, index)) = source else { continue };
        tensor.read_row(*index, row.as_flattened_mut());
        for (block, values) in blocks.iter_mut().zip(&*row) {
            fits &= block.pack(lane, values);
        }
    }
    fits
}

kernel! {
    fn pack_panel(
        _simd,
        format: WeightFormat,
        sources: &[Source],
        row: &mut [[f32; BLOCK]],
        out: &mut [u8],
    ) -> bool {
        match format {
            WeightFormat::Bf16 => pack_panel_as::<Bf16Block>(sources, row, out),
            WeightFormat::Q8 => pack_panel_as::<Q8Block>(sources, row, out),
            WeightFormat::Q4 => pack_panel_as::<Q4Block>(sources, row, out),
            WeightFormat::Mxfp4 => pack_panel_as::<Mxfp4Block>(sources, row, out),
        }
    }
}

pub struct Matrix {
    pub(super) shape: MatrixShape,
    /// For each strip, or empty.
    pub(super) bias: Vec<[f32; BLOCK]>,
    /// One for each NUMA node, and all but the last with `part_panels`.
    parts: Vec<Region>,
    part_panels: usize,
    panel_bytes: usize,
}

impl Matrix {
    pub(super) fn zeros(cpu: &Cpu, shape: MatrixShape) -> Result<Self> {
        let MatrixShape { rows, columns, format, has_bias } = shape;
        let (strips, panel_bytes) = (rows.div_ceil(BLOCK), format.matrix_bytes(BLOCK, columns) / 2);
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

    /// Every source must have the matrix's columns, and `first` must start a panel.
    pub(super) fn write(&mut self, cpu: &Cpu, first: usize, sources: &[Source]) -> Result<()> {
        let Self { part_panels, panel_bytes, shape: MatrixShape { columns, format, .. }, .. } =
            *self;
        let biases = self.bias.as_flattened_mut().iter_mut().skip(first);
        biases.zip(sources).for_each(|(bias, source)| *bias = bias_of(source));
        let panels: Vec<_> = (first / LANES..).zip(sources.chunks(LANES)).collect();
        let parts: Vec<_> =
            self.parts.iter_mut().map(|part| Disjoint::new(part.bytes_mut())).collect();
        let fits = AtomicBool::new(true);
        cpu.pool.run(panels.len(), |range| {
            let mut row = vec![[0.0; BLOCK]; columns.div_ceil(BLOCK)];
            for &(panel, sources) in &panels[range] {
                // SAFETY: each panel belongs to one task.
                let out = unsafe {
                    parts[panel / part_panels].slice(panel % part_panels * panel_bytes, panel_bytes)
                };
                if !pack_panel(cpu.isa, format, sources, &mut row, out) {
                    fits.store(false, Relaxed);
                }
            }
        });
        fits.into_inner().then_some(()).ok_or(Error::NonFinite(format.name()))
    }

    pub(super) fn import(cpu: &Cpu, shape: MatrixShape, mut packed: &[u8]) -> Result<Self> {
        check_shape("import_mlp", "bytes", shape.bytes(), packed.len())?;
        let mut matrix = Self::zeros(cpu, shape)?;
        let parts = matrix.parts.iter_mut().map(Region::bytes_mut);
        for out in parts.chain([bytemuck::cast_slice_mut(&mut matrix.bias)]) {
            let (piece, rest) = packed.split_at(out.len());
            out.copy_from_slice(piece);
            packed = rest;
        }
        Ok(matrix)
    }

    pub(super) fn export(&self, out: &mut Vec<u8>) {
        self.parts.iter().for_each(|part| out.extend_from_slice(part.bytes()));
        out.extend_from_slice(bytemuck::cast_slice(&self.bias));
    }

    /// The NUMA node that holds it.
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

    /// `B` must be the block of this matrix's format.
    #[inline(always)]
    pub(super) fn panel<B: Block>(&self, index: usize) -> &[B] {
        bytemuck::cast_slice(self.panel_bytes(index, 1))
    }

    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        fn read<B: Block>(panel: &[B], lane: usize, out: &mut [f32]) {
            for (column, value) in out.iter_mut().enumerate() {
                *value = panel[column / BLOCK].weight(lane, column % BLOCK);
            }
        }
        let (panel, lane) = (row / LANES, row % LANES);
        match self.shape.format {
            WeightFormat::Bf16 => read::<Bf16Block>(self.panel(panel), lane, out),
            WeightFormat::Q8 => read::<Q8Block>(self.panel(panel), lane, out),
            WeightFormat::Q4 => read::<Q4Block>(self.panel(panel), lane, out),
            WeightFormat::Mxfp4 => read::<Mxfp4Block>(self.panel(panel), lane, out),
        }
    }
}
