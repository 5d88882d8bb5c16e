//! Rounds a matrix column by column, and lets later columns make up for the errors of earlier
//! ones, as GPTQ does.

use std::array::from_fn;
use std::ops::Range;

use anyhow::Result;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array1, Array2, Axis, aview2, s};
use trackyard_kernels::{CodedRow, Form, Tensor, WeightFormat};
use trackyard_model::Recovery;

use crate::grid::{Grid, LANES, Lanes, inverse};
use crate::linear::principal_directions;
use crate::palette;

/// A quantized matrix, with the errors that its rounding left.
pub(crate) struct Rounded<'a> {
    form: Form,
    rows: Vec<CodedRow>,
    /// Each weight minus its rounded value. The array is transposed: columns by rows.
    errors: Array2<f32>,
    factor: Option<&'a Array2<f32>>,
}

/// The columns that share a scale, for [`LANES`] rows at once. Its lists have an entry per column.
struct Span<'a> {
    columns: Range<usize>,
    /// The original weights.
    exact: Vec<Lanes>,
    /// The weights plus the error feedback from earlier spans.
    wanted: Vec<Lanes>,
    importance: &'a [f32],
    /// How much of each earlier column's error each column takes on.
    feedback: Option<&'a Array2<f32>>,
}

impl Span<'_> {
    /// Writes the codes and scales of span `index` to `rows`, and leaves the errors in `exact`.
    fn round(&mut self, grid: &Grid, index: usize, rows: &mut [CodedRow]) {
        let mut fit = grid.search(&self.wanted, self.importance);
        for (lane, row) in rows.iter_mut().enumerate() {
            row.spans[index] = grid.snap(&mut fit.offset[lane], &mut fit.scale[lane]);
        }
        let inverses = fit.scale.map(inverse);
        for (at, column) in self.columns.clone().enumerate() {
            let mut wanted = self.wanted[at];
            if let Some(feedback) = self.feedback {
                for (earlier, errors) in self.exact[..at].iter().enumerate() {
                    let share = feedback[[at, self.columns.start + earlier]];
                    wanted = from_fn(|lane| wanted[lane] + share * errors[lane]);
                }
            }
            let levels = grid.nearest(&wanted, &fit.offset, &inverses);
            self.exact[at] = from_fn(|lane| {
                self.exact[at][lane] - fit.offset[lane] - fit.scale[lane] * levels[lane]
            });
            rows.iter_mut()
                .zip(grid.codes(&levels))
                .for_each(|(row, code)| row.codes[column] = code);
        }
    }
}

/// Rounds one span of all rows. In `work`, earlier columns have their errors, and later ones their
/// weights.
fn round_columns(
    grid: &Grid,
    factor: Option<&Array2<f32>>,
    index: usize,
    columns: Range<usize>,
    work: &mut Array2<f32>,
    rows: &mut [CodedRow],
) {
    let (earlier, mut own) =
        work.multi_slice_mut((s![..columns.start, ..], s![columns.clone(), ..]));
    let mut wanted = own.to_owned();
    let mut importance = Array1::ones(columns.len());
    let mut feedback = None;
    if let Some(factor) = factor {
        let diagonal = factor.diag().slice_move(s![columns.clone()]);
        let shares =
            &factor.slice(s![columns.clone(), ..columns.end]) / &diagonal.insert_axis(Axis(1));
        general_mat_mul(1.0, &shares.slice(s![.., ..columns.start]), &earlier, 1.0, &mut wanted);
        importance = diagonal.pow2();
        feedback = Some(shares);
    }
    let importance = &importance.to_vec();
    let feedback = feedback.as_ref();
    for (rows, first) in rows.chunks_mut(LANES).zip((0..).step_by(LANES)) {
        let [exact, wanted] = [own.view(), wanted.view()].map(|all| {
            all.outer_iter().map(|column| from_fn(|lane| column[first + lane])).collect()
        });
        let mut span = Span { columns: columns.clone(), exact, wanted, importance, feedback };
        span.round(grid, index, rows);
        own.slice_mut(s![.., first..first + LANES]).assign(&aview2(&span.exact));
    }
}

impl<'a> Rounded<'a> {
    /// Quantizes a matrix. `factor` comes from [`crate::linear::Moments::factor`], and without one
    /// there is no error feedback.
    pub fn new(
        matrix: &Array2<f32>,
        format: WeightFormat,
        factor: Option<&'a Array2<f32>>,
    ) -> Self {
        let grid =
            if format.is_palette() { palette::learn(matrix, format) } else { Grid::new(format) };
        let width = matrix.ncols();
        let padded = matrix.nrows().next_multiple_of(LANES);
        let mut rows = vec![CodedRow::new(format, width); matrix.nrows()];
        let mut errors = Array2::zeros((width, padded));
        let mut scales = Array1::zeros(padded);
        for (index, (row, weights)) in rows.iter_mut().zip(matrix.rows()).enumerate() {
            row.scale = grid.row_scale(&weights.to_vec());
            row.palette = grid.palette();
            scales[index] = row.scale.to_f32();
        }
        errors.slice_mut(s![.., ..matrix.nrows()]).assign(&matrix.t());
        errors *= &scales.mapv(inverse);

        for (index, first) in (0..width).step_by(format.span()).enumerate() {
            let columns = first..width.min(first + format.span());
            round_columns(&grid, factor, index, columns, &mut errors, &mut rows);
        }
        let errors = (errors * scales).slice_move(s![.., ..matrix.nrows()]);
        Self { form: Form::Coded(format, grid.palette()), rows, errors, factor }
    }

    pub fn is_finite(&self) -> bool {
        self.errors.sum().is_finite() && self.rows.iter().all(CodedRow::is_finite)
    }

    pub fn tensor(&self, rows: Range<usize>) -> Result<Tensor> {
        let mut bytes = Vec::new();
        self.rows[rows.clone()].iter().for_each(|row| row.write(&mut bytes));
        Ok(Tensor::of_form(self.form, rows.len(), self.errors.nrows(), bytes)?)
    }

    /// Fits a LoRA that takes out the error in the `rank` output directions that have most of it.
    pub fn recovery(&self, rank: usize) -> Recovery {
        let weighted = self.factor.map(|factor| factor.dot(&self.errors));
        let directions = principal_directions(weighted.as_ref().unwrap_or(&self.errors), rank);
        let shrink = directions.dot(&self.errors.t());
        Recovery {
            shrink: shrink.iter().copied().collect(),
            expand: directions.t().iter().copied().collect(),
        }
    }
}
