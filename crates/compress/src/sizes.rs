//! Counts the weights of tensors, and the bytes that they take in a file.

use trackyard_kernels::{Palette, WeightFormat};
use trackyard_model::Slice;

pub(crate) fn weight_count(slices: &[&Slice]) -> usize {
    slices.iter().map(|slice| slice.outputs() * slice.inputs()).sum()
}

/// Returns the bytes of one of [`trackyard_model::MlpSpec::halves`], with its recovery of `rank`.
pub(crate) fn stored_bytes(half: &[&Slice], format: WeightFormat, rank: usize) -> usize {
    let (outputs, inputs) = (half.len() * half[0].outputs(), half[0].inputs());
    let palettes = if format.is_palette() { half.len() * size_of::<Palette>() } else { 0 };
    outputs * format.stored_row_bytes(inputs) + palettes + 2 * rank * (outputs + inputs)
}
