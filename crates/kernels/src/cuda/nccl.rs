//! Moves rows between the GPUs of a track group.
//!
//! No call blocks, so that a rank can give up on a peer that is lost.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUresult, cuStreamQuery};
use cudarc::nccl::sys::{self, ncclResult_t};

use super::handle::Cuda;
use super::queue::Queue;
use super::rows::Rows;
use crate::{Error, Offer, Result, Transfer};

/// NCCL 2.14 is the first version with calls that do not block.
const OLDEST_VERSION: i32 = 21_400;

/// `ncclConfig_t` as NCCL 2.14 has it. Later versions fill in the rest.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: i32,
    blocking: i32,
}

fn check(result: ncclResult_t) -> Result<()> {
    if matches!(result, ncclResult_t::ncclSuccess | ncclResult_t::ncclInProgress) {
        return Ok(());
    }
    // SAFETY: NCCL has a static text for every result.
    let text = unsafe { CStr::from_ptr(sys::ncclGetErrorString(result)) };
    Err(Error::Device(format!("NCCL: {}", text.to_string_lossy())))
}

pub(super) fn check_library() -> Result<()> {
    // SAFETY: this loads NVIDIA's library, and gives it an integer to fill.
    if !unsafe { sys::is_culib_present() } {
        let cause = "libnccl.so cannot be loaded; link that name to libnccl.so.2";
        return Err(Error::Device(format!("no NCCL: {cause}")));
    }
    let mut version = 0;
    check(unsafe { sys::ncclGetVersion(&mut version) })?;
    let too_old = || Error::Device(format!("NCCL is too old: {version}, not {OLDEST_VERSION}"));
    (version >= OLDEST_VERSION).then_some(()).ok_or_else(too_old)
}

pub(super) fn offer(cuda: &Cuda, leads: bool) -> Result<Offer> {
    check_library()?;
    let mut id = sys::ncclUniqueId { internal: [0; _] };
    if leads {
        // SAFETY: it fills the struct. It also opens the socket at which the members meet.
        check(unsafe { sys::ncclGetUniqueId(&mut id) })?;
    }
    Ok(Offer { hardware: cuda.queue.gpu.uuid()?, address: bytemuck::bytes_of(&id.internal).into() })
}

pub struct Collective {
    /// The communicator, or null once it has failed.
    communicator: sys::ncclComm_t,
    queue: Arc<Queue>,
}

// SAFETY: NCCL lets any one thread at a time use a communicator.
unsafe impl Send for Collective {}

impl Collective {
    pub(super) fn join(
        cuda: &Cuda,
        address: &[u8],
        rank: usize,
        members: usize,
        stop: &mut dyn FnMut() -> bool,
    ) -> Result<Self> {
        check_library()?;
        let mut id = sys::ncclUniqueId { internal: [0; _] };
        crate::error::check_shape("NCCL's id", "bytes", id.internal.len(), address.len())?;
        id.internal.copy_from_slice(bytemuck::cast_slice(address));
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: OLDEST_VERSION,
            blocking: 0,
        };
        let mut joined = Self { communicator: null_mut(), queue: cuda.queue.clone() };
        let (out, config) = (&raw mut joined.communicator, (&raw mut config).cast());
        cuda.queue.gpu.bind()?;
        // SAFETY: NCCL reads as much of the config as its `size` says.
        check(unsafe {
            sys::ncclCommInitRankConfig(out, members as i32, id, rank as i32, config)
        })?;
        joined.wait(stop).map(|()| joined)
    }

    /// Waits until NCCL has queued its work, and the stream has run it.
    fn wait(&self, stop: &mut dyn FnMut() -> bool) -> Result<()> {
        loop {
            let mut state = ncclResult_t::ncclSuccess;
            // SAFETY: the communicator and the stream are alive.
            check(unsafe { sys::ncclCommGetAsyncError(self.communicator, &mut state) })?;
            check(state)?;
            if state == ncclResult_t::ncclSuccess {
                match unsafe { cuStreamQuery(self.queue.gpu.stream) } {
                    CUresult::CUDA_ERROR_NOT_READY => {}
                    done => return Ok(done.result()?),
                }
            }
            if stop() {
                return Err(Error::Device("NCCL: a member is gone".into()));
            }
            std::thread::yield_now();
        }
    }

    /// Aborts the communicator. That also ends its kernels, which would otherwise wait for ever.
    fn abort(&mut self) {
        let communicator = std::mem::replace(&mut self.communicator, null_mut());
        if !communicator.is_null() && self.queue.gpu.bind().is_ok() {
            // SAFETY: this is its last use.
            let _ = unsafe { sys::ncclCommAbort(communicator) };
        }
    }

    pub(super) fn transfer(
        &mut self,
        parts: &[Rows],
        transfers: &[Transfer],
        stop: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        if self.communicator.is_null() {
            return Err(Error::Device("NCCL: an earlier transfer has failed".into()));
        }
        let queue = self.queue.clone();
        queue.with_idle_stream(|| {
            let (floats, stream) = (sys::ncclDataType_t::ncclFloat32, queue.gpu.stream.cast());
            let start = |&Transfer { part, rank, sends }: &Transfer| {
                crate::error::check_index("transfer", "part", part, parts.len())?;
                let (rows, rank) = (&parts[part], rank as i32);
                let (at, count) = (rows.view().values as *mut _, rows.count * rows.width);
                // SAFETY: the rows have this size, and the transfer has ended when we return.
                check(match sends {
                    true => unsafe {
                        sys::ncclSend(at, count, floats, rank, self.communicator, stream)
                    },
                    false => unsafe {
                        sys::ncclRecv(at, count, floats, rank, self.communicator, stream)
                    },
                })
            };
            // SAFETY: a group that is started is always ended.
            check(unsafe { sys::ncclGroupStart() })?;
            let started = transfers.iter().try_for_each(start);
            let ended = check(unsafe { sys::ncclGroupEnd() });
            started.and(ended).and_then(|()| self.wait(stop)).inspect_err(|_| self.abort())
        })
    }
}

impl Drop for Collective {
    fn drop(&mut self) {
        self.abort();
    }
}
