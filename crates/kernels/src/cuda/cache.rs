//! One layer's pages, with the kernels that read them.

use std::ops::RangeInclusive;

use super::buffer::Buffer;
use super::driver::{Address, Kernel};
use super::handle::Cuda;
use super::programs::{self, HeadLayout};
use crate::error::{check_index, check_shape};
use crate::{PAGE_TOKENS, PageFormat, PageLayout, Result};

pub struct Cache {
    pub(super) layout: PageLayout,
    pub(super) pages: usize,
    page_bytes: usize,
    pub(super) memory: Buffer,
    pub(super) kernels: [Kernel; 2],
}

/// Returns the bytes of a page, as `attention.cu` or `recurrence.cu` lays it out.
pub(super) fn page_bytes(format: PageFormat) -> usize {
    let elements = match format.layout {
        PageLayout::Attention(shape) => {
            let HeadLayout { sides, row_width, .. } = HeadLayout::of(&shape);
            shape.kv_heads * sides * PAGE_TOKENS * row_width
        }
        PageLayout::Recurrent(shape) => {
            shape.key_width * shape.output_width() + shape.kept_rows() * shape.input_width()
        }
    };
    elements * format.element.bytes()
}

impl Cache {
    pub(super) fn new(cuda: &Cuda, format: PageFormat, pages: usize) -> Result<Self> {
        let layout = format.checked()?;
        let kernels = cuda.cache_kernels(&match layout {
            PageLayout::Attention(shape) => programs::attention(&shape)?,
            PageLayout::Recurrent(shape) => programs::recurrence(&shape)?,
        })?;
        let page_bytes = page_bytes(format);
        let memory = Buffer::new(&cuda.queue, pages.saturating_mul(page_bytes))?;
        Ok(Self { layout, pages, page_bytes, memory, kernels })
    }

    fn page_address(&self, page: u32) -> Result<Address> {
        check_index("move pages", "page", page as usize, self.pages)?;
        Ok(self.memory.address + u64::from(page) * self.page_bytes as u64)
    }

    pub(super) fn export(&self, cuda: &Cuda, pages: &[u32]) -> Result<Vec<u8>> {
        let addresses: Result<Vec<_>> = pages.iter().map(|&page| self.page_address(page)).collect();
        let mut bytes = vec![0; pages.len() * self.page_bytes];
        cuda.queue.download(addresses?.into_iter().zip(bytes.chunks_mut(self.page_bytes)))?;
        Ok(bytes)
    }

    pub(super) fn wipe(&mut self, cuda: &Cuda, pages: RangeInclusive<u32>) -> Result<()> {
        let (first, _last) = (self.page_address(*pages.start())?, self.page_address(*pages.end())?);
        cuda.queue.wipe(first, pages.count() * self.page_bytes)
    }

    pub(super) fn import(&mut self, cuda: &Cuda, page: u32, bytes: &[u8]) -> Result<()> {
        check_shape("import_page", "bytes", self.page_bytes, bytes.len())?;
        cuda.queue.upload(self.page_address(page)?, bytes)
    }
}
