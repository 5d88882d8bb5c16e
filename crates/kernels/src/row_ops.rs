//! The parameters of the operations on single rows, and the checks that both devices make.

use std::ops::Range;

use crate::error::{Result, check_index, check_shape};

/// The size of a set of rows, as either device reports it to a check.
#[derive(Clone, Copy)]
pub(crate) struct RowsShape {
    pub count: usize,
    pub width: usize,
}

/// An RMS norm: a division by the root mean square, and a product with a weight for each column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub epsilon: f32,
    /// Whether the weights are applied before the division, and so count in the mean.
    pub weights_first: bool,
}

impl Norm {
    pub fn new(epsilon: f32) -> Self {
        Self { epsilon, weights_first: false }
    }
}

/// An activation function. They are numbered as in `rows.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Squash {
    Sigmoid,
    Silu,
    /// GELU in its tanh approximation.
    Gelu,
    Tanh,
    Identity,
}

/// The constants `a` and `b` of GELU, which is `x × sigmoid(x × (a + b × x²))`.
pub(crate) const GELU: [f32; 2] = [1.595_769, 0.071_354_814];

pub(crate) fn check_heads(
    columns: &Range<usize>,
    head_width: usize,
    weights: usize,
    width: usize,
) -> Result<()> {
    let heads = columns.len().checked_div(head_width).unwrap_or(0).max(1);
    check_shape("norm_heads", "columns", heads * head_width, columns.len())?;
    let covered = if weights == head_width { head_width } else { columns.len() };
    check_shape("norm_heads", "weights", covered, weights)?;
    check_index("norm_heads", "column", columns.end.wrapping_sub(1), width)
}

pub(crate) fn check_gates(rows: RowsShape, gates: RowsShape) -> Result<()> {
    check_shape("modulate", "rows", rows.count, gates.count)?;
    check_shape("modulate", "width", if gates.width == 1 { 1 } else { rows.width }, gates.width)
}

pub(crate) fn check_joined(sides: [RowsShape; 2], heads: usize) -> Result<()> {
    check_shape("join_heads", "rows", sides[0].count, sides[1].count)?;
    sides.into_iter().try_for_each(|RowsShape { width, .. }| {
        check_shape("join_heads", "width", width.checked_div(heads).unwrap_or(0) * heads, width)
    })
}
