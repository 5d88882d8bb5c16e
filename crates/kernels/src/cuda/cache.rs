//! One layer's pages, with the kernels that read them.

use std::ops::RangeInclusive;

use super::buffer::Buffer;
use super::driver::{Address, Kernel};
use super::{Cuda, attention, recurrence};
use crate::error::{check_index, check_shape};
use crate::{PageLayout, Result};

pub struct Cache {
    pub(super) layout: PageLayout,
    pub(super) pages: usize,
    pub(super) memory: Buffer,
    pub(super) kernels: [Kernel; 2],
}

pub(super) fn page_bytes(layout: PageLayout) -> usize {
    match layout {
        PageLayout::Attention(shape) => attention::page_bytes(&shape),
        PageLayout::Recurrent(shape) => recurrence::page_floats(&shape) * size_of::<f32>(),
    }
}

impl Cache {
    pub(super) fn new(cuda: &Cuda, layout: PageLayout, pages: usize) -> Result<Self> {
        let kernels = cuda.cache_kernels(&match layout {
            PageLayout::Attention(shape) => attention::program(&shape)?,
            PageLayout::Recurrent(shape) => recurrence::program(&shape)?,
        })?;
        let memory = Buffer::new(&cuda.queue, pages.saturating_mul(page_bytes(layout)))?;
        Ok(Self { layout, pages, memory, kernels })
    }

    fn page_address(&self, page: u32) -> Result<Address> {
        check_index("move pages", "page", page as usize, self.pages)?;
        Ok(self.memory.address + u64::from(page) * page_bytes(self.layout) as u64)
    }

    pub(super) fn export(&self, cuda: &Cuda, pages: &[u32]) -> Result<Vec<u8>> {
        let addresses: Result<Vec<_>> = pages.iter().map(|&page| self.page_address(page)).collect();
        let mut bytes = vec![0; pages.len() * page_bytes(self.layout)];
        cuda.queue
            .download(addresses?.into_iter().zip(bytes.chunks_mut(page_bytes(self.layout))))?;
        Ok(bytes)
    }

    pub(super) fn wipe(&mut self, cuda: &Cuda, pages: RangeInclusive<u32>) -> Result<()> {
        let (first, _last) = (self.page_address(*pages.start())?, self.page_address(*pages.end())?);
        cuda.queue.wipe(first, pages.count() * page_bytes(self.layout))
    }

    pub(super) fn import(&mut self, cuda: &Cuda, page: u32, bytes: &[u8]) -> Result<()> {
        check_shape("import_page", "bytes", page_bytes(self.layout), bytes.len())?;
        cuda.queue.upload(self.page_address(page)?, bytes)
    }
}
