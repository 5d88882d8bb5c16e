//! Memory for weights: on huge pages while in use, and back with the system when dropped.
//!
//! Most matrices are smaller than a huge page, so they are cut from shared mappings.

use std::sync::{Arc, Mutex, PoisonError};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

use crate::{Error, Result};

const MAPPING_BYTES: usize = 256 << 20;
const ALIGNMENT: usize = 4 << 10;
/// The largest base page among the systems that we run on. Only whole pages can be given back.
const LARGEST_PAGE: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Arena {
    /// The newest mapping, and how much of it is given out.
    current: Mutex<Option<(Arc<MmapRaw>, usize)>>,
}

impl Arena {
    /// The bytes are zero.
    pub fn allocate(&self, len: usize) -> Result<Region> {
        let reserved = len.next_multiple_of(ALIGNMENT);
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let (mapping, offset) = match current.take() {
            Some((mapping, used)) if reserved <= mapping.len() - used => (mapping, used),
            _ => (Arc::new(map(reserved.max(MAPPING_BYTES))?), 0),
        };
        *current = Some((mapping.clone(), offset + reserved));
        Ok(Region { mapping, offset, len })
    }
}

fn map(bytes: usize) -> Result<MmapRaw> {
    let mapping = MmapOptions::new().len(bytes).map_anon();
    let mapping = mapping.map_err(|cause| Error::Memory { bytes, cause })?;
    // Only advice: without huge pages, everything works a little slower.
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
    Ok(mapping.into())
}

pub(super) struct Region {
    mapping: Arc<MmapRaw>,
    offset: usize,
    len: usize,
}

impl Region {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the arena gives each range of a mapping to one region only.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().add(self.offset), self.len) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let start = self.mapping.as_mut_ptr();
        // SAFETY: as in `bytes`.
        unsafe { std::slice::from_raw_parts_mut(start.add(self.offset), self.len) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let base = self.mapping.as_ptr().addr();
        let start = (base + self.offset).next_multiple_of(LARGEST_PAGE);
        let end = (base + self.offset + self.len) / LARGEST_PAGE * LARGEST_PAGE;
        if start >= end {
            return;
        }
        let (offset, len) = (start - base, end - start);
        // Or the kernel would fill the hole again to make a huge page of it.
        #[cfg(target_os = "linux")]
        let _ = self.mapping.advise_range(memmap2::Advice::NoHugePage, offset, len);
        // SAFETY: these pages lie within this region, which nothing refers to any more.
        let _ =
            unsafe { self.mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, len) };
    }
}
