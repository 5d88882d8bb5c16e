//! Zeroes memory as it is freed, once a process has asked for that.
//!
//! A request passes through the buffers of many libraries. The allocator is where they all end.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering};

static IS_WIPING: AtomicBool = AtomicBool::new(false);

/// Starts to zero a GPU's buffers, and all that a [`WipingAllocator`] frees, as they are freed.
pub fn start_wiping() {
    IS_WIPING.store(true, Ordering::SeqCst);
}

pub(crate) fn is_wiping() -> bool {
    IS_WIPING.load(Ordering::Relaxed)
}

/// The system's allocator, which zeroes each block that it frees after [`start_wiping`].
pub struct WipingAllocator;

// SAFETY: every block is the system's, and is written only while it is still the caller's.
unsafe impl GlobalAlloc for WipingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if is_wiping() {
            // The compiler would drop a plain write to memory that is about to be freed.
            unsafe { libc::explicit_bzero(block.cast(), layout.size()) };
        }
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if !is_wiping() {
            return unsafe { System.realloc(block, layout, size) };
        }
        // The system might move the block, and leave the old one as it is.
        unsafe {
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
