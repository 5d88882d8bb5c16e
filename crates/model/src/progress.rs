//! A counter that shows whoever waits for weights that loading still advances.

use std::sync::atomic::{AtomicU64, Ordering};

static BYTES: AtomicU64 = AtomicU64::new(0);

/// Returns the bytes of model files that this process has read or fetched. The count never falls.
pub fn weights_progress() -> u64 {
    BYTES.load(Ordering::Relaxed)
}

pub(crate) fn advance(bytes: u64) {
    BYTES.fetch_add(bytes, Ordering::Relaxed);
}
