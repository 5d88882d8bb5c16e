//! A count by which those who wait for a load can tell that it advances.

use std::sync::atomic::{AtomicU64, Ordering};

static BYTES: AtomicU64 = AtomicU64::new(0);

/// The bytes of models' files that this process has read or fetched. It never falls.
pub fn weights_progress() -> u64 {
    BYTES.load(Ordering::Relaxed)
}

pub(crate) fn advance(bytes: u64) {
    BYTES.fetch_add(bytes, Ordering::Relaxed);
}
