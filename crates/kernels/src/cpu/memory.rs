//! Memory for weights: on huge pages while in use, and back with the system when dropped.
//!
//! Most matrices are smaller than a huge page, so they are cut from shared mappings. The pages at
//! a matrix's ends are shared too and cannot be given back, so its place is kept for the next one.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memmap2::{MmapMut, MmapOptions, MmapRaw, UncheckedAdvice};

use crate::{Error, Result};

const MAPPING_BYTES: usize = 256 << 20;
const ALIGNMENT: usize = 4 << 10;
/// The largest base page among the systems that we run on. Only whole pages can be given back.
const LARGEST_PAGE: usize = 64 << 10;

/// A mapping, and an offset in it.
struct Place {
    mapping: Arc<MmapRaw>,
    offset: usize,
}

#[derive(Default)]
struct Places {
    /// The start of the newest mapping's unused part.
    unused: Option<Place>,
    /// The places of dropped regions, by their length.
    vacated: BTreeMap<usize, Vec<Place>>,
}

/// An allocator that cuts regions from large mappings.
#[derive(Default, Clone)]
pub(super) struct Arena(Arc<Mutex<Places>>);

impl Arena {
    fn places(&self) -> MutexGuard<'_, Places> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Allocates `len` bytes of zeros.
    pub fn allocate(&self, len: usize) -> Result<Region> {
        let (mut places, arena) = (self.places(), self.clone());
        if let Some(Place { mapping, offset }) = places.vacated.get_mut(&len).and_then(Vec::pop) {
            drop(places);
            let mut region = Region { arena, mapping, offset, len };
            region.reuse();
            return Ok(region);
        }
        let reserved = len.next_multiple_of(ALIGNMENT);
        let (mapping, offset) = match places.unused.take() {
            Some(Place { mapping, offset: used }) if reserved <= mapping.len() - used => {
                (mapping, used)
            }
            _ => (Arc::new(map(reserved.max(MAPPING_BYTES), &mut MmapOptions::new())?.into()), 0),
        };
        places.unused = Some(Place { mapping: mapping.clone(), offset: offset + reserved });
        Ok(Region { arena, mapping, offset, len })
    }
}

/// Reserves address space, which counts as memory only where it is written.
pub(super) fn reserve(bytes: usize) -> Result<MmapMut> {
    map(bytes, MmapOptions::new().no_reserve_swap())
}

fn map(bytes: usize, options: &mut MmapOptions) -> Result<MmapMut> {
    let mapping = options.len(bytes).map_anon();
    let mapping = mapping.map_err(|cause| Error::Memory { bytes, cause })?;
    // A refusal is ignored: without huge pages, everything works a little slower.
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
    Ok(mapping)
}

/// An allocation from an [`Arena`].
pub(super) struct Region {
    arena: Arena,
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
        // SAFETY: the arena gives each range of a mapping to one region only.
        unsafe { std::slice::from_raw_parts_mut(start.add(self.offset), self.len) }
    }

    /// Returns the pages that the region has to itself, as offsets in the mapping.
    fn whole_pages(&self) -> Range<usize> {
        let base = self.mapping.as_ptr().addr();
        let start = (base + self.offset).next_multiple_of(LARGEST_PAGE);
        let end = (base + self.offset + self.len) / LARGEST_PAGE * LARGEST_PAGE;
        if start < end { start - base..end - base } else { self.offset..self.offset }
    }

    fn reuse(&mut self) {
        let (pages, offset) = (self.whole_pages(), self.offset);
        #[cfg(target_os = "linux")]
        let _ = self.mapping.advise_range(memmap2::Advice::HugePage, pages.start, pages.len());
        // Whole pages were given back, and so are zero again.
        self.bytes_mut()[..pages.start - offset].fill(0);
        self.bytes_mut()[pages.end - offset..].fill(0);
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let pages = self.whole_pages();
        let (offset, len) = (pages.start, pages.len());
        if len > 0 {
            // Without this advice, Linux would fill the hole again to make a huge page of it.
            #[cfg(target_os = "linux")]
            let _ = self.mapping.advise_range(memmap2::Advice::NoHugePage, offset, len);
            // SAFETY: these pages lie within this region, which nothing refers to any more.
            let advice = UncheckedAdvice::DontNeed;
            if unsafe { self.mapping.unchecked_advise_range(advice, offset, len) }.is_err() {
                // Locked memory is not given back, but its place can still be used again.
                self.bytes_mut().fill(0);
            }
        }
        let place = Place { mapping: self.mapping.clone(), offset: self.offset };
        self.arena.places().vacated.entry(self.len).or_default().push(place);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vacated_place_is_used_again_and_is_zero() {
        let arena = Arena::default();
        for len in [100, 5 * LARGEST_PAGE + 100] {
            let mut regions = [(); 3].map(|()| arena.allocate(len).unwrap());
            regions.iter_mut().for_each(|region| region.bytes_mut().fill(7));
            let [before, vacated, after] = regions;
            let address = vacated.bytes().as_ptr();
            drop(vacated);
            let again = arena.allocate(len).unwrap();
            assert!(again.bytes().as_ptr() == address && again.bytes() == vec![0; len]);
            assert!(before.bytes() == vec![7; len] && after.bytes() == vec![7; len]);
        }
    }
}
