//! One layer's pages: keys and values as f16 for sixteen positions, or one recurrent state.
//!
//! Within a page and head, keys are stored element by element with a position per lane, and values
//! position by position with an element per lane. So both products of attention sum along lanes. A
//! latent is both key and value, and is stored once, as values are.
//!
//! A recurrent page has each value head's matrix, and then the inputs that the state keeps. A
//! matrix is stored in tiles of value columns, each with a row for every key column.

use std::ops::{Range, RangeInclusive};

use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::MmapMut;

use super::batch::Batch;
use super::memory::reserve;
use super::rows::Rows;
use super::simd::LANES;
use crate::batch::RowPosition;
use crate::error::{check_index, check_shape};
use crate::{AttentionShape, DeltaShape, PAGE_TOKENS, PageFormat, PageLayout, Result};

pub(super) type HalfVector = [u16; LANES];

const _: () = assert!(PAGE_TOKENS == LANES);

pub struct Cache {
    pub(super) layout: PageLayout,
    pub(super) pages: usize,
    page_bytes: usize,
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

/// Returns the byte range of one head in one page. The attention kernels read f16 only.
fn head_range(shape: &AttentionShape, page: u32, head: usize) -> Range<usize> {
    let bytes = head_elements(shape) * size_of::<f16>();
    let start = (page as usize * shape.kv_heads + head) * bytes;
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
        PageLayout::Attention(shape) => shape.kv_heads * head_elements(&shape),
        PageLayout::Recurrent(shape) => state_page_elements(&shape),
    };
    elements * format.element.bytes()
}

impl Cache {
    pub(super) fn new(format: PageFormat, pages: usize) -> Result<Self> {
        let layout = format.checked()?;
        let page_bytes = page_bytes(format);
        let memory = reserve(pages.saturating_mul(page_bytes))?;
        Ok(Self { layout, pages, page_bytes, memory })
    }

    /// Returns the keys and the values of one head in one page.
    #[inline(always)]
    pub(super) fn head(
        &self,
        shape: &AttentionShape,
        page: u32,
        head: usize,
    ) -> (&[HalfVector], &[HalfVector]) {
        bytemuck::cast_slice(&self.memory[head_range(shape, page, head)])
            .split_at(key_vectors(shape))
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

    pub(super) fn append(&mut self, qkv: &Rows, batch: &Batch) -> Result<()> {
        let (shape, batch) = (&self.layout.attention()?, &batch.positions);
        let cached = shape.cached_width();
        shape.check("append", batch, qkv.shape(), cached, self.pages)?;
        let mut halves = vec![f16::ZERO; cached];
        for (row, &RowPosition { segment, position }) in batch.rows.iter().enumerate() {
            halves.convert_from_f32_slice(&qkv.row(row)[qkv.width - cached..]);
            let values = &halves[cached - shape.kv_width()..];
            let page = batch.segments[segment].pages[position / PAGE_TOKENS];
            let slot = position % PAGE_TOKENS;
            let heads = halves.chunks(shape.head_width).zip(values.chunks(shape.head_width));
            for (head, (key, value)) in heads.enumerate() {
                let range = head_range(shape, page, head);
                let stored: &mut [HalfVector] = bytemuck::cast_slice_mut(&mut self.memory[range]);
                let (keys, values) = stored.split_at_mut(key_vectors(shape));
                keys.iter_mut().zip(key).for_each(|(lanes, key)| lanes[slot] = key.to_bits());
                let values = values[slot * value_vectors(shape)..].as_flattened_mut();
                values[..shape.head_width].copy_from_slice(value.reinterpret_cast());
            }
        }
        Ok(())
    }
}
