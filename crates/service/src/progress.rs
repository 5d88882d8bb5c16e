//! Signs of progress, which let a wait end when progress stops instead of after a fixed time.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// When this node last heard that another node's loading of weights had advanced.
#[derive(Clone, Default)]
pub struct Loading(Arc<Mutex<Option<Instant>>>);

impl Loading {
    pub fn note_advance(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    pub fn advanced_at(&self) -> Option<Instant> {
        *self.0.lock()
    }

    /// Returns the end of a wait that began at `start`, unless loading advances again before then.
    pub fn deadline(&self, start: Instant, patience: Duration) -> Instant {
        self.advanced_at().map_or(start, |at| at.max(start)) + patience
    }

    pub fn has_stalled(&self, start: Instant, patience: Duration) -> bool {
        Instant::now() >= self.deadline(start, patience)
    }

    /// Completes once no loading has advanced for `patience`, counted from `start` at the earliest.
    pub async fn until_stalled(&self, start: Instant, patience: Duration) {
        while !self.has_stalled(start, patience) {
            sleep_until(self.deadline(start, patience)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_wait_lasts_while_loading_advances_and_ends_when_it_stops() {
        let (loading, second) = (Loading::default(), Duration::from_secs(1));
        loading.note_advance();
        tokio::time::sleep(100 * second).await;
        let start = Instant::now();
        let advancing = async {
            for _ in 0..50 {
                tokio::time::sleep(2 * second).await;
                loading.note_advance();
            }
        };
        tokio::join!(advancing, loading.until_stalled(start, 3 * second));
        assert_eq!(start.elapsed(), 103 * second);
    }
}
