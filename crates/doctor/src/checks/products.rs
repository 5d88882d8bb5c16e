//! Checks the packing of weights, embeddings and matrix products, in one weight format.

use anyhow::Result;
use trackyard_kernels::{BLOCK, Device, Dtype, Error, Input, MatrixShape, Tensor, WeightFormat};
use trackyard_model::random_tensor;

use super::checker::{Checker, compare, unless_exact};
use crate::data::{mlp_tensors, operand, random, rows, tail, with_bias};

const BATCHES: [usize; 6] = [1, 9, 30, 200, 600, 2048];

/// Packs every type of source, and reads the rows back as embeddings.
fn look_up<D: Device>(device: &D, format: WeightFormat) -> Result<Vec<f32>> {
    let (width, mut out) = (77, D::Rows::default());
    let noise = random(1, 6 * width);
    // As f16, these are from 1/8 to 1/4 in magnitude.
    let halves =
        noise.iter().flat_map(|v| ((v.to_bits() >> 12) as u16 & 0x83ff | 0x3000).to_le_bytes());
    let halves = Tensor::new(Dtype::F16, 6, width, halves.collect())?;
    let table = device.load_matrix(
        &[random_tensor(2, 13, width)?, halves, Tensor::from_floats(&noise, width)?],
        format,
    )?;
    let inputs: Vec<_> =
        (0..25).map(Input::Token).chain([Input::Embedding(&noise[..width])]).collect();
    device.embed(&table, &inputs, 1.5, &mut out)?;
    Ok(device.download_rows(&out)?)
}

/// Loads several extreme weights, and returns 1 for each that is refused and 0 for the others.
fn refusals<D: Device>(device: &D, format: WeightFormat) -> Result<Vec<f32>> {
    let refused = |weight| {
        let mut weights = random(3, 800);
        weights[777] = weight;
        let packed = device.load_matrix(&[Tensor::from_floats(&weights, 40)?], format);
        Ok(f32::from(matches!(packed, Err(Error::NonFinite(_)))))
    };
    [f32::NAN, f32::INFINITY, -f32::MAX, 1e8, 1e4].into_iter().map(refused).collect()
}

fn multiply<D: Device>(
    device: &D,
    format: WeightFormat,
    outputs: usize,
    width: usize,
    rows: usize,
) -> Result<Vec<f32>> {
    let matrix = device.load_matrix(&[with_bias(random_tensor(4, outputs, width)?)?], format)?;
    let input = random(5, 2048 * width);
    let input = operand(device, tail(&input, rows, width), width, format.encoding())?;
    let mut out = D::Rows::default();
    device.product(&matrix, &input, &mut out)?;
    Ok(device.download_rows(&out)?)
}

/// Reads back each weight of a matrix that was quantized before it came to the device.
fn stored<D: Device>(device: &D, format: WeightFormat) -> Result<Vec<f32>> {
    const WIDTH: usize = 340;
    let matrix = device.load_matrix(&[random_tensor(9, 21, WIDTH)?.rounded(format)?], format)?;
    let ones: Vec<_> = (0..WIDTH * WIDTH).map(|at| f32::from(at % (WIDTH + 1) == 0)).collect();
    let mut out = Default::default();
    device.product(&matrix, &operand(device, &ones, WIDTH, format.encoding())?, &mut out)?;
    Ok(device.download_rows(&out)?)
}

/// Multiplies three heads, and joins their results with their inputs.
fn by_head<D: Device>(device: &D, format: WeightFormat, count: usize) -> Result<Vec<f32>> {
    let (outputs, columns) = (2 * BLOCK + 5, 45);
    let mut matrix =
        device.new_matrix(MatrixShape { rows: 9 * BLOCK, columns, format, has_bias: false })?;
    for head in 0..3 {
        let weights = random_tensor(head as u64, outputs, columns)?;
        device.write_rows(&mut matrix, 3 * BLOCK * head, &[weights])?;
    }
    let input = rows(device, tail(&random(8, 600 * columns), count, 3 * columns), 3 * columns)?;
    let mut operand = D::Operand::default();
    let mut results = D::Rows::default();
    let mut out = D::Rows::default();
    device.product_by_head(&matrix, outputs, &input, &mut operand, &mut results)?;
    device.join_heads([&results, &input], 3, &mut out)?;
    Ok(device.download_rows(&out)?)
}

fn swiglu<D: Device>(device: &D, format: WeightFormat, rows: usize) -> Result<Vec<f32>> {
    let width = 45;
    let mut scratch = D::Scratch::default();
    let mut out = D::Rows::default();
    let mlp = device.load_mlp(&mlp_tensors(6, width, 700)?, [format; 3], Default::default())?;
    let input = random(7, 200 * width);
    let input = operand(device, tail(&input, rows, width), width, format.encoding())?;
    device.mlp(&mlp, &[], &input, &mut scratch, &mut out)?;
    Ok(device.download_rows(&out)?)
}

pub(super) fn check<D: Device>(checker: &mut Checker<D>, format: WeightFormat) -> Result<()> {
    if !format.has_row_scales() {
        compare!(checker, format!("pack, embed {format}"), 0.0, |d| look_up(d, format)?);
    }
    if format != WeightFormat::Bf16 {
        compare!(checker, format!("stored {format}"), 0.0, |d| stored(d, format)?);
    }
    compare!(checker, format!("refuse bad {format} weights"), 0.0, |d| refusals(d, format)?);
    let name = format!("product {format}");
    let (outputs, width) = (1403, 275);
    compare!(checker, &name, unless_exact(format, 0.005), |d| {
        let shapes = [(outputs, width), (9, 1), (50, 1111)];
        let results = shapes.map(|(outputs, width)| multiply(d, format, outputs, width, 13));
        results.into_iter().collect::<Result<Vec<_>>>()?.concat()
    });
    checker.in_any_batch(&name, &BATCHES, |d, rows| multiply(d, format, outputs, width, rows))?;
    // Only feed-forward layers use formats with row scales, and the check of experts covers those.
    if format.has_row_scales() {
        return Ok(());
    }
    let name = format!("product by head {format}");
    compare!(checker, &name, unless_exact(format, 0.005), |d| by_head(d, format, 11)?);
    checker.in_any_batch(&name, &BATCHES[..4], |d, rows| by_head(d, format, rows))?;
    let name = format!("swiglu {format}");
    compare!(checker, &name, unless_exact(format, 0.015), |d| swiglu(d, format, 11)?);
    checker.in_any_batch(&name, &BATCHES[..4], |d, rows| swiglu(d, format, rows))
}
