//! One layer's pages: keys and values as f16 for sixteen positions, or one recurrent state.
//!
//! Within a page and head, keys are stored element by element with a position per lane, and values
//! position by position with an element per lane. So both products of attention sum along lanes. A
//! latent is both key and value, and is stored once, as values are.

use std::ops::{Range, RangeInclusive};

use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::MmapMut;

use super::batch::Batch;
use super::memory::reserve;
use super::recurrence;
use super::rows::Rows;
use super::simd::LANES;
use crate::error::{check_index, check_shape};
use crate::{AttentionShape, PAGE_TOKENS, PageLayout, Result};

pub(super) type HalfVector = [u16; LANES];

const _: () = assert!(PAGE_TOKENS == LANES);

pub struct Cache {
    pub(super) layout: PageLayout,
    pub(super) pages: usize,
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

fn head_bytes(shape: &AttentionShape) -> usize {
    (key_vectors(shape) + PAGE_TOKENS * value_vectors(shape)) * size_of::<HalfVector>()
}

fn head_range(shape: &AttentionShape, page: u32, head: usize) -> Range<usize> {
    let start = (page as usize * shape.kv_heads + head) * head_bytes(shape);
    start..start + head_bytes(shape)
}

pub(super) fn page_bytes(layout: PageLayout) -> usize {
    match layout {
        PageLayout::Attention(shape) => shape.kv_heads * head_bytes(&shape),
        PageLayout::Recurrent(shape) => recurrence::page_floats(&shape) * size_of::<f32>(),
    }
}

impl Cache {
    pub(super) fn new(layout: PageLayout, pages: usize) -> Result<Self> {
        let memory = reserve(pages.saturating_mul(page_bytes(layout)))?;
        Ok(Self { layout, pages, memory })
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
        let bytes = page_bytes(self.layout);
        Ok(page as usize * bytes..(page as usize + 1) * bytes)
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
        batch.check_attention("append", (qkv.count, qkv.width), (shape, cached), self.pages)?;
        let mut halves = vec![f16::ZERO; cached];
        for (row, &(segment, position)) in batch.rows.iter().enumerate() {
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
