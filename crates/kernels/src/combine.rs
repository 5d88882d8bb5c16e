//! The gate's choices and the experts' sums, in host memory.
//!
//! A float sum depends on how its terms are grouped, and so on which node holds which expert.
//! Each expert's weighted output is therefore rounded to a whole number of steps, a power of two
//! chosen per row, and from there on all sums are exact.

use bytemuck::{Pod, Zeroable};

use crate::error::{Result, check_index, check_shape};

/// The largest exponent of a step. It keeps a step and its inverse within an f32's normal range.
pub(crate) const MAX_STEP_EXPONENT: i32 = 100;
/// The most steps that one expert may contribute. The limit is on terms, not on sums, so that it
/// cannot depend on placement; 2^16 such terms still fit an i64.
pub(crate) const MAX_STEPS: f32 = (1_u64 << 47) as f32;

/// A token-expert pair: one row, an expert that the gate chose for it, and that expert's weight.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Pair {
    pub row: u32,
    pub expert: u32,
    pub weight: f32,
}

/// The gate's choices for a batch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Routes {
    /// The base-two logarithm of each row's step.
    pub step_exponents: Vec<i8>,
    pub pairs: Vec<Pair>,
}

impl Routes {
    /// Checks that the routes are for so many rows.
    pub(crate) fn check_rows(&self, operation: &'static str, rows: usize) -> Result<()> {
        check_shape(operation, "rows", rows, self.step_exponents.len())?;
        self.pairs
            .iter()
            .try_for_each(|pair| check_index(operation, "row", pair.row as usize, rows))
    }
}

/// The sum of each row's weighted expert outputs, counted in that row's steps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sums {
    pub(crate) width: usize,
    pub(crate) values: Vec<i64>,
    pub(crate) faulty: Vec<bool>,
}

impl Sums {
    /// Resets the sums to `rows` rows of zeros.
    pub fn reset(&mut self, rows: usize, width: usize) {
        self.values.clear();
        self.reshape(rows, width);
    }

    /// Gives the sums a new shape without a faulty row, and leaves their values unspecified.
    pub(crate) fn reshape(&mut self, rows: usize, width: usize) {
        self.width = width;
        self.values.resize(rows * width, 0);
        self.faulty.clear();
        self.faulty.resize(rows, false);
    }

    /// Returns each row's sums, or `None` where an expert's output overflowed or was not finite.
    pub fn rows(&self) -> impl Iterator<Item = Option<&[i64]>> {
        let rows = self.values.chunks_exact(self.width.max(1));
        rows.zip(&self.faulty).map(|(row, faulty)| (!faulty).then_some(row))
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [i64] {
        &mut self.values[row * self.width..][..self.width]
    }

    pub fn mark_faulty(&mut self, row: usize) {
        self.faulty[row] = true;
    }
}
