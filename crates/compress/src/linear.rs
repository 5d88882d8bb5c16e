//! The linear algebra of calibration, written in terms of matrix products.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, Axis, s};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// The number of columns that one product handles.
const BAND: usize = 128;
/// Until about so many rows have been seen, all columns count nearly alike.
const ROWS_FOR_IMPORTANCE: f32 = 32.0;
/// The share of the diagonal's mean that is always added to the diagonal.
const DAMPING: f32 = 0.01;
const POWER_ITERATIONS: usize = 8;

/// The sum of `x xᵀ` over a matrix's inputs, which GPTQ calls the Hessian. It says how an error in
/// the weights shows in the outputs.
pub(crate) struct Moments {
    /// Only the lower triangle of the sum is updated.
    sum: Array2<f32>,
    /// The sum of the rows' energies, which are their squared lengths.
    energy: f64,
    /// The sum of the squares of the rows' energies.
    squared_energy: f64,
}

impl Moments {
    pub fn new(columns: usize) -> Self {
        Self { sum: Array2::zeros((columns, columns)), energy: 0.0, squared_energy: 0.0 }
    }

    pub fn add(&mut self, rows: &Array2<f32>) {
        for energy in rows.rows().into_iter().map(|row| f64::from(row.dot(&row))) {
            self.energy += energy;
            self.squared_energy += energy * energy;
        }
        for first in (0..rows.ncols()).step_by(BAND) {
            let end = rows.ncols().min(first + BAND);
            let (band, earlier) = (rows.slice(s![.., first..end]), rows.slice(s![.., ..end]));
            general_mat_mul(
                1.0,
                &band.t(),
                &earlier,
                1.0,
                &mut self.sum.slice_mut(s![first..end, ..end]),
            );
        }
    }

    /// Returns a lower triangle `F`, for which an error `e` in a row of weights costs `|F e|²`, or
    /// `None` if the rows tell nothing.
    ///
    /// Few rows show chance correlations, and feedback that follows those makes other text worse.
    /// So the fewer there are for the width, the more this falls back to the columns' importance
    /// alone, and from there to plain rounding.
    pub fn factor(self) -> Option<Array2<f32>> {
        let width = self.sum.nrows();
        // The effective number of rows is smaller if a few rows have most of the energy.
        let rows = (self.energy.powi(2) / self.squared_energy) as f32;
        let mean = (self.energy / width as f64) as f32;
        let trust = rows / (rows + width as f32);
        let floor = DAMPING + ROWS_FOR_IMPORTANCE / (ROWS_FOR_IMPORTANCE + rows);
        // The sum is factored back to front, so that a column depends on the earlier ones.
        let mut flipped =
            self.sum.slice(s![..;-1, ..;-1]).t().as_standard_layout().into_owned() * (trust / mean);
        drop(self.sum);
        flipped.diag_mut().mapv_inplace(|own| own / trust + floor);
        Some(cholesky(flipped)?.slice(s![..;-1, ..;-1]).t().as_standard_layout().into_owned())
    }
}

/// Returns the Cholesky factor, if there is one. Only the lower triangle of `matrix` is read.
fn cholesky(mut matrix: Array2<f32>) -> Option<Array2<f32>> {
    const STEP: usize = 32;
    let size = matrix.nrows();
    for first in (0..size).step_by(STEP) {
        let (done, mut band) =
            matrix.slice_mut(s![first.., ..size.min(first + STEP)]).split_at(Axis(1), first);
        general_mat_mul(-1.0, &done, &done.slice(s![..band.ncols(), ..]).t(), 1.0, &mut band);
        let mut columns = band.t().as_standard_layout().into_owned();
        for at in 0..columns.nrows() {
            let root = Some(columns[[at, at]].sqrt()).filter(|root| root.is_normal())?;
            let (mut own, mut later) = columns.multi_slice_mut((s![at, ..], s![at + 1.., ..]));
            own /= root;
            own.slice_mut(s![..at]).fill(0.0);
            (at + 1..)
                .zip(later.rows_mut())
                .for_each(|(row, mut later)| later.scaled_add(-own[row], &own));
        }
        band.assign(&columns.t());
        matrix.slice_mut(s![..first, first..size.min(first + STEP)]).fill(0.0);
    }
    Some(matrix)
}

/// Applies Gram-Schmidt to the rows. A row that adds no direction becomes zero.
fn orthonormalize(rows: &mut Array2<f32>) {
    for at in 0..rows.nrows() {
        let (earlier, mut own) = rows.multi_slice_mut((s![..at, ..], s![at, ..]));
        let before = own.dot(&own);
        for earlier in earlier.rows() {
            let along = own.dot(&earlier);
            own.scaled_add(-along, &earlier);
        }
        let after = own.dot(&own);
        own *= if after > 1e-8 * before { after.sqrt().recip() } else { 0.0 };
    }
}

/// Returns `count` orthonormal rows that span as much of the matrix's rows as possible.
pub(crate) fn principal_directions(matrix: &Array2<f32>, count: usize) -> Array2<f32> {
    let mut generator = StdRng::seed_from_u64(0);
    let mut directions =
        Array2::from_shape_simple_fn((count, matrix.ncols()), || generator.random_range(-1.0..1.0));
    for _ in 0..POWER_ITERATIONS {
        let mut mixes = directions.dot(&matrix.t());
        orthonormalize(&mut mixes);
        directions = mixes.dot(matrix);
        orthonormalize(&mut directions);
    }
    directions
}
