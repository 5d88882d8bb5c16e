//! Clears what sequences leave in the caches and the buffers, in a process that wipes.

use anyhow::Result;
use trackyard_kernels::Device;
use trackyard_wire::group::{Step, Wipe};

use super::Forward;

/// Each field is for pages, and then for recurrent states.
pub(super) struct Written {
    /// Those below may have been written. Low ones are handed out first.
    ends: [u32; 2],
    capacities: [u32; 2],
}

impl Written {
    pub fn within(capacities: [usize; 2]) -> Self {
        Self { ends: [0; 2], capacities: capacities.map(|count| count as u32) }
    }

    pub fn note(&mut self, step: &Step) {
        for stretch in &step.sequences {
            let page = stretch.tables.iter().flat_map(|table| &table.pages).max().copied();
            let highest = [page, stretch.state.as_ref().map(|plan| plan.end.page)];
            for ((end, highest), most) in self.ends.iter_mut().zip(highest).zip(self.capacities) {
                *end = highest.map_or(0, |it| it.saturating_add(1)).min(most).max(*end);
            }
        }
    }
}

fn wipe_pages<D: Device>(
    device: &D,
    caches: &mut [D::Cache],
    pages: &[u32],
    end: u32,
) -> Result<()> {
    let mut pages: Vec<_> = pages.iter().copied().filter(|&page| page < end).collect();
    pages.sort_unstable();
    for run in pages.chunk_by(|a, b| a + 1 == *b) {
        let run = run[0]..=run[run.len() - 1];
        caches.iter_mut().try_for_each(|cache| device.wipe_pages(cache, run.clone()))?;
    }
    Ok(())
}

impl<D: Device> Forward<D> {
    pub fn wipe(&mut self, Wipe { pages, states, buffers }: &Wipe) -> Result<()> {
        let (layers, [page_end, state_end]) = (&mut self.layers, self.written.ends);
        wipe_pages(&*layers.device, &mut layers.caches, pages, page_end)?;
        wipe_pages(&*layers.device, &mut layers.states, states, state_end)?;
        // They are wiped as they are freed, and grow again in the next step.
        if *buffers {
            self.lanes = Vec::new();
            layers.free_buffers();
        }
        Ok(())
    }

    /// For a group that has ended, without a word on what it held.
    pub fn wipe_all(&mut self) -> Result<()> {
        let [pages, states] = self.written.ends.map(|end| (0..end).collect());
        if self.privacy.wipes_memory() {
            self.wipe(&Wipe { pages, states, buffers: true })
        } else {
            Ok(())
        }
    }
}
