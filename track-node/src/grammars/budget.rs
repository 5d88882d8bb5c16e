//! The memory of compiled grammars and of the sequences that follow them.
//!
//! No holder may take more than it leaves free. So however many large grammars a client sends,
//! smaller ones still find room.

use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::IntGauge;

pub(super) struct Budget {
    total_bytes: u64,
    used_bytes: Mutex<u64>,
    gauge: IntGauge,
}

/// A part of a budget, which is given back when this is dropped.
pub(super) struct Lease {
    budget: Arc<Budget>,
    pub bytes: u64,
}

impl Budget {
    pub fn new(total_bytes: u64, gauge: IntGauge) -> Arc<Self> {
        Arc::new(Self { total_bytes, used_bytes: Mutex::new(0), gauge })
    }

    /// New leases leave a quarter of the budget, into which the others can grow.
    fn admitted_bytes(&self) -> u64 {
        self.total_bytes / 4 * 3
    }

    /// Returns whether a new lease would be given if others held only `beside_bytes`.
    pub fn could_lease(&self, bytes: u64, beside_bytes: u64) -> bool {
        beside_bytes + 2 * bytes <= self.admitted_bytes()
    }

    pub fn lease(self: &Arc<Self>, bytes: u64) -> Option<Lease> {
        let mut lease = Lease { budget: self.clone(), bytes: 0 };
        lease.resize_within(bytes, self.admitted_bytes()).then_some(lease)
    }
}

impl Lease {
    fn resize_within(&mut self, bytes: u64, ceiling: u64) -> bool {
        let mut used = self.budget.used_bytes.lock();
        let others = *used - self.bytes;
        let fits = bytes <= self.bytes || others + 2 * bytes <= ceiling;
        if fits {
            (*used, self.bytes) = (others + bytes, bytes);
            self.budget.gauge.set(*used as i64);
        }
        fits
    }

    /// Returns whether there was room.
    pub fn resize(&mut self, bytes: u64) -> bool {
        self.resize_within(bytes, self.budget.total_bytes)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_holders_leave_room_for_small_ones_and_for_growth() {
        let budget = Budget::new(1000, IntGauge::new("used", "Bytes").unwrap());
        let mut large: Vec<_> = std::iter::from_fn(|| budget.lease(100)).collect();
        assert_eq!(large.len(), 6);
        let mut small = budget.lease(10).unwrap();
        assert!(large[0].resize(245) && !large[0].resize(246));
        assert!(small.resize(100));
        assert_eq!(budget.gauge.get(), 845);
        drop((large, small));
        assert_eq!(budget.gauge.get(), 0);
    }
}
