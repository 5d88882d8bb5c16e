//! Learns a tensor's levels and multipliers, each in turn by least squares.

use std::array::from_fn;

use ndarray::Array2;
use trackyard_kernels::{BLOCK, MAX_PALETTE_LEVEL, WeightFormat};

use crate::grid::{Grid, LANES, Lanes, inverse};

const SAMPLE_SPANS: usize = 1024;
const ROUNDS: usize = 4;
/// The magnitude of the last two multipliers. They are not learned, since a sample may have no
/// outlier.
const OUTLIER_MAGNITUDE: f32 = 3.6;

// Learning starts from these values, which are its result on normally distributed weights. The
// levels lean to one side, so that a multiplier's sign chooses between two tables.
const MAGNITUDES: [f32; 7] = [0.73, 0.84, 0.95, 1.06, 1.19, 1.38, 1.9];
const LEVELS: [&[f32]; 3] = [
    &[-1.26, -0.26, 0.61, 1.8],
    &[-1.96, -1.2, -0.63, -0.14, 0.34, 0.84, 1.45, 2.4],
    &[
        -2.49, -1.9, -1.47, -1.11, -0.8, -0.51, -0.23, 0.03, 0.28, 0.52, 0.79, 1.08, 1.41, 1.78,
        2.19, 2.89,
    ],
];
/// The squared error that 2, 3 and 4 bits leave of normally distributed weights.
pub(crate) const ERRORS: [f64; 3] = [0.097, 0.024, 0.006];

/// Takes spans from all over the matrix, and divides each by its row's spread.
fn sample(matrix: &Array2<f32>, grid: &Grid) -> Vec<Vec<Lanes>> {
    let rows = matrix.nrows();
    let width = BLOCK.min(matrix.ncols());
    let count = SAMPLE_SPANS.min(matrix.len() / width).next_multiple_of(LANES);
    let mut groups = vec![vec![[0.0; LANES]; width]; count / LANES];
    for index in 0..count {
        let row = matrix.row(index * rows / count).to_vec();
        let first = index % (row.len() / width) * width;
        let factor = inverse(grid.spread(&row));
        for (lanes, value) in groups[index / LANES].iter_mut().zip(&row[first..]) {
            lanes[index % LANES] = value * factor;
        }
    }
    groups
}

/// Runs one round of learning: assigns codes, then refits the levels and the multipliers.
fn improve(grid: &mut Grid, sample: &[Vec<Lanes>]) {
    // A weight is a level times a multiplier. For each of the two factors, least squares needs the
    // sum of weight × the other factor, and the sum of the other factor squared.
    let [mut levels, mut multipliers] = [[[0.0_f32; 2]; 16]; 2];
    for span in sample {
        let mut fit = grid.search(span, &[1.0; BLOCK]);
        let chosen: [_; LANES] = from_fn(|lane| grid.snap(&mut 0.0, &mut fit.scale[lane]));
        for values in span {
            let nearest = grid.nearest(values, &fit.offset, &fit.scale.map(inverse));
            for (lane, code) in grid.codes(&nearest).into_iter().enumerate() {
                let sums = [
                    (&mut levels[usize::from(code)], fit.scale[lane]),
                    (&mut multipliers[usize::from(chosen[lane])], nearest[lane]),
                ];
                for ([along, norm], other) in sums {
                    *along += values[lane] * other;
                    *norm += other * other;
                }
            }
        }
    }
    let known = grid
        .levels
        .iter_mut()
        .zip(levels)
        .chain(grid.multipliers[..2 * MAGNITUDES.len()].iter_mut().zip(multipliers));
    known
        .filter(|(_, [_, norm])| *norm > 0.0)
        .for_each(|(value, [along, norm])| *value = along / norm);
    grid.levels.sort_by(f32::total_cmp);
}

/// Scales and rounds values to integers of at most `most`, and returns the value of one step.
fn to_integers(values: &mut [f32], most: i8) -> f32 {
    let unit = values.iter().fold(f32::EPSILON, |largest, value| largest.max(value.abs()))
        / f32::from(most);
    values.iter_mut().for_each(|value| *value = (*value / unit).round());
    unit
}

pub(crate) fn learn(matrix: &Array2<f32>, format: WeightFormat) -> Grid {
    let mut grid = Grid::new(format);
    let set_reach = |grid: &mut Grid| {
        grid.reach = OUTLIER_MAGNITUDE * grid.levels[grid.levels.len() - 1].max(-grid.levels[0])
    };
    grid.levels = LEVELS[format.code_bits() - 2].into();
    grid.multipliers = from_fn(|index| {
        MAGNITUDES.get(index / 2).unwrap_or(&OUTLIER_MAGNITUDE) * [1.0, -1.0][index % 2]
    });
    set_reach(&mut grid);
    let sample = sample(matrix, &grid);
    (0..ROUNDS).for_each(|_| improve(&mut grid, &sample));
    set_reach(&mut grid);
    grid.unit = to_integers(&mut grid.levels, MAX_PALETTE_LEVEL)
        * to_integers(&mut grid.multipliers, i8::MAX);
    grid
}
