//! Collects a GPU's work until the host needs a result, and owns the memory that copies go through.
//!
//! Kernels trust their arguments. Each operation checks shapes and indices before it queues one,
//! and device memory is freed only behind the work that was queued before.

use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use cudarc::driver::result;

use super::driver::{Address, Gpu, Kernel, Pinned};
use super::work::{Command, Graphs, Work};
use crate::{Error, Result};

/// The size of the staging buffer, which holds the sums of a prefill chunk. Larger copies go in
/// pieces.
const STAGING_BYTES: usize = 32 << 20;
const STAGING_ALIGNMENT: usize = 256;
/// The most row operations that share one launch of `rows.cu`.
pub(super) const MAX_ROW_OPS: usize = 6;
/// The 64-bit words that hold one row operation's kind and arguments.
pub(super) const ROW_OP_WORDS: usize = 14;

/// A buffer, and the bytes of each row in it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct RowLayout {
    pub address: Address,
    pub row_bytes: usize,
}

struct State {
    work: Work,
    graphs: Graphs,
    staging: Pinned,
    staged_bytes: usize,
    /// The staging buffer has only zeros beyond this many bytes.
    dirty_bytes: usize,
    /// The allocations to free once `work` is on the stream.
    retired: Vec<Address>,
    /// The number of row operations in the last command, if it is a launch of `rows.cu`.
    open_ops: usize,
    /// The buffers that the row operations of the last command touch.
    open_layouts: Vec<RowLayout>,
    /// Whether the stream has work that has not been waited for.
    is_running: bool,
    /// The first failure. It lasts, since the work that was lost may be another thread's.
    failure: Option<String>,
}

impl State {
    fn push(&mut self, command: Command) {
        self.work.commands.push(command);
        self.open_ops = 0;
        self.open_layouts.clear();
    }

    fn launch(&mut self, kernel: Kernel, grid: [usize; 2], bytes: &[u8]) {
        let argument = self.work.arguments.len();
        self.work.arguments.resize(argument + bytes.len().div_ceil(8), 0);
        self.write_argument(argument, bytes);
        self.push(Command::Launch { kernel, grid: grid.map(|blocks| blocks as u32), argument });
    }

    fn write_argument(&mut self, word: usize, bytes: &[u8]) {
        bytemuck::cast_slice_mut(&mut self.work.arguments[word..])[..bytes.len()]
            .copy_from_slice(bytes);
    }

    /// Takes room in the staging buffer, which is the caller's until the next `finish`.
    fn stage(&mut self, bytes: usize) -> Option<usize> {
        let start = self.staged_bytes;
        (bytes <= STAGING_BYTES - start).then(|| {
            self.staged_bytes += bytes.next_multiple_of(STAGING_ALIGNMENT);
            self.dirty_bytes = self.dirty_bytes.max(self.staged_bytes);
            start
        })
    }

    fn staged(&mut self, start: usize, bytes: usize) -> &mut [u8] {
        assert!(start + bytes <= STAGING_BYTES);
        // SAFETY: work that has started uses only what was staged before it.
        unsafe { std::slice::from_raw_parts_mut(self.staging.host.add(start), bytes) }
    }

    /// Calls the driver, unless it has failed before.
    fn drive(&mut self, gpu: &Gpu, call: impl FnOnce(&mut Self) -> Result<()>) {
        if self.failure.is_none() {
            self.failure = gpu.bind().and_then(|()| call(self)).err().map(|error| match error {
                Error::Lost(cause) => cause,
                other => other.to_string(),
            });
        }
    }

    fn health(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), |cause| Err(Error::Lost(cause)))
    }

    fn start(&mut self, gpu: &Gpu) {
        if !self.work.commands.is_empty() {
            self.is_running = true;
            self.drive(gpu, |state| {
                // SAFETY: each operation has checked its arguments, and memory is freed only behind
                // the work that uses it.
                unsafe { state.graphs.start(gpu, &state.work, state.staging.host) }?;
                state.free_retired(gpu)
            });
        }
        self.work.commands.clear();
        self.work.arguments.clear();
        self.open_ops = 0;
    }

    fn finish(&mut self, gpu: &Gpu) -> Result<()> {
        self.start(gpu);
        if std::mem::take(&mut self.is_running) {
            // SAFETY: the stream lives as long as `gpu`.
            self.drive(gpu, |_| Ok(unsafe { result::stream::synchronize(gpu.stream) }?));
        }
        self.staged_bytes = 0;
        self.health()
    }

    fn free_retired(&mut self, gpu: &Gpu) -> Result<()> {
        if !self.retired.is_empty() {
            // A graph may hold on to more of an allocation than its address.
            self.graphs.clear();
            // Another stream gets the memory only once this one has been waited for.
            self.is_running = true;
        }
        // SAFETY: each address was retired once, and all work that uses it is on the stream.
        Ok(self
            .retired
            .drain(..)
            .try_for_each(|at| unsafe { result::free_async(at, gpu.stream) })?)
    }
}

pub(super) struct Queue {
    state: Mutex<State>,
    pub gpu: Gpu,
}

impl Queue {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let state = State {
            work: Work::default(),
            graphs: Graphs::default(),
            staging: Pinned::new(&gpu, STAGING_BYTES)?,
            staged_bytes: 0,
            dirty_bytes: STAGING_BYTES,
            retired: Vec::new(),
            open_ops: 0,
            open_layouts: Vec::new(),
            is_running: false,
            failure: None,
        };
        Ok(Self { state: Mutex::new(state), gpu })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn allocate(&self, bytes: usize) -> Result<Address> {
        let mut state = self.lock();
        self.gpu.allocate(self.gpu.stream, bytes).or_else(|_| {
            // Older drivers take up to 64 kB of the GPU's memory for each launch in a graph.
            state.start(&self.gpu);
            state.graphs.clear();
            state.is_running = true;
            state.finish(&self.gpu)?;
            self.gpu.allocate(self.gpu.stream, bytes)
        })
    }

    /// Frees an allocation behind the work that is queued so far.
    pub fn retire(&self, address: Address) {
        let mut state = self.lock();
        state.retired.push(address);
        if state.work.commands.is_empty() {
            // A failure of the GPU shows again in its next operation.
            let _ = self.gpu.bind().and_then(|()| state.free_retired(&self.gpu));
        }
    }

    pub fn launch(&self, kernel: Kernel, grid: [usize; 2], argument: &impl Pod) {
        if !grid.contains(&0) {
            self.lock().launch(kernel, grid, bytemuck::bytes_of(argument));
        }
    }

    /// Queues a row operation of `rows.cu`. It joins the last launch if the same blocks of threads
    /// own the same bytes in both.
    pub fn row_op(
        &self,
        kernel: Kernel,
        rows: usize,
        op: [u64; ROW_OP_WORDS],
        touches: &[RowLayout],
    ) {
        if rows == 0 {
            return;
        }
        let state = &mut *self.lock();
        let clashes = |new: &RowLayout| {
            state.open_layouts.iter().any(|old| old.address == new.address && old != new)
        };
        let joins = (1..MAX_ROW_OPS).contains(&state.open_ops) && !touches.iter().any(clashes);
        let argument = match state.work.commands.last_mut() {
            Some(Command::Launch { kernel: open, grid, argument })
                if joins && grid[0] as usize == rows =>
            {
                open.threads = open.threads.max(kernel.threads);
                *argument
            }
            _ => {
                let argument = state.work.arguments.len();
                state.launch(kernel, [rows, 1], &[0; MAX_ROW_OPS * ROW_OP_WORDS * 8]);
                argument
            }
        };
        state.write_argument(argument + state.open_ops * ROW_OP_WORDS, bytemuck::bytes_of(&op));
        state.open_ops += 1;
        state.open_layouts.extend(touches);
    }

    pub fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        let mut state = self.lock();
        for (piece, to) in bytes.chunks(STAGING_BYTES).zip((to..).step_by(STAGING_BYTES)) {
            let staged = loop {
                match state.stage(piece.len()) {
                    Some(staged) => break staged,
                    None => state.finish(&self.gpu)?,
                }
            };
            state.staged(staged, piece.len()).copy_from_slice(piece);
            state.push(Command::Upload { staged, to, bytes: piece.len() });
        }
        Ok(())
    }

    pub fn copy(&self, from: Address, to: Address, bytes: usize) {
        if bytes > 0 {
            self.lock().push(Command::Copy { from, to, bytes });
        }
    }

    /// Runs all work so far, zeroes the staging buffer, and copies those zeros over `bytes` bytes
    /// at `to`.
    pub fn wipe(&self, to: Address, bytes: usize) -> Result<()> {
        let mut state = self.lock();
        state.finish(&self.gpu)?;
        let dirty = std::mem::take(&mut state.dirty_bytes);
        state.staged(0, dirty).fill(0);
        for done in (0..bytes).step_by(STAGING_BYTES) {
            let (to, bytes) = (to + done as u64, STAGING_BYTES.min(bytes - done));
            state.push(Command::Upload { staged: 0, to, bytes });
        }
        state.finish(&self.gpu)
    }

    /// Runs all work so far, and fills each slice from its address.
    pub fn download<'a>(
        &self,
        wanted: impl IntoIterator<Item = (Address, &'a mut [u8])>,
    ) -> Result<()> {
        let mut state = self.lock();
        let mut waiting = Vec::new();
        let deliver = |state: &mut State, waiting: &mut Vec<(usize, &mut [u8])>| -> Result<()> {
            state.finish(&self.gpu)?;
            for (staged, out) in waiting.drain(..) {
                out.copy_from_slice(state.staged(staged, out.len()));
            }
            Ok(())
        };
        for (from, out) in wanted {
            for (piece, from) in out.chunks_mut(STAGING_BYTES).zip((from..).step_by(STAGING_BYTES))
            {
                let staged = loop {
                    match state.stage(piece.len()) {
                        Some(staged) => break staged,
                        None => deliver(&mut state, &mut waiting)?,
                    }
                };
                state.push(Command::Download { from, staged, bytes: piece.len() });
                waiting.push((staged, piece));
            }
        }
        deliver(&mut state, &mut waiting)
    }

    /// Runs all work so far, and then lends the stream to another library.
    pub fn with_idle_stream(&self, borrow: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state = self.lock();
        state.finish(&self.gpu)?;
        self.gpu.bind().and_then(|()| borrow())
    }

    pub fn start(&self) -> Result<()> {
        let mut state = self.lock();
        state.start(&self.gpu);
        state.health()
    }

    pub fn finish(&self) -> Result<()> {
        self.lock().finish(&self.gpu)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = self.gpu.bind().and_then(|()| self.finish());
    }
}
