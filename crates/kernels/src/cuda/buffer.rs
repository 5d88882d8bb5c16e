//! An allocation of device memory.

use std::sync::Arc;

use super::driver::Address;
use super::queue::Queue;
use crate::Result;
use crate::wiping::is_wiping;

/// The alignment of the kernels' widest access.
const ALIGNMENT: usize = 16;

/// Device memory that only grows, so that after the first steps nothing is allocated and no address
/// changes.
#[derive(Default)]
pub struct Buffer {
    queue: Option<Arc<Queue>>,
    pub(super) address: Address,
    bytes: usize,
}

impl Buffer {
    pub(super) fn new(queue: &Arc<Queue>, bytes: usize) -> Result<Self> {
        Ok(Self::at(queue, queue.allocate(bytes.max(1))?, bytes))
    }

    /// Takes over an allocation from the driver's pool.
    pub(super) fn at(queue: &Arc<Queue>, address: Address, bytes: usize) -> Self {
        Self { address, queue: Some(queue.clone()), bytes }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes room for `bytes`, and returns the address. The contents are lost if the buffer grows.
    pub(super) fn reserve(&mut self, queue: &Arc<Queue>, bytes: usize) -> Result<Address> {
        if bytes > self.bytes {
            *self = Self::new(queue, bytes.max(2 * self.bytes))?;
        }
        Ok(self.address)
    }

    pub(super) fn write(&mut self, queue: &Arc<Queue>, bytes: &[u8]) -> Result<Address> {
        queue.upload(self.reserve(queue, bytes.len())?, bytes)?;
        Ok(self.address)
    }

    /// Sends tables in one copy. Each is padded with zeros to a power of two, so that the copy and
    /// the addresses, and with them the step's graph, seldom change as sequences grow.
    pub(super) fn write_tables<const N: usize>(
        &mut self,
        queue: &Arc<Queue>,
        tables: [&[u8]; N],
    ) -> Result<[Address; N]> {
        let mut bytes = Vec::new();
        let offsets = tables.map(|table| {
            let offset = bytes.len();
            bytes.extend_from_slice(table);
            bytes.resize(offset + table.len().next_power_of_two().max(ALIGNMENT), 0);
            offset as u64
        });
        let address = self.write(queue, &bytes)?;
        Ok(offsets.map(|offset| address + offset))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(queue) = &self.queue {
            if is_wiping() {
                // A failure of the GPU shows again in its next operation.
                let _ = queue.wipe(self.address, self.bytes);
            }
            queue.retire(self.address);
        }
    }
}
