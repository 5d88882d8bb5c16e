//! Checks the formats that hold quantized checkpoints exactly. Every device must give the CPU's bits.

use anyhow::Result;
use trackyard_kernels::Affine::{Int4G128, Iq2S, Iq4Xs, Nvfp4, Q4K, Q6K};
use trackyard_kernels::{Affine, Device, Encoding, Input, MlpShape, Swiglu, WeightFormat};
use trackyard_model::random_affine;

use super::checker::{Checker, compare};
use crate::data::{operand, random, routes, rows, tail, with_bias};

/// Each of these batches reaches another tile of a GPU.
const BATCHES: [usize; 3] = [1, 130, 520];
/// The formats of two experts' gate, up and down projections.
const EXPERTS: [[Affine; 3]; 2] = [[Q4K, Iq4Xs, Q6K], [Iq2S, Nvfp4, Int4G128]];
const WIDTH: usize = 256;

fn matrix<D: Device>(device: &D, format: Affine, rows: usize, width: usize) -> Result<D::Matrix> {
    let weights = random_affine(format, 1, rows, width)?;
    Ok(device.load_matrix(&[weights], WeightFormat::Affine(format))?)
}

fn multiply<D: Device>(
    device: &D,
    matrix: &D::Matrix,
    width: usize,
    count: usize,
) -> Result<Vec<f32>> {
    let (input, mut out) = (random(2, BATCHES[2] * width), D::Rows::default());
    let input = operand(device, tail(&input, count, width), width, Encoding::Int8)?;
    device.product(matrix, &input, &mut out)?;
    Ok(device.download_rows(&out)?)
}

fn look_up<D: Device>(device: &D, matrix: &D::Matrix, count: u32) -> Result<Vec<f32>> {
    let (tokens, mut out): (Vec<_>, _) =
        ((0..count).map(Input::Token).collect(), Default::default());
    device.embed(matrix, &tokens, 1.0, &mut out)?;
    Ok(device.download_rows(&out)?)
}

pub(super) fn check_format<D: Device>(
    checker: &mut Checker<D>,
    name: &str,
    format: Affine,
) -> Result<()> {
    let width = 1024 + format.super_block_columns();
    compare!(checker, name, 0.0, |d| {
        let matrix = matrix(d, format, 37, width)?;
        [multiply(d, &matrix, width, 13)?, look_up(d, &matrix, 37)?].concat()
    });
    let tall = matrix(&*checker.device, format, 1100, WIDTH)?;
    checker.in_any_batch(name, &BATCHES, |device, count| multiply(device, &tall, WIDTH, count))
}

fn shape(formats: [Affine; 3]) -> MlpShape {
    let (formats, swiglu) = (formats.map(WeightFormat::Affine), Swiglu::default());
    MlpShape { width: WIDTH, inner: WIDTH, formats, has_bias: true, swiglu, recovery_rank: 0 }
}

/// Packs the experts, and returns them as they would travel to another node.
fn packed<D: Device>(device: &D) -> Result<Vec<Vec<u8>>> {
    let pack = |own: [Affine; 3]| {
        let [gate, up, down] = own.map(|it| with_bias(random_affine(it, 3, WIDTH, WIDTH)?));
        let MlpShape { formats, swiglu, .. } = shape(own);
        let (mut experts, mut bytes) = (device.new_experts(1)?, Vec::new());
        let mlp = device.load_mlp(&[gate?, up?, down?], formats, swiglu)?;
        device.set_expert(&mut experts, 0, Some(mlp))?;
        device.export_expert(&experts, 0, &mut bytes)?;
        Ok(bytes)
    };
    EXPERTS.into_iter().map(pack).collect()
}

fn run<D: Device>(device: &D, packed: &[Vec<u8>]) -> Result<Vec<f32>> {
    const ROWS: usize = 20;
    let mut experts = device.new_experts(EXPERTS.len())?;
    for (expert, (formats, bytes)) in EXPERTS.into_iter().zip(packed).enumerate() {
        device.set_expert(&mut experts, expert, Some(device.import_mlp(shape(formats), bytes)?))?;
    }
    let input = operand(device, &random(4, ROWS * WIDTH), WIDTH, Encoding::Int8)?;
    let routes = routes(device, &random(5, ROWS * EXPERTS.len()), EXPERTS.len(), 1)?;
    let (mut sums, mut out) = (D::Sums::default(), rows(device, &[0.0; ROWS * WIDTH], WIDTH)?);
    device.run_experts(&experts, &[], &input, &routes, &mut Default::default(), &mut sums)?;
    device.combine(&mut out, &sums, &routes, 1.0)?;
    Ok(device.download_rows(&out)?)
}

/// Runs on each device the experts that the other has packed.
pub(super) fn check_experts<D: Device>(checker: &mut Checker<D>) -> Result<()> {
    let (device, cpu) = (&*checker.device, &*checker.reference);
    let (got, expected) = (run(device, &packed(cpu)?)?, run(cpu, &packed(device)?)?);
    checker.same("stored experts, exchanged with a CPU", &got, &expected);
    Ok(())
}
