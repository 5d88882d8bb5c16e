//! `trackyard doctor`: checks and times this machine's kernels.

use std::io::{Write, stdout};
use std::sync::Arc;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use serde_json::json;
use trackyard_doctor::{Check, KernelSpeed, Shape, check, time_decode_experts, time_kernels};
use trackyard_kernels::Device;
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_model::ModelSpec;
use trackyard_service::Memory;

use crate::devices::{AnyDevice, on_device};
use crate::flags::{self, DoctorPart};
use crate::table::table;

/// No CPU's caches hold much of this.
const READ_BYTES: u64 = 2 << 30;

fn hardware(device: &AnyDevice) -> Result<Vec<String>> {
    let isas: Vec<_> = Isa::available().into_iter().map(Isa::name).collect();
    let cores = std::thread::available_parallelism()?;
    let memory = Memory::detect();
    let (free, total) = (ByteSize(memory.available_bytes), ByteSize(memory.total_bytes));
    let mut lines =
        vec![format!("host: {cores} cores with {}; {free} free of {total}", isas.join(", "))];
    if let AnyDevice::Cuda(cuda) = device {
        lines.push(format!("GPU: {}; {} free", cuda.details(), ByteSize(cuda.free_bytes()?)));
    }
    Ok(lines)
}

fn check_row(check: &Check) -> [String; 4] {
    let number = |value: f64| if value == 0.0 { "0".into() } else { format!("{value:.1e}") };
    let verdict = if check.passed { "ok" } else { "FAILED" };
    [check.name.clone(), number(check.error), number(check.limit), verdict.into()]
}

fn speed_row(speed: &KernelSpeed) -> [String; 5] {
    let rate = |count: u64| match count {
        0 => "-".into(),
        _ => format!("{:.1}", count as f64 / speed.seconds / 1e9),
    };
    let time = format!("{:.1}", speed.seconds * 1e6);
    [speed.name.clone(), speed.tokens.to_string(), time, rate(speed.bytes), rate(speed.operations)]
}

fn time_memory(flags: &flags::Doctor) -> Result<KernelSpeed> {
    let cpu = Cpu::new(flags.compute.isa.unwrap_or_else(Isa::fastest), flags.compute.threads())?;
    let bytes = READ_BYTES.min(Memory::detect().available_bytes / 2);
    let seconds = bytes as f64 / cpu.read_rate(bytes as usize)?;
    Ok(KernelSpeed { name: "read host memory".into(), tokens: 0, seconds, bytes, operations: 0 })
}

fn check_and_time<D: Device>(
    device: D,
    mut hardware: Vec<String>,
    memory_bytes: u64,
    flags: &flags::Doctor,
) -> Result<()> {
    let shape = match &flags.config {
        Some(path) => Shape::of(&ModelSpec::read(path, None)?)?,
        None => Shape::QWEN3_30B_A3B,
    };
    let show = |text: String| if flags.json { Ok(()) } else { writeln!(stdout(), "{text}\n") };
    hardware.push(format!(
        "device: {}, of numerics class {}, or {} for quantized experts",
        device.describe(),
        device.numerics(),
        device.expert_numerics(trackyard_kernels::Encoding::Int8)
    ));
    show(hardware.join("\n"))?;

    let device = Arc::new(device);
    let (mut checks, mut speeds) = (Vec::new(), Vec::new());
    if flags.only.is_none_or(|part| part == DoctorPart::Checks) {
        checks = check(device.clone())?;
        show(table(["CHECK", "ERROR", "LIMIT", ""], checks.iter().map(check_row)))?;
    }
    let failed: Vec<_> = checks.iter().filter(|c| !c.passed).map(|c| c.name.as_str()).collect();
    if flags.only != Some(DoctorPart::Checks) && failed.is_empty() {
        speeds = match flags.only {
            Some(DoctorPart::Memory) => vec![time_memory(flags)?],
            Some(DoctorPart::Experts) => time_decode_experts(&*device, &shape, memory_bytes)?,
            _ => time_kernels(&*device, &shape, flags.prompt_tokens.into(), memory_bytes)?,
        };
        show(table(["KERNEL", "TOKENS", "µs", "GB/s", "GFLOP/s"], speeds.iter().map(speed_row)))?;
    }
    if flags.json {
        writeln!(
            stdout(),
            "{:#}",
            json!({"hardware": hardware, "checks": checks, "shape": shape, "speeds": speeds})
        )?;
    }
    if let Some(first) = failed.first() {
        bail!("{} of {} checks failed, starting with {first}", failed.len(), checks.len());
    }
    Ok(())
}

pub fn run(flags: flags::Doctor) -> Result<()> {
    let (device, memory_bytes) = flags.compute.open()?;
    let hardware = hardware(&device)?;
    on_device!(device, |device| check_and_time(device, hardware, memory_bytes, &flags))
}
