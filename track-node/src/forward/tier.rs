//! Pages that a GPU has evicted, in host memory.

use anyhow::{Result, ensure};
use trackyard_kernels::Device;
use trackyard_wire::group::Move;

pub(super) struct Tier {
    /// For each slot so far, its page of each cache.
    slots: Vec<Vec<Box<[u8]>>>,
    capacity: usize,
}

impl Tier {
    pub fn new(capacity: usize) -> Self {
        Self { slots: Vec::new(), capacity }
    }

    pub fn run<D: Device>(
        &mut self,
        device: &D,
        caches: &mut [D::Cache],
        moves: &[Move],
    ) -> Result<()> {
        for Move { slot, .. } in moves {
            ensure!((*slot as usize) < self.capacity, "the host has no slot {slot}");
            self.slots.resize(self.slots.len().max(*slot as usize + 1), Vec::new());
            self.slots[*slot as usize].resize(caches.len(), Box::default());
        }
        // A copy to the host waits for the device, so neighbours go together.
        for moves in moves.chunk_by(|a, b| a.to_host == b.to_host) {
            let pages: Vec<_> = moves.iter().map(|each| each.page).collect();
            for (index, cache) in caches.iter_mut().enumerate() {
                if moves[0].to_host {
                    let bytes = device.export_pages(cache, &pages)?;
                    for (each, page) in moves.iter().zip(bytes.chunks(bytes.len() / pages.len())) {
                        self.slots[each.slot as usize][index] = page.into();
                    }
                } else {
                    for each in moves {
                        let page = &self.slots[each.slot as usize][index];
                        device.import_page(cache, each.page, page)?;
                    }
                }
            }
        }
        Ok(())
    }
}
