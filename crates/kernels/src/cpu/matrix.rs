//! Weights as the CPU kernels read them.
//!
//! Sixteen rows are interleaved into a panel, so that a SIMD lane is one output row and walks the
//! columns in order. No sum ever crosses lanes, which makes a row's result independent of the
//! tile that it is computed in. Two panels make a strip, the unit of parallel work.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::Cpu;
use super::memory::Region;
use super::pool::Disjoint;
use super::simd::{LANES, kernel};
use crate::error::check_shape;
use crate::format::BLOCK;
use crate::operand::{Int8Block, largest_magnitude, round_small};
use crate::tensor::Source;
use crate::{Error, Result, WeightFormat};

/// 32 columns of a panel.
pub(super) trait Block: Pod {
    /// Stores one row's values. False if they do not fit the format.
    fn pack(&mut self, lane: usize, values: &[f32; BLOCK]) -> bool;
    fn weight(&self, lane: usize, column: usize) -> f32;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Bf16Block {
    /// Two columns per lane, the first in the low half.
    pub pairs: [[u32; LANES]; BLOCK / 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Q8Block {
    /// Four columns per lane, each in -127..=127.
    pub groups: [[[i8; 4]; LANES]; 8],
    pub scales: [u16; LANES],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Q4Block {
    /// Four columns per lane in the low nibbles and the next four in the high ones, each plus 8.
    pub groups: [[[u8; 4]; LANES]; 4],
    pub scales: [u16; LANES],
}

// SAFETY: all three are arrays of integers without padding.
unsafe impl Zeroable for Bf16Block {}
unsafe impl Pod for Bf16Block {}
unsafe impl Zeroable for Q8Block {}
unsafe impl Pod for Q8Block {}
unsafe impl Zeroable for Q4Block {}
unsafe impl Pod for Q4Block {}

impl Block for Bf16Block {
    #[inline(always)]
    fn pack(&mut self, lane: usize, values: &[f32; BLOCK]) -> bool {
        for (pair, &[first, second]) in self.pairs.iter_mut().zip(values.as_chunks().0) {
            let [first, second] = [first, second].map(|v| u32::from(bf16::from_f32(v).to_bits()));
            pair[lane] = first | second << 16;
        }
        bf16::from_f32(largest_magnitude(values)).is_finite()
    }

    fn weight(&self, lane: usize, column: usize) -> f32 {
        bf16::from_bits((self.pairs[column / 2][lane] >> (16 * (column % 2))) as u16).to_f32()
    }
}

impl Q8Block {
    #[inline(always)]
    pub fn level(&self, lane: usize, column: usize) -> i32 {
        self.groups[column / 4][lane][column % 4].into()
    }
}

impl Block for Q8Block {
    #[inline(always)]
    fn pack(&mut self, lane: usize, values: &[f32; BLOCK]) -> bool {
        let quantized = Int8Block::quantize(values);
        for (group, levels) in self.groups.iter_mut().zip(quantized.values.as_chunks().0) {
            group[lane] = *levels;
        }
        set_scale(&mut self.scales[lane], quantized.scale)
    }

    fn weight(&self, lane: usize, column: usize) -> f32 {
        self.level(lane, column) as f32 * f16::from_bits(self.scales[lane]).to_f32()
    }
}

impl Q4Block {
    #[inline(always)]
    pub fn level(&self, lane: usize, column: usize) -> i32 {
        let byte = self.groups[column / 8][lane][column % 4];
        i32::from((byte >> (column & 4)) & 0xf) - 8
    }
}

impl Block for Q4Block {
    /// The value of largest magnitude gets level -8, the end that has no mirror image. The scale
    /// is then fitted to the levels by least squares.
    #[inline(always)]
    fn pack(&mut self, lane: usize, values: &[f32; BLOCK]) -> bool {
        let largest = largest_magnitude(values);
        let positive = values.iter().fold(false, |found, &value| found | (value == largest));
        let mut scale = largest / if positive { -8.0 } else { 8.0 };
        let mut nibbles = [8_u8; BLOCK];
        if scale.is_normal() {
            let inverse = 1.0 / scale;
            let (mut along, mut norm) = ([0.0_f32; 8], 0);
            for (nibbles, values) in
                nibbles.as_chunks_mut::<8>().0.iter_mut().zip(values.as_chunks::<8>().0)
            {
                for index in 0..8 {
                    let level = round_small(values[index] * inverse).min(7);
                    nibbles[index] = (level + 8) as u8;
                    along[index] += values[index] * level as f32;
                    norm += level * level;
                }
            }
            scale = along.iter().sum::<f32>() / norm as f32;
        }
        for (group, eight) in self.groups.iter_mut().zip(nibbles.as_chunks::<8>().0) {
            group[lane] = std::array::from_fn(|index| eight[index] | eight[index + 4] << 4);
        }
        set_scale(&mut self.scales[lane], scale)
    }

    fn weight(&self, lane: usize, column: usize) -> f32 {
        self.level(lane, column) as f32 * f16::from_bits(self.scales[lane]).to_f32()
    }
}

#[inline(always)]
fn set_scale(slot: &mut u16, scale: f32) -> bool {
    let scale = f16::from_f32(scale);
    *slot = scale.to_bits();
    scale.is_finite()
}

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
        }
    }
}

pub struct Matrix {
    pub(super) format: WeightFormat,
    pub(super) rows: usize,
    pub(super) columns: usize,
    /// One for each NUMA node, and all but the last with `part_panels`.
    parts: Vec<Region>,
    part_panels: usize,
    panel_bytes: usize,
}

impl Matrix {
    fn zeros(cpu: &Cpu, (rows, columns): (usize, usize), format: WeightFormat) -> Result<Self> {
        let (strips, panel_bytes) = (rows.div_ceil(BLOCK), format.matrix_bytes(BLOCK, columns) / 2);
        let (part_panels, mut parts) = (2 * strips.div_ceil(cpu.arenas.len()).max(1), Vec::new());
        for (node, first) in (0..2 * strips).step_by(part_panels).enumerate() {
            let mut part =
                cpu.arenas[node].allocate(part_panels.min(2 * strips - first) * panel_bytes)?;
            cpu.pool.nodes().place(node, part.bytes_mut());
            parts.push(part);
        }
        Ok(Self { format, rows, columns, parts, part_panels, panel_bytes })
    }

    /// Every source must have `columns` columns.
    pub(super) fn pack(
        cpu: &Cpu,
        sources: &[Source],
        columns: usize,
        format: WeightFormat,
    ) -> Result<Self> {
        let mut matrix = Self::zeros(cpu, (sources.len(), columns), format)?;
        let Self { part_panels, panel_bytes, .. } = matrix;
        let panels: Vec<_> = sources.chunks(LANES).collect();
        let parts: Vec<_> =
            matrix.parts.iter_mut().map(|part| Disjoint::new(part.bytes_mut())).collect();
        let fits = AtomicBool::new(true);
        cpu.pool.run(panels.len(), |range| {
            let mut row = vec![[0.0; BLOCK]; columns.div_ceil(BLOCK)];
            for panel in range {
                // SAFETY: each panel belongs to one task.
                let out = unsafe {
                    parts[panel / part_panels].slice(panel % part_panels * panel_bytes, panel_bytes)
                };
                if !pack_panel(cpu.isa, format, panels[panel], &mut row, out) {
                    fits.store(false, Relaxed);
                }
            }
        });
        if !fits.into_inner() {
            return Err(Error::NonFinite(format.name()));
        }
        Ok(matrix)
    }

    pub(super) fn import(
        cpu: &Cpu,
        (rows, columns): (usize, usize),
        format: WeightFormat,
        packed: &[u8],
    ) -> Result<Self> {
        check_shape("import_mlp", "bytes", format.matrix_bytes(rows, columns), packed.len())?;
        let mut matrix = Self::zeros(cpu, (rows, columns), format)?;
        let pieces = packed.chunks((matrix.part_panels * matrix.panel_bytes).max(1));
        matrix
            .parts
            .iter_mut()
            .zip(pieces)
            .for_each(|(part, piece)| part.bytes_mut().copy_from_slice(piece));
        Ok(matrix)
    }

    pub(super) fn export(&self, out: &mut Vec<u8>) {
        self.parts.iter().for_each(|part| out.extend_from_slice(part.bytes()));
    }

    /// The NUMA node that holds it.
    pub(super) fn node_of(&self, strip: usize) -> usize {
        2 * strip / self.part_panels
    }

    pub(super) fn strips(&self) -> usize {
        self.rows.div_ceil(BLOCK)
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
        match self.format {
            WeightFormat::Bf16 => read::<Bf16Block>(self.panel(panel), lane, out),
            WeightFormat::Q8 => read::<Q8Block>(self.panel(panel), lane, out),
            WeightFormat::Q4 => read::<Q4Block>(self.panel(panel), lane, out),
        }
    }
}
