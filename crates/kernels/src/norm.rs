use std::ops::Range;

use crate::error::{Result, check_index};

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

pub(crate) fn check_heads(heads: &Range<usize>, head_width: usize, width: usize) -> Result<()> {
    check_index("norm_heads", "column", (heads.end * head_width).wrapping_sub(1), width)
}
