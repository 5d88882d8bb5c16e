//! One layer's keys and values, as f16 in pages of sixteen positions.
//!
//! Within a page and head, keys are stored element by element with a position per lane, and values
//! position by position with an element per lane. So both products of attention sum along lanes.

use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::MmapMut;

use super::batch::Batch;
use super::memory::reserve;
use super::rows::Rows;
use super::simd::LANES;
use crate::error::{check_index, check_shape};
use crate::{AttentionShape, PAGE_TOKENS, Result};

pub(super) type HalfVector = [u16; LANES];

const _: () = assert!(PAGE_TOKENS == LANES);

pub struct Cache {
    pub(super) shape: AttentionShape,
    pages: usize,
    /// Reserved at once, but resident only where written.
    memory: MmapMut,
}

/// Vectors in one position's values.
pub(super) fn value_vectors(shape: &AttentionShape) -> usize {
    shape.head_width.div_ceil(LANES)
}

fn head_vectors(shape: &AttentionShape) -> usize {
    shape.head_width + PAGE_TOKENS * value_vectors(shape)
}

pub(super) fn page_bytes(shape: &AttentionShape) -> usize {
    shape.kv_heads * head_vectors(shape) * size_of::<HalfVector>()
}

impl Cache {
    pub(super) fn new(shape: &AttentionShape, pages: usize) -> Result<Self> {
        let memory = reserve(pages.saturating_mul(page_bytes(shape)))?;
        Ok(Self { shape: *shape, pages, memory })
    }

    fn head_range(&self, page: u32, head: usize) -> std::ops::Range<usize> {
        let bytes = head_vectors(&self.shape) * size_of::<HalfVector>();
        let start = (page as usize * self.shape.kv_heads + head) * bytes;
        start..start + bytes
    }

    /// The keys and the values of one head in one page.
    #[inline(always)]
    pub(super) fn head(&self, page: u32, head: usize) -> (&[HalfVector], &[HalfVector]) {
        bytemuck::cast_slice(&self.memory[self.head_range(page, head)])
            .split_at(self.shape.head_width)
    }

    fn page_range(&self, page: u32) -> Result<std::ops::Range<usize>> {
        check_index("move pages", "page", page as usize, self.pages)?;
        Ok(self.head_range(page, 0).start..self.head_range(page + 1, 0).start)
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

    pub(super) fn check(&self, operation: &'static str, qkv: &Rows, batch: &Batch) -> Result<()> {
        batch.positions.check_rows(operation, (qkv.count, qkv.width), &self.shape)?;
        batch.positions.check_pages(operation, self.pages)
    }

    pub(super) fn append(&mut self, qkv: &Rows, batch: &Batch) -> Result<()> {
        self.check("append", qkv, batch)?;
        check_shape("append", "width", self.shape.qkv_width(), qkv.width)?;
        let shape = self.shape;
        let mut halves = vec![f16::ZERO; 2 * shape.kv_width()];
        for (row, &(segment, position)) in batch.positions.rows.iter().enumerate() {
            halves.convert_from_f32_slice(&qkv.row(row)[shape.query_width()..]);
            let (keys, values) = halves.split_at(shape.kv_width());
            let page = batch.positions.segments[segment].pages[position / PAGE_TOKENS];
            let slot = position % PAGE_TOKENS;
            let heads = keys.chunks(shape.head_width).zip(values.chunks(shape.head_width));
            for (head, (key, value)) in heads.enumerate() {
                let range = self.head_range(page, head);
                let stored: &mut [HalfVector] = bytemuck::cast_slice_mut(&mut self.memory[range]);
                let (keys, values) = stored.split_at_mut(shape.head_width);
                keys.iter_mut().zip(key).for_each(|(lanes, key)| lanes[slot] = key.to_bits());
                let values = values[slot * value_vectors(&shape)..].as_flattened_mut();
                values[..shape.head_width].copy_from_slice(value.reinterpret_cast());
            }
        }
        Ok(())
    }
}
