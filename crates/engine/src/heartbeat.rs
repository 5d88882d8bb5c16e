//! The compute thread's sign of life.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Shows a watchdog that the compute thread still runs, whether it computes or waits for a peer.
#[derive(Clone, Default)]
pub struct Heartbeat(Arc<AtomicBool>);

impl Heartbeat {
    pub fn beat(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Returns whether there has been a beat since the last call.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}
