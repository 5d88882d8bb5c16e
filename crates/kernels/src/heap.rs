//! Gives the allocator's free pages back to the system.

/// Returns free heap pages to the system. glibc otherwise keeps every free page that lies below one
/// in use.
pub fn trim_heap() {
    // SAFETY: the call takes the allocator's own locks, and touches no block that is in use.
    unsafe { libc::malloc_trim(0) };
}
