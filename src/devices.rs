//! Turns flags into a device and the memory that may be used on it.

use std::num::{NonZeroU16, NonZeroUsize};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use trackyard_engine::{ExpertDevice, ExpertsAt};
use trackyard_kernels::Collectives;
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_kernels::cuda::Cuda;
use trackyard_model::ModelSpec;
use trackyard_service::Memory;

use crate::flags::{Compute, DeviceName};

/// The share of free memory that is used without `--memory`. The rest is left for activations,
/// frames and other processes.
pub const DEFAULT_MEMORY_PERCENT: u64 = 80;
/// Experts stay on a GPU only if they leave this part of its memory for the KV cache.
pub const LEAST_CACHE_PART: u64 = 16;

pub enum AnyDevice {
    Cpu(Cpu),
    Cuda(Box<Cuda>),
}

/// Runs an expression that is generic over the device.
macro_rules! on_device {
    ($any:expr, |$device:ident| $run:expr) => {
        match $any {
            $crate::devices::AnyDevice::Cpu($device) => $run,
            $crate::devices::AnyDevice::Cuda(boxed) => {
                let $device = *boxed;
                $run
            }
        }
    };
}
pub(crate) use on_device;

impl AnyDevice {
    /// Returns the memory to use: `asked` if the device has that much, or most of its free memory.
    pub fn memory_bytes(&self, asked: Option<ByteSize>) -> Result<u64> {
        let (free, most, limit) = match self {
            Self::Cpu(_) => {
                let Memory { total_bytes, available_bytes } = Memory::detect();
                (available_bytes, total_bytes, "there is")
            }
            Self::Cuda(cuda) => cuda.free_bytes().map(|free| (free, free, "the GPU has free"))?,
        };
        let Some(asked) = asked else { return Ok(free / 100 * DEFAULT_MEMORY_PERCENT) };
        let most = ByteSize(most);
        ensure!(asked <= most, "too little memory: --memory is {asked}, but {limit} only {most}");
        Ok(asked.0)
    }

    /// Fails unless the device can use NCCL.
    pub fn check_collective(&self) -> Result<()> {
        match self {
            Self::Cpu(cpu) => cpu.offer_collective(false)?,
            Self::Cuda(cuda) => cuda.offer_collective(false)?,
        };
        Ok(())
    }

    pub fn into_experts(self) -> ExpertsAt {
        ExpertsAt::Device(on_device!(self, |device| Box::new(device) as Box<dyn ExpertDevice>))
    }
}

/// The devices of a process that runs both a track and its experts.
pub struct Machine {
    pub track: AnyDevice,
    /// The memory that may be used on the track's device.
    pub memory_bytes: u64,
    /// The experts' device, if it is not the track's.
    pub experts: Option<AnyDevice>,
    pub expert_device: DeviceName,
}

pub fn threads(asked: Option<NonZeroU16>) -> NonZeroUsize {
    // The standard library takes the container's quota and the affinity mask into account.
    let available = || std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    asked.map_or_else(available, Into::into)
}

impl Compute {
    pub fn threads(&self) -> NonZeroUsize {
        threads(self.threads)
    }

    pub fn open_named(&self, name: DeviceName, threads: NonZeroUsize) -> Result<AnyDevice> {
        Ok(match name {
            DeviceName::Cpu => {
                AnyDevice::Cpu(Cpu::new(self.isa.unwrap_or_else(Isa::fastest), threads)?)
            }
            DeviceName::Cuda(index) => {
                let default = || Some(dirs::cache_dir()?.join("trackyard/kernels"));
                let cache = self.kernel_cache.clone().or_else(default);
                AnyDevice::Cuda(Box::new(Cuda::open(index, cache)?))
            }
        })
    }

    /// Opens `--device`, and returns it with the bytes that may be used on it.
    pub fn open(&self) -> Result<(AnyDevice, u64)> {
        let device = self.open_named(self.device, self.threads())?;
        device.memory_bytes(self.memory).map(|bytes| (device, bytes))
    }

    pub fn open_machine(&self, expert_device: Option<DeviceName>) -> Result<Machine> {
        let (track, memory_bytes) = self.open()?;
        let expert_device = expert_device.unwrap_or(self.device);
        let other =
            (expert_device != self.device).then(|| self.open_named(expert_device, self.threads()));
        Ok(Machine { track, memory_bytes, experts: other.transpose()?, expert_device })
    }
}

impl Machine {
    /// Puts the experts into host memory if the model leaves a GPU no room for its caches. It is for
    /// an operator who has named no `--expert-device`.
    pub fn place_experts(
        &mut self,
        compute: &Compute,
        spec: &ModelSpec,
        kv_cache: Option<ByteSize>,
    ) -> Result<()> {
        let tracks = 0..spec.tracks();
        let experts = spec.expert_bytes(tracks.clone());
        let caches = kv_cache.map_or(self.memory_bytes / LEAST_CACHE_PART, |size| size.0);
        let needed = (spec.track_bytes(tracks) + experts).saturating_add(caches);
        if matches!(self.track, AnyDevice::Cuda(_)) && experts > 0 && needed > self.memory_bytes {
            tracing::info!(
                "the experts' {} do not fit the GPU, so they stay in host memory",
                ByteSize(experts)
            );
            self.expert_device = DeviceName::Cpu;
            self.experts = Some(compute.open_named(DeviceName::Cpu, compute.threads())?);
        }
        Ok(())
    }

    pub fn check_weights_fit(&self, spec: &ModelSpec) -> Result<()> {
        let fits = |device: &AnyDevice, what: &str, bytes: u64, limit: u64| {
            let place = match device {
                AnyDevice::Cpu(_) => "",
                AnyDevice::Cuda(_) => " of the GPU",
            };
            let (bytes, limit) = (ByteSize(bytes), ByteSize(limit));
            ensure!(
                bytes < limit,
                "too little memory: the {what} take {bytes}, but the process may use {limit}{place}"
            );
            Ok(())
        };
        let track = spec.track_bytes(0..spec.tracks());
        let experts = spec.expert_bytes(0..spec.tracks());
        match &self.experts {
            None => fits(&self.track, "weights", track + experts, self.memory_bytes),
            Some(device) => {
                fits(&self.track, "track's weights", track, self.memory_bytes)?;
                fits(device, "experts", experts, device.memory_bytes(None)?)
            }
        }
    }
}
