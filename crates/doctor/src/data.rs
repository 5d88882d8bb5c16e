//! Inputs from seeds, and short ways to put them on a device.

use std::num::NonZeroUsize;

use anyhow::Result;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use trackyard_generation::{Generation, Sampling};
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_kernels::{Device, Encoding, ExpertOps, Gating, Operand, Routes, Tensor};
use trackyard_model::random_tensor;

/// Returns values that are uniform in `-1..1`.
pub fn random(seed: u64, count: usize) -> Vec<f32> {
    let mut generator = SmallRng::seed_from_u64(seed);
    (0..count).map(|_| generator.random_range(-1.0..1.0)).collect()
}

/// Returns the last `rows` rows of `values`.
pub fn tail(values: &[f32], rows: usize, width: usize) -> &[f32] {
    &values[values.len() - rows * width..]
}

pub fn rows<D: Device>(device: &D, values: &[f32], width: usize) -> Result<D::Rows> {
    let mut rows = D::Rows::default();
    device.upload_rows(values, width, &mut rows)?;
    Ok(rows)
}

pub fn operand<D: Device>(
    device: &D,
    values: &[f32],
    width: usize,
    encoding: Encoding,
) -> Result<D::Operand> {
    let mut operand = D::Operand::default();
    device.encode(&rows(device, values, width)?, encoding, &mut operand)?;
    Ok(operand)
}

/// Returns the CPU's routes, so that what follows the gate can be compared bit for bit.
pub fn routes<D: Device>(
    device: &D,
    logits: &[f32],
    experts: usize,
    top_k: usize,
) -> Result<D::Routes> {
    let (cpu, mut host) = (Cpu::new(Isa::fastest(), NonZeroUsize::MIN)?, Routes::default());
    let (logits, mut routes) = (rows(&cpu, logits, experts)?, D::Routes::default());
    let gating = Gating { logit_cap: Some(30.0), ..Gating::new(top_k) };
    cpu.gate(&logits, gating, Default::default(), &logits, 1.0 / 2048.0, &mut host)?;
    device.upload_call(Operand::default(), host, &mut D::Operand::default(), &mut routes)?;
    Ok(routes)
}

pub fn with_bias(weights: Tensor) -> Result<Tensor> {
    let bias = Tensor::from_floats(&random(11, weights.rows()), 1)?;
    Ok(weights.with_bias(&bias)?)
}

/// Returns random gate, up and down projections.
pub fn mlp_tensors(seed: u64, width: usize, inner: usize) -> Result<[Tensor; 3]> {
    let part = |index, rows, columns| random_tensor(3 * seed + index, rows, columns);
    Ok([part(0, inner, width)?, part(1, inner, width)?, part(2, width, inner)?])
}

/// Returns a request with a random prompt.
pub fn generation(
    seed: u64,
    vocabulary: usize,
    prompt_tokens: usize,
    max_tokens: usize,
) -> Generation {
    let mut generator = SmallRng::seed_from_u64(seed);
    Generation {
        prompt: (0..prompt_tokens).map(|_| generator.random_range(0..vocabulary as u32)).collect(),
        max_tokens: max_tokens as u32,
        sampling: Sampling { seed, ..Sampling::default() },
        ..Generation::default()
    }
}
