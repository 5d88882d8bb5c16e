//! One layer's pages, with the kernels that read them.

use std::ops::RangeInclusive;

use super::buffer::Buffer;
use super::driver::{Address, Kernel};
use super::handle::Cuda;
use super::programs::{self, HeadLayout};
use crate::error::{check_index, check_shape};
use crate::{Element, Error, PAGE_TOKENS, PageFormat, PageLayout, Result};

pub struct Cache {
    pub(super) layout: PageLayout,
    pub(super) pages: usize,
    page_bytes: usize,
    pub(super) memory: Buffer,
    /// A cache of rows has no kernels of its own.
    kernels: Option<[Kernel; 2]>,
}

/// Returns the bytes of a page, as `attention.cu` or `recurrence.cu` lays it out.
pub(super) fn page_bytes(format: PageFormat) -> usize {
    let elements = match format.layout {
        PageLayout::Attention(shape) => {
            let HeadLayout { sides, row_width, .. } = HeadLayout::of(&shape);
            shape.kv_heads * sides * PAGE_TOKENS * row_width
        }
        PageLayout::Sparse(shape) => shape.rows_layout().page_elements(),
        PageLayout::Rows(layout) => layout.page_elements(),
        PageLayout::Recurrent(shape) => {
            shape.key_width * shape.output_width() + shape.kept_rows() * shape.input_width()
        }
    };
    elements * format.element.bytes()
}

impl Cache {
    pub(super) fn new(cuda: &Cuda, format: PageFormat, pages: usize) -> Result<Self> {
        let layout = format.checked()?;
        if format.element == Element::Q8 {
            return Err(Error::Device("--kv-format q8 runs only on a CPU".into()));
        }
        let program = match layout {
            PageLayout::Attention(shape) => Some(programs::attention(&shape, false)?),
            PageLayout::Sparse(shape) => Some(programs::attention(&shape, true)?),
            PageLayout::Rows(_) => None,
            PageLayout::Recurrent(shape) => Some(programs::recurrence(&shape)?),
        };
        let kernels = program.map(|program| cuda.cache_kernels(&program)).transpose()?;
        let page_bytes = page_bytes(format);
        let memory = Buffer::new(&cuda.queue, pages.saturating_mul(page_bytes))?;
        Ok(Self { layout, pages, page_bytes, memory, kernels })
    }

    pub(super) fn resize(&mut self, cuda: &Cuda, pages: usize) -> Result<()> {
        let memory = Buffer::new(&cuda.queue, pages.saturating_mul(self.page_bytes))?;
        cuda.queue.copy(
            self.memory.address,
            memory.address,
            pages.min(self.pages) * self.page_bytes,
        );
        (self.memory, self.pages) = (memory, pages);
        // This frees the old pages, whose memory the next layer's cache needs.
        cuda.queue.finish()
    }

    pub(super) fn kernels(&self) -> Result<[Kernel; 2]> {
        self.kernels.ok_or_else(|| Error::Device("the cache has no kernels".into()))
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
