//! Rounds floats to the affine formats that `--weights q4_mix` uses, as a model loads.
//!
//! A super-block's spans are searched side by side, each in a lane. Every sum is taken in one order,
//! so all CPUs find the same codes.
#![allow(clippy::needless_range_loop, reason = "indices name lanes")]

use half::f16;

use super::{Affine, SuperBlock};
use crate::operand::largest_magnitude;

const COLUMNS: usize = 256;
/// The search stretches a span's range by so many steps, and fits a line to the codes of each try.
const STRETCHES: [f32; 8] = [-0.6, -0.3, 0.0, 0.25, 0.5, 0.75, 1.0, 1.4];
/// Smaller scales would make the search's products subnormal, which is slow.
const LEAST_RANGE: f32 = 1e-15;

/// For each span, the line `scale × level + offset`.
#[derive(Clone, Copy)]
struct Lines<const SPANS: usize> {
    scales: [f32; SPANS],
    offsets: [f32; SPANS],
}

/// The lowest and the highest level of a format, and whether its spans have offsets.
#[derive(Clone, Copy)]
struct Levels {
    low: f32,
    high: f32,
    has_offsets: bool,
}

impl Levels {
    #[inline(always)]
    fn nearest(self, steps: f32) -> f32 {
        // Adding this rounds to a whole number. Unlike `clamp`, these comparisons vectorise.
        const SHIFT: f32 = (3 << 22) as f32;
        let steps = if steps > self.low { steps } else { self.low };
        (if steps < self.high { steps } else { self.high }) + SHIFT - SHIFT
    }
}

#[inline(always)]
fn over(numerator: f32, denominator: f32) -> f32 {
    if denominator == 0.0 { 0.0 } else { numerator / denominator }
}

/// Returns the line with the least squared error that the search finds for each span.
#[inline(always)]
fn search<const SPANS: usize>(columns: &[[f32; SPANS]], levels: Levels) -> Lines<SPANS> {
    let ([mut least, mut most], mut total) = ([columns[0]; 2], [0.0; SPANS]);
    for column in columns {
        for span in 0..SPANS {
            least[span] = if column[span] < least[span] { column[span] } else { least[span] };
            most[span] = if column[span] > most[span] { column[span] } else { most[span] };
            total[span] += column[span];
        }
    }
    // Without offsets, the value of largest magnitude goes to the lowest level.
    let [mut middles, mut ranges] = [[0.0; SPANS]; 2];
    for span in 0..SPANS {
        let largest = if -least[span] > most[span] { least[span] } else { most[span] };
        let range = if levels.has_offsets { most[span] - least[span] } else { -2.0 * largest };
        ranges[span] = if range.abs() < LEAST_RANGE { 0.0 } else { range };
        middles[span] = if levels.has_offsets { 0.5 * (least[span] + most[span]) } else { 0.0 };
    }
    let (count, middle_level) =
        (columns.len() as f32, if levels.has_offsets { 0.5 * levels.high } else { 0.0 });
    let (mut best, mut best_gains) =
        (Lines { scales: [0.0; SPANS], offsets: middles }, [0.0; SPANS]);
    for stretch in STRETCHES {
        let [mut inverses, mut sums, mut squares, mut products] = [[0.0; SPANS]; 4];
        for span in 0..SPANS {
            inverses[span] = over(levels.high - levels.low + stretch, ranges[span]);
        }
        for column in columns {
            for span in 0..SPANS {
                let steps = (column[span] - middles[span]) * inverses[span] + middle_level;
                let level = levels.nearest(steps);
                sums[span] += level;
                squares[span] += level * level;
                products[span] += level * column[span];
            }
        }
        for span in 0..SPANS {
            let mean = if levels.has_offsets { sums[span] / count } else { 0.0 };
            let covariance = products[span] - mean * total[span];
            let scale = over(covariance, squares[span] - mean * sums[span]);
            // This is how much the line takes off the squared error.
            let gain = scale * covariance;
            if gain > best_gains[span] {
                (best_gains[span], best.scales[span]) = (gain, scale);
                best.offsets[span] =
                    if levels.has_offsets { total[span] / count - scale * mean } else { 0.0 };
            }
        }
    }
    best
}

/// Rounds `values` to bytes times a factor, and returns that factor.
#[inline(always)]
fn to_multipliers(values: &mut [f32], multipliers: &mut [i8]) -> f16 {
    // The smallest f16 keeps the factor from being zero, or from being rounded far down.
    let factor = f16::from_f32(largest_magnitude(values) / 127.0 + f16::from_bits(1).to_f32());
    for (value, multiplier) in values.iter_mut().zip(multipliers) {
        *multiplier = (*value / factor.to_f32()).round_ties_even() as i8;
        *value = factor.to_f32() * f32::from(*multiplier);
    }
    factor
}

#[inline(always)]
fn round_row<const SPANS: usize, const SPAN: usize>(format: Affine, row: &[f32], out: &mut [u8]) {
    let ([low, high], has_offsets) = (format.layout().level_range(), format.layout().has_offsets());
    let levels = Levels { low: low as f32, high: high as f32, has_offsets };
    let (mut parts, mut columns) = (SuperBlock::default(), [[0.0; SPANS]; SPAN]);
    let outs = out.chunks_exact_mut(format.super_block_bytes());
    for (values, out) in row.as_chunks::<COLUMNS>().0.iter().zip(outs) {
        for (index, &value) in values.iter().enumerate() {
            columns[index % SPAN][index / SPAN] = value;
        }
        let mut lines = search(&columns, levels);
        parts.scale = to_multipliers(&mut lines.scales, &mut parts.scale_multipliers);
        parts.offset = to_multipliers(&mut lines.offsets, &mut parts.offset_multipliers);
        for span in 0..SPANS {
            let inverse = over(1.0, lines.scales[span]);
            for column in span * SPAN..(span + 1) * SPAN {
                let level = levels.nearest((values[column] - lines.offsets[span]) * inverse);
                parts.codes[column] = crate::operand::round_small(level - levels.low) as u8;
            }
        }
        format.write(&parts, out);
    }
}

impl Affine {
    /// Returns whether floats can be rounded to this format, in rows of so many columns.
    pub fn rounds(self, columns: usize) -> bool {
        matches!(self, Self::Q4K | Self::Q5K | Self::Q6K) && columns.is_multiple_of(COLUMNS)
    }

    /// Stores a row for which [`Affine::rounds`] holds. Returns `None` if a value is not finite.
    #[inline(always)]
    pub(crate) fn round(self, row: &[f32], out: &mut [u8]) -> Option<()> {
        largest_magnitude(row).is_finite().then_some(())?;
        match self {
            Self::Q4K => round_row::<8, 32>(Self::Q4K, row, out),
            Self::Q5K => round_row::<8, 32>(Self::Q5K, row, out),
            _ => round_row::<16, 16>(Self::Q6K, row, out),
        }
        Some(())
    }
}
