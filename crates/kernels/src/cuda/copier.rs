//! Copies to the GPU on a stream of their own, so that no step waits behind them.

use std::io::Write;
use std::sync::Arc;

use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys;

use super::buffer::Buffer;
use super::driver::Pinned;
use super::queue::Queue;
use crate::Result;
use crate::error::check_shape;

pub struct Copier {
    stream: sys::CUstream,
    staging: Pinned,
    staging_bytes: usize,
    queue: Arc<Queue>,
}

// SAFETY: a stream may be used from any thread that has bound its context.
unsafe impl Send for Copier {}

impl Copier {
    pub(super) fn new(queue: &Arc<Queue>) -> Result<Self> {
        let staging = Pinned::new(&queue.gpu, 1)?;
        let stream = result::stream::create(StreamKind::NonBlocking)?;
        Ok(Self { stream, staging, staging_bytes: 1, queue: queue.clone() })
    }

    fn staged(&mut self, bytes: usize) -> &mut [u8] {
        assert!(bytes <= self.staging_bytes);
        // SAFETY: the GPU uses this memory only within `send`, which borrows `self` too.
        unsafe { std::slice::from_raw_parts_mut(self.staging.host, bytes) }
    }

    /// Has `export` write exactly `bytes` bytes into pinned memory, and returns them.
    pub(super) fn stage(
        &mut self,
        bytes: usize,
        export: &dyn Fn(&mut dyn Write) -> Result<()>,
    ) -> Result<&[u8]> {
        if bytes > self.staging_bytes {
            (self.staging, self.staging_bytes) = (Pinned::new(&self.queue.gpu, bytes)?, bytes);
        }
        let mut rest = self.staged(bytes);
        export(&mut rest)?;
        check_shape("copy_mlp", "bytes", bytes, bytes - rest.len())?;
        Ok(self.staged(bytes))
    }

    /// Copies the first `bytes` staged bytes into `spare`, or into a new buffer if that is too
    /// small. Any stream may use the result at once.
    pub(super) fn send(&mut self, bytes: usize, spare: Buffer) -> Result<Buffer> {
        let from = self.staged(bytes).as_ptr().cast();
        self.queue.gpu.bind()?;
        let buffer = match spare.bytes() >= bytes {
            true => spare,
            false => Buffer::at(&self.queue, self.queue.gpu.allocate(self.stream, bytes)?, bytes),
        };
        // SAFETY: both sides have so many bytes, and the copy has ended when we return.
        unsafe {
            sys::cuMemcpyHtoDAsync_v2(buffer.address, from, bytes, self.stream).result()?;
            result::stream::synchronize(self.stream)?;
        }
        Ok(buffer)
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        // SAFETY: the stream is idle, and this is its last use.
        let _ = self.queue.gpu.bind().map(|()| unsafe { result::stream::destroy(self.stream) });
    }
}
