//! Checks the operations on single rows, and the encodings of activations.

use anyhow::Result;
use trackyard_kernels::{Device, Encoding, Norm, Squash};
use trackyard_model::random_tensor;

use super::checker::{Checker, compare};
use crate::data::{operand, random, rows};

fn normalize<D: Device>(device: &D, width: usize) -> Result<Vec<f32>> {
    let weight = device.load_vector(&random_tensor(1, 1, width)?)?;
    let mut normed = D::Rows::default();
    let mut out = D::Rows::default();
    let mut residual = rows(device, &random(2, 5 * width), width)?;
    let update = rows(device, &random(3, 5 * width), width)?;
    device.add(&mut residual, &update, 0.22)?;
    device.rms_norm(&residual, &weight, Norm::new(0.01), &mut normed)?;
    device.rms_norm(
        &normed,
        &weight,
        Norm { epsilon: 1e-4, weights_first: true },
        &mut residual,
    )?;
    let head = width / 37 + 7;
    let head_weight = device.load_vector(&random_tensor(5, 1, head)?)?;
    device.norm_heads(&mut residual, 3..3 + (width / head - 1) * head, head, &head_weight, 0.01)?;
    device.norm_heads(&mut residual, 0..width, width / 5, &weight, 0.01)?;
    device.modulate(&mut residual, &update, Squash::Silu)?;
    device.modulate(&mut residual, &rows(device, &random(6, 5), 1)?, Squash::Sigmoid)?;
    device.zeros(5, width, &mut normed)?;
    device.add(&mut normed, &residual, 2.0)?;
    device.select(&normed, &[4, 0, 4, 2], &mut out)?;
    Ok(device.download_rows(&out)?)
}

fn standardize<D: Device>(device: &D, width: usize) -> Result<Vec<f32>> {
    let vector = |seed| anyhow::Ok(device.load_vector(&random_tensor(seed, 1, width)?)?);
    let values: Vec<_> = random(2, 5 * width).iter().map(|value| 3.0 * value + 1.0).collect();
    let mut input = rows(device, &values, width)?;
    let mut out = D::Rows::default();
    device.squash(&mut input, 0.4, Squash::Tanh, 2.5)?;
    device.squash(&mut input, 1.0, Squash::Identity, 1.5)?;
    device.squash(&mut input, 1.0, Squash::Gelu, 1.0)?;
    device.layer_norm(&input, &[vector(7)?, vector(8)?], 0.01, &mut out)?;
    Ok(device.download_rows(&out)?)
}

fn wire_bytes<D: Device>(device: &D, encoding: Encoding) -> Result<Vec<f32>> {
    let width = 1100;
    let no_routes = D::Routes::default();
    let mut values = random(4, 3 * width);
    values[..32].fill(0.0);
    values[32..64].iter_mut().for_each(|value| *value *= 1e-37);
    let input = operand(device, &values, width, encoding)?;
    let (sent, _) = device.download_call(&input, &no_routes)?;
    Ok(sent.to_bytes().into_iter().map(f32::from).collect())
}

pub(super) fn check<D: Device>(checker: &mut Checker<D>) -> Result<()> {
    compare!(checker, "add, norms, gates, select", 2e-6, |d| [
        normalize(d, 45)?,
        normalize(d, 2500)?
    ]
    .concat());
    compare!(checker, "tanh, GELU, layer norm", 2e-6, |d| [
        standardize(d, 45)?,
        standardize(d, 1152)?
    ]
    .concat());
    for encoding in [Encoding::F32, Encoding::Int8] {
        compare!(checker, format!("encode {}", encoding.name()), 0.0, |d| wire_bytes(d, encoding)?);
    }
    Ok(())
}
