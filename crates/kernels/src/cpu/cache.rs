//! One layer's pages: keys and values as f16 for sixteen positions, or one recurrent state.
//!
//! Within a page and head, keys are stored element by element with a position per lane, and values
//! position by position with an element per lane. So both products of attention sum along lanes. A
//! latent is both key and value, and is stored once, as values are.
//!
//! A cache of rows is laid out as [`RowsLayout`] says, and one of 8-bit codes as `q8_cache.rs` does.
//!
//! A recurrent page has each value head's matrix, and then the inputs that the state keeps. A
//! matrix is stored in tiles of value columns, each with a row for every key column.

use std::ops::{Range, RangeInclusive};

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use memmap2::MmapMut;

use super::batch::Batch;
use super::handle::Cpu;
use super::memory::reserve;
use super::pool::Disjoint;
use super::q8_cache;
use super::rows::Rows;
use super::simd::LANES;
use crate::batch::RowPosition;
use crate::error::{check_index, check_shape};
use crate::{
    AttentionShape, DeltaShape, Element, PAGE_TOKENS, PageFormat, PageLayout, Result, RowsLayout,
};

pub(super) type HalfVector = [u16; LANES];

const _: () = assert!(PAGE_TOKENS == LANES);

pub struct Cache {
    pub(super) layout: PageLayout,
    pub(super) element: Element,
    pub(super) pages: usize,
    page_bytes: usize,
    /// The size of one KV head's part of a page, if the layout has such parts.
    head_bytes: usize,
    /// The pages, which are reserved at once but resident only where they are written.
    pub(super) memory: MmapMut,
}

/// Returns the number of SIMD vectors in one position's values.
pub(super) fn value_vectors(shape: &AttentionShape) -> usize {
    shape.head_width.div_ceil(LANES)
}

fn key_vectors(shape: &AttentionShape) -> usize {
    if shape.latent_width.is_some() { 0 } else { shape.head_width }
}

fn head_elements(shape: &AttentionShape) -> usize {
    (key_vectors(shape) + PAGE_TOKENS * value_vectors(shape)) * LANES
}

fn head_bytes(shape: &AttentionShape, element: Element) -> usize {
    match element {
        Element::Q8 => q8_cache::head_bytes(shape.head_width),
        _ => head_elements(shape) * element.bytes(),
    }
}

/// Splits one head's part of a page of f16.
#[inline(always)]
pub(super) fn keys_and_values<'a>(
    shape: &AttentionShape,
    head: &'a [u8],
) -> (&'a [HalfVector], &'a [HalfVector]) {
    bytemuck::cast_slice(head).split_at(key_vectors(shape))
}

/// Returns the byte range of one part of the row with this index in the whole cache.
#[inline(always)]
fn part_range(layout: RowsLayout, row: usize, part: usize) -> Range<usize> {
    let bytes = layout.part_stride() * size_of::<f16>();
    let start = (row * layout.parts + part) * bytes;
    start..start + bytes
}

/// The vectors in a tile of a recurrent state: enough sums at once to hide the latency of each.
pub(super) const TILE_VECTORS: usize = 4;

pub(super) const TILE_COLUMNS: usize = TILE_VECTORS * LANES;

/// Returns the number of elements in one head's recurrent state, padded to whole tiles.
pub(super) fn state_head_elements(shape: &DeltaShape) -> usize {
    shape.key_width * shape.value_width.next_multiple_of(TILE_COLUMNS)
}

/// Returns the number of elements in a recurrent page: all heads' states, and the kept inputs.
pub(super) fn state_page_elements(shape: &DeltaShape) -> usize {
    let kept = shape.kept_rows() * shape.input_width();
    shape.value_heads * state_head_elements(shape) + kept.next_multiple_of(LANES)
}

/// Returns the offset in the cache, in elements, at which a page keeps the input of `position`.
pub(super) fn kept_input_offset(shape: &DeltaShape, page: u32, position: usize) -> usize {
    let start =
        page as usize * state_page_elements(shape) + shape.value_heads * state_head_elements(shape);
    start + position % shape.kept_rows() * shape.input_width()
}

pub(super) fn page_bytes(format: PageFormat) -> usize {
    let elements = match format.layout {
        PageLayout::Attention(shape) => return shape.kv_heads * head_bytes(&shape, format.element),
        PageLayout::Sparse(shape) => shape.rows_layout().page_elements(),
        PageLayout::Rows(layout) => layout.page_elements(),
        PageLayout::Recurrent(shape) => state_page_elements(&shape),
    };
    elements * format.element.bytes()
}

impl Cache {
    pub(super) fn new(format: PageFormat, pages: usize) -> Result<Self> {
        let layout = format.checked()?;
        let page_bytes = page_bytes(format);
        let memory = reserve(pages.saturating_mul(page_bytes))?;
        let head_bytes = layout.attention().map_or(0, |shape| head_bytes(&shape, format.element));
        Ok(Self { layout, element: format.element, pages, page_bytes, head_bytes, memory })
    }

    pub(super) fn resize(&mut self, pages: usize) -> Result<()> {
        let mut memory = reserve(pages.saturating_mul(self.page_bytes))?;
        let kept = pages.min(self.pages) * self.page_bytes;
        memory[..kept].copy_from_slice(&self.memory[..kept]);
        (self.memory, self.pages) = (memory, pages);
        Ok(())
    }

    #[inline(always)]
    fn head_range(&self, page: u32, head: usize) -> Range<usize> {
        let start = page as usize * self.page_bytes + head * self.head_bytes;
        start..start + self.head_bytes
    }

    #[inline(always)]
    pub(super) fn head_bytes(&self, page: u32, head: usize) -> &[u8] {
        &self.memory[self.head_range(page, head)]
    }

    #[inline(always)]
    pub(super) fn part(&self, layout: RowsLayout, row: usize, part: usize) -> &[HalfVector] {
        bytemuck::cast_slice(&self.memory[part_range(layout, row, part)])
    }

    fn page_range(&self, page: u32) -> Result<Range<usize>> {
        check_index("move pages", "page", page as usize, self.pages)?;
        let start = page as usize * self.page_bytes;
        Ok(start..start + self.page_bytes)
    }

    pub(super) fn export(&self, pages: &[u32]) -> Result<Vec<u8>> {
        let pages = pages.iter().map(|&page| Ok(&self.memory[self.page_range(page)?]));
        Ok(pages.collect::<Result<Vec<_>>>()?.concat())
    }

    pub(super) fn import(&mut self, page: u32, bytes: &[u8]) -> Result<()> {
        let range = self.page_range(page)?;
        check_shape("import_page", "bytes", range.len(), bytes.len())?;
        self.memory[range].copy_from_slice(bytes);
        Ok(())
    }

    pub(super) fn wipe(&mut self, pages: RangeInclusive<u32>) -> Result<()> {
        let (first, last) = (self.page_range(*pages.start())?, self.page_range(*pages.end())?);
        self.memory[first.start..last.end.max(first.start)].fill(0);
        Ok(())
    }

    pub(super) fn append_rows(&mut self, rows: &Rows, batch: &Batch) -> Result<()> {
        let (layout, batch) = (self.layout.rows()?, &batch.positions);
        layout.check_append(batch, rows.shape(), self.pages)?;
        for (row, &RowPosition { segment, position }) in batch.rows.iter().enumerate() {
            if !(position + 1).is_multiple_of(layout.ratio) {
                continue;
            }
            let index = layout.row_of(&batch.segments[segment].pages, position / layout.ratio);
            let parts = rows.row(row)[rows.width - layout.width()..].chunks(layout.part_width);
            for (part, values) in parts.enumerate() {
                let range = part_range(layout, index, part);
                let stored: &mut [u16] = bytemuck::cast_slice_mut(&mut self.memory[range]);
                stored[..values.len()].reinterpret_cast_mut::<f16>().convert_from_f32_slice(values);
            }
        }
        Ok(())
    }

    pub(super) fn append(&mut self, cpu: &Cpu, qkv: &Rows, batch: &Batch) -> Result<()> {
        let (shape, batch) = (&self.layout.attention()?, &batch.positions);
        let cached = shape.cached_width();
        shape.check("append", batch, qkv.shape(), cached, self.pages)?;
        let page_of = |&row: &usize| {
            let RowPosition { segment, position } = batch.rows[row];
            batch.segments[segment].pages[position / PAGE_TOKENS] as usize
        };
        let mut rows = Vec::from_iter(0..batch.rows.len());
        rows.sort_by_key(page_of);
        let pages: Vec<_> = rows.chunk_by(|a, b| page_of(a) == page_of(b)).collect();
        let Self { element, page_bytes, head_bytes, .. } = *self;
        let memory = Disjoint::new(&mut self.memory);
        cpu.pool.run(pages.len(), |range| {
            let mut halves = vec![f16::ZERO; shape.head_width];
            let mut scratch = vec![[0.0; LANES]; q8_cache::runs(shape.head_width)];
            for row in pages[range].iter().copied().flatten() {
                let keys = &qkv.row(*row)[qkv.width - cached..];
                let values = &keys[cached - shape.kv_width()..];
                let slot = batch.rows[*row].position % PAGE_TOKENS;
                // SAFETY: each page belongs to one task.
                let page = unsafe { memory.slice(page_of(row) * page_bytes, page_bytes) };
                let heads = keys.chunks(shape.head_width).zip(values.chunks(shape.head_width));
                for ((key, value), stored) in heads.zip(page.chunks_mut(head_bytes)) {
                    match element {
                        Element::Q8 => {
                            q8_cache::store(cpu.isa, key, value, slot, &mut scratch, stored)
                        }
                        _ => store_halves(shape, [key, value], slot, &mut halves, stored),
                    }
                }
            }
        });
        Ok(())
    }
}

fn store_halves(
    shape: &AttentionShape,
    [key, value]: [&[f32]; 2],
    slot: usize,
    halves: &mut [f16],
    head: &mut [u8],
) {
    let stored: &mut [HalfVector] = bytemuck::cast_slice_mut(head);
    let (keys, values) = stored.split_at_mut(key_vectors(shape));
    halves.convert_from_f32_slice(key);
    keys.iter_mut().zip(halves).for_each(|(lanes, key)| lanes[slot] = key.to_bits());
    let values = &mut values[slot * value_vectors(shape)..].as_flattened_mut()[..value.len()];
    values.reinterpret_cast_mut::<f16>().convert_from_f32_slice(value);
}
