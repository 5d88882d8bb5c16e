//! The resources that every launch on a GPU needs.

use std::collections::HashMap;
use std::hash::Hash;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::available_parallelism;

use super::compile::{Compiler, Constants, Program};
use super::driver::{Gpu, Kernel};
use super::programs;
use super::queue::Queue;
use super::tiles::ProductKernels;
use crate::cpu::{Cpu, Isa};
use crate::{Result, WeightFormat};

/// The kernels that every model needs.
pub(super) struct Kernels {
    pub rows: Kernel,
    pub select: Kernel,
    pub activate: Kernel,
    pub group: Kernel,
    pub sample: Kernel,
    pub adapt: Kernel,
    pub filter: Kernel,
    pub score: Kernel,
    pub pick: Kernel,
}

/// A GPU device: a queue of work, a compiler, and the kernels that it has compiled.
pub struct Cuda {
    pub(super) ordinal: u16,
    pub(super) queue: Arc<Queue>,
    compiler: Compiler,
    pub(super) kernels: Kernels,
    // The next two hold kernels that are compiled as weights and caches are made, so never during
    // a request.
    products: Mutex<HashMap<WeightFormat, Arc<ProductKernels>>>,
    cache_kernels: Mutex<HashMap<Constants, [Kernel; 2]>>,
    /// The device that packs weights, before they are copied to the GPU.
    pub(super) host: Cpu,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn load_once<K: Eq + Hash, V: Clone>(
    loaded: &Mutex<HashMap<K, V>>,
    key: K,
    load: impl FnOnce() -> Result<V>,
) -> Result<V> {
    let mut loaded = lock(loaded);
    let value = loaded.get(&key).cloned().map_or_else(load, Ok)?;
    loaded.insert(key, value.clone());
    Ok(value)
}

impl Cuda {
    /// Opens GPU number `ordinal`. Compiled kernels are kept in the folder `kernel_cache`.
    pub fn open(ordinal: u16, kernel_cache: Option<PathBuf>) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        let compiler = Compiler::new(kernel_cache)?;
        let [rows, select] = compiler.load(&gpu, &programs::rows())?;
        let [activate] = compiler.load(&gpu, &programs::activate())?;
        let [group] = compiler.load(&gpu, &programs::group())?;
        let [sample] = compiler.load(&gpu, &programs::sample())?;
        let [adapt] = compiler.load(&gpu, &programs::low_rank())?;
        let [filter, score, pick] = compiler.load(&gpu, &programs::sparse())?;
        Ok(Self {
            ordinal,
            queue: Arc::new(Queue::new(gpu)?),
            compiler,
            kernels: Kernels { rows, select, activate, group, sample, adapt, filter, score, pick },
            products: Mutex::default(),
            cache_kernels: Mutex::default(),
            host: Cpu::new(Isa::fastest(), available_parallelism().unwrap_or(NonZeroUsize::MIN))?,
        })
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.queue.gpu.free_bytes()
    }

    /// Returns the details of the GPU and its compiler that [`crate::Backend::describe`] leaves
    /// out.
    pub fn details(&self) -> String {
        let (gpu, (major, minor)) = (&self.queue.gpu, self.compiler.version);
        let (count, shared) = (gpu.multiprocessors, gpu.shared_bytes >> 10);
        format!("{count} multiprocessors with {shared} KiB of shared memory, NVRTC {major}.{minor}")
    }

    pub(super) fn products(&self, format: WeightFormat) -> Result<Arc<ProductKernels>> {
        let load = || ProductKernels::load(&self.compiler, &self.queue, format).map(Arc::new);
        load_once(&self.products, format, load)
    }

    pub(super) fn cache_kernels(&self, program: &Program<2>) -> Result<[Kernel; 2]> {
        let load = || self.compiler.load(&self.queue.gpu, program);
        load_once(&self.cache_kernels, program.constants.clone(), load)
    }
}
