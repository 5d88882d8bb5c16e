//! What the operations on single rows take, and their checks.

use std::ops::Range;

use crate::error::{Result, check_index, check_shape};

/// A division by the root mean square, and a product with a weight for each column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub epsilon: f32,
    /// Whether the weights come first, and so count in the mean.
    pub weights_first: bool,
}

impl Norm {
    pub fn new(epsilon: f32) -> Self {
        Self { epsilon, weights_first: false }
    }
}

/// What turns a gate's value into a factor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Squash {
    Sigmoid,
    Silu,
}

/// GELU is `x × sigmoid(x × (a + b × x²))`, with these.
pub(crate) const GELU: [f32; 2] = [1.595_769, 0.071_354_814];

pub(crate) fn check_heads(columns: &Range<usize>, head_width: usize, width: usize) -> Result<()> {
    check_shape(
        "norm_heads",
        "columns",
        columns.len().next_multiple_of(head_width),
        columns.len(),
    )?;
    check_index("norm_heads", "column", columns.end.wrapping_sub(1), width)
}

/// Both are numbers of rows and widths.
pub(crate) fn check_gates(rows: (usize, usize), gates: (usize, usize)) -> Result<()> {
    check_shape("modulate", "rows", rows.0, gates.0)?;
    check_shape("modulate", "width", if gates.1 == 1 { 1 } else { rows.1 }, gates.1)
}

pub(crate) fn check_joined(sides: [(usize, usize); 2], heads: usize) -> Result<()> {
    check_shape("join_heads", "rows", sides[0].0, sides[1].0)?;
    sides.into_iter().try_for_each(|(_, width)| {
        check_shape("join_heads", "width", width.checked_div(heads).unwrap_or(0) * heads, width)
    })
}
