//! Prefetches memory a little at a time, so that it arrives while other work goes on.
//!
//! The hardware's own prefetcher leaves a fifth of the bandwidth unused, and rests altogether while
//! a kernel passes over what it has already read.

use std::sync::LazyLock;

pub(super) const CACHE_LINE: usize = 64;
const NO_END: *const u8 = std::ptr::without_provenance(usize::MAX);

/// The level for a line that is read soon and only once, and so should displace little.
pub(super) const ONCE: u8 = 0;

/// Whether weights are prefetched as [`ONCE`], which makes decode up to a quarter faster on Zen 5.
/// Other CPUs prefetch into L2, which can wait for more lines at once than their L1.
static READS_ONCE: LazyLock<bool> = LazyLock::new(|| {
    // Only AMD's CPUs have SSE4a, and they have AVX-512 from Zen 4 on.
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
});

/// Brings the line at `address`, which need not be valid, into the cache of that level.
#[inline(always)]
pub(super) fn prefetch<const LEVEL: u8>(address: *const u8) {
    // SAFETY: a prefetch is only a hint, and never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_NTA, _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match LEVEL {
            ONCE => _mm_prefetch::<_MM_HINT_NTA>(address.cast()),
            1 => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            _ => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!(
            "prfm pldl{level}keep, [{address}]",
            level = const if LEVEL == ONCE { 1 } else { LEVEL },
            address = in(reg) address,
            options(readonly, nostack, preserves_flags),
        );
    }
}

#[inline(always)]
pub(super) fn prefetch_bytes<const LEVEL: u8>(address: *const u8, bytes: usize) {
    let mut offset = 0;
    while offset < bytes {
        prefetch::<LEVEL>(address.wrapping_add(offset));
        offset += CACHE_LINE;
    }
}

/// Returns how far to prefetch ahead in a stream that is read as fast as memory gives it.
#[inline(always)]
pub(super) fn single_distance() -> usize {
    if *READS_ONCE { 6144 } else { 4096 }
}

/// Returns how far to prefetch ahead in each of two streams that are read side by side.
#[inline(always)]
pub(super) fn paired_distance() -> usize {
    if *READS_ONCE { 3072 } else { 1536 }
}

/// Prefetches a stream of weights.
pub(super) struct Prefetch {
    address: *const u8,
    step_bytes: usize,
    /// Where the stream ends, and where the one that follows it starts.
    end: *const u8,
    next: *const u8,
    reads_once: bool,
}

impl Prefetch {
    /// Spreads the prefetch of `bytes` over `steps` calls of [`Prefetch::step`].
    #[inline(always)]
    pub fn spread(bytes: &[u8], steps: usize) -> Self {
        let (address, step_bytes) = (bytes.as_ptr(), bytes.len().div_ceil(steps.max(1)));
        Self { address, step_bytes, end: NO_END, next: address, reads_once: *READS_ONCE }
    }

    /// Stays `distance` bytes ahead of a reader that takes `step_bytes` of `bytes` at each step, and that
    /// goes on with `next`.
    #[inline(always)]
    pub fn ahead_of(bytes: &[u8], next: &[u8], distance: usize, step_bytes: usize) -> Self {
        let address = bytes[distance.min(bytes.len())..].as_ptr();
        Self {
            address,
            step_bytes,
            end: bytes.as_ptr_range().end,
            next: next.as_ptr(),
            reads_once: *READS_ONCE,
        }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        if self.address >= self.end {
            (self.address, self.end) = (self.next, NO_END);
        }
        match self.reads_once {
            true => prefetch_bytes::<ONCE>(self.address, self.step_bytes),
            false => prefetch_bytes::<2>(self.address, self.step_bytes),
        }
        self.address = self.address.wrapping_add(self.step_bytes);
    }
}
