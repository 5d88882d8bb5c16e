//! The driver's objects, each freed when it is dropped.
//!
//! This avoids cudarc's safe layer, which would order and free every buffer by itself. The queue
//! must do that.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;

use cudarc::driver::DriverError;
use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::{Error, Result};

/// An address in device memory.
pub(super) type Address = u64;

/// Every driver function that we call is in CUDA 12.0, and cudarc panics on one that is missing.
const OLDEST_DRIVER: i32 = 12_000;
/// sm_80 is the first architecture with bf16 tensor cores and asynchronous copies.
const OLDEST_ARCHITECTURE: u32 = 80;

fn explain(error: DriverError) -> String {
    let text = error.error_string().map_or("no description".into(), |text| text.to_string_lossy());
    format!("{text} ({:?})", error.0)
}

/// After most errors the context is unusable, and none is expected but for lack of memory.
impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Self::Device(format!("too little GPU memory: {}", explain(error)))
            }
            _ => Self::Lost(explain(error)),
        }
    }
}

fn start_driver() -> Result<()> {
    // SAFETY: this loads NVIDIA's library, and the version needs no initialisation.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Device("no NVIDIA driver: libcuda.so.1 cannot be loaded".into()));
    }
    let mut version = 0;
    let started = unsafe { sys::cuDriverGetVersion(&mut version) }.result();
    if started.is_ok() && version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        let cause = format!("the NVIDIA driver is too old: it has CUDA {major}.{minor}, not 12");
        return Err(Error::Device(cause));
    }
    started.and_then(|()| result::init()).map_err(|error| {
        Error::Device(match error.0 {
            CUresult::CUDA_ERROR_NO_DEVICE => "no GPU: the NVIDIA driver finds none".into(),
            _ => format!("the NVIDIA driver cannot start: {}", explain(error)),
        })
    })
}

/// One GPU, and one stream on it.
pub(super) struct Gpu {
    pub name: String,
    /// The compute capability, such as 90 for sm_90.
    pub architecture: u32,
    pub multiprocessors: usize,
    /// The most shared memory that a block of threads can have.
    pub shared_bytes: usize,
    device: sys::CUdevice,
    context: sys::CUcontext,
    pub stream: sys::CUstream,
}

// SAFETY: the driver's handles may be used from any thread that has bound their context.
unsafe impl Send for Gpu {}
unsafe impl Sync for Gpu {}

impl Gpu {
    pub fn open(ordinal: u16) -> Result<Self> {
        start_driver()?;
        let count = result::device::get_count()?;
        if i32::from(ordinal) >= count {
            return Err(Error::Device(format!("no GPU {ordinal}: the driver finds {count}")));
        }
        let device = result::device::get(ordinal.into())?;
        let name = result::device::get_name(device)?;
        // SAFETY: the driver has just given out this device.
        let read = |name| unsafe { result::device::get_attribute(device, name).map(|v| v as u32) };
        let architecture = 10 * read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if architecture < OLDEST_ARCHITECTURE {
            let cause = format!("{name} is sm_{architecture}, and the kernels need sm_80 or later");
            return Err(Error::Device(cause));
        }
        if read(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 0 {
            return Err(Error::Device(format!("the driver has no memory pools for {name}")));
        }
        let multiprocessors = read(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let shared_bytes =
            read(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize;
        let context = unsafe { result::primary_ctx::retain(device) }?;
        unsafe { result::ctx::set_current(context) }?;
        let stream = result::stream::create(StreamKind::NonBlocking)?;
        Ok(Self { name, architecture, multiprocessors, shared_bytes, device, context, stream })
    }

    /// Binds the GPU's context to this thread. It must come before any other call of the driver on
    /// a thread.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context lives as long as `self`.
        Ok(unsafe { result::ctx::set_current(self.context) }?)
    }

    pub fn uuid(&self) -> Result<[u8; 16]> {
        Ok(bytemuck::cast(result::device::get_uuid(self.device)?.bytes))
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.bind()?;
        Ok(result::mem_get_info()?.0 as u64)
    }

    /// Allocates from the driver's pool, which unlike a plain allocation does not round a shard up
    /// to 2 MiB. Other streams may use the memory once `stream` has been waited for.
    pub fn allocate(&self, stream: sys::CUstream, bytes: usize) -> Result<Address> {
        self.bind()?;
        // SAFETY: callers pass a stream of this GPU that is not being captured.
        match unsafe { result::malloc_async(stream, bytes) } {
            Err(error) if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                let cause =
                    format!("{bytes} bytes more are needed, and {} are free", self.free_bytes()?);
                Err(Error::Device(format!("too little GPU memory: {cause}")))
            }
            address => Ok(address?),
        }
    }

    /// Loads the kernels of a module that NVRTC has compiled. They stay for as long as the context.
    pub fn load<const N: usize>(
        &self,
        cubin: &[u8],
        names: [&str; N],
        threads: usize,
        shared_bytes: usize,
    ) -> Result<[Kernel; N]> {
        self.bind()?;
        // SAFETY: the image is whole, as the cache has checked.
        let module =
            unsafe { result::module::load_data(cubin.as_ptr().cast()) }.map_err(|error| {
                let cause = explain(error);
                Error::Device(format!("the driver refuses NVRTC's code, and may be older: {cause}"))
            })?;
        let (threads, shared_bytes) = (threads as u32, shared_bytes as u32);
        let mut kernels = [Kernel { function: 0, threads, shared_bytes }; N];
        for (kernel, name) in kernels.iter_mut().zip(names) {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the module is loaded.
            let function = unsafe { result::module::get_function(module, c_string(name)) }?;
            unsafe {
                result::function::set_function_attribute(function, limit, shared_bytes as _)
            }?;
            kernel.function = function.expose_provenance();
        }
        Ok(kernels)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: whatever used the stream or the context held on to `self`.
        let _ = self.bind();
        let _ = unsafe { result::stream::destroy(self.stream) };
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}

/// Converts one of our own names or sources, none of which holds a zero byte.
pub(super) fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Kernel {
    function: usize,
    pub threads: u32,
    pub shared_bytes: u32,
}

impl Kernel {
    /// Returns the kernel with only as many warps as `items` need, at one item for each thread.
    pub fn sized_for(self, items: usize) -> Self {
        Self { threads: items.next_multiple_of(32).clamp(32, self.threads as usize) as u32, ..self }
    }

    /// # Safety
    /// `argument` must be the kernel's one parameter, with addresses that stay valid until it ends.
    pub unsafe fn launch(self, gpu: &Gpu, grid: [u32; 2], argument: &[u64]) -> Result<()> {
        let function = std::ptr::with_exposed_provenance_mut(self.function);
        let (grid, block) = ((grid[0], grid[1], 1), (self.threads, 1, 1));
        let parameters = &mut [argument.as_ptr().cast_mut().cast::<c_void>()];
        let shared = self.shared_bytes;
        Ok(unsafe { result::launch_kernel(function, grid, block, shared, gpu.stream, parameters) }?)
    }
}

/// Host memory that the GPU can reach. It starts as zeros.
pub(super) struct Pinned {
    pub host: *mut u8,
    pub address: Address,
}

// SAFETY: it is only memory, and its owners order their accesses.
unsafe impl Send for Pinned {}
unsafe impl Sync for Pinned {}

impl Pinned {
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        gpu.bind()?;
        // SAFETY: the allocation has `bytes` bytes, and is freed once.
        let host = unsafe { result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP) };
        let cannot =
            |e| Error::Device(format!("cannot pin {bytes} bytes of memory: {}", explain(e)));
        let mut pinned = Self { host: host.map_err(cannot)?.cast(), address: 0 };
        unsafe {
            pinned.host.write_bytes(0, bytes);
            sys::cuMemHostGetDevicePointer_v2(&mut pinned.address, pinned.host.cast(), 0)
                .result()?;
        }
        Ok(pinned)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: its owners finish the queue first.
        let _ = unsafe { result::free_host(self.host.cast()) };
    }
}

pub(super) struct Graph(sys::CUgraphExec);

// SAFETY: the queue's lock keeps a graph to one thread at a time.
unsafe impl Send for Graph {}

impl Graph {
    /// Records what `issue` puts on the stream, without running it.
    pub fn capture(gpu: &Gpu, issue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (mode, mut ready) =
            (sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED, null_mut());
        // SAFETY: the queue's lock keeps other threads off the stream, and capture always ends.
        unsafe {
            result::stream::begin_capture(gpu.stream, mode)?;
            let issued = issue();
            let graph = result::stream::end_capture(gpu.stream)?;
            let made = sys::cuGraphInstantiateWithFlags(&mut ready, graph, 0).result();
            let _ = sys::cuGraphDestroy(graph);
            let ready = made.map(|()| Self(ready))?;
            issued.map(|()| ready)
        }
    }

    /// # Safety
    /// The memory that the recorded launches and copies name must stay valid until they have run.
    pub unsafe fn launch(&self, gpu: &Gpu) -> Result<()> {
        Ok(unsafe { sys::cuGraphLaunch(self.0, gpu.stream) }.result()?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the driver lets a running graph finish.
        let _ = unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}
