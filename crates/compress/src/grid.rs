//! The values that a format can give a span of weights, and the search for the best of them.

use std::array::from_fn;

use half::{bf16, f16};
use trackyard_kernels::{Palette, WeightFormat, astc};

/// The number of rows that are searched together, one in each SIMD lane.
pub(crate) const LANES: usize = 16;
pub(crate) type Lanes = [f32; LANES];

/// A span's offset and scale for each row. A weight is `offset + scale × level`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fit {
    pub offset: Lanes,
    pub scale: Lanes,
}

/// The levels that one tensor's weights are rounded to.
pub(crate) struct Grid {
    format: WeightFormat,
    /// The levels in ascending order.
    pub levels: Vec<f32>,
    /// A palette's multipliers. A multiplier times a level is in units of a row's [`Grid::spread`]
    /// times `unit`.
    pub multipliers: [f32; 16],
    pub unit: f32,
    /// The largest weight that a palette gives, in spreads.
    pub reach: f32,
}

fn largest(row: &[f32]) -> f32 {
    f32::from_bits(row.iter().fold(0, |most, value| most.max(value.abs().to_bits())))
}

pub(crate) fn inverse(value: f32) -> f32 {
    if value.abs() > f32::MIN_POSITIVE { value.recip() } else { 0.0 }
}

impl Grid {
    /// Returns a format's fixed grid. For a palette, the caller must set levels and multipliers.
    pub fn new(format: WeightFormat) -> Self {
        let levels = match format {
            WeightFormat::Q8 => (-127..=127_i8).map(f32::from).collect(),
            WeightFormat::Astc => astc::SHARES.map(|share| share as f32 / 64.0).into(),
            _ => (-8..8_i8).map(f32::from).collect(),
        };
        Self { format, levels, multipliers: [0.0; 16], unit: 1.0, reach: 1.0 }
    }

    pub fn palette(&self) -> Palette {
        let level = |code| {
            self.levels
                .get(code)
                .filter(|_| self.format.is_palette())
                .map_or(0, |it: &f32| *it as i8)
        };
        Palette { levels: from_fn(level), multipliers: self.multipliers.map(|it| it as i8) }
    }

    /// Returns the RMS of a row's ordinary weights, or more if its largest weight would be out of
    /// the palette's reach. A few such outliers decide what a model does.
    pub fn spread(&self, row: &[f32]) -> f32 {
        let mean = row.iter().map(|value| value.abs()).sum::<f32>() / row.len() as f32;
        (mean * std::f32::consts::FRAC_PI_2.sqrt()).max(largest(row) / self.reach)
    }

    /// Returns the scale that a whole row is divided by before its spans are rounded.
    pub fn row_scale(&self, row: &[f32]) -> bf16 {
        bf16::from_f32(match self.format {
            // The divisor leaves headroom for errors that are fed back.
            WeightFormat::Astc => largest(row) / 58.0,
            format if format.is_palette() => self.spread(row) * self.unit,
            _ => 1.0,
        })
    }

    /// Returns the nearest level for each row. `inverse` is the reciprocal of the span's scale.
    #[inline(always)]
    pub fn nearest(&self, values: &Lanes, offset: &Lanes, inverse: &Lanes) -> Lanes {
        let values: Lanes = from_fn(|lane| (values[lane] - offset[lane]) * inverse[lane]);
        let (first, last) = (self.levels[0], self.levels[self.levels.len() - 1]);
        if !self.format.has_row_scales() {
            // Adding this rounds to a whole number. Unlike `round`, that vectorises everywhere.
            const SHIFT: f32 = (3 << 22) as f32;
            return values.map(|value| value.clamp(first, last) + SHIFT - SHIFT);
        }
        let mut levels = [first; LANES];
        for two in self.levels.windows(2) {
            let (halfway, step) = ((two[0] + two[1]) / 2.0, two[1] - two[0]);
            for lane in 0..LANES {
                levels[lane] += if values[lane] > halfway { step } else { 0.0 };
            }
        }
        levels
    }

    /// Returns the stored code of each level that [`Grid::nearest`] gave.
    #[inline(always)]
    pub fn codes(&self, levels: &Lanes) -> [u8; LANES] {
        match self.format {
            WeightFormat::Q8 => levels.map(|level| level as i8 as u8),
            WeightFormat::Q4 => levels.map(|level| (level + 8.0) as u8),
            _ => {
                let mut codes = [0_u32; LANES];
                for two in self.levels.windows(2) {
                    codes = from_fn(|lane| {
                        codes[lane] + u32::from(levels[lane] > (two[0] + two[1]) / 2.0)
                    });
                }
                codes.map(|code| code as u8)
            }
        }
    }

    fn candidates(&self, span: &[Lanes]) -> Vec<Fit> {
        let (mut low, mut high) = (span[0], span[0]);
        for values in span {
            low = from_fn(|lane| if values[lane] < low[lane] { values[lane] } else { low[lane] });
            high =
                from_fn(|lane| if values[lane] > high[lane] { values[lane] } else { high[lane] });
        }
        let extreme: Lanes =
            from_fn(|lane| if high[lane] > -low[lane] { high[lane] } else { low[lane] });
        let scaled = |scale: Lanes| Fit { scale, ..Fit::default() };
        let reaching = |level: f32| scaled(extreme.map(|extreme| extreme / level));
        // This fit moves each end of the span's range inwards by a share of the range.
        let within = |lower: f32, upper: f32| Fit {
            offset: from_fn(|lane| low[lane] + lower * (high[lane] - low[lane])),
            scale: from_fn(|lane| (1.0 - lower - upper) * (high[lane] - low[lane])),
        };
        let shares = [0.0, 0.05, 0.1, 0.17];
        match self.format {
            WeightFormat::Q8 => vec![reaching(127.0)],
            WeightFormat::Astc => {
                shares.iter().flat_map(|&lower| shares.map(|upper| within(lower, upper))).collect()
            }
            format if format.is_palette() => self.multipliers.map(|it| scaled([it; LANES])).into(),
            _ => [-7.0, -7.25, -7.5, -7.75, -8.0, -8.25, -8.5, -8.8, -9.1, -9.5, 7.0, 7.4]
                .map(reaching)
                .into(),
        }
    }

    /// Returns each row's fit with the least squared error, with columns weighted by `importance`.
    pub fn search(&self, span: &[Lanes], importance: &[f32]) -> Fit {
        let mut best = Fit::default();
        let mut least = [f32::INFINITY; LANES];
        for Fit { offset, scale } in self.candidates(span) {
            let inverses = scale.map(inverse);
            let mut errors = [0.0; LANES];
            for (values, importance) in span.iter().zip(importance) {
                let levels = self.nearest(values, &offset, &inverses);
                for lane in 0..LANES {
                    let error = values[lane] - offset[lane] - scale[lane] * levels[lane];
                    errors[lane] += importance * error * error;
                }
            }
            let pick = |new: Lanes, old: Lanes| {
                from_fn(|lane| if errors[lane] < least[lane] { new[lane] } else { old[lane] })
            };
            (best, least) = (
                Fit { offset: pick(offset, best.offset), scale: pick(scale, best.scale) },
                pick(errors, least),
            );
        }
        let refits = if self.format.is_palette() { 0 } else { 2 };
        (0..refits).fold(best, |fit, _| self.refit(span, importance, fit))
    }

    /// Improves `fit` by least squares, with each weight held at the level that `fit` gives it.
    fn refit(&self, span: &[Lanes], importance: &[f32], mut fit: Fit) -> Fit {
        let inverses = fit.scale.map(inverse);
        let total = importance.iter().sum::<f32>();
        let [mut level, mut value, mut along, mut norm] = [[0.0; LANES]; 4];
        for (values, share) in span.iter().zip(importance.iter().map(|own| own / total)) {
            let levels = self.nearest(values, &fit.offset, &inverses);
            for lane in 0..LANES {
                level[lane] += share * levels[lane];
                value[lane] += share * values[lane];
                along[lane] += share * levels[lane] * values[lane];
                norm[lane] += share * levels[lane] * levels[lane];
            }
        }
        for lane in 0..LANES {
            let [level, value] = if self.format == WeightFormat::Astc {
                [level[lane], value[lane]]
            } else {
                [0.0; 2]
            };
            let variance = norm[lane] - level * level;
            if variance > 1e-3 {
                fit.scale[lane] = (along[lane] - level * value) / variance;
                fit.offset[lane] = value - fit.scale[lane] * level;
            }
        }
        fit
    }

    /// Moves a row's fit to the nearest that can be stored, and returns its stored bits.
    pub fn snap(&self, offset: &mut f32, scale: &mut f32) -> u16 {
        match self.format {
            WeightFormat::Astc => {
                let ends = [*offset, *offset + *scale].map(astc::endpoint);
                *offset = f32::from(ends[0]) - astc::ZERO as f32;
                *scale = f32::from(ends[1]) - f32::from(ends[0]);
                u16::from_le_bytes(ends)
            }
            format if format.is_palette() => {
                self.multipliers.iter().position(|it| it == scale).unwrap_or(0) as u16
            }
            _ => {
                let half = f16::from_f32(*scale);
                *scale = half.to_f32();
                half.to_bits()
            }
        }
    }
}
