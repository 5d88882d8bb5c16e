//! Each kernel is held to two things: the plain formula in f64, within rounding, and the scalar
//! reference, bit for bit. Shapes are odd on purpose.

mod affine;
mod attention;
mod experts;
mod pinned;
mod product;
mod recurrence;
mod sampling;
mod sparse;
mod standardize;

use std::fmt::Debug;

use super::numa::{Nodes, allowed_processors};
use super::{Cpu, Isa, matrix::Matrix, rows::Rows};
use crate::{
    Dtype, Encoding, ExpertOps, LoadWeights, MatrixOps, MixerOps, Operand, PagedCaches, RowOps,
    Tensor,
};

/// Returns values that are uniform in `-1..1`, and the same on every platform.
fn random(seed: u64, count: usize) -> Vec<f32> {
    let mut state = seed;
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    next();
    (0..count).map(|_| next()).collect()
}

fn tensor(values: &[f32], columns: usize) -> Tensor {
    Tensor::from_floats(values, columns).unwrap()
}

fn rows(values: &[f32], width: usize) -> Rows {
    let mut rows = Rows::default();
    rows.reshape(values.len() / width, width);
    for (row, values) in values.chunks(width).enumerate() {
        rows.row_mut(row).copy_from_slice(values);
    }
    rows
}

fn values(rows: &Rows) -> Vec<f32> {
    (0..rows.count).flat_map(|row| rows.row(row).to_vec()).collect()
}

fn encoded(cpu: &Cpu, values: &[f32], width: usize, encoding: Encoding) -> Operand {
    let mut operand = Operand::default();
    cpu.encode(&rows(values, width), encoding, &mut operand).unwrap();
    operand
}

fn unpacked(matrix: &Matrix) -> Vec<f32> {
    let mut values = vec![0.0; matrix.shape.rows * matrix.shape.columns];
    values
        .chunks_mut(matrix.shape.columns)
        .enumerate()
        .for_each(|(row, out)| matrix.read_row(row, out));
    values
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Returns the error's norm as a share of the expected values' norm.
fn relative_error(got: &[f32], expected: &[f64]) -> f64 {
    assert_eq!(got.len(), expected.len());
    let error: f64 = got.iter().zip(expected).map(|(&a, b)| (f64::from(a) - b).powi(2)).sum();
    (error / expected.iter().map(|value| value * value).sum::<f64>()).sqrt()
}

fn cpu(isa: Isa, threads: usize) -> Cpu {
    Cpu::new(isa, threads.try_into().unwrap()).unwrap()
}

/// Returns what `run` gives on the scalar reference, after asserting that every other instruction
/// set gives the same.
fn on_every_isa<T: PartialEq + Debug>(run: impl Fn(&Cpu) -> T) -> T {
    let reference = run(&cpu(Isa::SCALAR, 1));
    for isa in Isa::available() {
        assert!(run(&cpu(isa, 3)) == reference, "{isa} differs from the scalar reference");
    }
    let nodes = Nodes(vec![allowed_processors(); 3]);
    let spread = Cpu::on_nodes(Isa::fastest(), 4.try_into().unwrap(), nodes).unwrap();
    assert!(run(&spread) == reference, "three NUMA nodes differ from one");
    reference
}

/// Lets a run under an emulator prove that the instruction set it was meant for took part.
#[test]
fn the_expected_instruction_set_is_available() {
    let expected = std::env::var("TRACKYARD_TEST_ISA").unwrap_or("scalar".into());
    assert!(Isa::available().contains(&expected.parse().unwrap()));
    assert!("sse".parse::<Isa>().unwrap_err().contains("scalar"));
}
